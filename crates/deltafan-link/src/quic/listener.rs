//! The center's end: accepts relays, and holds them at arm's length until they are admitted.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use quinn::crypto::rustls::QuicServerConfig;
use quinn::{Connection, Endpoint, Incoming, RecvStream, SendStream};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, timeout, timeout_at};

use super::frame::{self, Message};
use super::identity::RenewingLeaf;
use super::receiver::Failure;
use super::tuning::{self, ALPN, RUNTIME};
use super::{Identity, LinkError, Receiver, Sender, Traffic};
use crate::{Down, Up, codec::Decoded};

/// A peer has this long for the handshake and its first message.
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
const HELLO_LIMIT_BYTES: u32 = 16 << 10;
const MAX_PENDING_PEERS: usize = 1024;
/// Past this many pending peers, a newcomer first proves that its source address is its own.
const PENDING_PEERS_WITHOUT_RETRY: usize = 64;
/// Only a ceiling: the relay's shorter timeout applies to both ends.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// Sent only when the relay's own keep-alives are late, so a lossy path gets tries from both ends.
const KEEP_ALIVE: Duration = Duration::from_millis(1000);
/// A relay of another link version tries again every second, and the log need not repeat each try.
const VERSION_WARNING_PERIOD: Duration = Duration::from_secs(10);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// Accepts links on one UDP port. Dropping it closes them all.
#[derive(Debug)]
pub struct Listener<In = Up> {
    endpoint: Endpoint,
    address: SocketAddr,
    pending_peers: Mutex<mpsc::Receiver<(In, PendingPeer)>>,
    traffic: Traffic,
}

impl<In: Message> Listener<In> {
    /// Starts listening. `[::]` takes IPv4 too.
    pub fn bind(address: SocketAddr, identity: &Identity) -> Result<Self, LinkError> {
        let endpoint = tuning::endpoint(address, identity.endpoint_config(), Some(server_config(identity)?))?;
        let address = endpoint.local_addr().map_err(|cause| LinkError::Bind { address, cause })?;
        let (greeted, pending_peers) = mpsc::channel(MAX_PENDING_PEERS);
        let traffic = Traffic::default();
        RUNTIME.spawn(greet_all(endpoint.clone(), greeted, traffic.clone()));
        Ok(Self { endpoint, address, pending_peers: Mutex::new(pending_peers), traffic })
    }

    /// The address that was bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The next peer that has sent its first message, or `None` once closed. Cancel-safe.
    pub async fn accept(&self) -> Option<(In, PendingPeer)> {
        self.pending_peers.lock().await.recv().await
    }

    /// The byte counters of this listener's links.
    pub fn traffic(&self) -> Traffic {
        self.traffic.clone()
    }

    /// Closes every link with `reason`, and waits briefly for the relays to hear it.
    pub async fn close(&self, reason: &str) {
        self.endpoint.close(0u32.into(), reason.as_bytes());
        let _ = timeout(CLOSE_TIMEOUT, self.endpoint.wait_idle()).await;
    }
}

impl<In> Drop for Listener<In> {
    fn drop(&mut self) {
        self.endpoint.close(0u32.into(), b"the center is stopping");
    }
}

/// A peer that has sent its first message and is not trusted yet. Nothing more is read from it.
#[derive(Debug)]
pub struct PendingPeer {
    connection: Connection,
    ordered: (SendStream, RecvStream),
    traffic: Traffic,
    _place: OwnedSemaphorePermit,
}

impl PendingPeer {
    /// Where the peer is.
    pub fn remote_address(&self) -> SocketAddr {
        self.connection.remote_address()
    }

    /// Trusts the peer as a relay, and lifts the limits on it.
    pub fn admit(self) -> (Sender<Down>, Receiver<Up>) {
        self.admit_as()
    }

    /// As [`admit`](Self::admit), for any kinds of message.
    pub fn admit_as<Out: Message, In: Message>(self) -> (Sender<Out>, Receiver<In>) {
        let Self { connection, ordered: (send, receive), traffic, .. } = self;
        tuning::trust(&connection);
        traffic.count(connection.clone());
        let failure = Failure::new(connection.clone());
        (
            Sender::start(connection.clone(), send, failure.clone()),
            Receiver::start(connection, receive, failure),
        )
    }

    /// Turns the peer away. Its receiver reports `reason`.
    pub fn refuse(self, reason: &str) {
        tuning::close(&self.connection, reason);
    }
}

fn server_config(identity: &Identity) -> Result<quinn::ServerConfig, LinkError> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut tls = rustls::ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(LinkError::certificate)?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(RenewingLeaf::new(identity, SystemTime::now())?));
    tls.alpn_protocols = vec![ALPN.to_vec()];
    let tls = QuicServerConfig::try_from(tls).map_err(LinkError::certificate)?;
    let mut config = quinn::ServerConfig::with_crypto(Arc::new(tls));
    config
        .transport_config(Arc::new(tuning::transport(IDLE_TIMEOUT, KEEP_ALIVE)))
        .max_incoming(MAX_PENDING_PEERS)
        .incoming_buffer_size(HELLO_LIMIT_BYTES.into());
    Ok(config)
}

/// Each peer gets a task, so that a silent one delays nobody.
async fn greet_all<In: Message>(
    endpoint: Endpoint,
    greeted: mpsc::Sender<(In, PendingPeer)>,
    traffic: Traffic,
) {
    let places = Arc::new(Semaphore::new(MAX_PENDING_PEERS));
    let next_warning = Arc::new(Mutex::new(Instant::now()));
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
        let (greeted, traffic, next_warning) = (greeted.clone(), traffic.clone(), Arc::clone(&next_warning));
        tokio::spawn(async move {
            let peer = incoming.remote_address();
            match greet(incoming, place, traffic).await {
                Ok(pending_peer) => drop(greeted.send(pending_peer).await),
                Err(error @ LinkError::Version) => {
                    let (mut next_warning, now) = (next_warning.lock().await, Instant::now());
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

async fn greet<In: Message>(
    incoming: Incoming,
    place: OwnedSemaphorePermit,
    traffic: Traffic,
) -> Result<(In, PendingPeer), LinkError> {
    let deadline = Instant::now() + HELLO_TIMEOUT;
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
    Ok((hello, PendingPeer { connection, ordered, traffic, _place: place }))
}
