//! Accepting connections, at a bounded rate and up to a bounded number.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use deltafan_gateway::{Gateways, Protocol};
use deltafan_server::Listener;
use futures_util::{StreamExt, stream, stream::BoxStream};
use tokio::{
    net::TcpStream,
    task::AbortHandle,
    time::{Instant, sleep_until, timeout, timeout_at},
};
use tokio_rustls::TlsAcceptor;
use tracing::{Instrument, field::Empty};

use super::{Client, Front, connection, gateway};
use crate::{
    connections::{Connections, Permit},
    flag::Flag,
};

/// How many connections' worth of the rate may be used at once.
const BURST: u32 = 256;
/// The accept loop yields after this many, so that handshakes finish and few of their buffers exist at once.
const ACCEPTS_PER_YIELD: u32 = 16;
const EVICTION_PATIENCE: Duration = Duration::from_millis(50);
/// A connection gets this long to show a token before it can be pushed out.
const EVICTION_GRACE: Duration = Duration::from_millis(500);

/// Connections that have not shown a good token, oldest first. When the relay is full they are evicted, so
/// that clients without a token cannot keep edges out.
#[derive(Default)]
struct Unauthenticated(VecDeque<(Instant, Weak<Flag>, AbortHandle)>);

impl Unauthenticated {
    fn is_waiting(trusted: &Weak<Flag>) -> bool {
        trusted.upgrade().is_some_and(|trusted| !trusted.get())
    }

    fn add(&mut self, trusted: Weak<Flag>, task: AbortHandle) {
        // An entry keeps its task's memory, so finished ones must not pile up.
        while self.0.pop_front_if(|(_, trusted, _)| !Self::is_waiting(trusted)).is_some() {}
        if self.0.len() == self.0.capacity() {
            self.0.retain(|(_, trusted, _)| Self::is_waiting(trusted));
            self.0.reserve(self.0.len());
        }
        self.0.push_back((Instant::now(), trusted, task));
    }

    /// Finds room for a new connection. If the relay is full, it ends the oldest connection that has shown no
    /// token. That one first gets its time to show one, and any room that comes free meanwhile is taken instead.
    async fn make_room(&mut self, connections: &Arc<Connections>) -> Option<Permit> {
        loop {
            if let Some(permit) = connections.try_admit() {
                return Some(permit);
            }
            let (accepted_at, trusted, _) = self.0.front()?;
            if Self::is_waiting(trusted)
                && let Ok(permit) = timeout_at(*accepted_at + EVICTION_GRACE, connections.admit()).await
            {
                return permit;
            }
            let (_, trusted, task) = self.0.pop_front()?;
            if Self::is_waiting(&trusted) {
                task.abort();
                return timeout(EVICTION_PATIENCE, connections.admit()).await.ok().flatten();
            }
        }
    }
}

/// Connections that found the relay full, oldest first. Each is still answered, so that a probe learns that the
/// relay lives and a browser comes back. The newest push the oldest out, so idle ones cannot block a probe.
struct Overflow {
    tasks: VecDeque<AbortHandle>,
    limit: usize,
}

impl Overflow {
    fn add(&mut self, task: AbortHandle) {
        self.tasks.retain(|task| !task.is_finished());
        self.tasks.push_back(task);
        if self.tasks.len() > self.limit {
            self.tasks.pop_front().inspect(|oldest| oldest.abort());
        }
    }
}

/// A listener, and what its connections speak.
pub(crate) struct Entrance {
    pub(crate) listener: Listener,
    pub(crate) tls: Option<TlsAcceptor>,
    /// `None` for the edge protocol.
    pub(crate) gateway: Option<(Arc<Gateways>, Protocol)>,
}

/// Serves the listeners, which share every limit, until this future is dropped.
pub(crate) async fn accept_connections(
    entrances: Vec<Entrance>,
    front: Arc<Front>,
    connections: Arc<Connections>,
    max_overflow: usize,
) {
    let mut overflow = Overflow { tasks: VecDeque::new(), limit: max_overflow };
    let spacing = Duration::from_secs(1) / front.state.config.limits.max_accept_rate.get();
    let (mut unauthenticated, mut booked_until, mut warned_at) =
        (Unauthenticated::default(), Instant::now(), None);
    let mut accepted = stream::select_all(entrances.iter().map(accepted_at));
    loop {
        for _ in 0..ACCEPTS_PER_YIELD {
            let Some((Entrance { tls, gateway, .. }, tcp, peer)) = accepted.next().await else { return };
            #[cfg(target_os = "linux")]
            connection::tune(&tcp, &front);
            let permit = unauthenticated.make_room(&connections).await;
            let now = Instant::now();
            let (is_admitted, trusted) = (permit.is_some(), Arc::new(Flag::default()));
            let watch = Arc::downgrade(&trusted);
            let span = tracing::debug_span!("connection", %peer, edge = Empty, token = Empty);
            let client = Client {
                permit: permit.unwrap_or_else(|| connections.overflow()).into(),
                trusted,
                stopped_sending: Default::default(),
            };
            let task = match gateway.clone() {
                None => tokio::spawn(
                    connection::serve(tcp, tls.clone(), Arc::clone(&front), client).instrument(span),
                ),
                Some(gateway) => tokio::spawn(
                    gateway::serve((tcp, peer.ip()), tls.clone(), gateway, client).instrument(span),
                ),
            };
            if is_admitted {
                unauthenticated.add(watch, task.abort_handle());
            } else {
                if warned_at.is_none_or(|at| now - at > Duration::from_secs(60)) {
                    warned_at = Some(now);
                    tracing::warn!(
                        max_connections = connections.max_connections(),
                        "refusing connections; raise the open-file limit or add relays"
                    );
                }
                overflow.add(task.abort_handle());
            }
            booked_until = booked_until.max(now) + spacing;
            if booked_until > now + spacing * BURST {
                sleep_until(booked_until - spacing * (BURST / 2)).await;
            }
        }
        tokio::task::yield_now().await;
    }
}

fn accepted_at(entrance: &Entrance) -> BoxStream<'_, (&Entrance, TcpStream, SocketAddr)> {
    let accept = move |()| async move {
        let (tcp, peer) = entrance.listener.accept().await;
        Some(((entrance, tcp, peer), ()))
    };
    stream::unfold((), accept).boxed()
}
