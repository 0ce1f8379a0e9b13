//! One WebSocket or SSE connection. While idle it holds no buffer.

use std::{collections::VecDeque, io, sync::Arc, time::Instant};

use bytes::{Buf, Bytes};
use deltafan_server::token::Claims;

use super::{Socket, allowance::Allowance};
use crate::{
    connections::Permit,
    wire::{Encoding, Encodings, Progress, StreamStyle, websocket::Decoder},
};

/// Pongs and heartbeats beyond this many are not worth queueing behind a full socket.
const MAX_QUEUED_FRAMES: usize = 4;

#[derive(Debug)]
pub(super) struct Stream {
    pub(super) socket: Socket,
    pub(super) style: StreamStyle,
    pub(super) claims: Arc<Claims>,
    pub(super) decoder: Decoder,
    pub(super) allowance: Allowance,
    pub(super) backlog: Option<Box<Backlog>>,
    pub(super) phase: Phase,
    /// When the edge last sent bytes.
    pub(super) heard_at: Instant,
    /// When the socket last took bytes.
    pub(super) wrote_at: Instant,
    /// The worker has already noted that it must read this stream again, so socket events need not.
    pub(super) read_deferred: bool,
    /// The other end has closed, so reading goes on to the end of the stream.
    pub(super) hung_up: bool,
    _permit: Permit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// The stream's last bytes are on their way. If `listening`, answers that arrive meanwhile still count.
    Closing {
        reason: &'static str,
        listening: bool,
    },
}

/// What the socket has not yet taken: offsets into shared bytes, never copies.
#[derive(Debug)]
pub(super) struct Backlog {
    frames: VecDeque<Bytes>,
    /// The update that is being written. Its remaining parts go after `frames`.
    update: Option<UpdateInFlight>,
    /// When the backlog began, or last made progress.
    pub(super) moved_at: Instant,
    /// The stream is already in the worker's queue of backlogs to write.
    pub(super) scheduled: bool,
}

#[derive(Debug)]
struct UpdateInFlight {
    /// The stretch of the update that the stream has reached.
    encoding: Arc<Encoding>,
    next_part: usize,
}

/// What one call of [`Stream::flush`] did.
pub(super) struct Flushed {
    pub(super) stop: FlushStop,
    /// The size of the part of an update that it began to write, or 0.
    pub(super) part_bytes: usize,
}

/// Why writing a backlog stopped.
pub(super) enum FlushStop {
    /// The whole backlog is written.
    Done,
    SocketFull,
    /// One part is written, and now the other streams get their turn.
    TurnOver,
    /// The next stretch is still being encoded.
    NotEncoded(Arc<Encoding>),
}

impl Stream {
    pub(super) fn new(
        socket: Socket,
        style: StreamStyle,
        claims: Arc<Claims>,
        permit: Permit,
        now: Instant,
    ) -> Self {
        Self {
            socket,
            style,
            claims,
            decoder: Decoder::default(),
            allowance: Allowance::new(now),
            backlog: None,
            phase: Phase::Open,
            heard_at: now,
            wrote_at: now,
            read_deferred: false,
            hung_up: false,
            _permit: permit,
        }
    }

    /// Whether the relay still acts on what the edge sends.
    pub(super) fn is_listening(&self) -> bool {
        !matches!(self.phase, Phase::Closing { listening: false, .. })
    }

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

    /// Sends a frame that may be left out, unless the stream is closing or has too many frames queued.
    pub(super) fn send_if_room(&mut self, frame: &Bytes, now: Instant) -> io::Result<()> {
        let crowded = self.backlog.as_ref().is_some_and(|backlog| backlog.frames.len() >= MAX_QUEUED_FRAMES);
        if crowded || self.phase != Phase::Open { Ok(()) } else { self.send(frame, now) }
    }

    pub(super) fn begin_update(&mut self, encoding: Arc<Encoding>, now: Instant) {
        self.backlog(now).update = Some(UpdateInFlight { encoding, next_part: 0 });
    }

    /// Queues `last_frames` in place of the parts that are not yet begun. Cutting an update short is safe,
    /// because an edge applies nothing of an update that lacks its last part.
    pub(super) fn end_with(&mut self, last_frames: impl IntoIterator<Item = Bytes>, now: Instant) {
        let backlog = self.backlog(now);
        backlog.update = None;
        backlog.frames.extend(last_frames);
    }

    /// Writes the queued frames, and begins at most one more part of the update.
    pub(super) fn flush(&mut self, encodings: &Encodings, now: Instant) -> io::Result<Flushed> {
        let mut part_bytes = 0;
        let Some(backlog) = &mut self.backlog else {
            return Ok(Flushed { stop: FlushStop::Done, part_bytes });
        };
        let stop = loop {
            if let Some(frame) = backlog.frames.front_mut() {
                let taken = self.socket.write(frame)?;
                frame.advance(taken);
                if taken > 0 {
                    backlog.moved_at = now;
                    self.wrote_at = now;
                }
                if !frame.is_empty() || self.socket.holds_unsent() {
                    break FlushStop::SocketFull;
                }
                backlog.frames.pop_front();
                continue;
            }
            let Some(update) = &mut backlog.update else { break FlushStop::Done };
            let encoded = match update.encoding.progress() {
                Progress::Ready(encoded) => encoded,
                Progress::Pending => break FlushStop::NotEncoded(Arc::clone(&update.encoding)),
                Progress::Failed => return Err(io::ErrorKind::NotFound.into()),
            };
            match encoded.parts.get(update.next_part) {
                None => {
                    let next_stretch = encoded.rest.as_ref().map(|rest| encodings.of_rest(rest, now));
                    backlog.update = next_stretch.map(|encoding| UpdateInFlight { encoding, next_part: 0 });
                }
                Some(_) if part_bytes > 0 => break FlushStop::TurnOver,
                Some(part) => {
                    part_bytes = part.len();
                    backlog.moved_at = now;
                    backlog.frames.push_back(part.clone());
                    update.next_part += 1;
                }
            }
        };
        if matches!(stop, FlushStop::Done) {
            self.backlog = None;
        }
        Ok(Flushed { stop, part_bytes })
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
