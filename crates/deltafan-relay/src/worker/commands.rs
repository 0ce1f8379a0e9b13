//! What a worker does with the commands in its inbox.

use std::io;

use deltafan_core::{ChannelName, protocol::Answer};
use mio::{Interest, Token};

use super::{
    Command, Handover, Opening, Peer, Pull, Worker,
    allowance::Allowance,
    stream::{Phase, Stream},
};
use crate::{
    fanout::{EdgeError, Identity, SubscriberKind},
    replication::ShardEvent,
    wire::{Feedback, websocket::Decoder},
};

/// Bounds how long a storm of new connections keeps the live ones waiting.
const COMMANDS_PER_TURN: usize = 256;

impl Worker {
    pub(super) fn take_commands(&mut self) {
        self.inbox.wakeup.is_pending.set(false);
        for _ in 0..COMMANDS_PER_TURN {
            let Ok(command) = self.commands.try_recv() else { return };
            match command {
                Command::Stream(handover) => {
                    if let Err(error) = self.open_stream(*handover) {
                        tracing::warn!(%error, "cannot watch a new connection");
                    }
                }
                Command::Pull(pull) => self.begin_pull(*pull),
                Command::EndPull(ticket) => self.end_pull(ticket),
                Command::Feedback(feedback, reply) => {
                    let (who, channel, feedback) = *feedback;
                    self.count(&feedback);
                    let _ = reply.send(self.hear(&who, &channel, feedback));
                }
                Command::Attend(edge) => self.attend(&edge),
                Command::Link(link) => self.link = Some(link),
                Command::Event(event) => self.handle_shard_event(event),
                Command::Revoked(ids) => self.tokens.revoke(&ids),
                Command::Encoded => self.resume_encoded(),
                Command::Drain(time, done) => self.begin_drain(time, done),
            }
        }
    }

    /// Passes on what an edge said outside any subscription.
    pub(super) fn hear(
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

    pub(super) fn count(&self, feedback: &Feedback) {
        match feedback {
            Feedback::Answer(Answer::Ack { .. }) => self.counts.acks.inc(),
            Feedback::Answer(Answer::Nack { .. }) => self.counts.nacks.inc(),
            _ => {}
        }
    }

    fn handle_shard_event(&mut self, event: ShardEvent) {
        match event {
            ShardEvent::Unlinked => self.link = None,
            ShardEvent::Keys(_) => self.doubt_all_tokens(),
            _ => {}
        }
        self.shard.handle_event(event, self.now);
    }

    fn open_stream(
        &mut self,
        Handover { opening, mut socket, mut early, permit, span }: Handover,
    ) -> io::Result<()> {
        let Opening { identity, claims, framing, shrinking, heartbeat_seconds, head, subscribe } = opening;
        let id = self.shard.connect(identity, SubscriberKind::Stream);
        let registered = self.poll.registry().register(
            &mut socket.tcp,
            Token(id),
            Interest::READABLE | Interest::WRITABLE,
        );
        registered.inspect_err(|_| self.shard.disconnect(id, self.now))?;
        let stream = Stream {
            socket,
            framing,
            shrinking,
            heartbeat_seconds,
            claims,
            decoder: Decoder::default(),
            allowance: Allowance::new(self.now),
            backlog: None,
            phase: Phase::Open,
            heard_at: self.now,
            wrote_at: self.now,
            read_deferred: false,
            hung_up: false,
            _permit: permit,
        };
        self.gauge_of(framing).inc();
        self.peers.replace(id, Peer::Stream(stream));
        self.send(id, |stream, now| stream.send(&head, now));
        if tracing::enabled!(tracing::Level::DEBUG) {
            tracing::debug!(parent: &span, ?framing, shard = self.number, "the stream began");
            self.spans.insert(id, span);
        }
        self.watch_token(id);
        // A drain may have begun while the connection was on its way here.
        self.close_if_draining(id);
        if let Some(subscribe) = subscribe {
            self.shard.subscribe(id, subscribe, self.now);
        }
        self.decode(id, &mut early);
        Ok(())
    }

    fn begin_pull(&mut self, Pull { ticket, identity, subscribe, acked, takes_audits, deliveries }: Pull) {
        if self.drain.is_some() {
            return;
        }
        let kind = if takes_audits { SubscriberKind::AuditedPull } else { SubscriberKind::Pull };
        let (id, channel) = (self.shard.connect(identity, kind), subscribe.channel.clone());
        self.peers.replace(id, Peer::Pull(deliveries));
        self.pulls.insert(ticket, id);
        self.state.metrics.polls.inc();
        self.shard.subscribe(id, subscribe, self.now);
        if let Some(ack) = acked {
            self.counts.acks.inc();
            // It comes back only if the subscription was refused, which the pull is about to learn.
            let _ = self.shard.answer_on(id, &channel, ack, self.now);
        }
        self.serve(id);
    }

    pub(super) fn end_pull(&mut self, ticket: u64) {
        if let Some(id) = self.pulls.remove(&ticket) {
            self.peers.replace(id, Peer::Vacant);
            self.shard.disconnect(id, self.now);
            self.state.metrics.polls.dec();
        }
    }
}
