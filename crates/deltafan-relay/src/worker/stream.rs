//! One WebSocket or SSE connection. While idle it holds no buffer.

use std::{collections::VecDeque, io, sync::Arc, time::Instant};

use bytes::{Buf, Bytes};
use deltafan_server::token::Claims;

use super::{Socket, allowance::Allowance};
use crate::{
    connections::Permit,
    wire::{Encoding, Encodings, Framing, Shrinking, websocket::Decoder},
};

/// Pongs and heartbeats beyond this many are not worth queueing behind a full socket.
const MAX_QUEUED_FRAMES: usize = 4;

#[derive(Debug)]
pub(super) struct Stream {
    pub(super) socket: Socket,
    pub(super) framing: Framing,
    pub(super) shrinking: Shrinking,
    /// The quiet that the edge has asked for between heartbeats, or 0 for the relay's own.
    pub(super) heartbeat_seconds: u16,
    pub(super) claims: Arc<Claims>,
    pub(super) decoder: Decoder,
    pub(super) allowance: Allowance,
    pub(super) backlog: Option<Box<Backlog>>,
    pub(super) phase: Phase,
    pub(super) heard_at: Instant,
    /// When the socket last took bytes.
    pub(super) wrote_at: Instant,
    /// It is in one of the worker's lists of streams to read again.
    pub(super) read_deferred: bool,
    /// The other end has closed, so reading goes on to the end of the stream.
    pub(super) hung_up: bool,
    pub(super) _permit: Permit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// Its last bytes are on their way. Answers that cross them still count if `listening`.
    Closing {
        reason: &'static str,
        listening: bool,
    },
}

/// What the socket has not yet taken: offsets into shared bytes, never copies.
#[derive(Debug)]
pub(super) struct Backlog {
    frames: VecDeque<Bytes>,
    /// A stretch of an update, and the index of its next part. Parts go after `frames`.
    update: Option<(Arc<Encoding>, usize)>,
    /// When it began, or last shrank.
    pub(super) moved_at: Instant,
    /// It is in the worker's list of streams to write more to.
    pub(super) scheduled: bool,
}

/// Where writing a backlog stopped.
pub(super) enum Flushed {
    Everything,
    /// Until the socket is writable again.
    UntilRoom,
    /// One part, so that others get their turn.
    OnePart,
    UntilEncoded(Arc<Encoding>),
}

impl Stream {
    /// Writes a frame, or queues what there is no room for.
    pub(super) fn send(&mut self, frame: &Bytes, now: Instant) -> io::Result<()> {
        let taken = if self.backlog.is_some() { 0 } else { self.socket.write(frame)? };
        if taken > 0 {
            self.wrote_at = now;
        }
        if taken < frame.len() || self.socket.holds_unsent() {
            self.backlog(now).frames.push_back(frame.slice(taken..));
        }
        Ok(())
    }

    /// As [`Self::send`], for a frame that may be left out.
    pub(super) fn send_if_room(&mut self, frame: &Bytes, now: Instant) -> io::Result<()> {
        let crowded = self.backlog.as_ref().is_some_and(|backlog| backlog.frames.len() >= MAX_QUEUED_FRAMES);
        if crowded || self.phase != Phase::Open { Ok(()) } else { self.send(frame, now) }
    }

    pub(super) fn begin_update(&mut self, encoding: Arc<Encoding>, now: Instant) {
        self.backlog(now).update = Some((encoding, 0));
    }

    /// Replaces the parts that are not yet begun by `last_frames`. An edge applies nothing of an
    /// update that lacks its last part.
    pub(super) fn end_with(&mut self, last_frames: impl IntoIterator<Item = Bytes>, now: Instant) {
        let backlog = self.backlog(now);
        backlog.update = None;
        backlog.frames.extend(last_frames);
    }

    /// Writes some of the backlog, and returns how far it got and the bytes of any part begun.
    pub(super) fn flush(&mut self, encodings: &Encodings, now: Instant) -> io::Result<(Flushed, usize)> {
        let Some(backlog) = &mut self.backlog else { return Ok((Flushed::Everything, 0)) };
        let mut part_bytes = 0;
        let flushed = loop {
            if let Some(frame) = backlog.frames.front_mut() {
                let taken = self.socket.write(frame)?;
                frame.advance(taken);
                if taken > 0 {
                    (backlog.moved_at, self.wrote_at) = (now, now);
                }
                if !frame.is_empty() || self.socket.holds_unsent() {
                    break Flushed::UntilRoom;
                }
                backlog.frames.pop_front();
                continue;
            }
            let Some((encoding, next)) = &mut backlog.update else { break Flushed::Everything };
            let Some(encoded) = encoding.get() else { break Flushed::UntilEncoded(Arc::clone(encoding)) };
            let encoded = encoded.ok_or(io::ErrorKind::NotFound)?;
            match encoded.parts.get(*next) {
                None => backlog.update = encoded.rest.as_ref().map(|rest| (encodings.of_rest(rest, now), 0)),
                Some(_) if part_bytes > 0 => break Flushed::OnePart,
                Some(part) => {
                    (part_bytes, backlog.moved_at) = (part.len(), now);
                    backlog.frames.push_back(part.clone());
                    *next += 1;
                }
            }
        };
        if matches!(flushed, Flushed::Everything) {
            self.backlog = None;
        }
        Ok((flushed, part_bytes))
    }

    /// Since when the socket has taken nothing, though there is something to write.
    pub(super) fn stalled_since(&self) -> Option<Instant> {
        self.backlog.as_ref().filter(|backlog| !backlog.frames.is_empty()).map(|backlog| backlog.moved_at)
    }

    fn backlog(&mut self, now: Instant) -> &mut Backlog {
        self.backlog.get_or_insert_with(|| {
            Box::new(Backlog { frames: VecDeque::new(), update: None, moved_at: now, scheduled: false })
        })
    }
}
