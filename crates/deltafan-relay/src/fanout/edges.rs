//! What subscribers do: come, subscribe, answer and go.

use std::time::Instant;

use deltafan_core::{
    ChannelName, Position, Version,
    protocol::{Answer, Subscribe},
};
use smallvec::SmallVec;

use super::{
    EdgeError, Identity, Link, Notice, Shard, Subscriber, SubscriberId, SubscriberKind,
    audience::Leaver,
    slot::Note,
    slot_table::SlotId,
    subscription::{Holding, Subscription},
};

impl Shard {
    /// Adds a subscriber with no subscriptions.
    pub fn connect(&mut self, identity: Identity, kind: SubscriberKind) -> SubscriberId {
        self.subscribers.insert(Subscriber {
            identity,
            kind,
            subscriptions: SmallVec::new(),
            turn: 0,
            ready: false,
            waits_for_pace: false,
            receiving: false,
        })
    }

    /// Removes a subscriber. If a newer stream has taken over its edge id, nothing else changes.
    pub fn disconnect(&mut self, id: SubscriberId, now: Instant) {
        if let Some(subscriber) = self.subscribers.try_remove(id) {
            self.notices.remove(&id);
            for subscription in subscriber.subscriptions {
                self.end(id, subscriber.kind, subscription, now);
            }
        }
    }

    /// Who the subscriber is.
    pub fn identity_of(&self, id: SubscriberId) -> Option<&Identity> {
        Some(&self.subscribers.get(id)?.identity)
    }

    /// Whether the subscriber follows any channel.
    pub fn has_subscriptions(&self, id: SubscriberId) -> bool {
        self.subscribers.get(id).is_some_and(|subscriber| !subscriber.subscriptions.is_empty())
    }

    /// Starts a subscription, or starts it again from another position. The caller has checked the
    /// token's scope. A refusal is sent to the subscriber as an error.
    pub fn subscribe(&mut self, id: SubscriberId, subscribe: Subscribe, now: Instant) {
        let channel = subscribe.channel.clone();
        let earlier = self.index_of(id, &channel);
        let Some(subscriber) = self.subscribers.get(id) else { return };
        let limit = self.settings.max_subscriptions;
        if earlier.is_none() && subscriber.subscriptions.len() >= limit {
            return self.notify(id, Notice::error(&channel, EdgeError::TooManySubscriptions(limit)));
        }
        let slot = match self.take_slot(id, &subscribe, now) {
            Ok(slot) => slot,
            Err(error) => return self.notify(id, Notice::error(&channel, error)),
        };
        let Subscriber { subscriptions, identity, kind, .. } = &mut self.subscribers[id];
        if let Some(index) = earlier {
            subscriptions[index].restart(slot, subscribe, &mut self.context, now);
        } else {
            if let Some(slot) = slot.filter(|_| *kind != SubscriberKind::Stream) {
                self.context.slot_table[slot].open_polls += 1;
            }
            let membership = self.context.audiences.join(&channel, id, identity);
            subscriptions.push(Subscription::new(membership, slot, subscribe, now));
        }
        self.wake(id);
    }

    /// Ends a subscription, if there is one.
    pub fn unsubscribe(&mut self, id: SubscriberId, channel: &ChannelName, now: Instant) {
        if let Some(index) = self.index_of(id, channel) {
            let subscription = self.subscribers[id].subscriptions.remove(index);
            self.end(id, self.subscribers[id].kind, subscription, now);
        }
    }

    /// Takes an answer that came on a stream or a pull. If the subscriber does not follow `channel`, the
    /// answer is given back as the error.
    pub fn answer_on(
        &mut self,
        id: SubscriberId,
        channel: &ChannelName,
        answer: Answer,
        now: Instant,
    ) -> Result<(), Answer> {
        let Some(index) = self.index_of(id, channel) else { return Err(answer) };
        let subscription = &mut self.subscribers[id].subscriptions[index];
        subscription.handle_answer(answer, &mut self.context, now);
        if subscription.held || matches!(subscription.holding, Holding::Unplaced(_)) {
            self.wake(id);
        }
        Ok(())
    }

    /// Takes an answer from an edge that need not be subscribed here. An observer's is ignored.
    pub fn answer(
        &mut self,
        who: &Identity,
        channel: &ChannelName,
        answer: Answer,
        now: Instant,
    ) -> Result<(), EdgeError> {
        let audience = self.context.audiences.find(channel);
        if self.context.link != Link::Reporting && !self.context.can_keep(audience, answer.version()) {
            return Err(EdgeError::CannotKeepAnswer);
        }
        let Some(slot) = self.context.slot(channel, who, now)? else { return Ok(()) };
        let answer = match self.context.slot_table[slot].stream {
            Some(stream) => self.answer_on(stream, channel, answer, now).err(),
            None => Some(answer),
        };
        if let Some(answer) = answer.filter(|_| !self.context.slot_table[slot].foreign) {
            self.context.record(slot, audience, answer, now);
        }
        Ok(())
    }

    /// Takes an edge's report for audit `id`.
    pub fn audited(
        &mut self,
        who: &Identity,
        channel: &ChannelName,
        id: u64,
        position: Position,
        now: Instant,
    ) -> Result<(), EdgeError> {
        self.note(who, channel, Note::Audited { id, position }, now)
    }

    /// Notes that an edge says it is still fetching blobs.
    pub fn still_receiving(
        &mut self,
        who: &Identity,
        channel: &ChannelName,
        now: Instant,
    ) -> Result<(), EdgeError> {
        self.note(who, channel, Note::Receiving, now)
    }

    /// Takes a goodbye that came on a stream, and ends the stream's subscription to `channel`, or all of its
    /// subscriptions. Returns false if there was none to end.
    pub fn goodbye_on(&mut self, id: SubscriberId, channel: Option<&ChannelName>, now: Instant) -> bool {
        let Some(Subscriber { subscriptions, kind, .. }) = self.subscribers.get_mut(id) else { return false };
        let audiences = &self.context.audiences;
        let (ended, kept): (SmallVec<[_; 1]>, _) = std::mem::take(subscriptions)
            .into_iter()
            .partition(|own| channel.is_none_or(|channel| audiences[own.audience].channel == *channel));
        *subscriptions = kept;
        let kind = *kind;
        let had_some = !ended.is_empty();
        for subscription in ended {
            if let Some(slot) = subscription.slot {
                self.context.slot_table.note_goodbye(slot, now);
            }
            self.end(id, kind, subscription, now);
        }
        had_some
    }

    /// Takes the goodbye of an edge that need not be subscribed here.
    pub fn goodbye(&mut self, who: &Identity, channel: &ChannelName, now: Instant) -> Result<(), EdgeError> {
        if let Some(slot) = self.context.slot(channel, who, now)? {
            self.context.slot_table.note_goodbye(slot, now);
        }
        Ok(())
    }

    fn note(
        &mut self,
        who: &Identity,
        channel: &ChannelName,
        note: Note,
        now: Instant,
    ) -> Result<(), EdgeError> {
        let Some(slot) = self.context.slot(channel, who, now)? else { return Ok(()) };
        self.context.slot_table.report_on(slot, now).note(note);
        Ok(())
    }

    /// Where the subscription to `channel` is, among those of the subscriber.
    pub(super) fn index_of(&self, id: SubscriberId, channel: &ChannelName) -> Option<usize> {
        let subscriptions = &self.subscribers.get(id)?.subscriptions;
        subscriptions.iter().position(|own| self.context.audiences[own.audience].channel == *channel)
    }

    /// Puts an edge online, and withdraws its answers to versions that it no longer holds.
    fn take_slot(
        &mut self,
        id: SubscriberId,
        subscribe: &Subscribe,

        now: Instant,
    ) -> Result<Option<SlotId>, EdgeError> {
        let Subscribe { channel, version, snapshot, withdraw, .. } = subscribe;
        let audience = self.context.audiences.find(channel);
        let Subscriber { identity, kind, .. } = &self.subscribers[id];
        if audience.is_none() {
            self.context.audiences.check_room(&identity.token).map_err(EdgeError::too_many_channels)?;
        }
        self.context.audiences.check_room_for_observer(audience, identity)?;

        let Some(slot) = self.context.slot(channel, identity, now)? else { return Ok(None) };
        let slot_table = &mut self.context.slot_table;

        // A repeated poll that finds nothing new has nothing to withdraw, so it causes no report.
        let view = audience.and_then(|audience| self.context.audiences[audience].view.as_ref());
        let unchanged = slot_table[slot].pulling.is_some()
            && *kind != SubscriberKind::Stream
            && view.is_some_and(|view| view.newest_version() == *version);
        slot_table.arrive(slot, identity, now);
        if *snapshot {
            slot_table.withdraw_above(slot, Version::ZERO, now);
        } else if *withdraw {
            slot_table.withdraw_above(slot, version.previous(), now);
        } else if !unchanged {
            slot_table.withdraw_above(slot, *version, now);
        }

        if *kind != SubscriberKind::Stream {
            slot_table[slot].poll = Some(id);

            slot_table.pulled(slot, now).takes_audits = *kind == SubscriberKind::AuditedPull;
        } else if let Some(older) = slot_table[slot].stream.replace(id).filter(|older| *older != id) {
            // An edge has one stream for a channel, so the new one pushes out the older one.
            let older_instance = self.subscribers.get(older).and_then(|older| older.identity.instance);
            let is_a_reconnect = identity.instance.is_some() && identity.instance == older_instance;
            if !is_a_reconnect {
                slot_table.report_on(slot, now).note(Note::Superseded);
            }
            self.unsubscribe(older, channel, now);
            self.notify(older, Notice::error(channel, EdgeError::Superseded));
        }
        Ok(Some(slot))
    }

    /// Takes an ended subscription out of its audience and its slot.
    fn end(&mut self, id: SubscriberId, kind: SubscriberKind, mut subscription: Subscription, now: Instant) {
        subscription.stop_awaiting(&mut self.context);
        let is_pulling_edge = kind != SubscriberKind::Stream && subscription.slot.is_some();
        let leaver = if is_pulling_edge { Leaver::PullingEdge } else { Leaver::Other };
        self.context.audiences.leave(subscription.audience, subscription.place, leaver, now);
        let Some(slot) = subscription.slot else { return };
        let slot_table = &mut self.context.slot_table;
        if kind != SubscriberKind::Stream {
            slot_table[slot].open_polls -= 1;
            let was_newest_poll = slot_table[slot].poll.take_if(|poll| *poll == id).is_some();
            if was_newest_poll && !slot_table[slot].said_goodbye {
                slot_table.pulled(slot, now);
            }
            if !slot_table[slot].is_online() {
                slot_table.report_on(slot, now);
            }
        } else if slot_table[slot].stream == Some(id) {
            slot_table.report_on(slot, now).stream = None;
        }
    }
}
