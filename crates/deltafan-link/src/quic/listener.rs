//! The accepting end of a link, at the center or a parent: its ports, its TLS and its closing.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use quinn::crypto::rustls::QuicServerConfig;
use quinn::{Endpoint, ServerConfig, TransportConfig};
use rustls::server::ResolvesServerCert;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, mpsc, watch};
use tokio::time::timeout;

use super::frame::Message;
use super::greeting::{
    Greeter, HELLO_LIMIT_BYTES, MAX_PENDING_PEERS, MAX_PENDING_PEERS_ON_TCP, PendingPeer, StandbyConnection,
    Standbys, TcpSettings,
};
use super::identity::{EndpointKeys, RenewingLeaf};
use super::tuning::{self, ALPN, RUNTIME};
use super::tunnel::{self, PACKET_BYTES};
use super::{Identity, LinkError, ParentIdentity, Traffic, standby};
use crate::messages::Up;

/// This is only a ceiling, because the relay's shorter timeout applies to both ends.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// This end sends a keep-alive only when the relay's own are late, so that a lossy path gets tries from both ends.
const KEEP_ALIVE: Duration = Duration::from_millis(1000);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const TRIES_FOR_A_FREE_PORT: usize = 32;
const CONNECTIONS_PER_TUNNEL: usize = 1;

/// Accepts links on one port, over UDP and TCP. Dropping it closes them all.
#[derive(Debug)]
pub struct Listener<In = Up> {
    endpoint: Endpoint,
    address: SocketAddr,
    /// Setting a reason here closes every tunnel.
    closing: watch::Sender<Option<String>>,
    pending_peers: Mutex<mpsc::Receiver<(In, PendingPeer)>>,
    standbys: Arc<OnceLock<Standbys>>,
    traffic: Traffic,
}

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

    /// As [`Self::bind`], for a relay that takes children.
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
        let traffic = Traffic::default();
        let closing = watch::Sender::new(None);
        let greeter = Arc::new(Greeter::new(greeted, traffic.clone()));
        RUNTIME.spawn(Arc::clone(&greeter).greet_all_on_udp(endpoint.clone()));
        let standbys = Arc::default();
        match tcp {
            Ok(tcp) => {
                let settings = TcpSettings {
                    around_tunnel: Arc::new(around_tunnel),
                    in_tunnel: server_config(
                        &tls,
                        tunnel::tune_transport(transport()),
                        CONNECTIONS_PER_TUNNEL,
                    ),
                    standbys: Arc::clone(&standbys),
                    closing: closing.subscribe(),
                };
                RUNTIME.spawn(greeter.greet_all_on_tcp(tcp, settings));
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
    ) -> Result<mpsc::Receiver<StandbyConnection>, LinkError> {
        let (accepted, connections) = mpsc::channel(MAX_PENDING_PEERS_ON_TCP);
        _ = self.standbys.set(Standbys { tls: Arc::new(standby::server_tls(identity)?), accepted });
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
        let all_closed = async { tokio::join!(self.endpoint.wait_idle(), self.closing.closed()) };
        let _ = timeout(CLOSE_TIMEOUT, all_closed).await;
    }
}

impl<In> Drop for Listener<In> {
    fn drop(&mut self) {
        let reason = "the center is stopping";
        self.endpoint.close(0u32.into(), reason.as_bytes());
        self.closing.send_replace(Some(reason.to_owned()));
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

/// Binds the address for UDP and for TCP. For port 0, it looks for a number that is free for both.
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
