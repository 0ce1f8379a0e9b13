//! One channel's entries, and what each answer does to them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use deltafan_api::Counts;
use deltafan_core::Version;
use smallvec::SmallVec;

use super::cohorts::{CohortId, Cohorts};
use super::entry::{Details, Entry, EntryId, Profile, Progress};
use super::failures::{Failure, Failures, Group, Text};
use super::paged::{PAGE_ROWS, Paged};
use super::pages::{Page, Unsaved};
use super::standing::{Presence, Standing, Target};
use crate::machine::relays::RelayId;
use crate::machine::time::Now;

/// Passing over an entry costs about this many times less than acting on one.
const SKIPS_PER_VISIT: usize = 32;
const NO_COHORT: CohortId = CohortId::MAX;

/// A visit to all the entries of a channel, made a slice at a time with [`Entries::step`].
#[derive(Debug, Default)]
pub(crate) struct Pass {
    next: Option<EntryId>,
}

impl Pass {
    pub(crate) fn start() -> Self {
        Self { next: Some(0) }
    }

    pub(crate) fn is_running(&self) -> bool {
        self.next.is_some()
    }
}

/// Entries on their way from one cohort to another.
struct Move {
    from: CohortId,
    to: CohortId,
    entries: u32,
    before: Standing,
    after: Standing,
    unsaved: Unsaved,
    changes_failure: bool,
}

/// A copy is a snapshot, and costs one pointer for each page.
#[derive(Debug, Clone, Default)]
pub(crate) struct Entries {
    /// `None` is a free place.
    details: Paged<Option<Details>>,
    progress: Paged<Progress>,
    free: Vec<EntryId>,
    cohorts: Cohorts,
    failures: Failures,
    /// What must be written of each page.
    unsaved: SmallVec<[Unsaved; 16]>,
}

impl Entries {
    pub(crate) fn len(&self) -> usize {
        self.details.len() - self.free.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn get(&self, id: EntryId) -> Option<Entry<'_>> {
        let (details, progress) = (self.details.get(id)?.as_ref()?, &self.progress[id]);
        Some(Entry { id, standing: self.cohorts.standing(progress.cohort), details, progress })
    }

    /// Every entry whose standing `wanted` accepts. This visits the whole fleet, so it belongs in a job.
    pub(crate) fn matching(&self, wanted: impl Fn(&Standing) -> bool) -> impl Iterator<Item = Entry<'_>> {
        self.ids_matching(0..self.details.len() as EntryId, wanted).filter_map(|id| self.get(id))
    }

    /// The next slice of a pass: up to `slice` entries whose standing `wanted` accepts.
    pub(crate) fn step(
        &self,
        pass: &mut Pass,
        slice: usize,
        wanted: impl Fn(&Standing) -> bool,
    ) -> Vec<EntryId> {
        let Some(first) = pass.next else { return Vec::new() };
        let end = self.details.len().min(first as usize + slice * SKIPS_PER_VISIT) as EntryId;
        let found: Vec<_> = self.ids_matching(first..end, wanted).take(slice).collect();
        let next = found.get(slice - 1).map_or(end, |last| last + 1);
        pass.next = Some(next).filter(|next| (*next as usize) < self.details.len());
        found
    }

    /// Standings with their numbers of entries, which are right for `version` and later ones.
    /// The cost does not grow with the fleet.
    pub(crate) fn groups(&self, version: Version) -> impl Iterator<Item = (Standing, u64)> {
        self.cohorts.groups(version).into_iter()
    }

    /// The number of entries whose relay and presence `wanted` accepts.
    pub(crate) fn count_by_presence(&self, wanted: impl Fn(RelayId, Presence) -> bool) -> u64 {
        let groups = self.groups(Version::MAX);
        groups.filter(|(it, _)| wanted(it.relay, it.presence)).map(|(_, entries)| entries).sum()
    }

    pub(crate) fn online(&self) -> u64 {
        self.count_by_presence(|_, presence| presence == Presence::Online)
    }

    pub(crate) fn counts(&self, target: Target) -> Counts {
        let mut counts = Counts::default();
        self.groups(target.version).for_each(|(standing, edges)| standing.count(target, edges, &mut counts));
        counts.summed()
    }

    pub(super) fn failures(&self) -> &Failures {
        &self.failures
    }

    /// Notes the wave that has admitted these entries to the rollout of `version`.
    pub(crate) fn place(&mut self, ids: &[EntryId], version: Version, wave: u8) {
        self.shift(ids, |standing| standing.wave = Some((version, wave)), |_, _, _| false);
    }

    pub(crate) fn count_probe(&mut self, ids: &[EntryId], now: Instant) {
        for id in ids {
            let progress = &mut self.progress[*id];
            (progress.quiet_since, progress.tries) = (now, progress.tries + 1);
        }
    }

    /// Counts these entries as failed for the version that each `owes` an answer to.
    pub(crate) fn give_up(&mut self, ids: &[EntryId], owes: impl Fn(&Standing) -> Version) {
        ids.iter().for_each(|id| self.progress[*id].tries = 0);
        self.shift(ids, |standing| standing.gave_up = owes(standing), |_, _, _| false);
    }

    /// Takes back the last probe of edges that turned out to be still receiving.
    pub(super) fn excuse_probe(&mut self, ids: &[EntryId]) {
        ids.iter().for_each(|id| self.progress[*id].tries = self.progress[*id].tries.saturating_sub(1));
    }

    /// `mark` is the report's if the version is rolling out, and else 0.
    pub(super) fn ack(&mut self, ids: &[EntryId], version: Version, result: &Text, mark: u64, now: Now) {
        let (heard_at, mut recovered) = (now.wall_ms(), Vec::new());
        let change = |standing: &mut Standing| {
            let earlier_mark = if standing.answers.applied() == version { standing.ack_mark } else { 0 };
            if standing.answers.ack(version) && standing.answers.applied() == version {
                // Dropping what is left of an earlier rollout lets the cohorts merge again.
                standing.wave = standing.wave.filter(|(rollout, _)| *rollout >= version);
                standing.ack_mark = mark.max(earlier_mark);
            }
        };
        self.shift(ids, change, |id, progress, Move { before, after, .. }| {
            if after.answers.applied() != version {
                return false;
            }
            let is_progress = before.answers.applied() != version;
            if is_progress {
                progress.acked_at = heard_at;
                progress.restart_redelivery(now.instant);
                if before.ends_in_rejection() && !after.ends_in_rejection() {
                    recovered.push(id);
                }
            }
            // A repeated ack, as in a pull, need not repeat its result.
            let has_new_result = (is_progress || result.is_some()) && progress.result != *result;
            if has_new_result {
                progress.result.clone_from(result);
            }
            has_new_result
        });
        self.set_reason(&recovered, &None);
    }

    pub(super) fn nack(&mut self, ids: &[EntryId], version: Version, reason: String, now: Now) {
        let mut rejecting = Vec::new();
        self.shift(
            ids,
            |standing| standing.answers.nack(version),
            |id, progress, moved| {
                rejecting.extend((moved.after.answers.rejected() == version).then_some(id));
                moved.take_back(progress, now)
            },
        );
        self.set_reason(&rejecting, &Some(Arc::new(reason)));
    }

    /// Takes back the answers to every version above `keep`.
    pub(super) fn withdraw(&mut self, ids: &[EntryId], keep: Version, now: Now) {
        let change = |standing: &mut Standing| {
            if standing.answers.applied() > keep {
                standing.ack_mark = 0;
            }
            standing.answers.withdraw_above(keep);
            standing.gave_up = standing.gave_up.min(keep);
        };
        self.shift(ids, change, |_, progress, moved| moved.take_back(progress, now));
    }

    pub(super) fn set_presence(&mut self, id: EntryId, relay: RelayId, presence: Presence, now: Now) {
        let (is_online, mut was_online) = (presence == Presence::Online, false);
        let change = |standing: &mut Standing| {
            (standing.relay, standing.presence) = (relay, presence);
            if is_online {
                // An edge that redelivery gave up on may answer on its new connection.
                standing.gave_up = Version::ZERO;
            }
        };
        self.shift(&[id], change, |_, _, moved| {
            was_online = moved.before.is_online();
            false
        });
        if let Some(details) = self.details[id].as_mut().filter(|_| was_online != is_online) {
            details.seen_at = now.wall_ms();
        }
    }

    pub(super) fn restart_redelivery(&mut self, id: EntryId, now: Instant) {
        self.progress[id].restart_redelivery(now);
    }

    pub(super) fn set_profile(&mut self, id: EntryId, profile: Arc<Profile>) {
        if let Some(details) = &mut self.details[id] {
            details.profile = profile;
            self.mark_unsaved(id as usize / PAGE_ROWS, Unsaved::Everything);
        }
    }

    /// The id that [`Entries::insert`] will give next.
    pub(super) fn next_id(&self) -> EntryId {
        self.free.last().copied().unwrap_or(self.details.len() as EntryId)
    }

    pub(super) fn insert(&mut self, details: Details, standing: Standing, now: Instant) -> EntryId {
        let id = self.next_id();
        self.free.pop();
        let (acked_at, result) = Default::default();
        let progress = Progress { cohort: NO_COHORT, tries: 0, quiet_since: now, acked_at, result };
        self.insert_at(id, details, progress, standing);
        self.mark_unsaved(id as usize / PAGE_ROWS, Unsaved::Everything);
        id
    }

    /// Puts an entry at `id`. Places that this skips become free.
    pub(super) fn insert_at(
        &mut self,
        id: EntryId,
        details: Details,
        progress: Progress,
        standing: Standing,
    ) {
        while self.details.len() <= id as usize {
            self.progress.push(Progress { cohort: NO_COHORT, ..progress.clone() });
            self.free.extend(Some(self.details.push(None)).filter(|added| *added != id));
        }
        let cohort = self.cohorts.open(standing);
        self.cohorts.add(cohort, 1);
        self.failures.regroup(&[(id, None, group(&standing, &details.reason))]);
        (self.details[id], self.progress[id]) = (Some(details), Progress { cohort, ..progress });
    }

    pub(super) fn remove(&mut self, id: EntryId) -> Option<(Details, Standing)> {
        let standing = *self.get(id)?.standing;
        let progress = &mut self.progress[id];
        self.cohorts.remove(progress.cohort, 1);
        (progress.cohort, progress.result) = (NO_COHORT, None);
        self.free.push(id);
        self.mark_unsaved(id as usize / PAGE_ROWS, Unsaved::Everything);
        let details = self.details[id].take()?;
        self.failures.regroup(&[(id, group(&standing, &details.reason), None)]);
        Some((details, standing))
    }

    pub(super) fn has_unsaved_pages(&self) -> bool {
        !self.unsaved.is_empty()
    }

    pub(super) fn mark_unsaved(&mut self, page: usize, unsaved: Unsaved) {
        if unsaved == Unsaved::Nothing {
            return;
        }
        if self.unsaved.len() <= page {
            self.unsaved.resize(page + 1, Unsaved::Nothing);
        }
        self.unsaved[page] = self.unsaved[page].max(unsaved);
    }

    /// The first unsaved page from `first` on, which then counts as saved.
    pub(super) fn take_unsaved_page(&mut self, first: usize) -> Option<Page> {
        let number = (first..self.unsaved.len()).find(|page| self.unsaved[*page] != Unsaved::Nothing)?;
        let unsaved = std::mem::take(&mut self.unsaved[number]);
        while self.unsaved.last() == Some(&Unsaved::Nothing) {
            self.unsaved.pop();
        }
        let (details, progress) = (self.details.page(number), self.progress.page(number));
        Some(Page { number, unsaved, details, progress, cohorts: self.cohorts.table().clone() })
    }

    fn ids_matching(
        &self,
        ids: Range<EntryId>,
        wanted: impl Fn(&Standing) -> bool,
    ) -> impl Iterator<Item = EntryId> {
        ids.filter(move |id| {
            let cohort = self.progress[*id].cohort;
            cohort != NO_COHORT && wanted(self.cohorts.standing(cohort))
        })
    }

    fn set_reason(&mut self, ids: &[EntryId], reason: &Text) {
        let mut regrouped = Vec::new();
        for &id in ids {
            if let Some(details) = self.details[id].as_mut().filter(|details| details.reason != *reason) {
                let standing = self.cohorts.standing(self.progress[id].cohort);
                regrouped.push((id, group(standing, &details.reason), group(standing, reason)));
                details.reason.clone_from(reason);
                self.mark_unsaved(id as usize / PAGE_ROWS, Unsaved::Standings);
            }
        }
        self.failures.regroup(&regrouped);
    }

    /// Applies `change` to the standing of each of `ids`, and then shows the entry to `touch`, which
    /// returns whether it changed the entry's result.
    ///
    /// Every ack takes this path, so `change` runs once for each cohort, and not for each entry.
    fn shift(
        &mut self,
        ids: &[EntryId],
        change: impl Fn(&mut Standing),
        mut touch: impl FnMut(EntryId, &mut Progress, &Move) -> bool,
    ) {
        let (mut moves, mut regrouped) = (SmallVec::<[Move; 8]>::new(), Vec::new());
        for run in ids.chunk_by(|left, right| *left as usize / PAGE_ROWS == *right as usize / PAGE_ROWS) {
            let (number, mut unsaved) = (run[0] as usize / PAGE_ROWS, Unsaved::Nothing);
            let page = self.progress.page_mut(number);
            for &id in run {
                let progress = &mut page[id as usize % PAGE_ROWS];
                let place =
                    moves.iter().position(|known| known.from == progress.cohort).unwrap_or_else(|| {
                        if moves.len() == moves.inline_size() {
                            Move::finish_all(&mut moves, &mut self.cohorts);
                        }
                        moves.push(Move::begin(progress.cohort, &change, &mut self.cohorts));
                        moves.len() - 1
                    });
                let moved = &mut moves[place];
                (moved.entries, progress.cohort) = (moved.entries + 1, moved.to);
                if moved.changes_failure
                    && let Some(Details { reason, .. }) = &self.details[id]
                {
                    regrouped.push((id, group(&moved.before, reason), group(&moved.after, reason)));
                }
                let has_new_result = touch(id, progress, moved);
                unsaved = unsaved.max(if has_new_result { Unsaved::Standings } else { moved.unsaved });
            }
            self.mark_unsaved(number, unsaved);
        }
        Move::finish_all(&mut moves, &mut self.cohorts);
        self.failures.regroup(&regrouped);
    }
}

fn group(standing: &Standing, reason: &Text) -> Group {
    Failure::of(standing).map(|failure| (failure, reason.clone()))
}

impl Move {
    fn begin(from: CohortId, change: impl Fn(&mut Standing), cohorts: &mut Cohorts) -> Self {
        let before = *cohorts.standing(from);
        let mut after = before;
        change(&mut after);
        let unsaved = Unsaved::between(&before, &after);
        let changes_failure = Failure::of(&before) != Failure::of(&after);
        Self { from, to: cohorts.open(after), entries: 0, before, after, unsaved, changes_failure }
    }

    /// Adds before it removes, so that no cohort is closed while entries are on their way to it.
    fn finish_all(moves: &mut SmallVec<[Self; 8]>, cohorts: &mut Cohorts) {
        moves.iter().for_each(|moved| cohorts.add(moved.to, moved.entries));
        moves.drain(..).for_each(|moved| cohorts.remove(moved.from, moved.entries));
    }

    /// Follows a nack or a withdrawal. Returns whether the entry lost the result of its ack.
    fn take_back(&self, progress: &mut Progress, now: Now) -> bool {
        if self.from != self.to {
            progress.restart_redelivery(now.instant);
        }
        self.before.answers.applied() != self.after.answers.applied() && progress.result.take().is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn counts_and_reasons_equal_a_visit_to_every_entry_and_a_snapshot_never_changes() {
        let now = Now { instant: Instant::now(), wall: SystemTime::UNIX_EPOCH };
        let relays: [RelayId; 3] = ["1", "2", "3"].map(|id| serde_json::from_str(id).unwrap());
        let counted = |entries: &Entries, target| {
            let mut counts = Counts::default();
            entries.matching(|_| true).for_each(|entry| entry.standing.count(target, 1, &mut counts));
            counts.summed()
        };
        let (mut random, mut entries) = (fastrand::Rng::with_seed(1), Entries::default());
        for round in 0..300_u32 {
            let target =
                Target { version: random.u32(1..=round / 10 + 1).into(), rolling_out: random.bool() };
            let (snapshot, counts_before) = (entries.clone(), entries.counts(target));
            let ids: Vec<_> =
                entries.matching(|_| true).map(|it| it.id).filter(|_| random.u8(..4) == 0).collect();
            let (version, relay) = (target.version, relays[random.usize(..3)]);
            let presence =
                [Presence::Online, Presence::Lost, Presence::Offline { newest: version }][random.usize(..3)];
            match random.u8(..9) {
                0 | 1 => (0..60).for_each(|_| {
                    let (profile, seen_at, reason) = Default::default();
                    let details = Details { edge: "e".parse().unwrap(), profile, seen_at, reason };
                    entries.insert(details, Standing::new(relay, presence), now.instant);
                }),
                2 => entries.ack(&ids, version, &None, 0, now),
                3 => entries.nack(&ids, version, format!("no {}", round % 3), now),
                4 => entries.withdraw(&ids, version, now),
                5 => entries.place(&ids, version, 0),
                6 => ids.iter().for_each(|id| entries.set_presence(*id, relay, presence, now)),
                7 => entries.give_up(&ids, |_| version),
                _ => ids.iter().take(30).for_each(|id| drop(entries.remove(*id))),
            }
            assert_eq!(entries.counts(target), counted(&entries, target));
            let visited = entries.matching(|it| it.state(target) == deltafan_api::EdgeState::Failed);
            let groups = entries.failures().of(version).filter(|(reason, _)| reason.is_some());
            let mut grouped: Vec<_> =
                groups.flat_map(|(reason, ids)| ids.iter().map(move |id| (id, reason))).collect();
            grouped.sort_unstable();
            assert_eq!(grouped, visited.map(|it| (it.id, it.reason(target))).collect::<Vec<_>>());
            assert_eq!((snapshot.counts(target), counted(&snapshot, target)), (counts_before, counts_before));
        }
        assert!(entries.len() > 2 * PAGE_ROWS);
    }

    #[test]
    fn a_count_for_the_newest_version_visits_nothing_of_what_churn_has_left_behind() {
        let (now, mut entries) = (Instant::now(), Entries::default());
        for version in 1..=500_u32 {
            let (profile, seen_at, reason) = Default::default();
            let standing = Standing::new(RelayId::default(), Presence::Offline { newest: version.into() });
            entries.insert(Details { edge: "e".parse().unwrap(), profile, seen_at, reason }, standing, now);
        }
        let counts = entries.counts(Target { version: 500.into(), rolling_out: false });
        assert_eq!((counts.offline, counts.expected, entries.groups(500.into()).count()), (500, 1, 2));
    }
}
