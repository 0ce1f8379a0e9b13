//! What a worker does with the commands in its inbox.

use std::io;

use deltafan_core::ChannelName;
use mio::{Interest, Token};

use super::{Command, Handover, HttpFeedback, Worker, closing::CloseCause, peers::Peer, stream::Stream};
use crate::{
    fanout::{EdgeError, Identity, SubscriberKind},
    replication::ShardEvent,
    wire::Feedback,
};

/// Bounds how long a storm of new connections keeps the live ones waiting.
const COMMANDS_PER_TURN: usize = 256;

impl Worker {
    pub(super) fn take_commands(&mut self) {
        self.commands.rearm();
        for _ in 0..COMMANDS_PER_TURN {
            let Some(command) = self.commands.pop() else { return };
            match command {
                Command::Stream(handover) => {
                    if let Err(error) = self.open_stream(*handover) {
                        tracing::warn!(%error, "cannot watch a new connection");
                    }
                }
                Command::Pull(pull) => self.begin_pull(*pull),
                Command::EndPull(ticket) => self.end_pull(ticket),
                Command::Feedback(posted) => {
                    let HttpFeedback { identity, channel, feedback, reply } = *posted;
                    self.counters.count_feedback(&feedback);
                    let _ = reply.send(self.take_unsubscribed_feedback(&identity, &channel, feedback));
                }
                Command::Attend(edge) => self.attend(&edge),
                Command::Link(link) => self.uplink.link = Some(link),
                Command::Event(event) => self.handle_shard_event(event),
                Command::Revoked(revocations) => self.tokens.doubt_revoked(&revocations),
                Command::Encoded => self.resume_encoded(),
                Command::Drain(time, done) => self.begin_drain(time, done),
            }
        }
    }

    /// Gives the shard feedback that did not come on a subscription to its channel.
    pub(super) fn take_unsubscribed_feedback(
        &mut self,
        who: &Identity,
        channel: &ChannelName,
        feedback: Feedback,
    ) -> Result<(), EdgeError> {
        match feedback {
            Feedback::Answer(answer) => self.shard.answer(who, channel, answer, self.now),
            Feedback::Receiving => self.shard.still_receiving(who, channel, self.now),
            Feedback::Goodbye => self.shard.goodbye(who, channel, self.now),
            Feedback::Report { audit, position } => {
                self.shard.audited(who, channel, audit, position, self.now)
            }
        }
    }

    fn handle_shard_event(&mut self, event: ShardEvent) {
        match event {
            ShardEvent::Unlinked => self.uplink.link = None,
            ShardEvent::Keys(_) => self.tokens.doubt_all(self.peers.id_limit()),
            _ => {}
        }
        self.shard.handle_event(event, self.now);
    }

    fn open_stream(&mut self, handover: Handover) -> io::Result<()> {
        let Handover { opening, mut socket, mut early_bytes, permit, span } = handover;
        let id = self.shard.connect(opening.identity, SubscriberKind::Stream);
        let registered = self.poll.registry().register(
            &mut socket.tcp,
            Token(id),
            Interest::READABLE | Interest::WRITABLE,
        );
        if let Err(error) = registered {
            self.shard.disconnect(id, self.now);
            return Err(error);
        }
        let framing = opening.style.framing;
        let stream = Stream::new(socket, opening.style, opening.claims, permit, self.now);
        self.gauge_of(framing).inc();
        self.peers.replace(id, Peer::Stream(stream));
        self.send(id, |stream, now| stream.send(&opening.head, now));
        if tracing::enabled!(tracing::Level::DEBUG) {
            tracing::debug!(parent: &span, ?framing, shard = self.number, "the stream began");
            self.spans.insert(id, span);
        }
        if let Some(who) = self.shard.identity_of(id) {
            self.tokens.add(&who.token, id);
        }
        // While the connection was on its way here, its token may have been revoked or a drain may have begun.
        self.check_token(id);
        if self.drain.is_some() {
            self.close(id, CloseCause::Draining);
        }
        if let Some(subscribe) = opening.subscribe {
            self.shard.subscribe(id, subscribe, self.now);
        }
        self.decode(id, &mut early_bytes);
        Ok(())
    }
}
