//! The sweep: giving each ready subscriber what it lacks.

use std::{io, sync::Arc, time::Instant};

use deltafan_core::{Position, Signature};

use super::{
    Command, Worker,
    closing::CloseCause,
    peers::Peer,
    stream::{FlushStop, Phase, Stream},
};
use crate::{
    fanout::{Delivery, Difference, EdgeError, Notice, SubscriberId},
    wire::{Encoded, Encoding, Format, Framing},
};

/// Between turns the worker reads acks and commands, so these bound how long those wait.
const SUBSCRIBERS_PER_TURN: usize = 512;
const BACKLOG_BYTES_PER_TURN: usize = 2 << 20;
/// Each write is charged this many bytes more, for the cost of its system call.
const BYTES_PER_WRITE: usize = 8 << 10;
/// An update of up to this size is written at once. A larger one becomes a backlog, and waits behind the
/// small ones.
const MAX_SWEPT_BYTES: usize = 16 << 10;

/// The update that was sent last. Nearly every edge of a sweep gets the same one, so keeping it here saves a
/// lock and a lookup for each edge.
pub(super) struct LastEncoding {
    from: Option<Position>,
    sig: Signature,
    format: Format,
    encoding: Arc<Encoding>,
}

impl Worker {
    /// Serves the subscribers that are ready, and then writes some of the backlogs.
    pub(super) fn sweep(&mut self) {
        for _ in 0..SUBSCRIBERS_PER_TURN {
            let Some(id) = self.shard.next_ready() else { break };
            self.serve(id);
        }
        let mut written_bytes = 0;
        while written_bytes < BACKLOG_BYTES_PER_TURN
            && let Some(id) = self.backlogs.next_scheduled()
        {
            written_bytes += BYTES_PER_WRITE + self.flush(id);
        }
        // The cache can only drop an encoding that no worker holds.
        self.last_encoding = None;
    }

    /// Sends until the subscriber lacks nothing, or its socket is full.
    pub(super) fn serve(&mut self, id: SubscriberId) {
        if self.tokens.take(id) {
            self.check_token(id);
        }
        loop {
            let style = match self.peers.get(id) {
                Some(Peer::Stream(stream)) if stream.backlog.is_none() && stream.phase == Phase::Open => {
                    stream.style
                }
                Some(Peer::Pull(_)) => return self.serve_pull(id),
                Some(Peer::Gateway(edge)) => return self.serve_gateway_edge(id, &Arc::clone(edge)),
                _ => return,
            };
            match self.shard.next_delivery(id, self.now) {
                None => return,
                Some(Delivery::Update(difference)) => {
                    self.send_update(id, &difference, Format::Stream(style.framing, style.shrinking))
                }
                Some(Delivery::Notice(notice)) => self.send_notice(id, &notice, style.framing),
            }
        }
    }

    fn send_update(&mut self, id: SubscriberId, difference: &Difference, format: Format) {
        let from = difference.from.as_ref().map(|from| from.position());
        let is_same = |last: &LastEncoding| {
            last.format == format && last.sig == difference.identity() && last.from == from
        };
        let last = self.last_encoding.take().filter(is_same).unwrap_or_else(|| {
            let encoding = self.state.encodings.of(difference, format, self.now);
            LastEncoding { from, sig: difference.identity(), format, encoding }
        });
        self.counters.updates_sent.inc();
        if let Some(stream) = self.peers.stream(id) {
            stream.allowance.expect_answer();
            match last.encoding.ready().and_then(Encoded::as_single_part) {
                Some(whole) if whole.len() <= MAX_SWEPT_BYTES => {
                    self.counters.sent_bytes.inc_by(whole.len() as u64);
                    self.send(id, |stream, now| stream.send(whole, now));
                }
                _ => {
                    stream.begin_update(Arc::clone(&last.encoding), self.now);
                    self.schedule_flush(id);
                }
            }
        }
        self.last_encoding = Some(last);
    }

    fn send_notice(&mut self, id: SubscriberId, notice: &Notice, framing: Framing) {
        if let Notice::Error(channel, error) = notice
            && let Some(span) = self.spans.get(&id)
        {
            tracing::debug!(parent: span, ?channel, code = error.code(), "sent an error");
        }
        let frame = framing.notice(&notice.to_message());
        self.counters.sent_bytes.inc_by(frame.len() as u64);
        self.send(id, |stream, now| stream.send(&frame, now));
        // An SSE stream that has lost its one subscription has no way to make another, so it ends.
        if let Framing::Sse(_) = framing
            && let Notice::Error(_, error) = notice
            && !self.shard.has_subscriptions(id)
        {
            let cause =
                if *error == EdgeError::Superseded { CloseCause::Superseded } else { CloseCause::Refused };
            self.close(id, cause);
        }
    }

    /// Writes to a stream, and deals with a socket that is broken or full.
    pub(super) fn send(
        &mut self,
        id: SubscriberId,
        write: impl FnOnce(&mut Stream, Instant) -> io::Result<()>,
    ) {
        let Some(stream) = self.peers.stream(id) else { return };
        match write(stream, self.now) {
            Err(_) => self.abandon(id),
            Ok(()) if stream.backlog.is_some() => self.schedule_flush(id),
            Ok(()) => {}
        }
    }

    pub(super) fn schedule_flush(&mut self, id: SubscriberId) {
        let backlog = self.peers.stream(id).and_then(|stream| stream.backlog.as_mut());
        if let Some(backlog) = backlog
            && !backlog.scheduled
        {
            backlog.scheduled = true;
            self.backlogs.schedule(id);
            self.shard.set_receiving(id, true);
        }
    }

    /// Gives a stream's backlog one turn, and returns the size of the part that it began.
    fn flush(&mut self, id: SubscriberId) -> usize {
        let Some(stream) = self.peers.stream(id) else { return 0 };
        let Some(backlog) = &mut stream.backlog else { return 0 };
        backlog.scheduled = false;
        let Ok(flushed) = stream.flush(&self.state.encodings, self.now) else {
            self.abandon(id);
            return 0;
        };
        self.counters.sent_bytes.inc_by(flushed.part_bytes as u64);
        match flushed.stop {
            // The socket's next writable event schedules the stream again.
            FlushStop::SocketFull => {}
            FlushStop::TurnOver => self.schedule_flush(id),
            FlushStop::NotEncoded(encoding) => self.wait_for(encoding, id),
            FlushStop::Done => {
                // The edge could not reply to pings during a long update, so its silence counts from now.
                stream.heard_at = self.now;
                if stream.phase != Phase::Open {
                    stream.socket.finish();
                }
                self.backlogs.remove(id);
                self.shard.set_receiving(id, false);
                self.shard.wake(id);
            }
        }
        flushed.part_bytes
    }

    /// Sets a stream aside until `encoding` is finished. One task wakes the worker for all streams that wait for it.
    fn wait_for(&mut self, encoding: Arc<Encoding>, id: SubscriberId) {
        let is_first = self.backlogs.wait_for(&encoding, id);
        if !is_first {
            return;
        }
        let inbox = self.commands.inbox();
        self.runtime.spawn(async move {
            encoding.finished().await;
            inbox.send(Command::Encoded).await
        });
    }

    pub(super) fn resume_encoded(&mut self) {
        for id in self.backlogs.take_encoded() {
            self.schedule_flush(id);
        }
    }
}
