//! A shard's edges, by slot, and the reports that tell the center about them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, HashMap, VecDeque},
    ops::{Index, IndexMut},
    sync::Arc,
    time::{Duration, Instant},
};

use deltafan_core::{ChannelName, EdgeId, Version, protocol::Answer};
use deltafan_link::Report;
use deltafan_server::quota::{Limit, Quota};
use slab::Slab;

use super::{
    EdgeError, Identity,
    draft::Draft,
    report_timer::ReportTimer,
    slot::{Answered, Pulling, Slot},
    unpublished::UnpublishedNames,
};

use crate::reclaim;

/// How long an edge that pulls counts as online after a request.
const PULL_ONLINE: Duration = Duration::from_secs(90);
/// The center handles a report in one step, so these three limits bound how long it keeps other work waiting.
const MAX_SLOTS_PER_REPORT: usize = 8192;
const MAX_LINES_PER_REPORT: usize = 1024;
const MAX_CHANNELS_PER_REPORT: usize = 512;

/// A slot's key within the shard. The center knows a slot by its channel and its [`Slot::number`] instead.
pub(super) type SlotId = usize;

/// A slot that a report has told the center to free.
#[derive(Debug)]
struct Leaving {
    slot: SlotId,
    /// The sequence number of that report.
    report: u64,
}

#[derive(Debug, Default)]
pub(super) struct SlotTable {
    shard: u32,
    limit: Limit,
    quota: Quota,
    unpublished: UnpublishedNames<EdgeId>,
    slots: Slab<Slot>,
    by_edge: HashMap<(ChannelName, EdgeId), SlotId>,
    /// Each channel's slots, by their numbers.
    by_number: HashMap<ChannelName, Slab<SlotId>>,
    /// The slots that the center refused on this link, with its reason.
    refused: HashMap<SlotId, Arc<str>>,
    /// When to check whether each pulling edge has gone offline, soonest first.
    pull_expiries: BinaryHeap<Reverse<(Instant, SlotId)>>,
    /// The slots whose edges have left. Each is kept until the report that says so is settled.
    leaving: VecDeque<Leaving>,

    /// The slots that have changed since the last report.
    next_report: Vec<SlotId>,
    timer: ReportTimer,
    is_draining: bool,
    /// The sequence number of the last report.
    sequence: u64,
    /// The center has made all reports up to this sequence number durable.
    settled: u64,
    /// The newest mark from the center, which reports carry back.
    mark: u64,
}

impl SlotTable {
    pub(super) fn new(shard: u32, limit: Limit, unpublished: UnpublishedNames<EdgeId>) -> Self {
        Self { shard, limit, unpublished, ..Self::default() }
    }

    /// The edge's slot, which is created if need be. An observer has none.
    pub(super) fn slot(
        &mut self,
        channel: &ChannelName,
        who: &Identity,
        is_published: impl FnOnce() -> bool,
        now: Instant,
    ) -> Result<Option<SlotId>, EdgeError> {
        let Some(edge) = &who.edge else { return Ok(None) };
        let key = (channel.clone(), edge.clone());
        if let Some(id) = self.by_edge.get(&key) {
            return match self.refused.get(id) {
                Some(reason) => Err(EdgeError::TooManyEdges(Arc::clone(reason))),
                None => Ok(Some(*id)),
            };
        }
        self.quota.check(Some(&who.token), 1, self.limit).map_err(EdgeError::too_many_slots)?;
        let is_unpublished = !is_published();
        if is_unpublished {
            self.unpublished.check_room(edge)?;
            self.unpublished.add(edge);
        }
        let numbers = self.by_number.entry(channel.clone()).or_insert_with(|| Slab::with_capacity(1));
        let number = numbers.insert(self.slots.vacant_key()) as u32;
        let token = self.quota.take_sharing(&who.token);
        let id = self.slots.insert(Slot {
            token_is_bound: who.token_is_bound,
            is_unpublished,
            ..Slot::new(channel.clone(), edge.clone(), number, token)
        });
        self.by_edge.insert(key, id);
        // The rest of the profile is taken only from a subscription, in `arrive`.
        self.report_on(id, now).profile.presence = who.profile.presence;
        Ok(Some(id))
    }

    /// Stops counting the channel among its edges' unpublished names.
    pub(super) fn note_published(&mut self, channel: &ChannelName) {
        for id in self.all_of(channel) {
            let slot = &mut self.slots[id];
            if std::mem::take(&mut slot.is_unpublished) {
                self.unpublished.remove(&slot.edge);
            }
        }
    }

    /// Notes that the center will not track the slot's edge, which is refused for as long as the slot lasts.
    pub(super) fn refuse(&mut self, id: SlotId, reason: Arc<str>) {
        self.refused.insert(id, reason);
    }

    /// All of a channel's slots.
    pub(super) fn all_of(&self, channel: &ChannelName) -> Vec<SlotId> {
        self.in_slots(channel, 0..)
    }

    /// Those of a channel's slots that have these numbers, which must be in ascending order.
    pub(super) fn in_slots(
        &self,
        channel: &ChannelName,
        numbers: impl IntoIterator<Item = u32>,
    ) -> Vec<SlotId> {
        let Some(slots) = self.by_number.get(channel) else { return Vec::new() };
        let numbers = numbers.into_iter().take_while(|number| (*number as usize) < slots.capacity());
        numbers.filter_map(|number| slots.get(number as usize).copied()).collect()
    }

    /// Gives the slot for a change that the center must hear of, and lists it for the next report.
    pub(super) fn report_on(&mut self, id: SlotId, now: Instant) -> &mut Slot {
        let slot = &mut self.slots[id];
        if !slot.in_next_report {
            if slot.last_report <= self.settled {
                // The center has stored all that the slot has reported, so none of it will have to be
                // repeated.
                slot.unsettled = Answered::default();
                if let Some(results) = &mut slot.results {
                    results.drop_outputs();
                }
            }
            slot.in_next_report = true;
            self.next_report.push(id);
            if !slot.is_online() && !slot.is_announced {
                self.timer.note_offline_answer();
            }
            self.timer.note_change(now);
        }
        slot
    }

    pub(super) fn record(&mut self, id: SlotId, answer: Answer, now: Instant) {
        if matches!(answer, Answer::Nack { .. }) {
            self.timer.note_nack();
        }
        let slot = self.report_on(id, now);
        // If a stream goes on answering, any goodbye came from an earlier process with the same id.
        slot.said_goodbye &= slot.stream.is_none();
        slot.record(answer);
    }

    /// Takes back the edge's answers to every version above `keep`.
    pub(super) fn withdraw_above(&mut self, id: SlotId, keep: Version, now: Instant) {
        self.timer.note_withdrawal();
        self.report_on(id, now).withdraw_above(keep);
    }

    /// Notes a subscription. The edge is announced again if it was not online, has said goodbye, or has
    /// another profile.
    pub(super) fn arrive(&mut self, id: SlotId, who: &Identity, now: Instant) {
        let slot = &self.slots[id];
        let is_as_announced = slot.has_subscribed && slot.profile == who.profile;
        if !slot.is_online() || slot.said_goodbye || !is_as_announced {
            let slot = self.report_on(id, now);
            slot.profile = who.profile.clone();
            slot.has_subscribed = true;
            slot.is_announced = false;
            slot.said_goodbye = false;
        }
    }

    pub(super) fn note_goodbye(&mut self, id: SlotId, now: Instant) {
        let slot = self.report_on(id, now);
        slot.said_goodbye = true;
        slot.pulling = None;
    }

    /// Notes a pull, which keeps the edge online for [`PULL_ONLINE`].
    pub(super) fn pulled(&mut self, id: SlotId, now: Instant) -> &mut Pulling {
        let online_until = now + PULL_ONLINE;
        let pulling = self.slots[id].pulling.get_or_insert_with(|| {
            self.pull_expiries.push(Reverse((online_until, id)));
            Box::new(Pulling { online_until, review_at: online_until, takes_audits: false, audit_due: None })
        });
        pulling.online_until = online_until;
        pulling
    }

    pub(super) fn next_pull_expiry(&self) -> Option<Instant> {
        self.pull_expiries.peek().map(|Reverse((at, _))| *at)
    }

    pub(super) fn expire_pulls(&mut self, now: Instant) {
        while self.next_pull_expiry().is_some_and(|at| at <= now) {
            let Some(Reverse((at, id))) = self.pull_expiries.pop() else { break };
            let pulling = self.slots.get_mut(id).and_then(|slot| slot.pulling.as_mut());
            // A goodbye ends the pulling early but leaves its item in the heap, so an item may be out of
            // date.
            match pulling.filter(|pulling| pulling.review_at == at) {
                Some(pulling) if pulling.online_until > now => {
                    pulling.review_at = pulling.online_until;
                    self.pull_expiries.push(Reverse((pulling.review_at, id)));
                }
                Some(_) => self.report_on(id, now).pulling = None,
                None => {}
            }
        }
    }

    /// When the next report is due, given how many answers are still to come.
    pub(super) fn report_due(&self, awaited: usize) -> Option<Instant> {
        self.timer.due_at(awaited)
    }

    pub(super) fn take_reports(&mut self, now: Instant) -> Vec<Report> {
        let mut changed = std::mem::take(&mut self.next_report).into_iter();
        self.timer.restart(now);
        let mut reports = Vec::new();
        while changed.len() > 0 {
            reports.push(self.report(&mut changed));
        }
        reports
    }

    /// The reports that start a link, with every slot and every unsettled answer. They carry no mark, since
    /// their answers may be older than it.
    pub(super) fn announce_all(&mut self, now: Instant) -> Vec<Report> {
        let mark = std::mem::take(&mut self.mark);
        self.refused.clear();
        self.leaving.clear();
        for id in self.slots.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            let slot = self.report_on(id, now);
            slot.is_announced = false;
            slot.unreported = slot.unsettled;
            slot.notes = Box::default();
        }
        let mut reports = self.take_reports(now);
        reports.push(Report { announced_all: true, ..self.report(&mut std::iter::empty()) });
        self.mark = mark;
        reports
    }

    /// Call [`Self::take_reports`] first: what was heard before a mark must not carry it.
    pub(super) fn set_mark(&mut self, mark: u64) {
        self.mark = mark;
    }

    pub(super) fn begin_drain(&mut self) {
        self.is_draining = true;
    }

    /// Notes that the reports up to `sequence` are durable, and drops the slots of the edges that had left by
    /// then. Returns the channels that now have no slot.
    pub(super) fn settle(&mut self, sequence: u64) -> Vec<ChannelName> {
        let mut emptied = Vec::new();
        self.settled = self.settled.max(sequence.min(self.sequence));
        while let Some(Leaving { slot: id, report }) =
            self.leaving.pop_front_if(|leaving| leaving.report <= self.settled)
        {
            // A slot that has changed since that report is still needed.
            if self.slots.get(id).is_some_and(|slot| slot.last_report == report && !slot.in_next_report) {
                let channel = self.slots[id].channel.clone();
                self.remove(id);
                if !self.by_number.contains_key(&channel) {
                    emptied.push(channel);
                }
            }
        }
        emptied
    }

    /// Takes as many of the `changed` slots as fit in one report.
    fn report(&mut self, changed: &mut impl Iterator<Item = SlotId>) -> Report {
        self.sequence += 1;
        let mut drafts = BTreeMap::new();
        let mut lines = 0;
        for id in changed.take(MAX_SLOTS_PER_REPORT) {
            let slot = &mut self.slots[id];
            slot.in_next_report = false;
            slot.last_report = self.sequence;
            if !slot.is_online() {
                self.leaving.push_back(Leaving { slot: id, report: self.sequence });
            }
            let draft = match drafts.get_mut(&slot.channel) {
                Some(draft) => draft,
                None => drafts.entry(slot.channel.clone()).or_insert(Draft::new(slot.channel.clone())),
            };
            lines -= draft.lines();
            draft.add(slot);
            lines += draft.lines();
            if lines >= MAX_LINES_PER_REPORT || drafts.len() >= MAX_CHANNELS_PER_REPORT {
                break;
            }
        }
        Report {
            shard: self.shard,
            sequence: self.sequence,
            mark: self.mark,
            announced_all: false,
            draining: self.is_draining,
            channels: drafts.into_values().map(Draft::finish).collect(),
        }
    }

    fn remove(&mut self, id: SlotId) {
        let Slot { channel, edge, number, token, is_unpublished, .. } = self.slots.remove(id);
        if is_unpublished {
            self.unpublished.remove(&edge);
        }
        self.quota.give_back(Some(&token), 1);
        self.refused.remove(&id);
        if let Some(numbers) = self.by_number.get_mut(&channel) {
            numbers.remove(number as usize);
            if numbers.is_empty() {
                self.by_number.remove(&channel);
            }
        }
        self.by_edge.remove(&(channel, edge));
        if reclaim::shrink_if_sparse(&mut self.by_edge) {
            self.slots.shrink_to_fit();
            self.by_number.shrink_to_fit();
            self.refused.shrink_to_fit();
            self.pull_expiries.shrink_to_fit();
            self.leaving.shrink_to_fit();
        }
    }
}

impl Index<SlotId> for SlotTable {
    type Output = Slot;

    fn index(&self, id: SlotId) -> &Slot {
        &self.slots[id]
    }
}

/// For changes that the center need not hear of.
impl IndexMut<SlotId> for SlotTable {
    fn index_mut(&mut self, id: SlotId) -> &mut Slot {
        &mut self.slots[id]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscription_on_a_busy_relay_goes_up_before_the_ack_that_follows_it_on_an_idle_one() {
        let channel = "waf".parse().unwrap();
        let now = Instant::now();
        let edge = Identity {
            edge: "e".parse().ok(),
            profile: Default::default(),
            checks_expiry: false,
            instance: None,
            key: deltafan_core::SigningKey::from_seed(&[1; 32]).update_key(),
            token: "t".parse().unwrap(),
            token_is_bound: false,
        };
        let limit = Limit { overall: 1, per_token: 1 };
        let mut busy = SlotTable::new(0, limit, UnpublishedNames::default());
        let mut idle = SlotTable::new(0, limit, UnpublishedNames::default());
        busy.take_reports(now);
        let slot = busy.slot(&channel, &edge, || true, now).unwrap().unwrap();
        busy.withdraw_above(slot, Version::ZERO, now);
        let slot = idle.slot(&channel, &edge, || true, now).unwrap().unwrap();
        idle.record(slot, Answer::ack(1.into()), now);
        assert!(busy.report_due(10_000).unwrap() < idle.report_due(0).unwrap());
    }
}
