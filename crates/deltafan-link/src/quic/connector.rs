//! Making one connection to a center or a parent, over UDP or through a tunnel on TCP.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::QuicClientConfig;
use quinn::{ClientConfig, Connection, EndpointConfig};
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::carrier::Carrier;
use super::identity::SERVER_NAME;
use super::tuning::{self, ALPN};
use super::tunnel::{self, PACKET_BYTES, Tunnel};
use super::{LinkError, Proxy, pinned};

/// QUIC repeats a lost keep-alive, so few are needed. At the default timeout they are further apart than the reports
/// that a relay sends during a large fan-out, so a busy link sends none.
const KEEP_ALIVES_PER_TIMEOUT: u32 = 3;
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ADDRESSES: usize = 16;
/// A test of UDP is a connection that sends only keep-alives. It passes if the peer still replies after this long,
/// and after [`UDP_TEST_PACKETS`] packets, which is far more than a handshake has.
const UDP_TEST_LENGTH: Duration = Duration::from_secs(2);
const UDP_TEST_PACKETS: u64 = 32;
const UDP_TEST_TIMEOUT: Duration = Duration::from_secs(1);
const UDP_TEST_KEEP_ALIVE: Duration = Duration::from_millis(50);

/// The settings for each way to connect. They trust only one CA.
#[derive(Debug)]
pub(super) struct Connector {
    /// Bounds each step of connecting, and is how long either end of a link may be silent.
    pub(super) link_timeout: Duration,
    udp: ClientConfig,
    udp_test: ClientConfig,
    /// For the QUIC connection inside a tunnel.
    in_tunnel: ClientConfig,
    /// For the TLS connection that is the tunnel.
    around_tunnel: Arc<rustls::ClientConfig>,
}

impl Connector {
    pub(super) fn new(ca_der: &[u8], link_timeout: Duration) -> Result<Self, LinkError> {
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
        Ok(Self {
            link_timeout,
            udp: config(transport()),
            udp_test: config(tuning::transport(UDP_TEST_TIMEOUT, UDP_TEST_KEEP_ALIVE)),
            in_tunnel: config(tunnel::tune_transport(transport())),
            around_tunnel: Arc::new(around_tunnel),
        })
    }

    pub(super) async fn over_udp(&self, address: &str) -> Result<Carrier, LinkError> {
        Ok(Carrier::new(self.handshake_over_udp(&self.udp, address).await?, None))
    }

    pub(super) async fn over_tcp(&self, address: &str, proxy: &Proxy) -> Result<Carrier, LinkError> {
        let timed_out = |_| tcp_failure(address, self.timeout_cause());
        let stream = self.open_tcp(address, proxy).await?;
        tunnel::tune_socket(&stream)?;
        let tls = TlsConnector::from(Arc::clone(&self.around_tunnel)).connect(host_name(address), stream);
        let stream = timeout(self.link_timeout, tls).await.map_err(timed_out)?;
        let stream = stream.map_err(|error| tls_failure(address, &error))?;

        let tunnel = Tunnel::open(stream.into(), None)?;
        let connecting = tunnel.endpoint().connect_with(self.in_tunnel.clone(), tunnel.peer(), SERVER_NAME);
        let handshake = tunnel.carry(async { Ok(connecting.map_err(LinkError::transport)?.await?) });
        let connection = timeout(self.link_timeout, handshake).await.map_err(timed_out)??;
        Ok(Carrier::new(connection, Some(tunnel)))
    }

    /// Tests whether a link over UDP would last, and not only get through its handshake.
    pub(super) async fn udp_passes(&self, address: &str) -> bool {
        let Ok(connection) = self.handshake_over_udp(&self.udp_test, address).await else { return false };
        sleep(UDP_TEST_LENGTH).await;
        let received = || connection.stats().udp_rx.datagrams;
        let enough = UDP_TEST_PACKETS.max(received() + 1);
        // The loop ends, because the peer closes a connection whose time for a first message is up.
        while timeout(UDP_TEST_KEEP_ALIVE, connection.closed()).await.is_err() {
            if received() >= enough {
                return true;
            }
        }
        false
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
            Ok(result) => result,
        }
    }

    /// Opens a TCP connection, through the proxy if that applies to the address.
    async fn open_tcp(&self, address: &str, proxy: &Proxy) -> Result<TcpStream, LinkError> {
        if let Some(route) = proxy.route_to(address)? {
            let result = timeout(self.link_timeout, route.connect()).await;
            return result.map_err(|_| route.failure(self.timeout_cause()))?;
        }
        let attempts =
            resolve(address).await?.into_iter().map(|to| {
                let address = address.to_owned();
                async move {
                    TcpStream::connect(to).await.map_err(|error| tcp_failure(&address, error.to_string()))
                }
            });
        let result = timeout(self.link_timeout, first_success(attempts)).await;
        result.map_err(|_| tcp_failure(address, self.timeout_cause()))?
    }

    fn timeout_cause(&self) -> String {
        format!("no answer within {:?}", self.link_timeout)
    }
}

/// The name to send in the tunnel's TLS handshake, where firewalls look for it.
fn host_name(address: &str) -> ServerName<'static> {
    let name = address.rsplit_once(':').and_then(|(host, _)| ServerName::try_from(host.to_owned()).ok());
    // An IPv6 address in brackets does not parse. TLS sends no name for an IP address, so any address can stand in.
    name.unwrap_or(ServerName::from(Ipv6Addr::UNSPECIFIED))
}

fn tcp_failure(address: &str, cause: String) -> LinkError {
    LinkError::Tcp { address: address.to_owned(), cause }
}

fn tls_failure(address: &str, error: &io::Error) -> LinkError {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => LinkError::Untrusted(format!(
            "{error}; or another program has that TCP port, or something on the way inspects TLS"
        )),
        _ => tcp_failure(address, format!("it does not speak the link: {error}")),
    }
}

/// Makes all attempts at once, because a dead address may give no sign. If all fail, it gives the last failure.
async fn first_success<T: Send + 'static>(
    attempts: impl Iterator<Item = impl Future<Output = Result<T, LinkError>> + Send + 'static>,
) -> Result<T, LinkError> {
    let mut attempts: JoinSet<_> = attempts.collect();
    let mut failure = LinkError::TimedOut;
    while let Some(attempt) = attempts.join_next().await {
        match attempt.map_err(LinkError::transport)? {
            Ok(connection) => return Ok(connection),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

async fn resolve(address: &str) -> Result<Vec<SocketAddr>, LinkError> {
    let lookup = timeout(RESOLVE_TIMEOUT, tokio::net::lookup_host(address)).await;
    match lookup.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
        Ok(found) => Ok(found.take(MAX_ADDRESSES).collect()),
        Err(cause) => Err(LinkError::Resolve { address: address.to_owned(), cause }),
    }
}

/// Opens a fresh socket each time, so that a stale entry in a NAT or a balancer cannot outlive the link that it served.
async fn connect_over_udp(config: ClientConfig, address: SocketAddr) -> Result<Connection, LinkError> {
    let any = if address.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let endpoint = tuning::endpoint(SocketAddr::new(any, 0), EndpointConfig::default(), None)?;
    Ok(endpoint.connect_with(config, address, SERVER_NAME).map_err(LinkError::transport)?.await?)
}
