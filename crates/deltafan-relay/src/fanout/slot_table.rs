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
    slot::{Answered, Pulling, Slot},
    unpublished::UnpublishedNames,
};

use crate::reclaim;

/// How long an edge that pulls counts as online after a request.
const PULL_ONLINE: Duration = Duration::from_secs(90);
/// The center takes a report in one step, so these bound how long a report keeps others waiting there.
const MAX_SLOTS_PER_REPORT: usize = 8192;
const MAX_LINES_PER_REPORT: usize = 1024;
const MAX_CHANNELS_PER_REPORT: usize = 512;
/// A report waits this long for each answer that is still to come, so that a large sweep makes few
/// reports and its last answer is reported at once.
const DELAY_PER_AWAITED: Duration = Duration::from_millis(1);
const LONGEST_DELAY: Duration = Duration::from_millis(600);
/// A rollout's gate is waiting for nacks.
const LONGEST_NACK_DELAY: Duration = Duration::from_millis(10);
/// The answer of an edge that is not online here waits this long, so that it does not overtake the
/// subscription that the edge has just made elsewhere, whose withdrawal would erase it.
const OFFLINE_ANSWER_DELAY: Duration = Duration::from_millis(50);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);

pub(super) type SlotId = usize;

#[derive(Debug, Default)]
pub(super) struct SlotTable {
    shard: u32,
    limit: Limit,
    quota: Quota,
    unpublished: UnpublishedNames<EdgeId>,
    slots: Slab<Slot>,
    by_edge: HashMap<(ChannelName, EdgeId), SlotId>,
    by_number: HashMap<ChannelName, Slab<SlotId>>,
    /// The slots that the center refused on this link, with its reason.
    refused: HashMap<SlotId, Arc<str>>,
    pull_expiries: BinaryHeap<Reverse<(Instant, SlotId)>>,
    /// Slots whose edges have left, each kept until that report is settled.
    leaving: VecDeque<(u64, SlotId)>,

    next_report: Vec<SlotId>,
    unreported_since: Option<Instant>,
    has_nack: bool,
    has_withdrawal: bool,
    has_offline_answer: bool,
    is_draining: bool,
    reported_at: Option<Instant>,
    sequence: u64,
    settled: u64,
    mark: u64,
}

impl SlotTable {
    pub(super) fn new(shard: u32, limit: Limit, unpublished: UnpublishedNames<EdgeId>) -> Self {
        Self { shard, limit, unpublished, ..Self::default() }
    }

    /// The edge's slot, new if need be. An observer has none.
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
        let id =
            self.slots.insert(Slot::new(channel.clone(), edge.clone(), number, token, who.token_is_bound));
        self.slots[id].is_unpublished = is_unpublished;
        self.by_edge.insert(key, id);
        self.report_on(id, now).presence = who.presence;
        Ok(Some(id))
    }

    /// Stops counting the channel among its edges' unpublished names.
    pub(super) fn note_published(&mut self, channel: &ChannelName) {
        for id in self.in_slots(channel, 0..) {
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

    pub(super) fn in_slots(
        &self,
        channel: &ChannelName,
        numbers: impl IntoIterator<Item = u32>,
    ) -> Vec<SlotId> {
        let Some(slots) = self.by_number.get(channel) else { return Vec::new() };
        let numbers = numbers.into_iter().take_while(|number| (*number as usize) < slots.capacity());
        numbers.filter_map(|number| slots.get(number as usize).copied()).collect()
    }

    /// The slot, for a change that the center must hear of.
    pub(super) fn report_on(&mut self, id: SlotId, now: Instant) -> &mut Slot {
        let slot = &mut self.slots[id];
        if !slot.in_next_report {
            if slot.last_report <= self.settled {
                slot.unsettled = Answered::default();
                slot.results.iter_mut().for_each(|results| results.drop_outputs());
            }
            slot.in_next_report = true;
            self.next_report.push(id);
            self.has_offline_answer |= !slot.is_online() && slot.announced.is_none();
            self.unreported_since.get_or_insert(now);
        }
        slot
    }

    pub(super) fn record(&mut self, id: SlotId, answer: Answer, now: Instant) {
        self.has_nack |= matches!(answer, Answer::Nack { .. });
        let slot = self.report_on(id, now);
        // The goodbye was that of an earlier process with this id, if a stream goes on answering.
        slot.said_goodbye &= slot.stream.is_none();
        slot.record(answer);
    }

    /// Takes back the edge's answers above `keep`. This goes up at once, since the edge's next
    /// answer may land on another relay.
    pub(super) fn withdraw_above(&mut self, id: SlotId, keep: Version, now: Instant) {
        self.has_withdrawal = true;
        self.report_on(id, now).withdraw_above(keep);
    }

    /// Announces the edge if it was not online, has said goodbye, or has changed.
    pub(super) fn arrive(&mut self, id: SlotId, who: &Identity, now: Instant) {
        let slot = &self.slots[id];
        let is_as_announced = slot.labels.as_ref() == Some(&who.labels)
            && slot.presence == who.presence
            && slot.release == who.release
            && slot.only_receives == who.only_receives;
        if !slot.is_online() || slot.said_goodbye || !is_as_announced {
            let slot = self.report_on(id, now);
            (slot.labels, slot.presence) = (Some(who.labels.clone()), who.presence);
            slot.only_receives = who.only_receives;
            slot.release.clone_from(&who.release);
            (slot.announced, slot.said_goodbye) = (None, false);
        }
    }

    pub(super) fn note_goodbye(&mut self, id: SlotId, now: Instant) {
        let slot = self.report_on(id, now);
        (slot.said_goodbye, slot.pulling) = (true, None);
    }

    /// Keeps the edge online for a while from now.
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
            // A goodbye ends the pulling early, and leaves its expiry behind.
            match self.slots.get_mut(id).and_then(|it| it.pulling.as_mut()).filter(|it| it.review_at == at) {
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
        let longest = if self.has_nack { LONGEST_NACK_DELAY } else { LONGEST_DELAY };
        let delay = DELAY_PER_AWAITED.saturating_mul(awaited.try_into().unwrap_or(u32::MAX)).min(longest);
        let delay = match (self.has_withdrawal, self.has_offline_answer) {
            (true, _) => Duration::ZERO,
            (false, true) => delay.max(OFFLINE_ANSWER_DELAY.min(longest)),
            (false, false) => delay,
        };
        let due = self.unreported_since? + delay;
        Some(self.reported_at.map_or(due, |last| due.max(last + SHORTEST_INTERVAL)))
    }

    pub(super) fn take_reports(&mut self, now: Instant) -> Vec<Report> {
        let mut changed = std::mem::take(&mut self.next_report).into_iter();
        (self.unreported_since, self.reported_at) = (None, Some(now));
        (self.has_nack, self.has_withdrawal, self.has_offline_answer) = (false, false, false);
        std::iter::from_fn(|| (changed.len() > 0).then(|| self.report(&mut changed))).collect()
    }

    /// The reports that start a link, with every slot and every unsettled answer. They carry no mark, since
    /// their answers may be older than it.
    pub(super) fn announce_all(&mut self, now: Instant) -> Vec<Report> {
        let mark = std::mem::take(&mut self.mark);
        self.refused.clear();
        self.leaving.clear();
        for id in self.slots.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            let slot = self.report_on(id, now);
            (slot.announced, slot.unreported) = (None, slot.unsettled);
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

    /// Drops the slots of edges that had left by that report. Gives the channels that now have no slot.
    pub(super) fn settle(&mut self, sequence: u64) -> Vec<ChannelName> {
        let mut emptied = Vec::new();
        self.settled = self.settled.max(sequence.min(self.sequence));
        while let Some((report, id)) = self.leaving.pop_front_if(|(report, _)| *report <= self.settled) {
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
        let (mut drafts, mut lines) = (BTreeMap::new(), 0);
        for id in changed.take(MAX_SLOTS_PER_REPORT) {
            let slot = &mut self.slots[id];
            (slot.in_next_report, slot.last_report) = (false, self.sequence);
            if !slot.is_online() {
                self.leaving.push_back((self.sequence, id));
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
        let channels = drafts.into_values().map(Draft::finish).collect();
        let Self { shard, sequence, mark, is_draining: draining, .. } = *self;
        Report { shard, sequence, mark, announced_all: false, draining, channels }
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
        let (channel, now) = ("waf".parse().unwrap(), Instant::now());
        let edge = Identity {
            edge: "e".parse().ok(),
            labels: Default::default(),
            presence: Default::default(),
            only_receives: false,
            checks_expiry: false,
            instance: None,
            release: None,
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
