//! The center's end: accepts relays, and holds them at arm's length until they are admitted.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use quinn::crypto::rustls::QuicServerConfig;
use quinn::{Connection, Endpoint, Incoming, RecvStream, SendStream, ServerConfig, TransportConfig};
use rustls::server::ResolvesServerCert;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tokio_rustls::server::TlsStream;
use tokio_rustls::{LazyConfigAcceptor, StartHandshake};

use super::carrier::Carrier;
use super::frame::{self, Message};
use super::identity::{EndpointKeys, RenewingLeaf};
use super::tuning::{self, ALPN, RUNTIME};
use super::tunnel::{self, Closing, PACKET_BYTES, Tunnel};
use super::{Identity, LinkError, LinkKind, ParentIdentity, Receiver, Sender, Traffic, standby};
use crate::{Down, Up, codec::Decoded};

/// A peer has this long for the handshake and its first message.
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
const HELLO_LIMIT_BYTES: u32 = 16 << 10;
const MAX_PENDING_PEERS: usize = 1024;
/// Each takes a descriptor. They are counted apart, so that a crowd on one port leaves the other open.
const MAX_PENDING_PEERS_ON_TCP: usize = 256;
/// Past this many pending peers, a newcomer first proves that its source address is its own.
const PENDING_PEERS_WITHOUT_RETRY: usize = 64;
/// Only a ceiling: the relay's shorter timeout applies to both ends.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Sent only when the relay's own keep-alives are late, so a lossy path gets tries from both ends.
const KEEP_ALIVE: Duration = Duration::from_millis(1000);
/// A relay of another link version tries again every second, and the log need not repeat each try.
const VERSION_WARNING_PERIOD: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);
const TRIES_FOR_A_FREE_PORT: usize = 32;

/// Accepts links on one port, over UDP and TCP. Dropping it closes them all.
#[derive(Debug)]
pub struct Listener<In = Up> {
    endpoint: Endpoint,
    address: SocketAddr,
    closing: watch::Sender<Option<String>>,
    pending_peers: Mutex<mpsc::Receiver<(In, PendingPeer)>>,
    standbys: Arc<OnceLock<Standbys>>,
    traffic: Traffic,
}

/// How standby centers are checked, and where their connections go.
type Standbys = (Arc<rustls::ServerConfig>, mpsc::Sender<(TlsStream<TcpStream>, SocketAddr)>);

impl<In: Message> Listener<In> {
    /// Starts listening. `[::]` takes IPv4 too.
    ///
    /// A TCP port that is taken only costs a warning, since QUIC does not need it. Bind the process's other
    /// listeners first, so that they keep their ports.
    pub fn bind(address: SocketAddr, identity: &Identity) -> Result<Self, LinkError> {
        Self::bind_with(
            address,
            Arc::new(RenewingLeaf::new(identity, SystemTime::now())?),
            &identity.endpoint_keys,
        )
    }

    /// The same for a relay that takes relays below it.
    pub fn bind_as_parent(address: SocketAddr, identity: Arc<ParentIdentity>) -> Result<Self, LinkError> {
        Self::bind_with(address, identity.clone(), &identity.endpoint_keys)
    }

    fn bind_with(
        address: SocketAddr,
        leaf: Arc<dyn ResolvesServerCert>,
        keys: &EndpointKeys,
    ) -> Result<Self, LinkError> {
        let mut tls = server_tls(leaf)?;
        let mut around_tunnel = tls.clone();
        around_tunnel.send_tls13_tickets = 0;
        around_tunnel.max_fragment_size = Some(PACKET_BYTES.into());
        tls.alpn_protocols = vec![ALPN.to_vec()];
        let tls = Arc::new(QuicServerConfig::try_from(tls).map_err(LinkError::certificate)?);
        let transport = || tuning::transport(IDLE_TIMEOUT, KEEP_ALIVE);

        let (endpoint, tcp) = bind_both(address, keys, &server_config(&tls, transport(), MAX_PENDING_PEERS))?;
        let address = endpoint.local_addr().map_err(|cause| LinkError::Bind { address, cause })?;
        let (greeted, pending_peers) = mpsc::channel(MAX_PENDING_PEERS);
        let (traffic, closing) = (Traffic::default(), watch::Sender::new(None));
        let door =
            Arc::new(Door { greeted, traffic: traffic.clone(), next_warning: Mutex::new(Instant::now()) });
        RUNTIME.spawn(greet_all_on_udp(endpoint.clone(), Arc::clone(&door)));
        let standbys = Arc::default();
        match tcp {
            Ok(tcp) => {
                let tunnels = Tunnels {
                    tls: Arc::new(around_tunnel),
                    standbys: Arc::clone(&standbys),
                    config: server_config(&tls, tunnel::tune_transport(transport()), 1),
                    closing: closing.subscribe(),
                };
                RUNTIME.spawn(greet_all_on_tcp(tcp, tunnels, door));
            }
            Err(cause) => tracing::warn!(
                %address,
                %cause,
                "cannot listen on TCP, so only relays with UDP can join; give --quic a port that is free for both"
            ),
        }
        Ok(Self { endpoint, address, closing, pending_peers: Mutex::new(pending_peers), standbys, traffic })
    }

    /// The address that was bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next peer that has sent its first message, or `None` once closed. Cancel-safe.
    pub async fn accept(&self) -> Option<(In, PendingPeer)> {
        self.pending_peers.lock().await.recv().await
    }

    /// Also takes the connections of standby centers, made with [`Identity::standby_tls`]. Call it once.
    pub fn accept_standbys(
        &self,
        identity: &Identity,
    ) -> Result<mpsc::Receiver<(TlsStream<TcpStream>, SocketAddr)>, LinkError> {
        let (accepted, connections) = mpsc::channel(MAX_PENDING_PEERS_ON_TCP);
        _ = self.standbys.set((Arc::new(standby::server_tls(identity)?), accepted));
        Ok(connections)
    }

    /// The byte counters of this listener's links.
    pub fn traffic(&self) -> Traffic {
        self.traffic.clone()
    }

    /// Closes every link with `reason`, and waits briefly for the relays to hear it.
    pub async fn close(&self, reason: &str) {
        self.endpoint.close(0u32.into(), reason.as_bytes());
        self.closing.send_replace(Some(reason.to_owned()));
        let _ =
            timeout(CLOSE_TIMEOUT, async { tokio::join!(self.endpoint.wait_idle(), self.closing.closed()) })
                .await;
    }
}

impl<In> Drop for Listener<In> {
    fn drop(&mut self) {
        let reason = "the center is stopping";
        self.endpoint.close(0u32.into(), reason.as_bytes());
        self.closing.send_replace(Some(reason.to_owned()));
    }
}

/// A peer that has sent its first message and is not trusted yet. Nothing more is read from it.
#[derive(Debug)]
pub struct PendingPeer {
    carrier: Carrier,
    ordered: (SendStream, RecvStream),
    traffic: Traffic,
    /// A tunnel holds its own.
    _place: Option<OwnedSemaphorePermit>,
}

impl PendingPeer {
    /// Where the peer is.
    pub fn remote_address(&self) -> SocketAddr {
        self.carrier.connection().remote_address()
    }

    /// What the link runs on.
    pub fn kind(&self) -> LinkKind {
        self.carrier.kind()
    }

    /// Trusts the peer as a relay, and lifts the limits on it.
    pub fn admit(self) -> (Sender<Down>, Receiver<Up>) {
        self.admit_as()
    }

    /// As [`admit`](Self::admit), for any kinds of message.
    pub fn admit_as<Out: Message, In: Message>(self) -> (Sender<Out>, Receiver<In>) {
        self.carrier.start(self.ordered, &self.traffic)
    }

    /// Turns the peer away. Its receiver reports `reason`.
    pub fn refuse(self, reason: &str) {
        tuning::close(self.carrier.connection(), reason);
    }
}

fn server_tls(leaf: Arc<dyn ResolvesServerCert>) -> Result<rustls::ServerConfig, LinkError> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    Ok(rustls::ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(LinkError::certificate)?
        .with_no_client_auth()
        .with_cert_resolver(leaf))
}

fn server_config(
    tls: &Arc<QuicServerConfig>,
    transport: TransportConfig,
    max_incoming: usize,
) -> ServerConfig {
    let mut config = ServerConfig::with_crypto(tls.clone());
    config
        .transport_config(Arc::new(transport))
        .max_incoming(max_incoming)
        .incoming_buffer_size(HELLO_LIMIT_BYTES.into());
    config
}

/// For port 0, finds a number that is free for both.
fn bind_both(
    address: SocketAddr,
    keys: &EndpointKeys,
    config: &ServerConfig,
) -> Result<(Endpoint, io::Result<TcpListener>), LinkError> {
    let mut tries_left = if address.port() == 0 { TRIES_FOR_A_FREE_PORT } else { 0 };
    loop {
        let tcp = tuning::tcp_listener(address);
        let address = tcp.as_ref().ok().and_then(|tcp| tcp.local_addr().ok()).unwrap_or(address);
        match tuning::endpoint(address, keys.endpoint_config(), Some(config.clone())) {
            Err(_) if tries_left > 0 => tries_left -= 1,
            endpoint => return Ok((endpoint?, tcp)),
        }
    }
}

/// Where greetings end, whichever port they came to.
struct Door<In> {
    greeted: mpsc::Sender<(In, PendingPeer)>,
    traffic: Traffic,
    next_warning: Mutex<Instant>,
}

struct Greeted<In> {
    hello: In,
    carrier: Carrier,
    ordered: (SendStream, RecvStream),
}

impl<In: Message> Door<In> {
    /// Each peer gets a task, so that a silent one delays nobody.
    fn greet(
        self: Arc<Self>,
        peer: SocketAddr,
        place: Option<OwnedSemaphorePermit>,
        greeting: impl Future<Output = Result<Greeted<In>, LinkError>> + Send + 'static,
    ) {
        tokio::spawn(async move {
            match greeting.await {
                Ok(Greeted { hello, carrier, ordered }) => {
                    let peer = PendingPeer { carrier, ordered, traffic: self.traffic.clone(), _place: place };
                    drop(self.greeted.send((hello, peer)).await);
                }
                Err(error @ LinkError::Version) => {
                    let (mut next_warning, now) = (self.next_warning.lock().await, Instant::now());
                    if now >= *next_warning {
                        *next_warning = now + VERSION_WARNING_PERIOD;
                        tracing::warn!(%peer, %error, "refused a relay, which serves from its cache meanwhile");
                    }
                }
                Err(error) => tracing::debug!(%peer, %error, "a link ended before its first message"),
            }
        });
    }
}

async fn greet_all_on_udp<In: Message>(endpoint: Endpoint, door: Arc<Door<In>>) {
    let places = Arc::new(Semaphore::new(MAX_PENDING_PEERS));
    while let Some(incoming) = endpoint.accept().await {
        let crowded = MAX_PENDING_PEERS - places.available_permits() >= PENDING_PEERS_WITHOUT_RETRY;
        if crowded && !incoming.remote_address_validated() {
            // An address that is not validated can always be asked to retry.
            let _ = incoming.retry();
            continue;
        }
        let Ok(place) = places.clone().try_acquire_owned() else {
            incoming.refuse();
            continue;
        };
        Arc::clone(&door).greet(incoming.remote_address(), Some(place), async {
            let (hello, connection, ordered) = await_hello(incoming, Instant::now() + HELLO_TIMEOUT).await?;
            Ok(Greeted { hello, carrier: Carrier::new(connection, None), ordered })
        });
    }
}

async fn greet_all_on_tcp<In: Message>(listener: TcpListener, tunnels: Tunnels, door: Arc<Door<In>>) {
    let (places, mut closing) = (Arc::new(Semaphore::new(MAX_PENDING_PEERS_ON_TCP)), tunnels.closing.clone());
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = closing.changed() => return,
        };
        match accepted {
            Ok((stream, peer)) => {
                if let Ok(place) = Arc::clone(&places).try_acquire_owned() {
                    tokio::spawn(tunnels.clone().sort(stream, peer, place, Arc::clone(&door)));
                }
            }
            Err(error) => {
                tracing::debug!(%error, "cannot accept a link on TCP");
                sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
            }
        }
    }
}

/// What it takes to make a tunnel of a TCP connection.
#[derive(Clone)]
struct Tunnels {
    tls: Arc<rustls::ServerConfig>,
    standbys: Arc<OnceLock<Standbys>>,
    config: ServerConfig,
    closing: Closing,
}

impl Tunnels {
    /// Tells a standby center from a relay, by the start of its handshake.
    async fn sort<In: Message>(
        self,
        stream: TcpStream,
        peer: SocketAddr,
        place: OwnedSemaphorePermit,
        door: Arc<Door<In>>,
    ) {
        let deadline = Instant::now() + HELLO_TIMEOUT;
        let start = async {
            tunnel::tune_socket(&stream)?;
            let start = timeout_at(deadline, LazyConfigAcceptor::new(Default::default(), stream)).await;
            start.map_err(|_| LinkError::TimedOut)?.map_err(|error| LinkError::Cut(error.to_string()))
        };
        match (start.await, self.standbys.get().cloned()) {
            (Ok(start), Some((tls, accepted))) if standby::is_asked_for(&start.client_hello()) => {
                match timeout_at(deadline, start.into_stream(tls)).await {
                    Ok(Ok(stream)) => drop(accepted.send((stream, peer)).await),
                    failed => tracing::debug!(%peer, ?failed, "refused a peer that is no center"),
                }
            }
            (start, _) => door.greet(peer, None, async move { self.greet(start?, deadline, place).await }),
        }
    }

    async fn greet<In: Message>(
        self,
        start: StartHandshake<TcpStream>,
        deadline: Instant,
        place: OwnedSemaphorePermit,
    ) -> Result<Greeted<In>, LinkError> {
        let stream =
            timeout_at(deadline, start.into_stream(self.tls)).await.map_err(|_| LinkError::TimedOut)?;
        let stream = stream.map_err(|error| LinkError::Cut(error.to_string()))?;
        let tunnel = Tunnel::open(stream.into(), Some((self.config, self.closing, place)))?;
        let greeting = tunnel.carry(async {
            // A tunnel has one connection. The endpoint holds one more attempt at most, and nobody takes it.
            let incoming = timeout_at(deadline, tunnel.endpoint().accept()).await;
            await_hello(incoming.map_err(|_| LinkError::TimedOut)?.ok_or(LinkError::ClosedHere)?, deadline)
                .await
        });
        let (hello, connection, ordered) = greeting.await?;
        Ok(Greeted { hello, carrier: Carrier::new(connection, Some(tunnel)), ordered })
    }
}

async fn await_hello<In: Message>(
    incoming: Incoming,
    deadline: Instant,
) -> Result<(In, Connection, (SendStream, RecvStream)), LinkError> {
    let connection = timeout_at(deadline, incoming).await.map_err(|_| LinkError::TimedOut)??;
    let late = |_| {
        tuning::close(&connection, &format!("no first message within {HELLO_TIMEOUT:?}"));
        LinkError::TimedOut
    };
    let mut ordered = timeout_at(deadline, connection.accept_bi()).await.map_err(late)??;
    let hello = timeout_at(deadline, frame::read(&mut ordered.1, HELLO_LIMIT_BYTES))
        .await
        .map_err(late)?
        .and_then(|first| match first {
            Some(Decoded::Known(hello)) => Ok(hello),
            _ => Err(LinkError::Malformed("the first message is missing or unknown".to_owned())),
        })
        .inspect_err(|error| tuning::close(&connection, &error.to_string()))?;
    Ok((hello, connection, ordered))
}
