//! The relay's end: dials a center, trusting only the CA from the join token.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use quinn::crypto::rustls::QuicClientConfig;
use quinn::{ClientConfig, Connection, ConnectionError, EndpointConfig};
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use super::carrier::Carrier;
use super::fallback::Fallback;
use super::identity::SERVER_NAME;
use super::receiver::Failure;
use super::tuning::{self, ALPN, RUNTIME};
use super::tunnel::{self, PACKET_BYTES, Tunnel};
use super::{LinkChoice, LinkError, LinkKind, Message, Proxy, Receiver, Sender, Traffic, pinned};
use crate::{Down, Up};

/// Short enough to fail over to another center within five seconds.
pub const DEFAULT_LINK_TIMEOUT: Duration = Duration::from_millis(2500);

/// QUIC repeats a lost keep-alive, so few are needed. By default they are further apart than the reports of
/// a large sweep, which therefore needs none.
const KEEP_ALIVES_PER_TIMEOUT: u32 = 3;
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(100);
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ADDRESSES: usize = 16;
/// Time for two tries, once TCP has shown that the peer is there.
const QUIC_LAST_CHANCE: Duration = Duration::from_millis(750);
/// A probe is a connection that says nothing. It passes if it is still answered after this long, and after far
/// more packets than a handshake has.
const PROBE_LENGTH: Duration = Duration::from_secs(2);
const PROBE_PACKETS: u64 = 32;
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const PROBE_KEEP_ALIVE: Duration = Duration::from_millis(50);

/// Makes links to the centers of one deployment.
#[derive(Debug, Clone)]
pub struct Dialer {
    configs: Arc<Configs>,
    link_timeout: Duration,
    choice: LinkChoice,
    proxy: Proxy,
    /// One for each address that has been dialed.
    fallbacks: Arc<Mutex<HashMap<String, Fallback>>>,
    traffic: Traffic,
}

#[derive(Debug)]
struct Configs {
    udp: ClientConfig,
    probe: ClientConfig,
    in_tunnel: ClientConfig,
    around_tunnel: Arc<rustls::ClientConfig>,
}

impl Dialer {
    /// `link_timeout` bounds a handshake, and is how long either end may be silent before the link ends.
    pub fn new(ca_der: &[u8], link_timeout: Duration) -> Result<Self, LinkError> {
        let link_timeout = link_timeout.max(SHORTEST_TIMEOUT);
        let mut tls = pinned::client_tls(ca_der)?;
        let mut around_tunnel = tls.clone();
        around_tunnel.resumption = Resumption::disabled();
        around_tunnel.max_fragment_size = Some(PACKET_BYTES.into());
        tls.alpn_protocols = vec![ALPN.to_vec()];
        let tls = Arc::new(QuicClientConfig::try_from(tls).map_err(LinkError::certificate)?);
        let config = |mut transport: quinn::TransportConfig| {
            transport.ack_frequency_config(Some(tuning::acknowledge_at_once()));
            let mut config = ClientConfig::new(tls.clone());
            config.transport_config(Arc::new(transport));
            config
        };
        let transport = || tuning::transport(link_timeout, link_timeout / KEEP_ALIVES_PER_TIMEOUT);
        let configs = Configs {
            udp: config(transport()),
            probe: config(tuning::transport(PROBE_TIMEOUT, PROBE_KEEP_ALIVE)),
            in_tunnel: config(tunnel::tune_transport(transport())),
            around_tunnel: Arc::new(around_tunnel),
        };
        Ok(Self {
            configs: Arc::new(configs),
            link_timeout,
            choice: LinkChoice::default(),
            proxy: Proxy::default(),
            fallbacks: Arc::default(),
            traffic: Traffic::default(),
        })
    }

    /// Which kinds of link to make. With [`LinkChoice::Auto`], a link on TCP ends with [`LinkError::UdpIsBack`]
    /// once QUIC would work, and the caller dials again.
    pub fn over(self, choice: LinkChoice) -> Self {
        Self { choice, ..self }
    }

    /// The proxy for links on TCP.
    pub fn through(self, proxy: Proxy) -> Self {
        Self { proxy, ..self }
    }

    /// Connects to `HOST:PORT`, at whichever of its addresses answers first. The first message sent must be
    /// small and soon; if the center refuses it, the receiver reports why. Cancel-safe.
    pub async fn dial(&self, address: &str) -> Result<(Sender<Up>, Receiver<Down>), LinkError> {
        self.dial_as(address).await
    }

    /// As [`dial`](Self::dial), for any kinds of message.
    pub async fn dial_as<Out: Message, In: Message>(
        &self,
        address: &str,
    ) -> Result<(Sender<Out>, Receiver<In>), LinkError> {
        // A socket belongs to the thread on which it was opened.
        let connecting = RUNTIME.spawn(self.clone().connect(address.to_owned()));
        let carrier = AbortOnDropHandle::new(connecting).await.map_err(LinkError::transport)??;
        let (connection, kind) = (carrier.connection().clone(), carrier.kind());
        let ordered =
            timeout(self.link_timeout, connection.open_bi()).await.map_err(|_| LinkError::TimedOut)??;
        let (sender, receiver) = carrier.start(ordered, &self.traffic);
        if self.choice == LinkChoice::Auto {
            RUNTIME.spawn(self.clone().watch(address.to_owned(), connection, kind, receiver.failure()));
        }
        Ok((sender, receiver))
    }

    /// The byte counters of this dialer's links, shared with its clones.
    pub fn traffic(&self) -> Traffic {
        self.traffic.clone()
    }

    async fn connect(self, address: String) -> Result<Carrier, LinkError> {
        match self.choice {
            LinkChoice::Quic => self.over_udp(&address).await,
            LinkChoice::Tcp => self.over_tcp(&address).await,
            LinkChoice::Auto => {
                let outcome = if self.fallback(&address, |fallback| fallback.tries_tcp_first()) {
                    self.tcp_first(&address).await
                } else {
                    self.quic_first(&address).await
                };
                outcome.inspect_err(|_| self.fallback(&address, Fallback::on_unreachable))
            }
        }
    }

    async fn quic_first(&self, address: &str) -> Result<Carrier, LinkError> {
        let mut udp = pin!(self.over_udp(address));
        let mut tcp = pin!(async {
            sleep(self.fallback(address, |fallback| fallback.head_start())).await;
            let tcp = self.over_tcp(address).await?;
            // The peer may only just have started, between two of QUIC's tries.
            Ok(timeout(QUIC_LAST_CHANCE, self.over_udp(address))
                .await
                .ok()
                .and_then(Result::ok)
                .unwrap_or(tcp))
        });
        tokio::select! {
            outcome = &mut udp => match outcome {
                Ok(_) | Err(LinkError::Untrusted(_) | LinkError::Version) => outcome,
                Err(udp) => tcp.await.map_err(|tcp| LinkError::neither(udp, tcp)),
            },
            outcome = &mut tcp => match outcome {
                Ok(_) => outcome,
                Err(tcp) => udp.await.map_err(|udp| LinkError::neither(udp, tcp)),
            },
        }
    }

    async fn tcp_first(&self, address: &str) -> Result<Carrier, LinkError> {
        match self.over_tcp(address).await {
            Ok(carrier) => Ok(carrier),
            Err(_) => {
                self.fallback(address, Fallback::on_unreachable);
                self.quic_first(address).await
            }
        }
    }

    async fn over_udp(&self, address: &str) -> Result<Carrier, LinkError> {
        Ok(Carrier::new(self.handshake_over_udp(&self.configs.udp, address).await?, None))
    }

    async fn handshake_over_udp(
        &self,
        config: &ClientConfig,
        address: &str,
    ) -> Result<Connection, LinkError> {
        let attempts = resolve(address).await?.into_iter().map(|to| connect_over_udp(config.clone(), to));
        match timeout(self.link_timeout, first_success(attempts)).await {
            Err(_) | Ok(Err(LinkError::TimedOut)) => {
                Err(LinkError::NoAnswer { address: address.to_owned(), waited: self.link_timeout })
            }
            Ok(outcome) => outcome,
        }
    }

    async fn over_tcp(&self, address: &str) -> Result<Carrier, LinkError> {
        let failed = |cause: String| LinkError::Tcp { address: address.to_owned(), cause };
        let no_answer = || format!("no answer within {:?}", self.link_timeout);
        let stream = self.reach(address, no_answer()).await?;
        tunnel::tune_socket(&stream)?;
        let host = address.rsplit_once(':').and_then(|(host, _)| ServerName::try_from(host.to_owned()).ok());
        // An address is not sent as a name, so any will do for one in brackets.
        let host = host.unwrap_or(ServerName::from(Ipv6Addr::UNSPECIFIED));
        let tls = TlsConnector::from(Arc::clone(&self.configs.around_tunnel)).connect(host, stream);
        let stream = timeout(self.link_timeout, tls).await.map_err(|_| failed(no_answer()))?;
        let stream =
            stream.map_err(|error| match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => LinkError::Untrusted(format!(
                    "{error}; or another program has that TCP port, or something on the way inspects TLS"
                )),
                _ => failed(format!("it does not speak the link: {error}")),
            })?;

        let tunnel = Tunnel::open(stream.into(), None)?;
        let connecting =
            tunnel.endpoint().connect_with(self.configs.in_tunnel.clone(), tunnel.peer(), SERVER_NAME);
        let handshake = tunnel.carry(async { Ok(connecting.map_err(LinkError::transport)?.await?) });
        let connection = timeout(self.link_timeout, handshake).await.map_err(|_| failed(no_answer()))??;
        Ok(Carrier::new(connection, Some(tunnel)))
    }

    /// A TCP connection, through the proxy if that is the way.
    async fn reach(&self, address: &str, no_answer: String) -> Result<TcpStream, LinkError> {
        if let Some(route) = self.proxy.route_to(address)? {
            return timeout(self.link_timeout, route.connect())
                .await
                .map_err(|_| route.failure(no_answer))?;
        }
        let attempts = resolve(address).await?.into_iter().map(|to| {
            let address = address.to_owned();
            async move {
                TcpStream::connect(to)
                    .await
                    .map_err(|error| LinkError::Tcp { address, cause: error.to_string() })
            }
        });
        let outcome = timeout(self.link_timeout, first_success(attempts)).await;
        outcome.map_err(|_| LinkError::Tcp { address: address.to_owned(), cause: no_answer })?
    }

    /// Notes how a link on QUIC ends, and ends one on TCP when QUIC would work.
    async fn watch(self, address: String, connection: Connection, kind: LinkKind, failure: Failure) {
        let began = Instant::now();
        tokio::select! {
            cause = connection.closed() => if kind == LinkKind::Quic {
                let went_silent = cause == ConnectionError::TimedOut;
                self.fallback(&address, |fallback| fallback.on_quic_ended(began.elapsed(), went_silent));
            },
            () = self.until_udp_passes(&address), if kind == LinkKind::Tcp => {
                self.fallback(&address, Fallback::on_return);
                failure.end_link(LinkError::UdpIsBack);
            }
        }
    }

    async fn until_udp_passes(&self, address: &str) {
        for pause in self.fallback(address, |fallback| *fallback).probe_pauses() {
            // The relays behind one firewall do not all move at once.
            sleep(pause.mul_f32(1.0 - fastrand::f32() / 4.0)).await;
            if let Ok(probe) = self.handshake_over_udp(&self.configs.probe, address).await
                && keeps_answering(&probe).await
            {
                return;
            }
        }
    }

    fn fallback<T>(&self, address: &str, with: impl FnOnce(&mut Fallback) -> T) -> T {
        let mut fallbacks = self.fallbacks.lock().unwrap_or_else(PoisonError::into_inner);
        with(fallbacks.entry(address.to_owned()).or_default())
    }
}

/// The peer closes a probe when its time for a first message is up.
async fn keeps_answering(probe: &Connection) -> bool {
    sleep(PROBE_LENGTH).await;
    let enough = PROBE_PACKETS.max(probe.stats().udp_rx.datagrams + 1);
    while timeout(PROBE_KEEP_ALIVE, probe.closed()).await.is_err() {
        if probe.stats().udp_rx.datagrams >= enough {
            return true;
        }
    }
    false
}

/// Tries all at once, since a dead address may give no sign.
async fn first_success<T: Send + 'static>(
    attempts: impl Iterator<Item = impl Future<Output = Result<T, LinkError>> + Send + 'static>,
) -> Result<T, LinkError> {
    let (mut attempts, mut failure) = (attempts.collect::<JoinSet<_>>(), LinkError::TimedOut);
    while let Some(attempt) = attempts.join_next().await {
        match attempt.map_err(LinkError::transport)? {
            Ok(connection) => return Ok(connection),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn resolve(address: &str) -> Result<Vec<SocketAddr>, LinkError> {
    timeout(RESOLVE_TIMEOUT, tokio::net::lookup_host(address))
        .await
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        .map(|found| found.take(MAX_ADDRESSES).collect())
        .map_err(|cause| LinkError::Resolve { address: address.to_owned(), cause })
}

/// A fresh socket each time, so that no stale NAT or balancer entry outlives the link that it served.
async fn connect_over_udp(config: ClientConfig, address: SocketAddr) -> Result<Connection, LinkError> {
    let any = if address.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let endpoint = tuning::endpoint(SocketAddr::new(any, 0), EndpointConfig::default(), None)?;
    Ok(endpoint.connect_with(config, address, SERVER_NAME).map_err(LinkError::transport)?.await?)
}
