//! Taking a new connection as far as its first message.
//!
//! The peer is not trusted yet, so the time, the memory and the number of such connections are all bounded.

use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use quinn::{Connection, Endpoint, Incoming, ServerConfig};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::server::TlsStream;
use tokio_rustls::{LazyConfigAcceptor, StartHandshake};

use super::carrier::{Carrier, OrderedStream};
use super::frame::{self, Message};
use super::tunnel::{self, Accepted, Closing, Tunnel};
use super::{LinkError, LinkKind, Receiver, Sender, Traffic, standby, tuning};
use crate::codec::Decoded;
use crate::messages::{Down, Up};

/// A peer has this long for the handshake and its first message.
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
pub(super) const HELLO_LIMIT_BYTES: u32 = 16 << 10;
pub(super) const MAX_PENDING_PEERS: usize = 1024;
/// Each peer on TCP takes a file descriptor. They have their own limit, so that a crowd on TCP leaves UDP open, and
/// the other way round.
pub(super) const MAX_PENDING_PEERS_ON_TCP: usize = 256;
/// Past this many pending peers, a newcomer first proves that its source address is its own.
const PENDING_PEERS_WITHOUT_RETRY: usize = 64;
/// A relay of another link version tries again every second, and the log need not repeat each try.
const VERSION_WARNING_PERIOD: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

/// A peer that has sent its first message and is not trusted yet. Nothing more is read from it.
#[derive(Debug)]
pub struct PendingPeer {
    carrier: Carrier,
    ordered: OrderedStream,
    traffic: Traffic,
    /// Counts the peer against the limit of pending peers. On TCP it is `None`, because the tunnel holds the permit.
    _permit: Option<OwnedSemaphorePermit>,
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

/// A standby center's connection, and the address that it comes from.
pub(super) type StandbyConnection = (TlsStream<TcpStream>, SocketAddr);

/// How standby centers are checked, and where their connections go.
#[derive(Clone, Debug)]
pub(super) struct Standbys {
    pub(super) tls: Arc<rustls::ServerConfig>,
    pub(super) accepted: mpsc::Sender<StandbyConnection>,
}

/// What it takes to accept a connection on the TCP port.
#[derive(Clone)]
pub(super) struct TcpSettings {
    /// For the TLS connection that is the tunnel.
    pub(super) around_tunnel: Arc<rustls::ServerConfig>,
    /// For the QUIC connection inside the tunnel.
    pub(super) in_tunnel: ServerConfig,
    /// Empty unless the listener takes standby centers.
    pub(super) standbys: Arc<OnceLock<Standbys>>,
    pub(super) closing: Closing,
}

/// Greets the peers of both ports, and hands each to the listener with its first message.
pub(super) struct Greeter<In> {
    greeted: mpsc::Sender<(In, PendingPeer)>,
    traffic: Traffic,
    next_version_warning: Mutex<Instant>,
}

/// A connection whose first message has been read.
struct Greeted<In> {
    hello: In,
    connection: Connection,
    ordered: OrderedStream,
    tunnel: Option<Tunnel>,
}

impl<In: Message> Greeter<In> {
    pub(super) fn new(greeted: mpsc::Sender<(In, PendingPeer)>, traffic: Traffic) -> Self {
        Self { greeted, traffic, next_version_warning: Mutex::new(Instant::now()) }
    }

    pub(super) async fn greet_all_on_udp(self: Arc<Self>, endpoint: Endpoint) {
        let permits = Arc::new(Semaphore::new(MAX_PENDING_PEERS));
        while let Some(incoming) = endpoint.accept().await {
            let is_crowded = MAX_PENDING_PEERS - permits.available_permits() >= PENDING_PEERS_WITHOUT_RETRY;
            if is_crowded && !incoming.remote_address_validated() {
                // This fails only for an address that is validated already.
                let _ = incoming.retry();
                continue;
            }
            let Ok(permit) = Arc::clone(&permits).try_acquire_owned() else {
                incoming.refuse();
                continue;
            };
            let peer = incoming.remote_address();
            let greeting = async { await_hello(incoming, Instant::now() + HELLO_TIMEOUT).await };
            Arc::clone(&self).spawn_greeting(peer, Some(permit), greeting);
        }
    }

    pub(super) async fn greet_all_on_tcp(self: Arc<Self>, listener: TcpListener, settings: TcpSettings) {
        let permits = Arc::new(Semaphore::new(MAX_PENDING_PEERS_ON_TCP));
        let mut closing = settings.closing.clone();
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                _ = closing.changed() => return,
            };
            match accepted {
                Ok((stream, peer)) => {
                    if let Ok(permit) = Arc::clone(&permits).try_acquire_owned() {
                        tokio::spawn(Arc::clone(&self).take_tcp(stream, peer, permit, settings.clone()));
                    }
                }
                Err(error) => {
                    tracing::debug!(%error, "cannot accept a link on TCP");
                    sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
                }
            }
        }
    }

    /// Tells a standby center from a relay by the start of its handshake, and passes each on.
    async fn take_tcp(
        self: Arc<Self>,
        stream: TcpStream,
        peer: SocketAddr,
        permit: OwnedSemaphorePermit,
        settings: TcpSettings,
    ) {
        let deadline = Instant::now() + HELLO_TIMEOUT;
        match (start_handshake(stream, deadline).await, settings.standbys.get().cloned()) {
            (Ok(start), Some(standbys)) if standby::is_asked_for(&start.client_hello()) => {
                match timeout_at(deadline, start.into_stream(standbys.tls)).await {
                    Ok(Ok(stream)) => drop(standbys.accepted.send((stream, peer)).await),
                    failed => tracing::debug!(%peer, ?failed, "refused a peer that is no center"),
                }
            }
            (start, _) => {
                let greeting = async move { await_hello_in_tunnel(start?, deadline, permit, settings).await };
                self.spawn_greeting(peer, None, greeting);
            }
        }
    }

    /// Each peer gets a task, so that a silent one delays nobody.
    fn spawn_greeting(
        self: Arc<Self>,
        peer: SocketAddr,
        permit: Option<OwnedSemaphorePermit>,
        greeting: impl Future<Output = Result<Greeted<In>, LinkError>> + Send + 'static,
    ) {
        tokio::spawn(async move {
            match greeting.await {
                Ok(Greeted { hello, connection, ordered, tunnel }) => {
                    let carrier = Carrier::new(connection, tunnel);
                    let peer =
                        PendingPeer { carrier, ordered, traffic: self.traffic.clone(), _permit: permit };
                    drop(self.greeted.send((hello, peer)).await);
                }
                Err(error @ LinkError::Version) => {
                    let mut next_warning = self.next_version_warning.lock().await;
                    let now = Instant::now();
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

/// Reads the first message of a TLS handshake.
async fn start_handshake(
    stream: TcpStream,
    deadline: Instant,
) -> Result<StartHandshake<TcpStream>, LinkError> {
    tunnel::tune_socket(&stream)?;
    let start = timeout_at(deadline, LazyConfigAcceptor::new(Default::default(), stream)).await;
    start.map_err(|_| LinkError::TimedOut)?.map_err(|error| LinkError::Cut(error.to_string()))
}

async fn await_hello_in_tunnel<In: Message>(
    start: StartHandshake<TcpStream>,
    deadline: Instant,
    permit: OwnedSemaphorePermit,
    settings: TcpSettings,
) -> Result<Greeted<In>, LinkError> {
    let handshake = timeout_at(deadline, start.into_stream(settings.around_tunnel));
    let stream = handshake.await.map_err(|_| LinkError::TimedOut)?;
    let stream = stream.map_err(|error| LinkError::Cut(error.to_string()))?;
    let accepted = Accepted { config: settings.in_tunnel, closing: settings.closing, permit };
    let tunnel = Tunnel::open(stream.into(), Some(accepted))?;
    let greeting = tunnel.carry(async {
        // A tunnel has one connection. The endpoint queues at most one more attempt, which nobody accepts.
        let incoming =
            timeout_at(deadline, tunnel.endpoint().accept()).await.map_err(|_| LinkError::TimedOut)?;
        await_hello(incoming.ok_or(LinkError::ClosedHere)?, deadline).await
    });
    let greeted = greeting.await?;
    Ok(Greeted { tunnel: Some(tunnel), ..greeted })
}

async fn await_hello<In: Message>(incoming: Incoming, deadline: Instant) -> Result<Greeted<In>, LinkError> {
    let connection = timeout_at(deadline, incoming).await.map_err(|_| LinkError::TimedOut)??;
    let close_as_late = |_| {
        tuning::close(&connection, &format!("no first message within {HELLO_TIMEOUT:?}"));
        LinkError::TimedOut
    };
    let (send, mut receive) = timeout_at(deadline, connection.accept_bi()).await.map_err(close_as_late)??;
    let first =
        timeout_at(deadline, frame::read(&mut receive, HELLO_LIMIT_BYTES)).await.map_err(close_as_late)?;
    let error = match first {
        Ok(Some(Decoded::Known(hello))) => {
            return Ok(Greeted { hello, connection, ordered: OrderedStream { send, receive }, tunnel: None });
        }
        Ok(_) => LinkError::Malformed("the first message is missing or unknown".to_owned()),
        Err(error) => error,
    };
    tuning::close(&connection, &error.to_string());
    Err(error)
}
