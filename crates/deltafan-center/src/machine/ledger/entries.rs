//! One channel's entries, and what each answer does to them.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use deltafan_api::Counts;
use deltafan_core::{Answers, Version};
use smallvec::SmallVec;

use super::cohorts::Cohorts;
use super::entry::{Details, Entry, EntryId, Profile};
use super::failures::{Failure, Failures, Group, Text};
use super::paged::{PAGE_ROWS, Paged};
use super::places::Places;
use super::progress::{NO_PROGRESS, Progress, ProgressId, ProgressTable};
use super::standing::{Presence, Standing, Target};
use super::unsaved::Unsaved;
use crate::machine::relays::RelayId;
use crate::machine::time::{Now, WallMs};

/// Passing over an entry costs about this many times less than acting on one.
const SKIPS_PER_VISIT: usize = 32;
/// The most moves that one change remembers at a time.
const KNOWN_MOVES: usize = 1024;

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

/// Entries on their way from one progress to another.
#[derive(Clone, Copy, Default)]
struct Move {
    from: ProgressId,
    to: ProgressId,
    entries: u32,
    unsaved: Unsaved,
    changes_failure: bool,
    /// Whether the caller wants their ids.
    is_wanted: bool,
}

/// A copy is a snapshot, and costs one pointer for each page.
#[derive(Debug, Clone, Default)]
pub(crate) struct Entries {
    /// `None` is a free place.
    details: Paged<Option<Details>>,
    progress_ids: Paged<ProgressId>,
    progress: ProgressTable,
    places: Places,
    cohorts: Cohorts,
    failures: Failures,
    /// What must be written of each page.
    unsaved: SmallVec<[Unsaved; 16]>,
}

impl Entries {
    pub(crate) fn len(&self) -> usize {
        self.places.taken()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn get(&self, id: EntryId) -> Option<Entry<'_>> {
        let (details, progress) =
            (self.details.get(id)?.as_ref()?, self.progress.get(self.progress_ids[id])?);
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
        self.touch(ids, |progress| (progress.quiet_since, progress.tries) = (now, progress.tries + 1));
    }

    /// Counts these entries as failed for the version that each `owes` an answer to.
    pub(crate) fn give_up(&mut self, ids: &[EntryId], owes: impl Fn(&Standing) -> Version) {
        self.touch(ids, |progress| progress.tries = 0);
        self.shift(ids, |standing| standing.gave_up = owes(standing), |_, _, _| false);
    }

    /// Takes back the last probe of edges that turned out to be still receiving.
    pub(super) fn excuse_probe(&mut self, ids: &[EntryId]) {
        self.touch(ids, |progress| progress.tries = progress.tries.saturating_sub(1));
    }

    /// `mark` is the report's if the version is rolling out, and else 0.
    pub(super) fn ack(&mut self, ids: &[EntryId], version: Version, result: &Text, mark: u64, now: Now) {
        let change = |standing: &mut Standing| {
            let earlier_mark = if standing.answers.applied() == version { standing.ack_mark } else { 0 };
            if standing.answers.ack(version) && standing.answers.applied() == version {
                // Dropping what is left of an earlier rollout lets the cohorts merge again.
                standing.wave = standing.wave.filter(|(rollout, _)| *rollout >= version);
                standing.ack_mark = mark.max(earlier_mark);
            }
        };
        let recovered = self.shift(ids, change, |progress, before, after| {
            let is_applied = after.answers.applied() == version;
            let is_progress = is_applied && before.answers.applied() != version;
            if is_progress {
                progress.acked_at = now.wall_ms();
                progress.restart_redelivery(now.instant);
            }
            // A repeated ack, as in a pull, need not repeat its result.
            if is_progress || (is_applied && result.is_some()) {
                progress.result.clone_from(result);
            }
            is_progress && before.ends_in_rejection() && !after.ends_in_rejection()
        });
        self.set_reason(&recovered, &None);
    }

    pub(super) fn nack(&mut self, ids: &[EntryId], version: Version, reason: String, now: Now) {
        let change = |standing: &mut Standing| standing.answers.nack(version);
        let rejecting = self.shift(ids, change, |progress, before, after| {
            take_back(progress, before, after, now);
            after.answers.rejected() == version
        });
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
        self.shift(ids, change, |progress, before, after| {
            take_back(progress, before, after, now);
            false
        });
    }

    pub(super) fn set_presence(&mut self, id: EntryId, relay: RelayId, presence: Presence, now: Now) {
        let change = |standing: &mut Standing| {
            (standing.relay, standing.presence) = (relay, presence);
            if standing.is_online() {
                // An edge that redelivery gave up on may answer on its new connection.
                standing.gave_up = Version::ZERO;
            }
        };
        let came_or_left =
            self.shift(&[id], change, |_, before, after| before.is_online() != after.is_online());
        if let Some(details) = self.details[id].as_mut().filter(|_| !came_or_left.is_empty()) {
            details.seen_at = now.wall_ms();
        }
    }

    pub(super) fn restart_redelivery(&mut self, id: EntryId, now: Instant) {
        self.touch(&[id], |progress| progress.restart_redelivery(now));
    }

    pub(super) fn set_profile(&mut self, id: EntryId, profile: Arc<Profile>) {
        if let Some(details) = &mut self.details[id] {
            details.profile = profile;
            self.mark_unsaved(id as usize / PAGE_ROWS, Unsaved::Everything);
        }
    }

    /// An id for [`Entries::insert`], next to `neighbour` if that can be.
    pub(super) fn choose_id(&mut self, neighbour: Option<EntryId>) -> EntryId {
        self.places.choose(neighbour)
    }

    pub(super) fn insert(&mut self, id: EntryId, details: Details, standing: Standing, now: Instant) {
        self.insert_at(id, details, Progress::new(WallMs::default(), None, now), standing);
        self.mark_unsaved(id as usize / PAGE_ROWS, Unsaved::Everything);
    }

    /// Puts an entry at `id`. Places that this skips become free.
    pub(super) fn insert_at(
        &mut self,
        id: EntryId,
        details: Details,
        progress: Progress,
        standing: Standing,
    ) {
        self.places.take(id);
        while self.details.len() < self.places.len() {
            self.progress_ids.push(NO_PROGRESS);
            self.details.push(None);
        }
        let cohort = self.cohorts.open(standing);
        let progress = self.progress.open(Progress { cohort, ..progress });
        self.count_in(progress, 1);
        self.failures.regroup(&[(id, None, group(&standing, &details.reason))]);
        (self.details[id], self.progress_ids[id]) = (Some(details), progress);
    }

    pub(super) fn remove(&mut self, id: EntryId) -> Option<(Details, Standing)> {
        let standing = *self.get(id)?.standing;
        let progress = std::mem::replace(&mut self.progress_ids[id], NO_PROGRESS);
        self.count_out(progress, 1);
        self.places.release(id);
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
    pub(super) fn take_unsaved_page(&mut self, first: usize) -> Option<(usize, Unsaved)> {
        let number = (first..self.unsaved.len()).find(|page| self.unsaved[*page] != Unsaved::Nothing)?;
        let unsaved = std::mem::take(&mut self.unsaved[number]);
        while self.unsaved.last() == Some(&Unsaved::Nothing) {
            self.unsaved.pop();
        }
        Some((number, unsaved))
    }

    /// The ids on a page, free or not.
    pub(super) fn places(&self, page: usize) -> Range<EntryId> {
        let first = page * PAGE_ROWS;
        first as EntryId..(first + self.progress_ids.page(page).len()) as EntryId
    }

    /// The progress of each entry on a page, for [`Entries::answers_in`].
    pub(super) fn progress_ids(&self, page: usize) -> impl Iterator<Item = ProgressId> {
        self.progress_ids.page(page).iter().copied().filter(|progress| *progress != NO_PROGRESS)
    }

    /// The answers of the entries that have `progress`, and when they last acked.
    pub(super) fn answers_in(&self, progress: ProgressId) -> Option<(Answers, WallMs)> {
        Some((self.standing_of(progress)?.answers, self.progress.get(progress)?.acked_at))
    }

    fn standing_of(&self, progress: ProgressId) -> Option<&Standing> {
        Some(self.cohorts.standing(self.progress.get(progress)?.cohort))
    }

    fn ids_matching(
        &self,
        ids: Range<EntryId>,
        wanted: impl Fn(&Standing) -> bool,
    ) -> impl Iterator<Item = EntryId> {
        ids.filter(move |id| self.standing_of(self.progress_ids[*id]).is_some_and(&wanted))
    }

    fn set_reason(&mut self, ids: &[EntryId], reason: &Text) {
        let mut regrouped = Vec::new();
        for &id in ids {
            if let Some(Entry { standing, details, .. }) =
                self.get(id).filter(|it| it.details.reason != *reason)
            {
                regrouped.push((id, group(standing, &details.reason), group(standing, reason)));
                self.details[id].iter_mut().for_each(|details| details.reason.clone_from(reason));
                self.mark_unsaved(id as usize / PAGE_ROWS, Unsaved::Standings);
            }
        }
        self.failures.regroup(&regrouped);
    }

    fn touch(&mut self, ids: &[EntryId], touch: impl Fn(&mut Progress)) {
        self.shift(
            ids,
            |_| {},
            |progress, _, _| {
                touch(progress);
                false
            },
        );
    }

    /// Applies `change` to the standing of each of `ids`, and `touch` to its progress, given the standing before
    /// and after. Returns the ids for which `touch` returned true.
    ///
    /// Every ack takes this path, so both run once for each progress, and not for each entry.
    fn shift(
        &mut self,
        ids: &[EntryId],
        change: impl Fn(&mut Standing),
        touch: impl Fn(&mut Progress, &Standing, &Standing) -> bool,
    ) -> Vec<EntryId> {
        let none = Move { from: NO_PROGRESS, ..Move::default() };
        let mut known = SmallVec::<[_; 1]>::from_elem(none, ids.len().min(KNOWN_MOVES).next_power_of_two());
        let (known, mut forgotten, mut notable) = (&mut known[..], Vec::new(), Vec::new());
        self.progress_ids.warm(ids);
        for run in ids.chunk_by(|left, right| *left as usize / PAGE_ROWS == *right as usize / PAGE_ROWS) {
            let (number, mut unsaved) = (run[0] as usize / PAGE_ROWS, Unsaved::Nothing);
            let page = self.progress_ids.page_mut(number);
            for &id in run {
                let own = &mut page[id as usize % PAGE_ROWS];
                let moved = &mut known[*own as usize & (known.len() - 1)];
                if moved.from != *own {
                    forgotten.extend(Some(*moved).filter(|it| it.entries > 0));
                    *moved = Move::begin(*own, &change, &touch, &mut self.progress, &mut self.cohorts);
                }
                (*own, moved.entries, unsaved) = (moved.to, moved.entries + 1, unsaved.max(moved.unsaved));
                if moved.changes_failure || moved.is_wanted {
                    notable.push((id, *moved));
                }
            }
            self.mark_unsaved(number, unsaved);
        }

        let regroup = |(id, moved): &(EntryId, Move)| {
            let reason = &self.details[*id].as_ref().filter(|_| moved.changes_failure)?.reason;
            Some((
                *id,
                group(self.standing_of(moved.from)?, reason),
                group(self.standing_of(moved.to)?, reason),
            ))
        };
        let regrouped: Vec<_> = notable.iter().filter_map(regroup).collect();
        self.failures.regroup(&regrouped);
        // Adding comes first, so that no progress or cohort is closed while entries are on their way to it.
        let moves = || known.iter().chain(&forgotten).filter(|it| it.entries > 0 && it.from != it.to);
        moves().for_each(|moved| self.count_in(moved.to, moved.entries));
        moves().for_each(|moved| self.count_out(moved.from, moved.entries));
        notable.into_iter().filter(|(_, moved)| moved.is_wanted).map(|(id, _)| id).collect()
    }

    fn count_in(&mut self, progress: ProgressId, entries: u32) {
        self.progress.get(progress).inspect(|it| self.cohorts.add(it.cohort, entries));
        self.progress.add(progress, entries);
    }

    fn count_out(&mut self, progress: ProgressId, entries: u32) {
        self.progress.get(progress).inspect(|it| self.cohorts.remove(it.cohort, entries));
        self.progress.remove(progress, entries);
    }
}

fn group(standing: &Standing, reason: &Text) -> Group {
    Failure::of(standing).map(|failure| (failure, reason.clone()))
}

/// Follows a nack or a withdrawal.
fn take_back(progress: &mut Progress, before: &Standing, after: &Standing, now: Now) {
    if before != after {
        progress.restart_redelivery(now.instant);
    }
    progress.result.take_if(|_| before.answers.applied() != after.answers.applied());
}

impl Move {
    fn begin(
        from: ProgressId,
        change: impl Fn(&mut Standing),
        touch: impl Fn(&mut Progress, &Standing, &Standing) -> bool,
        table: &mut ProgressTable,
        cohorts: &mut Cohorts,
    ) -> Self {
        let Some(old) = table.get(from) else { return Self { from, to: from, ..Self::default() } };
        let (before, mut new) = (*cohorts.standing(old.cohort), old.clone());
        let mut after = before;
        change(&mut after);
        let is_wanted = touch(&mut new, &before, &after);
        if after != before {
            new.cohort = cohorts.open(after);
        }
        let unsaved =
            if new.result == old.result { Unsaved::between(&before, &after) } else { Unsaved::Standings };
        let changes_failure = Failure::of(&before) != Failure::of(&after);
        let to = if new == *old { from } else { table.open(new) };
        Self { from, to, entries: 0, unsaved, changes_failure, is_wanted }
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    fn add(entries: &mut Entries, standing: Standing, now: Instant) -> EntryId {
        let (id, (profile, seen_at, reason)) = (entries.choose_id(None), Default::default());
        entries.insert(id, Details { edge: "e".parse().unwrap(), profile, seen_at, reason }, standing, now);
        id
    }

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
                0 | 1 => {
                    (0..60).for_each(|_| _ = add(&mut entries, Standing::new(relay, presence), now.instant))
                }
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
    fn entries_that_ack_together_share_one_progress_however_they_came() {
        let (start, mut entries) = (Instant::now(), Entries::default());
        let at =
            |ms| Now { instant: start + std::time::Duration::from_millis(ms), wall: SystemTime::UNIX_EPOCH };
        let arrive =
            |ms| add(&mut entries, Standing::new(RelayId::default(), Presence::Online), at(ms).instant);
        let ids: Vec<_> = (0..3000).map(arrive).collect();
        assert_eq!(entries.progress.len(), 3000);

        entries.ack(&ids[..1000], 1.into(), &None, 0, at(5000));
        entries.ack(&[&ids[1000..], &ids[2000..]].concat(), 1.into(), &None, 0, at(5001));
        assert_eq!(entries.progress.len(), 2);
        ids.into_iter().for_each(|id| drop(entries.remove(id)));
        assert_eq!((entries.progress.len(), entries.groups(Version::ZERO).count()), (0, 0));
    }

    #[test]
    fn a_count_for_the_newest_version_visits_nothing_of_what_churn_has_left_behind() {
        let (now, mut entries) = (Instant::now(), Entries::default());
        for version in 1..=500_u32 {
            let standing = Standing::new(RelayId::default(), Presence::Offline { newest: version.into() });
            add(&mut entries, standing, now);
        }
        let counts = entries.counts(Target { version: 500.into(), rolling_out: false });
        assert_eq!((counts.offline, counts.expected, entries.groups(500.into()).count()), (500, 1, 2));
    }
}
