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

use super::{Client, Frontend, connection, gateway};
use crate::{
    connections::{Connections, Permit},
    flag::Flag,
};

/// This many connections may be accepted at once, before the rate applies.
const BURST: u32 = 256;
/// The accept loop yields after this many, so that handshakes finish and few of their buffers exist at once.
const ACCEPTS_PER_YIELD: u32 = 16;
/// How long a new connection waits for an evicted one to give up its room.
const EVICTION_PATIENCE: Duration = Duration::from_millis(50);
/// A connection gets this long to show a token before it can be pushed out.
const EVICTION_GRACE: Duration = Duration::from_millis(500);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// A connection that had shown no token when it was last looked at.
struct Newcomer {
    accepted_at: Instant,
    /// The connection's task holds the flag, so the flag is gone once the task has ended.
    trusted: Weak<Flag>,
    task: AbortHandle,
}

impl Newcomer {
    fn can_be_evicted(&self) -> bool {
        self.trusted.upgrade().is_some_and(|trusted| !trusted.get())
    }
}

/// Connections that have not shown a good token, oldest first. When the relay is full they are evicted, so
/// that clients without a token cannot keep edges out.
#[derive(Default)]
struct Unauthenticated(VecDeque<Newcomer>);

impl Unauthenticated {
    fn add(&mut self, trusted: Weak<Flag>, task: AbortHandle) {
        // An entry keeps its task's memory, so finished ones must not pile up.
        while self.0.pop_front_if(|oldest| !oldest.can_be_evicted()).is_some() {}
        // The whole queue is searched only when it is full, and it then gets room to double. That keeps the
        // average cost of an entry constant.
        if self.0.len() == self.0.capacity() {
            self.0.retain(Newcomer::can_be_evicted);
            self.0.reserve(self.0.len());
        }
        self.0.push_back(Newcomer { accepted_at: Instant::now(), trusted, task });
    }

    /// Finds room for a new connection. If the relay is full, it ends the oldest connection that has shown no
    /// token. That one first gets its time to show one, and any room that comes free meanwhile is taken instead.
    async fn make_room(&mut self, connections: &Arc<Connections>) -> Option<Permit> {
        loop {
            if let Some(permit) = connections.try_admit() {
                return Some(permit);
            }
            let oldest = self.0.front()?;
            if oldest.can_be_evicted()
                && let Ok(permit) = timeout_at(oldest.accepted_at + EVICTION_GRACE, connections.admit()).await
            {
                return permit;
            }
            let oldest = self.0.pop_front()?;
            if oldest.can_be_evicted() {
                oldest.task.abort();
                return timeout(EVICTION_PATIENCE, connections.admit()).await.ok().flatten();
            }
        }
    }
}

/// Connections that found the relay full, oldest first. Each still gets a response, so that a health check
/// learns that the relay is alive and a browser comes back. The newest push the oldest out, so idle
/// connections cannot block a health check.
struct Overflow {
    tasks: VecDeque<AbortHandle>,
    limit: usize,
    warned_at: Option<Instant>,
}

impl Overflow {
    fn add(&mut self, task: AbortHandle) {
        self.tasks.retain(|task| !task.is_finished());
        self.tasks.push_back(task);
        if self.tasks.len() > self.limit
            && let Some(oldest) = self.tasks.pop_front()
        {
            oldest.abort();
        }
    }

    /// Logs that the relay is full, unless that was logged a short while ago.
    fn warn(&mut self, connections: &Connections, now: Instant) {
        if self.warned_at.is_none_or(|at| now - at > WARNING_INTERVAL) {
            self.warned_at = Some(now);
            tracing::warn!(
                max_connections = connections.max_connections(),
                "refusing connections; raise the open-file limit or add relays"
            );
        }
    }
}

/// Holds the accepting of connections to a steady rate, after a first burst.
struct AcceptRate {
    /// The time that one connection takes of the rate.
    spacing: Duration,
    /// When the connections so far would all have been accepted, had each waited for its spacing.
    used_until: Instant,
}

impl AcceptRate {
    /// Counts one connection. If the burst is used up, sleeps until half of it is free again.
    async fn count_one(&mut self, now: Instant) {
        self.used_until = self.used_until.max(now) + self.spacing;
        if self.used_until > now + self.spacing * BURST {
            sleep_until(self.used_until - self.spacing * (BURST / 2)).await;
        }
    }
}

/// A listener, and what its connections speak.
pub(crate) struct Entrance {
    pub(crate) listener: Listener,
    pub(crate) tls: Option<TlsAcceptor>,
    /// This is `None` for the edge protocol.
    pub(crate) gateway: Option<GatewayPort>,
}

/// The gateway that serves a listener's connections.
#[derive(Clone)]
pub(crate) struct GatewayPort {
    pub(crate) gateways: Arc<Gateways>,
    pub(crate) protocol: Protocol,
}

struct Accepted<'a> {
    entrance: &'a Entrance,
    tcp: TcpStream,
    peer: SocketAddr,
}

/// Serves the listeners, which share every limit, until this future is dropped.
pub(crate) async fn accept_connections(
    entrances: Vec<Entrance>,
    frontend: Arc<Frontend>,
    connections: Arc<Connections>,
    max_overflow: usize,
) {
    let mut overflow = Overflow { tasks: VecDeque::new(), limit: max_overflow, warned_at: None };
    let spacing = Duration::from_secs(1) / frontend.state.config.limits.max_accept_rate.get();
    let mut rate = AcceptRate { spacing, used_until: Instant::now() };
    let mut unauthenticated = Unauthenticated::default();
    let mut incoming = stream::select_all(entrances.iter().map(accepted_at));
    loop {
        for _ in 0..ACCEPTS_PER_YIELD {
            let Some(accepted) = incoming.next().await else { return };
            #[cfg(target_os = "linux")]
            connection::tune(&accepted.tcp, &frontend);
            let permit = unauthenticated.make_room(&connections).await;
            let now = Instant::now();
            let is_admitted = permit.is_some();
            let client = Client {
                permit: permit.unwrap_or_else(|| connections.overflow()).into(),
                trusted: Arc::new(Flag::default()),
                stopped_sending: Default::default(),
            };
            let trusted = Arc::downgrade(&client.trusted);
            let task = spawn_connection(accepted, client, &frontend);
            if is_admitted {
                unauthenticated.add(trusted, task);
            } else {
                overflow.warn(&connections, now);
                overflow.add(task);
            }
            rate.count_one(now).await;
        }
        tokio::task::yield_now().await;
    }
}

fn spawn_connection(accepted: Accepted, client: Client, frontend: &Arc<Frontend>) -> AbortHandle {
    let Accepted { entrance, tcp, peer } = accepted;
    let span = tracing::debug_span!("connection", %peer, edge = Empty, token = Empty);
    let tls = entrance.tls.clone();
    let task = match entrance.gateway.clone() {
        None => tokio::spawn(connection::serve(tcp, tls, Arc::clone(frontend), client).instrument(span)),
        Some(port) => tokio::spawn(gateway::serve(tcp, peer.ip(), tls, port, client).instrument(span)),
    };
    task.abort_handle()
}

fn accepted_at(entrance: &Entrance) -> BoxStream<'_, Accepted<'_>> {
    let accept = move |()| async move {
        let (tcp, peer) = entrance.listener.accept().await;
        Some((Accepted { entrance, tcp, peer }, ()))
    };
    stream::unfold((), accept).boxed()
}
