//! What a shard hears from the center, by way of replication.

use std::{sync::Arc, time::Instant};

use deltafan_core::ChannelName;
use deltafan_link::{Lookup, Slots, Up};

use super::{
    Context, EdgeError, Link, Notice, Shard, SubscriberId,
    audience::AudienceId,
    lookups::{LookupKey, Lookups},
    resume::ResumePoint,
    slot::{Note, Slot},
    subscription::Holding,
};
use crate::replication::{ChannelView, LookupResult, ShardEvent};

impl Shard {
    /// Takes an event from replication.
    pub fn handle_event(&mut self, event: ShardEvent, now: Instant) {
        match event {
            ShardEvent::Linked => {
                self.set_link(Link::Up);
                self.context.slot_table.set_mark(0);
            }
            ShardEvent::Announce if self.context.link != Link::Up => {}
            ShardEvent::Announce => {
                self.context.link = Link::Reporting;
                let reports = self.context.slot_table.announce_all(now);
                self.context.outbox.extend(reports.into_iter().map(Up::Report));
            }
            ShardEvent::Unlinked => self.set_link(Link::Expected),
            ShardEvent::Stale => self.set_link(Link::Lost),
            ShardEvent::Supplied { is_supplied } => {
                self.context.is_supplied = is_supplied;
                for id in self.subscriber_ids() {
                    self.wake(id);
                }
            }
            ShardEvent::Keys(keys) => self.context.keys = keys,
            ShardEvent::View(view) => self.handle_view(view, now),
            ShardEvent::NotHeld(channel) => {
                if let Some(id) = self.context.audiences.find(&channel) {
                    self.context.audiences[id].is_not_held = true;
                    self.wake_audience(id);
                }
            }
            ShardEvent::LookedUp(lookup, result) => self.handle_lookup(&lookup, &result),
            ShardEvent::Probe(channel, slots) => {
                self.repeat_results(&channel, &slots, now);
                self.prompt(&channel, slots, now, |slot| slot.probe_due = true);
            }
            ShardEvent::Repair(channel, slots) => {
                self.prompt(&channel, slots, now, |slot| slot.repair_due = true)
            }
            ShardEvent::Retry(channel, slots, keep) => {
                for id in self.context.slot_table.in_slots(&channel, &slots) {
                    self.context.slot_table.withdraw_above(id, keep, now);
                }
                self.prompt(&channel, slots, now, |slot| slot.repair_due = true)
            }
            ShardEvent::Refuse(channel, slots, reason) => self.refuse(&channel, slots, &reason, now),
            ShardEvent::Decline(channel, reason) => self.decline(&channel, &reason, now),
            ShardEvent::Audit(channel, id) => self.audit(&channel, id, now),
            ShardEvent::Mark(mark) => {
                self.report_now(now);
                self.context.slot_table.set_mark(mark);
            }
            ShardEvent::Settled(sequence) => {
                for channel in self.context.slot_table.settle(sequence) {
                    self.context.audiences.drop_if_deserted(&channel);
                }
            }
        }
    }

    fn subscriber_ids(&self) -> Vec<SubscriberId> {
        self.subscribers.iter().map(|(id, _)| id).collect()
    }

    /// Drops all that belonged to the link as it was: the unsent messages, the lookups and their replies.
    fn set_link(&mut self, link: Link) {
        self.context.link = link;
        self.context.outbox.clear();
        for audience in std::mem::take(&mut self.context.audiences.with_lookups) {
            self.context.audiences[audience].lookups = Lookups::default();
        }
        for id in self.subscriber_ids() {
            for subscription in &mut self.subscribers[id].subscriptions {
                subscription.told_stale = false;
                if let Holding::Unplaced(resume) = &mut subscription.holding {
                    resume.reply = None;
                }
            }
            self.wake(id);
        }
    }

    fn handle_view(&mut self, view: Arc<ChannelView>, now: Instant) {
        let Some(id) = self.context.audiences.find(&view.channel) else { return };
        let was_published = self.context.audiences[id].is_published();
        for member in self.context.audiences[id].take_view(view, now) {
            self.wake(member);
        }
        let Context { audiences, slot_table, .. } = &mut self.context;
        if !was_published && audiences[id].is_published() {
            audiences.stop_counting_as_unpublished(id);
            slot_table.note_published(&audiences[id].channel);
        }
    }

    fn handle_lookup(&mut self, lookup: &Lookup, result: &LookupResult) {
        let Some(id) = self.context.audiences.find(&lookup.channel) else { return };
        let key = LookupKey::from(lookup);
        self.context.audiences[id].lookups.finish(key, result);
        // A divergence can end, so resume points do not keep that reply. The audience keeps it until the
        // channel next changes.
        let lasting = !matches!(result, LookupResult::Foreign);
        self.wake_unplaced(id, |resume, view| {
            if lasting && resume.key(view) == key {
                resume.reply = Some((key, result.clone()));
            }
        });
    }

    /// Shows `visit` the resume point of each member that has not been placed yet, and wakes those members.
    fn wake_unplaced(&mut self, id: AudienceId, mut visit: impl FnMut(&mut ResumePoint, &ChannelView)) {
        let audience = &self.context.audiences[id];
        let Some(view) = &audience.view else { return };
        for (_, member) in &audience.members {
            let own = self.subscribers[*member].subscriptions.iter_mut().find(|own| own.audience == id);
            if let Some(Holding::Unplaced(resume)) = own.map(|own| &mut own.holding) {
                visit(resume, view);
                super::wake(&mut self.subscribers, &mut self.ready, *member);
            }
        }
    }

    fn repeat_results(&mut self, channel: &ChannelName, slots: &Slots, now: Instant) {
        let slot_table = &mut self.context.slot_table;
        for id in slot_table.in_slots(channel, slots) {
            if slot_table[id].results.is_some()
                && let Some(results) = &mut slot_table.report_on(id, now).results
            {
                results.repeat();
            }
        }
    }

    /// Marks a probe or a repair as due in each of the slots, and wakes their subscribers.
    fn prompt(&mut self, channel: &ChannelName, slots: Slots, now: Instant, mark_due: impl Fn(&mut Slot)) {
        for id in self.context.slot_table.in_slots(channel, slots) {
            let slot = &mut self.context.slot_table[id];
            mark_due(slot);
            let Slot { stream, poll, .. } = *slot;
            if stream.is_some_and(|stream| self.subscribers[stream].receiving) {
                self.context.slot_table.report_on(id, now).note(Note::Receiving);
            }
            for subscriber in stream.into_iter().chain(poll) {
                self.wake(subscriber);
            }
        }
    }

    /// Ends the subscriptions of edges that the center has no room for.
    fn refuse(&mut self, channel: &ChannelName, slots: Slots, reason: &Arc<str>, now: Instant) {
        for id in self.context.slot_table.in_slots(channel, slots) {
            self.context.slot_table.refuse(id, Arc::clone(reason));
            let Slot { stream, poll, .. } = self.context.slot_table[id];
            for subscriber in stream.into_iter().chain(poll) {
                self.unsubscribe(subscriber, channel, now);
                self.notify(subscriber, Notice::error(channel, EdgeError::TooManyEdges(Arc::clone(reason))));
            }
        }
    }

    /// Ends all subscriptions to a name that the center does not let the relay follow.
    fn decline(&mut self, channel: &ChannelName, reason: &Arc<str>, now: Instant) {
        let Some(id) = self.context.audiences.find(channel) else { return };
        for member in self.context.audiences[id].decline() {
            self.unsubscribe(member, channel, now);
            self.notify(member, Notice::error(channel, EdgeError::Declined(Arc::clone(reason))));
        }
    }

    fn audit(&mut self, channel: &ChannelName, audit: u64, now: Instant) {
        for id in self.context.slot_table.all_of(channel) {
            if let Some(stream) = self.context.slot_table[id].stream
                && let Some(index) = self.index_of(stream, channel)
            {
                self.subscribers[stream].subscriptions[index].audit_due = Some(audit);
                self.wake(stream);
            } else if let Slot { pulling: Some(pulling), poll, .. } = &mut self.context.slot_table[id] {
                if pulling.takes_audits {
                    pulling.audit_due = Some(audit);
                    if let Some(poll) = *poll {
                        self.wake(poll);
                    }
                } else {
                    // The digest in a poll cannot stand in for an audit. It shows what the edge received, and
                    // not what it uses.
                    self.context.slot_table.report_on(id, now).note(Note::Unaudited(audit));
                }
            }
        }
    }
}
