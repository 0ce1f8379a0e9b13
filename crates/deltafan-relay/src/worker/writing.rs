//! The sweep: giving each ready subscriber what it lacks.

use std::{collections::BTreeSet, io, sync::Arc, time::Instant};

use deltafan_core::{Position, Signature};

use super::{
    Command, Peer, Worker,
    closing::Ending,
    stream::{Flushed, Phase, Stream},
};
use crate::{
    fanout::{Delivery, Difference, EdgeError, Notice, SubscriberId},
    wire::{Encoding, Format, Framing},
};

/// Between turns the worker reads acks and commands, so these bound how long those wait.
const SUBSCRIBERS_PER_TURN: usize = 512;
const BULK_BYTES_PER_TURN: usize = 2 << 20;
/// A write of anything costs at least what this many bytes do.
const BYTES_PER_WRITE: usize = 8 << 10;
/// A larger update waits behind the small ones.
const MAX_SWEPT_BYTES: usize = 16 << 10;

/// The update last sent. Nearly every edge of a sweep gets the same, without a lock or a lookup.
pub(super) struct LastEncoding {
    from: Option<Position>,
    sig: Signature,
    format: Format,
    encoding: Arc<Encoding>,
}

impl Worker {
    pub(super) fn sweep(&mut self) {
        for _ in 0..SUBSCRIBERS_PER_TURN {
            let Some(id) = self.shard.next_ready() else { break };
            self.serve(id);
        }
        let mut written_bytes = 0;
        while written_bytes < BULK_BYTES_PER_TURN
            && let Some(id) = self.bulk.pop_front()
        {
            written_bytes += BYTES_PER_WRITE + self.flush(id);
        }
        self.last_encoding = None;
    }

    /// Sends until the subscriber lacks nothing, or its socket is full.
    pub(super) fn serve(&mut self, id: SubscriberId) {
        self.check_token_if_doubted(id);
        loop {
            let (framing, shrinking) = match self.peers.0.get(id) {
                Some(Peer::Stream(stream)) if stream.backlog.is_none() && stream.phase == Phase::Open => {
                    (stream.framing, stream.shrinking)
                }
                Some(Peer::Pull(_)) => return self.serve_pull(id),
                Some(Peer::Gateway(edge)) => return self.serve_gateway_edge(id, &Arc::clone(edge)),
                _ => return,
            };
            match self.shard.next_delivery(id, self.now) {
                None => return,
                Some(Delivery::Update(difference)) => {
                    self.send_update(id, &difference, Format::Stream(framing, shrinking))
                }
                Some(Delivery::Notice(notice)) => self.send_notice(id, &notice, framing),
            }
        }
    }

    fn serve_pull(&mut self, id: SubscriberId) {
        while let Some(Peer::Pull(deliveries)) = self.peers.0.get(id)
            && let Some(delivery) = self.shard.next_delivery(id, self.now)
        {
            let ends = delivery.ends_pull();
            let is_current =
                matches!(&delivery, Delivery::Notice(notice) if matches!(**notice, Notice::Current(..)));
            let request_is_gone = (ends || is_current) && deliveries.try_send(delivery).is_err();
            if ends || request_is_gone {
                // The subscriber stays, unserved, until the request says that it is over.
                self.peers.replace(id, Peer::Vacant);
            }
        }
    }

    fn send_update(&mut self, id: SubscriberId, difference: &Difference, format: Format) {
        let from = difference.from.as_ref().map(|from| from.position());
        let same = |last: &LastEncoding| {
            (last.format, &last.sig, &last.from) == (format, &difference.identity(), &from)
        };
        let encoded = self.last_encoding.take().filter(same).unwrap_or_else(|| {
            let encoding = self.state.encodings.of(difference, format, self.now);
            LastEncoding { from, sig: difference.identity(), format, encoding }
        });
        self.counts.updates_sent.inc();
        if let Some(stream) = self.peers.stream(id) {
            stream.allowance.expect_answer();
            match encoded.encoding.get().flatten().filter(|it| it.ends_update()).map(|it| &*it.parts) {
                Some([whole]) if whole.len() <= MAX_SWEPT_BYTES => {
                    self.counts.sent_bytes.inc_by(whole.len() as u64);
                    self.send(id, |stream, now| stream.send(whole, now));
                }
                _ => {
                    stream.begin_update(Arc::clone(&encoded.encoding), self.now);
                    self.schedule_flush(id);
                }
            }
        }
        self.last_encoding = Some(encoded);
    }

    fn send_notice(&mut self, id: SubscriberId, notice: &Notice, framing: Framing) {
        if let (Notice::Error(channel, error), Some(span)) = (notice, self.spans.get(&id)) {
            tracing::debug!(parent: span, ?channel, code = error.code(), "sent an error");
        }
        let frame = framing.notice(&notice.to_message());
        self.counts.sent_bytes.inc_by(frame.len() as u64);
        self.send(id, |stream, now| stream.send(&frame, now));
        // An SSE stream has one subscription, and no way to make another.
        if let (Framing::Sse { .. }, Notice::Error(_, error)) = (framing, notice)
            && !self.shard.has_subscriptions(id)
        {
            self.close(
                id,
                if *error == EdgeError::Superseded { Ending::Superseded } else { Ending::Refused },
            );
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
        if backlog.is_some_and(|backlog| !std::mem::replace(&mut backlog.scheduled, true)) {
            self.bulk.push_back(id);
            self.backlogged.insert(id);
            self.shard.set_receiving(id, true);
        }
    }

    /// Gives a stream's backlog one turn, and returns the size of the part that it began.
    fn flush(&mut self, id: SubscriberId) -> usize {
        let Some(stream) = self.peers.stream(id) else { return 0 };
        let Some(backlog) = &mut stream.backlog else { return 0 };
        backlog.scheduled = false;
        let Ok((flushed, part_bytes)) = stream.flush(&self.state.encodings, self.now) else {
            self.abandon(id);
            return 0;
        };
        self.counts.sent_bytes.inc_by(part_bytes as u64);
        match flushed {
            Flushed::UntilRoom => {}
            Flushed::OnePart => self.schedule_flush(id),
            Flushed::UntilEncoded(encoding) => self.wait_for(encoding, id),
            Flushed::Everything => {
                // Pings that were stuck behind a long transfer must not count against it.
                stream.heard_at = self.now;
                if stream.phase != Phase::Open {
                    stream.socket.finish();
                }
                self.backlogged.remove(&id);
                self.shard.set_receiving(id, false);
                self.shard.wake(id);
            }
        }
        part_bytes
    }

    fn wait_for(&mut self, encoding: Arc<Encoding>, id: SubscriberId) {
        if let Some((_, waiting)) = self.unencoded.iter_mut().find(|(other, _)| Arc::ptr_eq(other, &encoding))
        {
            waiting.insert(id);
            return;
        }
        self.unencoded.push((Arc::clone(&encoding), BTreeSet::from([id])));
        let inbox = self.inbox.clone();
        self.runtime.spawn(async move {
            encoding.finished().await;
            inbox.send(Command::Encoded).await
        });
    }

    pub(super) fn resume_encoded(&mut self) {
        let finished: Vec<_> =
            self.unencoded.extract_if(.., |(encoding, _)| encoding.get().is_some()).collect();
        finished.into_iter().flat_map(|(_, waiting)| waiting).for_each(|id| self.schedule_flush(id));
    }
}
