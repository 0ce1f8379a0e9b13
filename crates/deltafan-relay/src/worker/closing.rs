//! Every way in which a stream ends, and the drain that ends them all.

use std::time::{Duration, Instant};

use deltafan_core::protocol::{ToEdge, code};
use deltafan_server::token::TokenError;
use prometheus::IntGauge;
use tokio::sync::oneshot;

use super::{Peer, Worker, stream::Phase, ticks::TICK};
use crate::{
    fanout::SubscriberId,
    wire::{
        Framing, sse,
        websocket::{self, Close},
    },
};

/// How long a closing stream has to take its last bytes and close in turn.
const CLOSE_PATIENCE: Duration = Duration::from_millis(750);
/// A drain goes no slower than this, so that a relay with few edges stops at once.
const FEWEST_DRAINED_PER_TICK: usize = 250;
const SUPERSEDED_BACKOFF: Duration = Duration::from_secs(30);
const USUAL_BACKOFF: Duration = Duration::from_secs(1);

/// Why the relay closes a stream in good order.
#[derive(Clone, Copy, Debug)]
pub(super) enum Ending {
    ByEdge,
    Malformed,
    NotUtf8,
    TooLarge,
    Token(TokenError),
    Superseded,
    Refused,
    Draining,
}

pub(super) struct Drain {
    open: Vec<SubscriberId>,
    per_tick: usize,
    deadline: Instant,
    done: oneshot::Sender<()>,
}

impl Worker {
    /// Removes the streams whose time to close is over, and closes a drain's next batch.
    pub(super) fn continue_closing(&mut self) {
        let now = self.now;
        while let Some((_, id)) = self.closing.pop_front_if(|(at, _)| *at <= now) {
            // By now the id may stand for another stream.
            if let Some(Phase::Closing { reason, .. }) = self.peers.stream(id).map(|stream| stream.phase) {
                self.remove(id, reason);
            }
        }
        if let Some(drain) = &mut self.drain {
            let batch = drain.open.split_off(drain.open.len().saturating_sub(drain.per_tick));
            batch.into_iter().for_each(|id| self.close(id, Ending::Draining));
        }
    }

    /// Says why, and then waits a moment for the other end, so that no reset destroys the message.
    pub(super) fn close(&mut self, id: SubscriberId, ending: Ending) {
        let max_message_bytes = self.state.config.limits.max_edge_message;
        let Some(stream) = self.peers.stream(id) else { return };
        let listening = matches!(ending, Ending::Draining);
        if let Phase::Closing { listening: still, .. } = &mut stream.phase {
            *still &= listening;
            return;
        }
        let (reason, close, message) = match ending {
            Ending::ByEdge => ("by_edge", Close::Normal, None),
            Ending::Malformed => ("malformed", Close::Malformed, None),
            Ending::NotUtf8 => ("malformed", Close::NotUtf8, None),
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
        self.closing.push_back((self.now + CLOSE_PATIENCE, id));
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
        if let Some(span) = self.spans.remove(&id) {
            tracing::debug!(parent: &span, reason, "the stream ended");
        }
        self.unwatch_token(id);
        self.state.metrics.closed.with_label_values(&[reason]).inc();
        self.gauge_of(stream.framing).dec();
        self.backlogged.remove(&id);
        self.shard.disconnect(id, self.now);
    }

    pub(super) fn gauge_of(&self, framing: Framing) -> &IntGauge {
        match framing {
            Framing::WebSocket => &self.state.metrics.websockets,
            Framing::Sse { .. } => &self.state.metrics.event_streams,
        }
    }

    /// Spreads the closing over half of `time`, so that the other relays are not stormed.
    pub(super) fn begin_drain(&mut self, time: Duration, done: oneshot::Sender<()>) {
        self.shard.begin_drain(self.now);
        self.pulls.keys().copied().collect::<Vec<_>>().into_iter().for_each(|ticket| self.end_pull(ticket));
        let open: Vec<_> = (0..self.peers.0.len()).filter(|id| self.peers.stream(*id).is_some()).collect();
        let ticks = ((time / 2).div_duration_f32(TICK) as usize).max(1);
        let per_tick = open.len().div_ceil(ticks).max(FEWEST_DRAINED_PER_TICK);
        self.drain = Some(Drain { open, per_tick, deadline: self.now + time, done });
        self.ticks.next_tick = self.now;
    }

    pub(super) fn close_if_draining(&mut self, id: SubscriberId) {
        if self.drain.is_some() {
            self.close(id, Ending::Draining);
        }
    }

    /// Returns true once the last report has gone to the link.
    pub(super) fn finish_drain(&mut self) -> bool {
        let is_stream = |peer: &Peer| matches!(peer, Peer::Stream(_));
        let over = |drain: &mut Drain| {
            self.now + TICK > drain.deadline || (drain.open.is_empty() && !self.peers.0.iter().any(is_stream))
        };
        let Some(drain) = self.drain.take_if(over) else { return false };
        (0..self.peers.0.len()).for_each(|id| self.remove(id, code::DRAINING));
        self.shard.report_now(self.now);
        self.send_up();
        let _ = drain.done.send(());
        true
    }
}
