//! What a shard hears from the center, by way of replication.

use std::{sync::Arc, time::Instant};

use deltafan_core::{ChannelName, UpdateKey};
use deltafan_link::{Recall, Slots, Up};

use super::{
    Link, Shard,
    audience::AudienceId,
    claim::Claim,
    recall::{Question, Recalls},
    seat::{Note, Seat},
    subscription::Holding,
};
use crate::replication::{ChannelView, Verdict};

/// From replication to a shard.
#[derive(Clone, Debug)]
pub enum News {
    /// A link to the center has begun.
    Linked,
    /// It has ended.
    Unlinked,
    /// It has been down for long enough to tell the edges.
    Stale,
    /// The center's signing keys, and perhaps its revocations, have changed.
    Keys(Arc<[UpdateKey]>),
    /// A channel's new record.
    View(Arc<ChannelView>),
    /// The answer to a recall.
    Verdict(Recall, Verdict),
    /// Make these edges answer again.
    Probe(ChannelName, Slots),
    /// Send these edges a snapshot.
    Repair(ChannelName, Slots),
    /// Ask every online edge what it has applied.
    Audit(ChannelName, u64),
    /// See [`Down::Mark`](deltafan_link::Down::Mark).
    Mark(u64),
    /// Reports up to this one are durable.
    Settled(u64),
}

impl Shard {
    /// Takes news from replication.
    pub fn handle_news(&mut self, news: News, now: Instant) {
        match news {
            News::Linked => {
                self.set_link(Link::Up);
                self.around.outbox.extend(self.around.roster.take_picture(now).into_iter().map(Up::Report));
            }
            News::Unlinked => self.set_link(Link::Expected),
            News::Stale => self.set_link(Link::Lost),
            News::Keys(keys) => self.around.keys = keys,
            News::View(view) => self.handle_view(view, now),
            News::Verdict(recall, verdict) => self.handle_verdict(&recall, &verdict),
            News::Probe(channel, slots) => self.prompt(&channel, slots, now, |seat| seat.probe_due = true),
            News::Repair(channel, slots) => self.prompt(&channel, slots, now, |seat| seat.repair_due = true),
            News::Audit(channel, id) => self.audit(&channel, id, now),
            News::Mark(mark) => {
                self.report_now(now);
                self.around.roster.set_mark(mark);
            }
            News::Settled(sequence) => self.around.roster.settle(sequence),
        }
    }

    fn set_link(&mut self, link: Link) {
        self.around.link = link;
        self.around.outbox.clear();
        for audience in std::mem::take(&mut self.around.audiences.recalling) {
            self.around.audiences[audience].recalls = Recalls::default();
        }
        for id in self.subscribers.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            for subscription in &mut self.subscribers[id].subscriptions {
                subscription.told_stale = false;
                if let Holding::Claimed(claim) = &mut subscription.holding {
                    claim.verdict = None;
                }
            }
            self.wake(id);
        }
    }

    fn handle_view(&mut self, view: Arc<ChannelView>, now: Instant) {
        let Some(id) = self.around.audiences.find(&view.channel) else { return };
        self.around.audiences[id].take_view(view, now).into_iter().for_each(|member| self.wake(member));
    }

    fn handle_verdict(&mut self, recall: &Recall, verdict: &Verdict) {
        let Some(id) = self.around.audiences.find(&recall.channel) else { return };
        let question = Question::from(recall);
        self.around.audiences[id].recalls.answer(question, verdict);
        // A divergence can end, so that verdict is kept only until the channel next changes.
        let lasting = !matches!(verdict, Verdict::Foreign);
        self.wake_claims(id, |claim, view| {
            if lasting && claim.question(view) == question {
                claim.verdict = Some((question, verdict.clone()));
            }
        });
    }

    fn wake_claims(&mut self, id: AudienceId, mut visit: impl FnMut(&mut Claim, &ChannelView)) {
        let audience = &self.around.audiences[id];
        let Some(view) = &audience.view else { return };
        for (_, member) in &audience.members {
            let own = self.subscribers[*member].subscriptions.iter_mut().find(|own| own.audience == id);
            if let Some(Holding::Claimed(claim)) = own.map(|own| &mut own.holding) {
                visit(claim, view);
                super::wake(&mut self.subscribers, &mut self.ready, *member);
            }
        }
    }

    fn prompt(&mut self, channel: &ChannelName, slots: Slots, now: Instant, mark_due: impl Fn(&mut Seat)) {
        for id in self.around.roster.in_slots(channel, slots) {
            let seat = &mut self.around.roster[id];
            mark_due(seat);
            let (stream, poll) = (seat.stream, seat.poll);
            if stream.is_some_and(|stream| self.subscribers[stream].receiving) {
                self.around.roster.report_on(id, now).note(Note::Receiving);
            }
            stream.into_iter().chain(poll).for_each(|subscriber| self.wake(subscriber));
        }
    }

    fn audit(&mut self, channel: &ChannelName, audit: u64, now: Instant) {
        for id in self.around.roster.in_slots(channel, 0..) {
            let seat = &self.around.roster[id];
            if let Some((stream, index)) =
                seat.stream.and_then(|own| Some((own, self.index_of(own, channel)?)))
            {
                self.subscribers[stream].subscriptions[index].audit_due = Some(audit);
                self.wake(stream);
            } else if let Seat { pulling: Some(pulling), poll, .. } = &mut self.around.roster[id] {
                if pulling.takes_audits {
                    pulling.audit_due = Some(audit);
                    if let Some(poll) = *poll {
                        self.wake(poll);
                    }
                } else if let Some(position) = pulling.position {
                    self.around.roster.report_on(id, now).note(Note::Audited(audit, position));
                }
            }
        }
    }
}
