//! A shard's edges, by slot, and the reports that tell the center about them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, HashMap, VecDeque},
    ops::{Index, IndexMut},
    time::{Duration, Instant},
};

use deltafan_core::{ChannelName, EdgeId, Labels, Version, protocol::Answer};
use deltafan_link::Report;
use slab::Slab;

use super::{
    draft::Draft,
    seat::{Pulling, Said, Seat},
};

/// How long an edge that pulls counts as online after a request.
const PULL_ONLINE: Duration = Duration::from_secs(90);
const MAX_SEATS_PER_REPORT: usize = 8192;
/// A report waits this long for each answer that is still to come, so that a large sweep makes few
/// reports and its last answer is reported at once.
const DELAY_PER_AWAITED: Duration = Duration::from_millis(1);
const LONGEST_DELAY: Duration = Duration::from_millis(600);
/// A rollout's gate is waiting for nacks.
const LONGEST_NACK_DELAY: Duration = Duration::from_millis(10);
/// The answer of an edge that is not online here waits this long, so that it does not overtake the
/// subscription that the edge has just made elsewhere, whose withdrawal would erase it.
const VISITOR_DELAY: Duration = Duration::from_millis(50);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);

pub(super) type SeatId = usize;

#[derive(Debug, Default)]
pub(super) struct Roster {
    shard: u32,
    max_seats: usize,
    seats: Slab<Seat>,
    by_edge: HashMap<(ChannelName, EdgeId), SeatId>,
    by_slot: HashMap<ChannelName, Slab<SeatId>>,
    pull_expiries: BinaryHeap<Reverse<(Instant, SeatId)>>,
    /// Seats whose edges have left, each kept until that report is settled.
    leaving: VecDeque<(u64, SeatId)>,

    next_report: Vec<SeatId>,
    news_since: Option<Instant>,
    has_nack: bool,
    has_withdrawal: bool,
    has_visitor: bool,
    reported_at: Option<Instant>,
    sequence: u64,
    settled: u64,
    mark: u64,
}

impl Roster {
    pub(super) fn new(shard: u32, max_seats: usize) -> Self {
        Self { shard, max_seats, ..Self::default() }
    }

    /// The edge's seat, new if need be. `None` if the roster is full.
    pub(super) fn seat(&mut self, channel: &ChannelName, edge: &EdgeId, now: Instant) -> Option<SeatId> {
        let key = (channel.clone(), edge.clone());
        if let Some(id) = self.by_edge.get(&key) {
            return Some(*id);
        }
        if self.seats.len() >= self.max_seats {
            return None;
        }
        let slots = self.by_slot.entry(channel.clone()).or_insert_with(|| Slab::with_capacity(1));
        let slot = slots.insert(self.seats.vacant_key()) as u32;
        let id = self.seats.insert(Seat::new(channel.clone(), edge.clone(), slot));
        self.by_edge.insert(key, id);
        self.report_on(id, now);
        Some(id)
    }

    pub(super) fn in_slots(
        &self,
        channel: &ChannelName,
        slots: impl IntoIterator<Item = u32>,
    ) -> Vec<SeatId> {
        let Some(seats) = self.by_slot.get(channel) else { return Vec::new() };
        let slots = slots.into_iter().take_while(|slot| (*slot as usize) < seats.capacity());
        slots.filter_map(|slot| seats.get(slot as usize).copied()).collect()
    }

    /// The seat, for a change that the center must hear of.
    pub(super) fn report_on(&mut self, id: SeatId, now: Instant) -> &mut Seat {
        let seat = &mut self.seats[id];
        if !seat.in_next_report {
            if seat.last_report <= self.settled {
                seat.unsettled = Said::default();
            }
            seat.in_next_report = true;
            self.next_report.push(id);
            self.has_visitor |= !seat.is_online() && seat.announced.is_none();
            self.news_since.get_or_insert(now);
        }
        seat
    }

    pub(super) fn record(&mut self, id: SeatId, answer: Answer, now: Instant) {
        self.has_nack |= matches!(answer, Answer::Nack { .. });
        self.report_on(id, now).record(answer);
    }

    /// Takes back the edge's answers above `keep`. This goes up at once, since the edge's next
    /// answer may land on another relay.
    pub(super) fn withdraw_above(&mut self, id: SeatId, keep: Version, now: Instant) {
        self.has_withdrawal = true;
        self.report_on(id, now).withdraw_above(keep);
    }

    /// Announces the edge if it was not online, or has other labels.
    pub(super) fn arrive(&mut self, id: SeatId, labels: &Labels, now: Instant) {
        let seat = &self.seats[id];
        if !seat.is_online() || seat.labels.as_ref() != Some(labels) {
            let seat = self.report_on(id, now);
            seat.labels = Some(labels.clone());
            seat.announced = None;
        }
    }

    /// Keeps the edge online for a while from now.
    pub(super) fn pulled(&mut self, id: SeatId, now: Instant) -> &mut Pulling {
        let online_until = now + PULL_ONLINE;
        let pulling = self.seats[id].pulling.get_or_insert_with(|| {
            self.pull_expiries.push(Reverse((online_until, id)));
            Box::new(Pulling { online_until, position: None, takes_audits: false, audit_due: None })
        });
        pulling.online_until = online_until;
        pulling
    }

    pub(super) fn next_pull_expiry(&self) -> Option<Instant> {
        self.pull_expiries.peek().map(|Reverse((at, _))| *at)
    }

    pub(super) fn expire_pulls(&mut self, now: Instant) {
        while self.next_pull_expiry().is_some_and(|at| at <= now) {
            let Some(Reverse((_, id))) = self.pull_expiries.pop() else { break };
            match self.seats[id].pulling.as_ref().map(|pulling| pulling.online_until) {
                Some(later) if later > now => self.pull_expiries.push(Reverse((later, id))),
                _ => self.report_on(id, now).pulling = None,
            }
        }
    }

    /// When the news should go up, given how many answers are still to come.
    pub(super) fn report_due(&self, awaited: usize) -> Option<Instant> {
        let longest = if self.has_nack { LONGEST_NACK_DELAY } else { LONGEST_DELAY };
        let delay = DELAY_PER_AWAITED.saturating_mul(awaited.try_into().unwrap_or(u32::MAX)).min(longest);
        let delay = match (self.has_withdrawal, self.has_visitor) {
            (true, _) => Duration::ZERO,
            (false, true) => delay.max(VISITOR_DELAY.min(longest)),
            (false, false) => delay,
        };
        let due = self.news_since? + delay;
        Some(self.reported_at.map_or(due, |last| due.max(last + SHORTEST_INTERVAL)))
    }

    pub(super) fn take_reports(&mut self, now: Instant) -> Vec<Report> {
        let news = std::mem::take(&mut self.next_report);
        (self.news_since, self.reported_at) = (None, Some(now));
        (self.has_nack, self.has_withdrawal, self.has_visitor) = (false, false, false);
        news.chunks(MAX_SEATS_PER_REPORT).map(|seats| self.report(seats)).collect()
    }

    /// Every seat and every unsettled answer, for a new link.
    pub(super) fn take_picture(&mut self, now: Instant) -> Vec<Report> {
        self.mark = 0;
        self.leaving.clear();
        for id in self.seats.iter().map(|(id, _)| id).collect::<Vec<_>>() {
            let seat = self.report_on(id, now);
            (seat.announced, seat.unreported) = (None, seat.unsettled);
            seat.notes.clear();
        }
        let mut reports = self.take_reports(now);
        reports.push(Report { completes_picture: true, ..self.report(&[]) });
        reports
    }

    /// Call [`Self::take_reports`] first: what was heard before a mark must not carry it.
    pub(super) fn set_mark(&mut self, mark: u64) {
        self.mark = mark;
    }

    pub(super) fn settle(&mut self, sequence: u64) {
        self.settled = self.settled.max(sequence.min(self.sequence));
        while let Some((report, id)) = self.leaving.pop_front_if(|(report, _)| *report <= self.settled) {
            if self.seats.get(id).is_some_and(|seat| seat.last_report == report && !seat.in_next_report) {
                self.remove(id);
            }
        }
    }

    fn report(&mut self, seats: &[SeatId]) -> Report {
        self.sequence += 1;
        let mut drafts = BTreeMap::new();
        for id in seats {
            let seat = &mut self.seats[*id];
            (seat.in_next_report, seat.last_report) = (false, self.sequence);
            if !seat.is_online() {
                self.leaving.push_back((self.sequence, *id));
            }
            match drafts.get_mut(&seat.channel) {
                Some(draft) => Draft::add(draft, seat),
                None => {
                    drafts.entry(seat.channel.clone()).or_insert(Draft::new(seat.channel.clone())).add(seat)
                }
            }
        }
        let channels = drafts.into_values().map(Draft::finish).collect();
        Report {
            shard: self.shard,
            sequence: self.sequence,
            mark: self.mark,
            completes_picture: false,
            channels,
        }
    }

    fn remove(&mut self, id: SeatId) {
        let Seat { channel, edge, slot, .. } = self.seats.remove(id);
        if let Some(slots) = self.by_slot.get_mut(&channel) {
            slots.remove(slot as usize);
            if slots.is_empty() {
                self.by_slot.remove(&channel);
            }
        }
        self.by_edge.remove(&(channel, edge));
    }
}

impl Index<SeatId> for Roster {
    type Output = Seat;

    fn index(&self, id: SeatId) -> &Seat {
        &self.seats[id]
    }
}

/// For changes that the center need not hear of.
impl IndexMut<SeatId> for Roster {
    fn index_mut(&mut self, id: SeatId) -> &mut Seat {
        &mut self.seats[id]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subscription_on_a_busy_relay_goes_up_before_the_ack_that_follows_it_on_an_idle_one() {
        let (channel, edge, now) = ("waf".parse().unwrap(), "e".parse().unwrap(), Instant::now());
        let (mut busy, mut idle) = (Roster::new(0, 1), Roster::new(0, 1));
        busy.take_reports(now);
        let seat = busy.seat(&channel, &edge, now).unwrap();
        busy.withdraw_above(seat, Version::ZERO, now);
        let seat = idle.seat(&channel, &edge, now).unwrap();
        idle.record(seat, Answer::Ack { version: 1.into(), result: None }, now);
        assert!(busy.report_due(10_000).unwrap() < idle.report_due(0).unwrap());
    }
}
