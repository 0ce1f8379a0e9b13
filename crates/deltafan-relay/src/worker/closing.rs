//! Every way in which a stream ends, including the check of its token and the drain that ends all streams.

use std::time::{Duration, Instant};

use bytes::Bytes;
use deltafan_core::protocol::{ToEdge, code};
use deltafan_server::token::TokenError;
use prometheus::IntGauge;
use tokio::sync::oneshot;

use super::{Worker, drain::Drain, peers::Peer, stream::Phase};
use crate::{
    fanout::SubscriberId,
    wire::{
        Framing, sse,
        websocket::{self, Close},
    },
};

/// How long a closing stream has to take its last bytes and close in turn.
const CLOSE_PATIENCE: Duration = Duration::from_millis(750);
/// How long a browser waits before it opens an event stream again.
const USUAL_BACKOFF: Duration = Duration::from_secs(1);
/// A browser waits longer after another connection has taken its edge id, so that the two do not keep
/// displacing each other.
const SUPERSEDED_BACKOFF: Duration = Duration::from_secs(30);

/// Why the relay closes a stream in good order.
#[derive(Clone, Copy, Debug)]
pub(super) enum CloseCause {
    ByEdge,
    Malformed,
    NotUtf8,
    TooLarge,
    Token(TokenError),
    Superseded,
    Refused,
    Draining,
}

impl CloseCause {
    /// The label in the metrics, which is also the code that the edge is told.
    fn reason(self) -> &'static str {
        match self {
            Self::ByEdge => "by_edge",
            Self::Malformed | Self::NotUtf8 => "malformed",
            Self::TooLarge => "message_too_large",
            Self::Token(error) => error.code(),
            Self::Superseded => code::SUPERSEDED,
            Self::Refused => code::UNAVAILABLE,
            Self::Draining => code::DRAINING,
        }
    }

    /// The error that the edge is sent before the stream ends, for the causes that need one.
    fn error(self, max_message_bytes: usize) -> Option<ToEdge> {
        let message = match self {
            Self::TooLarge => format!("a message from an edge may have at most {max_message_bytes} bytes"),
            Self::Token(error) => error.to_string(),
            Self::Draining => "this relay is stopping; use another".into(),
            Self::ByEdge | Self::Malformed | Self::NotUtf8 | Self::Superseded | Self::Refused => return None,
        };
        Some(ToEdge::Error { channel: None, code: self.reason().into(), message })
    }

    fn last_frame(self, framing: Framing) -> Bytes {
        match (framing, self) {
            (Framing::WebSocket, _) => websocket::close(self.websocket_code(), self.reason()),
            (Framing::Sse(chunking), Self::Superseded) => sse::end(SUPERSEDED_BACKOFF, chunking),
            (Framing::Sse(chunking), _) => sse::end(USUAL_BACKOFF, chunking),
        }
    }

    fn websocket_code(self) -> Close {
        match self {
            Self::ByEdge | Self::Superseded | Self::Refused => Close::Normal,
            Self::Malformed => Close::Malformed,
            Self::NotUtf8 => Close::NotUtf8,
            Self::TooLarge => Close::TooLarge,
            Self::Token(_) => Close::Unauthorized,
            Self::Draining => Close::Draining,
        }
    }
}

/// When a closing stream is removed, even if the other end has not closed.
pub(super) struct CloseDeadline {
    at: Instant,
    id: SubscriberId,
}

impl Worker {
    /// Removes the streams whose time to close is over, and closes a drain's next batch.
    pub(super) fn continue_closing(&mut self) {
        let now = self.now;
        while let Some(CloseDeadline { id, .. }) = self.closing.pop_front_if(|deadline| deadline.at <= now) {
            // By now the id may stand for another stream, which must stay if it is open.
            if let Some(Phase::Closing { reason, .. }) = self.peers.stream(id).map(|stream| stream.phase) {
                self.remove(id, reason);
            }
        }
        if let Some(drain) = &mut self.drain {
            for id in drain.next_batch() {
                self.close(id, CloseCause::Draining);
            }
        }
    }

    /// Tells the edge why the stream ends. The socket stays open for a moment, because closing it at once
    /// could send a reset that destroys the message.
    pub(super) fn close(&mut self, id: SubscriberId, cause: CloseCause) {
        let Some(stream) = self.peers.stream(id) else { return };
        let keeps_listening = matches!(cause, CloseCause::Draining);
        if let Phase::Closing { listening, .. } = &mut stream.phase {
            *listening &= keeps_listening;
            return;
        }
        let framing = stream.style.framing;
        let error =
            cause.error(self.state.config.limits.max_edge_message).map(|error| framing.notice(&error));
        stream.phase = Phase::Closing { reason: cause.reason(), listening: keeps_listening };
        stream.end_with(error.into_iter().chain([cause.last_frame(framing)]), self.now);
        self.closing.push_back(CloseDeadline { at: self.now + CLOSE_PATIENCE, id });
        self.schedule_flush(id);
    }

    /// Stops writing to a broken socket, but first reads what the edge said before it went.
    pub(super) fn abandon(&mut self, id: SubscriberId) {
        let Some(stream) = self.peers.stream(id) else { return };
        if stream.phase == Phase::Open {
            stream.phase = Phase::Closing { reason: "by_edge", listening: true };
        }
        stream.backlog = None;
        stream.hung_up = true;
        if !stream.read_deferred {
            stream.read_deferred = true;
            self.reads.defer(id);
        }
    }

    /// Drops a stream and its socket at once. A stream that was already closing keeps its first reason.
    pub(super) fn remove(&mut self, id: SubscriberId, reason: &'static str) {
        let Peer::Stream(stream) = self.peers.replace(id, Peer::Vacant) else { return };
        let reason = if let Phase::Closing { reason, .. } = stream.phase { reason } else { reason };
        if let Some(span) = self.spans.remove(&id) {
            tracing::debug!(parent: &span, reason, "the stream ended");
        }
        if let Some(who) = self.shard.identity_of(id) {
            self.tokens.remove(&who.token, id);
        }
        self.state.metrics.closed.with_label_values(&[reason]).inc();
        self.gauge_of(stream.style.framing).dec();
        self.backlogs.remove(id);
        self.shard.disconnect(id, self.now);
    }

    pub(super) fn gauge_of(&self, framing: Framing) -> &IntGauge {
        match framing {
            Framing::WebSocket => &self.state.metrics.websockets,
            Framing::Sse(_) => &self.state.metrics.event_streams,
        }
    }

    /// Closes the stream if its token is no longer good.
    pub(super) fn check_token(&mut self, id: SubscriberId) {
        let Some(stream) = self.peers.stream(id) else { return };
        if let Err(error) = self.state.verifier.recheck(&stream.claims, self.state.clock.now()) {
            self.close(id, CloseCause::Token(error));
        } else if let Some(expires_at) = stream.claims.expires_at {
            self.tokens.note_expiry(expires_at);
        }
    }

    pub(super) fn check_some_tokens(&mut self) {
        for id in self.tokens.take_batch() {
            self.check_token(id);
        }
    }

    /// Ends every pull now. The streams are closed a batch at each tick, starting in this turn.
    pub(super) fn begin_drain(&mut self, time: Duration, done: oneshot::Sender<()>) {
        self.shard.begin_drain(self.now);
        let tickets: Vec<_> = self.pulls.keys().copied().collect();
        for ticket in tickets {
            self.end_pull(ticket);
        }
        self.drain = Some(Drain::new(&self.peers, time, done, self.now));
        self.ticks.next_tick = self.now;
    }

    /// If a drain is over, removes the streams that are left, gives the link the last report, and returns true.
    pub(super) fn finish_drain(&mut self) -> bool {
        let Some(drain) = self.drain.take_if(|drain| drain.is_over(&self.peers, self.now)) else {
            return false;
        };
        for id in 0..self.peers.id_limit() {
            self.remove(id, code::DRAINING);
        }
        self.shard.report_now(self.now);
        self.send_up();
        drain.finish();
        true
    }
}
