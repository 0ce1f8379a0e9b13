//! The relay's end of a link. It dials a center or a parent on the better carrier, and trusts only the join token's CA.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use quinn::{Connection, ConnectionError};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::carrier::{Carrier, OrderedStream};
use super::choice::{QuicEnding, QuicHistory};
use super::connector::Connector;
use super::receiver::Failure;
use super::tuning::RUNTIME;
use super::{LinkChoice, LinkError, LinkKind, Message, Proxy, Receiver, Sender, Traffic};
use crate::messages::{Down, Up};

/// Short enough to fail over to another center within five seconds.
pub const DEFAULT_LINK_TIMEOUT: Duration = Duration::from_millis(2500);

const SHORTEST_TIMEOUT: Duration = Duration::from_millis(100);
/// Once TCP has shown that the peer is there, QUIC gets this long, which is time for two tries.
const QUIC_LAST_CHANCE: Duration = Duration::from_millis(750);

/// Makes links to the centers and parents of one deployment.
#[derive(Debug, Clone)]
pub struct Dialer {
    connector: Arc<Connector>,
    choice: LinkChoice,
    proxy: Proxy,
    /// One for each address that has been dialed.
    histories: Arc<Mutex<HashMap<String, QuicHistory>>>,
    traffic: Traffic,
}

impl Dialer {
    /// `link_timeout` bounds a handshake, and is how long either end may be silent before the link ends.
    pub fn new(ca_der: &[u8], link_timeout: Duration) -> Result<Self, LinkError> {
        Ok(Self {
            connector: Arc::new(Connector::new(ca_der, link_timeout.max(SHORTEST_TIMEOUT))?),
            choice: LinkChoice::default(),
            proxy: Proxy::default(),
            histories: Arc::default(),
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

    /// Connects to `HOST:PORT`, at whichever of its addresses replies first. The caller must soon send a small first
    /// message. If the peer refuses that, the receiver reports why. Cancel-safe.
    pub async fn dial(&self, address: &str) -> Result<(Sender<Up>, Receiver<Down>), LinkError> {
        self.dial_as(address).await
    }

    /// As [`dial`](Self::dial), for any kinds of message.
    pub async fn dial_as<Out: Message, In: Message>(
        &self,
        address: &str,
    ) -> Result<(Sender<Out>, Receiver<In>), LinkError> {
        // A socket belongs to the runtime on which it was opened, and links run on their own.
        let connecting = RUNTIME.spawn(self.clone().connect(address.to_owned()));
        let carrier = AbortOnDropHandle::new(connecting).await.map_err(LinkError::transport)??;
        let connection = carrier.connection().clone();
        let kind = carrier.kind();
        let opening = timeout(self.connector.link_timeout, connection.open_bi());
        let (send, receive) = opening.await.map_err(|_| LinkError::TimedOut)??;
        let (sender, receiver) = carrier.start(OrderedStream { send, receive }, &self.traffic);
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
            LinkChoice::Quic => self.connector.over_udp(&address).await,
            LinkChoice::Tcp => self.connector.over_tcp(&address, &self.proxy).await,
            LinkChoice::Auto => {
                let result = if self.history(&address).tries_tcp_first() {
                    self.tcp_first(&address).await
                } else {
                    self.quic_first(&address).await
                };
                if result.is_err() {
                    self.update_history(&address, QuicHistory::on_unreachable);
                }
                result
            }
        }
    }

    /// Tries QUIC, and after a head start TCP beside it.
    async fn quic_first(&self, address: &str) -> Result<Carrier, LinkError> {
        let mut udp = pin!(self.connector.over_udp(address));
        let mut tcp = pin!(async {
            sleep(self.history(address).head_start()).await;
            let on_tcp = self.connector.over_tcp(address, &self.proxy).await?;
            // The peer may have started between two of QUIC's tries, so UDP may not be blocked at all.
            match timeout(QUIC_LAST_CHANCE, self.connector.over_udp(address)).await {
                Ok(Ok(on_udp)) => Ok(on_udp),
                _ => Ok(on_tcp),
            }
        });
        tokio::select! {
            result = &mut udp => match result {
                // After these errors, TCP would reach the same peer and fail in the same way.
                Ok(_) | Err(LinkError::Untrusted(_) | LinkError::Version) => result,
                Err(udp_error) => tcp.await.map_err(|tcp_error| LinkError::neither(udp_error, tcp_error)),
            },
            result = &mut tcp => match result {
                Ok(_) => result,
                Err(tcp_error) => udp.await.map_err(|udp_error| LinkError::neither(udp_error, tcp_error)),
            },
        }
    }

    async fn tcp_first(&self, address: &str) -> Result<Carrier, LinkError> {
        match self.connector.over_tcp(address, &self.proxy).await {
            Ok(carrier) => Ok(carrier),
            Err(_) => {
                self.update_history(address, QuicHistory::on_unreachable);
                self.quic_first(address).await
            }
        }
    }

    /// Runs for as long as a link does. It notes how a link on QUIC ends, and ends one on TCP once QUIC would work.
    async fn watch(self, address: String, connection: Connection, kind: LinkKind, failure: Failure) {
        let began = Instant::now();
        tokio::select! {
            cause = connection.closed() => if kind == LinkKind::Quic {
                let ending = match cause {
                    ConnectionError::TimedOut => QuicEnding::WentSilent,
                    _ => QuicEnding::Closed,
                };
                self.update_history(&address, |history| history.on_quic_ended(began.elapsed(), ending));
            },
            () = self.until_udp_passes(&address), if kind == LinkKind::Tcp => {
                self.update_history(&address, QuicHistory::on_return);
                failure.end_link(LinkError::UdpIsBack);
            }
        }
    }

    async fn until_udp_passes(&self, address: &str) {
        for pause in self.history(address).udp_test_pauses() {
            // The jitter keeps the relays behind one firewall from all moving at once.
            sleep(pause.mul_f32(1.0 - fastrand::f32() / 4.0)).await;
            if self.connector.udp_passes(address).await {
                return;
            }
        }
    }

    fn history(&self, address: &str) -> QuicHistory {
        let histories = self.histories.lock().unwrap_or_else(PoisonError::into_inner);
        histories.get(address).copied().unwrap_or_default()
    }

    fn update_history(&self, address: &str, update: impl FnOnce(&mut QuicHistory)) {
        let mut histories = self.histories.lock().unwrap_or_else(PoisonError::into_inner);
        update(histories.entry(address.to_owned()).or_default());
    }
}
