//! What subscribers do: come, subscribe, answer and go.

use std::{collections::VecDeque, time::Instant};

use deltafan_core::{
    ChannelName, EdgeId, Position, Version,
    protocol::{Answer, Subscribe, code},
};
use smallvec::SmallVec;

use super::{
    Identity, Link, Shard, Stay, Subscriber, SubscriberId,
    delivery::error,
    roster::SeatId,
    seat::Note,
    subscription::{Holding, Subscription},
};

/// Why the relay cannot take something now. Another relay, or a later try, may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Busy {
    #[error("this relay follows as many channels as its --max-channels allows")]
    Channels,
    #[error("this relay tracks as many edges as its --max-slots allows")]
    Slots,
    #[error("this relay has lost the center and does not know that version; send the answer again later")]
    CannotKeep,
}

impl Shard {
    /// Adds a subscriber with no subscriptions.
    pub fn connect(&mut self, identity: Identity, stay: Stay) -> SubscriberId {
        self.subscribers.insert(Subscriber {
            identity,
            stay,
            subscriptions: SmallVec::new(),
            turn: 0,
            notices: VecDeque::new(),
            ready: false,
            waits_for_pace: false,
            receiving: false,
        })
    }

    /// Removes a subscriber. If a newer stream has taken over its edge id, nothing else changes.
    pub fn disconnect(&mut self, id: SubscriberId, now: Instant) {
        if let Some(subscriber) = self.subscribers.try_remove(id) {
            subscriber.subscriptions.into_iter().for_each(|subscription| self.end(id, subscription, now));
        }
    }

    /// The subscriber's edge id; `None` for an observer.
    pub fn edge_of(&self, id: SubscriberId) -> Option<&EdgeId> {
        self.subscribers.get(id)?.identity.edge.as_ref()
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
            let message = format!("a connection may hold {limit} subscriptions; unsubscribe or open another");
            return self.notify(id, error(&channel, code::TOO_MANY_SUBSCRIPTIONS, message));
        }
        let seat = match self.take_seat(id, &subscribe, now) {
            Ok(seat) => seat,
            Err(busy) => return self.notify(id, error(&channel, code::UNAVAILABLE, busy.to_string())),
        };
        let subscriptions = &mut self.subscribers[id].subscriptions;
        if let Some(earlier) = earlier.map(|index| &mut subscriptions[index]) {
            earlier.stop_awaiting(&mut self.around);
            let (audit_due, told_stale) = (earlier.audit_due, earlier.told_stale);
            *earlier = Subscription::new((earlier.audience, earlier.place), seat, subscribe, now);
            (earlier.audit_due, earlier.told_stale) = (audit_due, told_stale);
        } else {
            subscriptions.push(Subscription::new(
                self.around.audiences.join(&channel, id),
                seat,
                subscribe,
                now,
            ));
        }
        self.wake(id);
    }

    /// Ends a subscription, if there is one.
    pub fn unsubscribe(&mut self, id: SubscriberId, channel: &ChannelName, now: Instant) {
        if let Some(index) = self.index_of(id, channel) {
            let subscription = self.subscribers[id].subscriptions.remove(index);
            self.end(id, subscription, now);
        }
    }

    /// Takes an answer that came on a subscription. Without one, it gives the answer back.
    pub fn answer_on(
        &mut self,
        id: SubscriberId,
        channel: &ChannelName,
        answer: Answer,
        now: Instant,
    ) -> Result<(), Answer> {
        let Some(index) = self.index_of(id, channel) else { return Err(answer) };
        let subscription = &mut self.subscribers[id].subscriptions[index];
        subscription.handle_answer(answer, &mut self.around, now);
        if subscription.held || matches!(subscription.holding, Holding::Claimed(_)) {
            self.wake(id);
        }
        Ok(())
    }

    /// Takes an answer from an edge that need not be subscribed here.
    pub fn answer(
        &mut self,
        edge: &EdgeId,
        channel: &ChannelName,
        answer: Answer,
        now: Instant,
    ) -> Result<(), Busy> {
        let audience = self.around.audiences.find(channel);
        if self.around.link != Link::Up && !self.around.can_keep(audience, answer.version()) {
            return Err(Busy::CannotKeep);
        }
        let seat = self.around.roster.seat(channel, edge, now).ok_or(Busy::Slots)?;
        let answer = match self.around.roster[seat].stream {
            Some(stream) => self.answer_on(stream, channel, answer, now).err(),
            None => Some(answer),
        };
        if let Some(answer) = answer.filter(|_| !self.around.roster[seat].foreign) {
            self.around.record(seat, audience, answer, now);
        }
        Ok(())
    }

    /// Takes an edge's report for audit `id`.
    pub fn audited(
        &mut self,
        edge: &EdgeId,
        channel: &ChannelName,
        id: u64,
        position: Position,
        now: Instant,
    ) -> Result<(), Busy> {
        let seat = self.around.roster.seat(channel, edge, now).ok_or(Busy::Slots)?;
        self.around.roster.report_on(seat, now).note(Note::Audited(id, position));
        Ok(())
    }

    pub(super) fn index_of(&self, id: SubscriberId, channel: &ChannelName) -> Option<usize> {
        let subscriptions = &self.subscribers.get(id)?.subscriptions;
        subscriptions.iter().position(|own| self.around.audiences[own.audience].channel == *channel)
    }

    /// Puts an edge online, and withdraws what it said of versions that it no longer claims.
    fn take_seat(
        &mut self,
        id: SubscriberId,
        subscribe: &Subscribe,
        now: Instant,
    ) -> Result<Option<SeatId>, Busy> {
        let Subscribe { channel, version, digest, snapshot, withdraw, .. } = subscribe;
        let audience = self.around.audiences.find(channel);
        if audience.is_none() && self.around.audiences.len() >= self.settings.max_channels {
            return Err(Busy::Channels);
        }
        let Subscriber { identity, stay, .. } = &self.subscribers[id];
        let Some(edge) = &identity.edge else { return Ok(None) };
        let roster = &mut self.around.roster;
        let seat = roster.seat(channel, edge, now).ok_or(Busy::Slots)?;

        // A poll that finds nothing new has nothing to withdraw, and costs the center nothing.
        let view = audience.and_then(|audience| self.around.audiences[audience].view.as_ref());
        let unchanged = roster[seat].pulling.is_some()
            && *stay != Stay::Stream
            && view.is_some_and(|view| view.newest_version() == *version);
        roster.arrive(seat, &identity.labels, now);
        match (snapshot, withdraw) {
            (true, _) => roster.withdraw_above(seat, Version::ZERO, now),
            (false, true) => roster.withdraw_above(seat, version.previous(), now),
            (false, false) if unchanged => {}
            (false, false) => roster.withdraw_above(seat, *version, now),
        }

        if *stay != Stay::Stream {
            roster[seat].poll = Some(id);
            let pulling = roster.pulled(seat, now);
            pulling.position = digest.map(|digest| Position { version: *version, digest });
            pulling.takes_audits = *stay == Stay::AuditedPull;
        } else if let Some(older) = roster[seat].stream.replace(id).filter(|older| *older != id) {
            roster.report_on(seat, now).note(Note::Superseded);
            let message =
                "a newer stream has taken this edge id; if that was not you, two machines share the id";
            self.unsubscribe(older, channel, now);
            self.notify(older, error(channel, code::SUPERSEDED, message));
        }
        Ok(Some(seat))
    }

    fn end(&mut self, id: SubscriberId, mut subscription: Subscription, now: Instant) {
        subscription.stop_awaiting(&mut self.around);
        self.around.audiences.leave(subscription.audience, subscription.place, now);
        let Some(seat) = subscription.seat else { return };
        let roster = &mut self.around.roster;
        if roster[seat].poll.take_if(|poll| *poll == id).is_some() {
            roster.pulled(seat, now);
        } else if roster[seat].stream == Some(id) {
            roster.report_on(seat, now).stream = None;
        }
    }
}
