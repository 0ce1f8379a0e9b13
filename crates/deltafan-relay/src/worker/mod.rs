//! One thread per shard, which owns its streams' sockets.
//!
//! An update costs each edge one `write` of bytes that were encoded once, and its ack one `read`.
//! No task, timer, queue or buffer belongs to a connection.

mod allowance;
mod closing;
mod commands;
mod gateway_edges;
mod inbox;
mod reading;
mod socket;
mod stream;
mod ticks;
mod tokens;
mod writing;

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use deltafan_link::{Up, quic::Sender};
pub(crate) use gateway_edges::view_of;
use inbox::Wakeup;
pub(crate) use inbox::{Command, Handover, Inbox, Opening, Pull, Workers};
use mio::{Events, Poll, Token, Waker};
use prometheus::local::LocalIntCounter;
pub(crate) use socket::Socket;
use stream::Stream;
use tokio::{runtime::Handle, sync::mpsc};

use crate::{
    config::limit,
    fanout::{Delivery, Shard, ShardSettings, SubscriberId},
    replication::Interest,
    state::RelayState,
    wire::Encoding,
};

const WAKEUP: Token = Token(usize::MAX);
const INBOX_COMMANDS: usize = 4096;
const EVENTS_PER_TURN: usize = 1024;
const READ_BUFFER_BYTES: usize = 16 << 10;

/// What stands behind one of the shard's subscribers.
#[derive(Default)]
enum Peer {
    #[default]
    Vacant,
    Stream(Stream),
    Pull(mpsc::Sender<Delivery>),
    Gateway(Arc<deltafan_gateway::Edge>),
}

/// By subscriber id, which is also the socket's token.
#[derive(Default)]
struct Peers(Vec<Peer>);

impl Peers {
    fn stream(&mut self, id: SubscriberId) -> Option<&mut Stream> {
        match self.0.get_mut(id)? {
            Peer::Stream(stream) => Some(stream),
            Peer::Vacant | Peer::Pull(_) | Peer::Gateway(_) => None,
        }
    }

    fn replace(&mut self, id: SubscriberId, peer: Peer) -> Peer {
        if id >= self.0.len() {
            self.0.resize_with(id + 1, Peer::default);
        }
        std::mem::replace(&mut self.0[id], peer)
    }
}

/// Counted here and added to the shared metrics once a turn, so that threads do not contend.
struct Counts {
    updates_sent: LocalIntCounter,
    sent_bytes: LocalIntCounter,
    acks: LocalIntCounter,
    nacks: LocalIntCounter,
}

struct Worker {
    number: u32,
    shard: Shard,
    peers: Peers,
    /// The time at the start of the present batch of work.
    now: Instant,

    poll: Poll,
    commands: mpsc::Receiver<Command>,
    inbox: Inbox,
    link: Option<Sender<Up>>,
    interests: mpsc::Sender<(u32, Interest)>,
    pulls: HashMap<u64, SubscriberId>,
    gateway_edges: HashMap<u64, SubscriberId>,

    read_buffer: Vec<u8>,
    last_message: Option<reading::Parsed>,
    /// Streams that had more to read than one turn takes.
    unread: Vec<SubscriberId>,
    /// Streams past their allowance, to be read at the next tick.
    throttled: Vec<SubscriberId>,

    last_encoding: Option<writing::LastEncoding>,
    /// Streams in the middle of a large update. They wait behind those with small ones.
    bulk: VecDeque<SubscriberId>,
    unencoded: Vec<(Arc<Encoding>, BTreeSet<SubscriberId>)>,
    /// Streams with a backlog.
    backlogged: BTreeSet<SubscriberId>,

    ticks: ticks::Ticks,
    tokens: tokens::TokenWatch,
    /// Streams that have been told to close, each with the time at which it is removed anyway.
    closing: VecDeque<(Instant, SubscriberId)>,
    drain: Option<closing::Drain>,
    /// The streams' tracing spans. It stays empty unless debug events are logged.
    spans: HashMap<SubscriberId, tracing::Span>,
    counts: Counts,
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
    let wakeup =
        Arc::new(Wakeup { waker: Waker::new(poll.registry(), WAKEUP)?, is_pending: Default::default() });
    let (sender, commands) = mpsc::channel(INBOX_COMMANDS);
    let inbox = Inbox { commands: sender, wakeup };
    let (now, limits, metrics) = (Instant::now(), &state.config.limits, &state.metrics);
    let worker = Worker {
        number,
        shard: Shard::new(ShardSettings {
            shard: number,
            region: state.config.region.clone(),
            max_subscriptions: limits.max_subscriptions,
            max_channels: limit(limits.max_channels, limits.max_channels_per_token),
            max_slots: limit(limits.max_slots, limits.max_slots_per_token),
        }),
        peers: Peers::default(),
        now,
        poll,
        commands,
        inbox: inbox.clone(),
        link: None,
        interests,
        pulls: HashMap::new(),
        gateway_edges: HashMap::new(),
        read_buffer: vec![0; READ_BUFFER_BYTES],
        last_message: None,
        unread: Vec::new(),
        throttled: Vec::new(),
        last_encoding: None,
        bulk: VecDeque::new(),
        unencoded: Vec::new(),
        backlogged: BTreeSet::new(),
        ticks: ticks::Ticks::new(now),
        tokens: tokens::TokenWatch::default(),
        closing: VecDeque::new(),
        drain: None,
        spans: HashMap::new(),
        counts: Counts {
            updates_sent: metrics.updates_sent.local(),
            sent_bytes: metrics.sent_bytes.local(),
            acks: metrics.acks.local(),
            nacks: metrics.nacks.local(),
        },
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
            let patience = self.patience();
            if let Err(error) = self.poll.poll(&mut events, Some(patience)) {
                assert_eq!(error.kind(), io::ErrorKind::Interrupted, "cannot wait for sockets: {error}");
            }
            self.now = Instant::now();
            for event in events.iter().filter(|event| event.token() != WAKEUP) {
                self.handle_event(event);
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

    fn patience(&self) -> Duration {
        if self.shard.has_ready()
            || !self.bulk.is_empty()
            || !self.unread.is_empty()
            || !self.commands.is_empty()
            || self.tokens.has_unchecked()
        {
            return Duration::ZERO;
        }
        let next_tick = self.ticks.next_tick;
        self.shard
            .next_deadline()
            .map_or(next_tick, |due| due.min(next_tick))
            .saturating_duration_since(self.now)
    }

    fn handle_event(&mut self, event: &mio::event::Event) {
        let id = event.token().0;
        let Some(stream) = self.peers.stream(id) else { return };
        stream.hung_up |= event.is_read_closed() || event.is_error();
        let (read, write) =
            ((event.is_readable() || stream.hung_up) && !stream.read_deferred, event.is_writable());
        if write && stream.backlog.is_some() {
            self.schedule_flush(id);
        }
        if read {
            self.read(id);
        }
    }

    fn send_up(&mut self) {
        // The counters are flushed before the reports leave, so that whoever sees an ack at the center finds it counted here.
        let Counts { updates_sent, sent_bytes, acks, nacks } = &self.counts;
        [updates_sent, sent_bytes, acks, nacks].into_iter().for_each(LocalIntCounter::flush);
        while let Some(message) = self.shard.poll_up() {
            if let Some(link) = self.link.take_if(|link| link.try_send(message).is_err()) {
                // A report is lost, so a new link is needed, on which every slot is announced again.
                link.close("the center is not reading this relay's reports");
            }
        }
        while let Ok(room) = self.interests.try_reserve()
            && let Some(interest) = self.shard.poll_interest()
        {
            room.send((self.number, interest));
        }
    }
}
