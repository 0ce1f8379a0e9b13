//! Heartbeats, timeouts, tokens that lapse, and every other way in which a stream ends.

use std::{
    collections::VecDeque,
    time::{Duration, Instant, SystemTime},
};

use deltafan_core::protocol::{ToEdge, code};
use deltafan_server::token::{TokenError, unix_seconds};
use prometheus::IntGauge;
use tokio::sync::oneshot;

use super::{Peer, Worker, heap, stream::Phase};
use crate::{
    fanout::SubscriberId,
    wire::{
        Framing, sse,
        websocket::{self, Close},
    },
};

const TICK: Duration = Duration::from_millis(250);
const MISSED_HEARTBEATS: u32 = 4;
/// How long a closing stream has to take its last bytes and close in turn.
const CLOSE_PATIENCE: Duration = Duration::from_millis(750);
/// A drain goes no slower than this, so that a relay with few edges stops at once.
const FEWEST_DRAINED_PER_TICK: usize = 250;
const BACKLOGS_WORTH_RELEASING: usize = 32;
const SUPERSEDED_BACKOFF: Duration = Duration::from_secs(30);
const USUAL_BACKOFF: Duration = Duration::from_secs(1);

/// Why the relay closes a stream in good order.
#[derive(Clone, Copy, Debug)]
pub(super) enum Ending {
    ByEdge,
    Malformed,
    TooLarge,
    Token(TokenError),
    Superseded,
    Refused,
    Draining,
}

pub(super) struct Upkeep {
    pub(super) next_tick: Instant,
    ticks: usize,
    /// No open stream's token expires before this, in Unix seconds.
    earliest_expiry: u64,
    closing: VecDeque<(Instant, SubscriberId)>,
    /// Since memory was last released.
    most_backlogs: usize,
    drain: Option<Drain>,
}

struct Drain {
    open: Vec<SubscriberId>,
    per_tick: usize,
    deadline: Instant,
    done: oneshot::Sender<()>,
}

impl Upkeep {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            next_tick: now + TICK,
            ticks: 0,
            earliest_expiry: u64::MAX,
            closing: VecDeque::new(),
            most_backlogs: 0,
            drain: None,
        }
    }

    pub(super) fn is_draining(&self) -> bool {
        self.drain.is_some()
    }
}

impl Worker {
    pub(super) fn tick(&mut self) {
        if self.now < self.upkeep.next_tick {
            return;
        }
        self.upkeep.next_tick = self.now + TICK;
        self.upkeep.ticks += 1;
        self.unread.append(&mut self.throttled);
        self.beat();
        self.remove_stalled();
        self.release_backlog_memory();
        if unix_seconds(SystemTime::now()) >= self.upkeep.earliest_expiry {
            self.check_tokens();
        }
        if let Some(drain) = &mut self.upkeep.drain {
            let batch = drain.open.split_off(drain.open.len().saturating_sub(drain.per_tick));
            batch.into_iter().for_each(|id| self.close(id, Ending::Draining));
        }
    }

    /// Visits a slice of the streams, so that each has its turn once per heartbeat.
    fn beat(&mut self) {
        let heartbeat = self.shared.config.heartbeat;
        let slices = (heartbeat.div_duration_f32(TICK) as usize).max(1);
        for id in (self.upkeep.ticks % slices..self.peers.0.len()).step_by(slices) {
            let Some(stream) = self.peers.stream(id).filter(|stream| stream.backlog.is_none()) else {
                continue;
            };
            let answers_pings = stream.framing == Framing::WebSocket;
            let silent_for = if answers_pings { self.now - stream.heard_at } else { Duration::ZERO };
            if silent_for > heartbeat.max(TICK) * MISSED_HEARTBEATS {
                self.remove(id, "silent");
            } else if silent_for.max(self.now - stream.wrote_at) >= heartbeat / 3 {
                self.send(id, |stream, now| stream.send_if_room(&stream.framing.heartbeat(), now));
            }
        }
    }

    fn remove_stalled(&mut self) {
        let (now, patience) = (self.now, self.shared.config.stall_timeout);
        let mut stalled_since = |id: &SubscriberId| self.peers.stream(*id)?.stalled_since();
        let stalled =
            self.backlogged.iter().filter(|id| stalled_since(id).is_some_and(|at| now - at > patience));
        stalled.copied().collect::<Vec<_>>().into_iter().for_each(|id| self.remove(id, "stalled"));

        while let Some((_, id)) = self.upkeep.closing.pop_front_if(|(at, _)| *at <= now) {
            // By now the id may stand for another stream.
            if let Some(Phase::Closing { reason, .. }) = self.peers.stream(id).map(|stream| stream.phase) {
                self.remove(id, reason);
            }
        }
    }

    /// Once most of a crowd of backlogs has gone.
    fn release_backlog_memory(&mut self) {
        let (backlogs, peak) = (self.backlogged.len(), &mut self.upkeep.most_backlogs);
        *peak = backlogs.max(*peak);
        if *peak >= BACKLOGS_WORTH_RELEASING && backlogs <= *peak / 16 {
            *peak = backlogs;
            heap::release_free_pages();
        }
    }

    pub(super) fn check_tokens(&mut self) {
        self.upkeep.earliest_expiry = u64::MAX;
        let now = SystemTime::now();
        (0..self.peers.0.len()).for_each(|id| self.check_token(id, now));
    }

    pub(super) fn check_token(&mut self, id: SubscriberId, now: SystemTime) {
        let Some(stream) = self.peers.stream(id) else { return };
        match self.shared.verifier.recheck(&stream.claims, now) {
            Err(cause) => self.close(id, Ending::Token(cause)),
            Ok(()) => {
                let expiry = stream.claims.expires_at.unwrap_or(u64::MAX);
                self.upkeep.earliest_expiry = self.upkeep.earliest_expiry.min(expiry);
            }
        }
    }

    /// Says why, and then waits a moment for the other end, so that no reset destroys the message.
    pub(super) fn close(&mut self, id: SubscriberId, ending: Ending) {
        let max_message_bytes = self.shared.config.limits.max_edge_message;
        let Some(stream) = self.peers.stream(id) else { return };
        let listening = matches!(ending, Ending::Draining);
        if let Phase::Closing { listening: still, .. } = &mut stream.phase {
            *still &= listening;
            return;
        }
        let (reason, close, message) = match ending {
            Ending::ByEdge => ("by_edge", Close::Normal, None),
            Ending::Malformed => ("malformed", Close::Malformed, None),
            Ending::Superseded => (code::SUPERSEDED, Close::Normal, None),
            Ending::Refused => (code::UNAVAILABLE, Close::Normal, None),
            Ending::TooLarge => {
                let message = format!("a message from an edge may have at most {max_message_bytes} bytes");
                ("message_too_large", Close::TooLarge, Some(message))
            }
            Ending::Token(cause) => (cause.code(), Close::Unauthorized, Some(cause.to_string())),
            Ending::Draining => {
                (code::DRAINING, Close::Draining, Some("this relay is stopping; use another".into()))
            }
        };
        let error = message.map(|message| ToEdge::Error { channel: None, code: reason.into(), message });
        let last = match (stream.framing, ending) {
            (Framing::WebSocket, _) => websocket::close(close, reason),
            (Framing::Sse { chunked }, Ending::Superseded) => sse::end(SUPERSEDED_BACKOFF, chunked),
            (Framing::Sse { chunked }, _) => sse::end(USUAL_BACKOFF, chunked),
        };
        let framing = stream.framing;
        stream.phase = Phase::Closing { reason, listening };
        stream.end_with(error.map(|error| framing.notice(&error)).into_iter().chain([last]), self.now);
        self.upkeep.closing.push_back((self.now + CLOSE_PATIENCE, id));
        self.schedule_flush(id);
    }

    /// Stops writing to a broken socket, but first reads what the edge said before it went.
    pub(super) fn abandon(&mut self, id: SubscriberId) {
        let Some(stream) = self.peers.stream(id) else { return };
        if stream.phase == Phase::Open {
            stream.phase = Phase::Closing { reason: "by_edge", listening: true };
        }
        (stream.backlog, stream.hung_up) = (None, true);
        if !std::mem::replace(&mut stream.read_deferred, true) {
            self.unread.push(id);
        }
    }

    pub(super) fn remove(&mut self, id: SubscriberId, reason: &'static str) {
        let Peer::Stream(stream) = self.peers.replace(id, Peer::Vacant) else { return };
        let reason = if let Phase::Closing { reason, .. } = stream.phase { reason } else { reason };
        tracing::debug!(edge = ?self.shard.identity_of(id).map(|who| &who.edge), reason, "a stream ended");
        self.shared.metrics.closed.with_label_values(&[reason]).inc();
        self.gauge_of(stream.framing).dec();
        self.backlogged.remove(&id);
        self.shard.disconnect(id, self.now);
    }

    pub(super) fn gauge_of(&self, framing: Framing) -> &IntGauge {
        match framing {
            Framing::WebSocket => &self.shared.metrics.websockets,
            Framing::Sse { .. } => &self.shared.metrics.event_streams,
        }
    }

    /// Spreads the closing over half of `time`, so that the other relays are not stormed.
    pub(super) fn begin_drain(&mut self, time: Duration, done: oneshot::Sender<()>) {
        self.pulls.keys().copied().collect::<Vec<_>>().into_iter().for_each(|ticket| self.end_pull(ticket));
        let open: Vec<_> = (0..self.peers.0.len()).filter(|id| self.peers.stream(*id).is_some()).collect();
        let ticks = ((time / 2).div_duration_f32(TICK) as usize).max(1);
        let per_tick = open.len().div_ceil(ticks).max(FEWEST_DRAINED_PER_TICK);
        self.upkeep.drain = Some(Drain { open, per_tick, deadline: self.now + time, done });
        self.upkeep.next_tick = self.now;
    }

    pub(super) fn close_if_draining(&mut self, id: SubscriberId) {
        if self.upkeep.is_draining() {
            self.close(id, Ending::Draining);
        }
    }

    /// Returns true once the last report has gone to the link.
    pub(super) fn finish_drain(&mut self) -> bool {
        let is_stream = |peer: &Peer| matches!(peer, Peer::Stream(_));
        let over = |drain: &mut Drain| {
            self.now + TICK > drain.deadline || (drain.open.is_empty() && !self.peers.0.iter().any(is_stream))
        };
        let Some(drain) = self.upkeep.drain.take_if(over) else { return false };
        (0..self.peers.0.len()).for_each(|id| self.remove(id, code::DRAINING));
        self.shard.report_now(self.now);
        self.send_up();
        let _ = drain.done.send(());
        true
    }
}
