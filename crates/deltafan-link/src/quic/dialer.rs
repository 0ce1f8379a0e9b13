//! The relay's end: dials a center, trusting only the CA from the join token.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::rustls::QuicClientConfig;
use quinn::{ClientConfig, Connection, EndpointConfig};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::identity::SERVER_NAME;
use super::receiver::Failure;
use super::tuning::{self, ALPN, RUNTIME};
use super::{LinkError, Message, Receiver, Sender, Traffic};
use crate::{Down, Up};

/// Short enough to fail over to another center within five seconds.
pub const DEFAULT_LINK_TIMEOUT: Duration = Duration::from_millis(2500);

/// QUIC repeats a lost keep-alive, so few are needed. By default they are further apart than the reports of
/// a large sweep, which therefore needs none.
const KEEP_ALIVES_PER_TIMEOUT: u32 = 3;
const SHORTEST_TIMEOUT: Duration = Duration::from_millis(100);
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ADDRESSES: usize = 16;

/// Makes links to the centers of one deployment.
#[derive(Debug, Clone)]
pub struct Dialer {
    config: ClientConfig,
    link_timeout: Duration,
    traffic: Traffic,
}

impl Dialer {
    /// `link_timeout` bounds a handshake, and is how long either end may be silent before the link ends.
    pub fn new(ca_der: &[u8], link_timeout: Duration) -> Result<Self, LinkError> {
        let link_timeout = link_timeout.max(SHORTEST_TIMEOUT);
        let mut roots = rustls::RootCertStore::empty();
        roots.add(ca_der.into()).map_err(LinkError::certificate)?;
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(LinkError::certificate)?
            .with_root_certificates(roots)
            .with_no_client_auth();
        tls.alpn_protocols = vec![ALPN.to_vec()];
        let tls = QuicClientConfig::try_from(tls).map_err(LinkError::certificate)?;
        let mut config = ClientConfig::new(Arc::new(tls));
        let mut transport = tuning::transport(link_timeout, link_timeout / KEEP_ALIVES_PER_TIMEOUT);
        transport.ack_frequency_config(Some(tuning::acknowledge_at_once()));
        config.transport_config(Arc::new(transport));
        Ok(Self { config, link_timeout, traffic: Traffic::default() })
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
        let no_answer = || LinkError::NoAnswer { address: address.to_owned(), waited: self.link_timeout };
        let addresses = resolve(address).await?;
        let handshake = async {
            let connection = self.connect_to_any(addresses).await?;
            let ordered = connection.open_bi().await?;
            Ok((connection, ordered))
        };
        let (connection, (send, receive)) = match timeout(self.link_timeout, handshake).await {
            Err(_) | Ok(Err(LinkError::TimedOut)) => return Err(no_answer()),
            Ok(outcome) => outcome?,
        };
        tuning::trust(&connection);
        self.traffic.count(connection.clone());
        let failure = Failure::new(connection.clone());
        Ok((
            Sender::start(connection.clone(), send, failure.clone()),
            Receiver::start(connection, receive, failure),
        ))
    }

    /// The byte counters of this dialer's links, shared with its clones.
    pub fn traffic(&self) -> Traffic {
        self.traffic.clone()
    }

    /// Tries all at once, since a dead address gives no sign over UDP.
    async fn connect_to_any(&self, addresses: Vec<SocketAddr>) -> Result<Connection, LinkError> {
        let mut attempts = JoinSet::new();
        for address in addresses {
            attempts.spawn_on(connect(self.config.clone(), address), RUNTIME.handle());
        }
        let mut failure = LinkError::TimedOut;
        while let Some(attempt) = attempts.join_next().await {
            match attempt.map_err(LinkError::transport)? {
                Ok(connection) => return Ok(connection),
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

async fn resolve(address: &str) -> Result<Vec<SocketAddr>, LinkError> {
    timeout(RESOLVE_TIMEOUT, tokio::net::lookup_host(address))
        .await
        .unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into()))
        .map(|found| found.take(MAX_ADDRESSES).collect())
        .map_err(|cause| LinkError::Resolve { address: address.to_owned(), cause })
}

/// A fresh socket each time, so that no stale NAT or balancer entry outlives the link that it served.
async fn connect(config: ClientConfig, address: SocketAddr) -> Result<Connection, LinkError> {
    let any = if address.is_ipv6() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
    let endpoint = tuning::endpoint(SocketAddr::new(any, 0), EndpointConfig::default(), None)?;
    Ok(endpoint.connect_with(config, address, SERVER_NAME).map_err(LinkError::transport)?.await?)
}
