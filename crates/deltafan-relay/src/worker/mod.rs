//! A worker is the thread of one shard, and owns the sockets of that shard's streams.
//!
//! An update costs each edge one `write` of bytes that were encoded once, and its ack costs one `read`. No
//! task, timer, queue or buffer belongs to a connection.
//!
//! [`Worker::run`] is the loop. Its steps are `impl Worker` blocks, because each needs the shard and the
//! sockets together: [`reading`], [`commands`], [`writing`], [`ticks`] and [`closing`]. The two kinds of
//! subscriber that have no socket here are served by [`pulls`] and [`gateway_edges`]. Every other module is a
//! type that knows nothing of the worker.

mod allowance;
mod backlogs;
mod closing;
mod commands;
mod counters;
mod drain;
mod gateway_edges;
mod inbox;
mod peers;
mod pulls;
mod reading;
mod socket;
mod stream;
mod ticks;
mod token_watch;
mod uplink;
mod writing;

use std::{
    collections::{HashMap, VecDeque},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use backlogs::Backlogs;
use closing::CloseDeadline;
use counters::Counters;
use drain::Drain;
pub(crate) use gateway_edges::view_of;
use inbox::CommandQueue;
pub(crate) use inbox::{Command, Handover, HttpFeedback, Inbox, Opening, Pull, Workers};
use mio::{Events, Poll, Token, Waker};
use peers::Peers;
use reading::Reads;
pub(crate) use socket::Socket;
use ticks::Ticks;
use token_watch::TokenWatch;
use tokio::{runtime::Handle, sync::mpsc};
use uplink::Uplink;
use writing::LastEncoding;

use crate::{
    config::limit,
    fanout::{Shard, ShardSettings, SubscriberId},
    replication::Interest,
    state::RelayState,
};

/// The poll token of the inbox. Every other token is the id of a subscriber.
const WAKEUP: Token = Token(usize::MAX);
const EVENTS_PER_TURN: usize = 1024;

/// A *turn* is one pass through the worker's loop. Each step does a bounded amount of work in a turn, so that
/// none keeps the others waiting.
struct Worker {
    number: u32,
    shard: Shard,
    /// The time at the start of the present batch of work.
    now: Instant,
    poll: Poll,
    commands: CommandQueue,
    uplink: Uplink,

    peers: Peers,
    /// The subscriber of each waiting pull, by the pull's ticket.
    pulls: HashMap<u64, SubscriberId>,
    /// The subscriber of each edge of a gateway, by the edge's number.
    gateway_edges: HashMap<u64, SubscriberId>,

    reads: Reads,
    last_encoding: Option<LastEncoding>,
    backlogs: Backlogs,
    ticks: Ticks,
    tokens: TokenWatch,
    /// The streams that have been told to close, with the earliest deadline first.
    closing: VecDeque<CloseDeadline>,
    drain: Option<Drain>,

    /// The streams' tracing spans. The map stays empty unless debug events are logged.
    spans: HashMap<SubscriberId, tracing::Span>,
    counters: Counters,
    state: Arc<RelayState>,
    runtime: Handle,
}

/// Starts the thread of shard `number`. Call it within a tokio runtime.
pub(crate) fn spawn(
    number: u32,
    state: Arc<RelayState>,
    interests: mpsc::Sender<(u32, Interest)>,
) -> io::Result<Inbox> {
    let poll = Poll::new()?;
    let commands = CommandQueue::new(Waker::new(poll.registry(), WAKEUP)?);
    let inbox = commands.inbox();
    let now = Instant::now();
    let limits = &state.config.limits;
    let worker = Worker {
        number,
        shard: Shard::new(ShardSettings {
            shard: number,
            region: state.config.region.clone(),
            max_subscriptions: limits.max_subscriptions,
            max_channels: limit(limits.max_channels, limits.max_channels_per_token),
            max_slots: limit(limits.max_slots, limits.max_slots_per_token),
        }),
        now,
        poll,
        commands,
        uplink: Uplink::new(number, interests),
        peers: Peers::default(),
        pulls: HashMap::new(),
        gateway_edges: HashMap::new(),
        reads: Reads::new(),
        last_encoding: None,
        backlogs: Backlogs::default(),
        ticks: Ticks::new(now),
        tokens: TokenWatch::default(),
        closing: VecDeque::new(),
        drain: None,
        spans: HashMap::new(),
        counters: Counters::new(&state.metrics),
        runtime: Handle::current(),
        state,
    };
    std::thread::Builder::new().name(format!("shard-{number}")).spawn(|| worker.run())?;
    Ok(inbox)
}

impl Worker {
    fn run(mut self) {
        let mut events = Events::with_capacity(EVENTS_PER_TURN);
        while !self.finish_drain() {
            let timeout = self.poll_timeout();
            if let Err(error) = self.poll.poll(&mut events, Some(timeout)) {
                assert_eq!(error.kind(), io::ErrorKind::Interrupted, "cannot wait for sockets: {error}");
            }
            self.now = Instant::now();
            for event in events.iter().filter(|event| event.token() != WAKEUP) {
                self.handle_socket_event(event);
            }
            self.read_deferred();
            self.take_commands();
            self.check_some_tokens();
            self.sweep();
            self.now = Instant::now();
            self.tick();
            self.shard.handle_timeout(self.now);
            self.send_up();
        }
    }

    /// How long the worker may sleep if no socket and no command wakes it.
    fn poll_timeout(&self) -> Duration {
        let has_work = self.shard.has_ready()
            || self.backlogs.has_scheduled()
            || self.reads.has_deferred()
            || !self.commands.is_empty()
            || self.tokens.has_unchecked();
        if has_work {
            return Duration::ZERO;
        }
        let next_tick = self.ticks.next_tick;
        let wake_at = self.shard.next_deadline().map_or(next_tick, |due| due.min(next_tick));
        wake_at.saturating_duration_since(self.now)
    }

    fn handle_socket_event(&mut self, event: &mio::event::Event) {
        let Token(id) = event.token();
        let Some(stream) = self.peers.stream(id) else { return };
        stream.hung_up |= event.is_read_closed() || event.is_error();
        let should_read = (event.is_readable() || stream.hung_up) && !stream.read_deferred;
        if event.is_writable() && stream.backlog.is_some() {
            self.schedule_flush(id);
        }
        if should_read {
            self.read(id);
        }
    }

    fn send_up(&mut self) {
        // The counters are flushed before the reports leave, so that whoever sees an ack at the center also
        // finds it in this relay's metrics.
        self.counters.flush();
        self.uplink.send_from(&mut self.shard);
    }
}
