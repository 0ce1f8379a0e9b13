//! One channel's entries, kept so that they can be counted and changed many at a time.
//!
//! An entry is stored at three levels:
//!
//! 1. Its `Details`, which seldom change, and the number of its progress.
//! 2. Its `progress`, which it shares with the entries that were last heard of in the same report.
//! 3. Its standing, which it shares with all of its cohort (`cohorts`).
//!
//! So a count adds up cohorts, and an ack changes one number in each entry (`shift`). What a standing cannot
//! tell is in an entry's `exceptions`, and what is left of removed entries is in `departed`.

mod cohorts;
pub(super) mod departed;
pub(super) mod exception_index;
pub(super) mod exceptions;
pub(super) mod failures;
mod id_pool;
pub(super) mod paged;
pub(super) mod progress;
pub(super) mod shift;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use deltafan_core::Version;
use deltafan_core::results::Spans;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::cohorts::Cohorts;
use self::departed::Departed;
use self::exception_index::{Affected, ExceptionIndex};
use self::exceptions::{Exceptions, Numbers, SharedExceptions};
use self::failures::{Failures, Regrouping, Text, group};
use self::id_pool::IdPool;
use self::paged::{PAGE_ROWS, Paged};
use self::progress::{NO_PROGRESS, Progress, ProgressId, ProgressTable};
use super::entry::{Details, Entry, EntryId, SharedDetails};
use super::judging::target::Target;
use super::standing::{Contact, OtherRelays, Standing};
use super::storing::unsaved::Unsaved;
use crate::machine::delivering::relays::RelayId;
use crate::machine::running::time::{Now, WallMs};

/// To skip this many entries costs about as much as to act on one.
const SKIPS_PER_VISIT: usize = 32;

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

/// A clone is a snapshot, and costs one pointer for each page.
#[derive(Debug, Clone, Default)]
pub(crate) struct Entries {
    /// By entry id. `None` stands for an id that is free.
    details: Paged<Option<Details>>,
    progress_ids: Paged<ProgressId>,
    progress: ProgressTable,
    id_pool: IdPool,
    cohorts: Cohorts,
    failures: Failures,
    exception_index: ExceptionIndex,
    /// `None` until an edge that was on some list has gone.
    departed: Option<Arc<Departed>>,
    /// Grows with every change.
    revision: u32,
    /// What must be written of each page.
    unsaved: SmallVec<[Unsaved; 16]>,
}

impl Entries {
    pub(crate) fn len(&self) -> usize {
        self.id_pool.taken()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(crate) fn get(&self, id: EntryId) -> Option<Entry<'_>> {
        let details = self.details.get(id)?.as_ref()?;
        let progress = self.progress.get(self.progress_ids[id])?;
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

    /// The standings, each with its number of entries. They give the right counts for `version` and later
    /// ones. The cost does not grow with the fleet.
    pub(crate) fn groups(&self, version: Version) -> impl Iterator<Item = (Standing, u64)> {
        self.cohorts.groups(version).into_iter()
    }

    pub(crate) fn online(&self) -> u64 {
        self.groups(Version::MAX).filter(|(it, _)| it.is_online()).map(|(_, entries)| entries).sum()
    }

    /// Whether `wanted` accepts some entry. It may look only at a standing's class.
    pub(crate) fn has_any(&self, wanted: impl Fn(&Standing) -> bool) -> bool {
        self.cohorts.has_any(wanted)
    }

    pub(crate) fn revision(&self) -> u32 {
        self.revision
    }

    /// Whether the standings alone may give wrong counts.
    pub(crate) fn has_exceptions(&self, target: Target) -> bool {
        self.exception_index.may_have(target)
    }

    /// How many edges have left the list of one wave of the rollout of `version`.
    pub(crate) fn left_wave(&self, version: Version, wave: u8) -> u64 {
        self.departed().map_or(0, |departed| departed.left_wave(version, wave))
    }

    /// Whether it is still known who had to confirm `version`.
    pub(crate) fn knows_list_of(&self, version: Version) -> bool {
        self.departed().is_none_or(|departed| version > departed.unknown_up_to())
    }

    /// Whether over half of those that have answered `version`, or a later one, rejected that very version.
    pub(crate) fn have_mostly_rejected(&self, version: Version) -> bool {
        let target = Target { version, is_superseded: true, ..Target::default() };
        let has_answered = |it: &Standing| it.answered().max(it.gave_up) >= version;
        let answered: u64 =
            self.groups(version).filter(|(it, _)| has_answered(it)).map(|(_, edges)| edges).sum();
        self.affected_by(target).is_some_and(|rejecting| 2 * rejecting.others > answered)
    }

    /// How many entries have exceptions that affect `target`. `None` if it would take long to tell.
    pub(super) fn affected_by(&self, target: Target) -> Option<Affected> {
        self.exception_index.affected_by(target)
    }

    pub(super) fn departed(&self) -> Option<&Departed> {
        self.departed.as_deref()
    }

    /// A change here marks nothing as unsaved. It is stored along with the page of the entry that has gone.
    pub(super) fn departed_mut(&mut self) -> &mut Departed {
        Arc::make_mut(self.departed.get_or_insert_default())
    }

    pub(super) fn failures(&self) -> &Failures {
        &self.failures
    }

    pub(crate) fn count_probe(&mut self, ids: &[EntryId], now: Instant) {
        self.touch(ids, |progress| {
            progress.quiet_since = now;
            progress.tries += 1;
        });
    }

    /// Takes back the last probe of edges that turned out to be still receiving.
    pub(super) fn excuse_probe(&mut self, ids: &[EntryId]) {
        self.touch(ids, |progress| progress.tries = progress.tries.saturating_sub(1));
    }

    pub(super) fn set_contact(
        &mut self,
        id: EntryId,
        relay: RelayId,
        other_relays: OtherRelays,
        contact: Contact,
        listed_until: Version,
        now: Now,
    ) {
        let change = |standing: &mut Standing| {
            standing.relay = relay;
            standing.other_relays = other_relays;
            standing.contact = contact;
            standing.listed_until = listed_until;
            if contact == Contact::Online {
                // An edge that redelivery gave up on may answer on its new connection.
                standing.gave_up = Version::ZERO;
            }
            if contact == Contact::Lost {
                // The edge was online after its goodbye, so the goodbye may have come from an earlier
                // process.
                standing.said_goodbye = false;
            }
        };
        // An edge that returns with its lost relay has never left. After a restart that is true of every
        // edge, so leaving their details alone avoids copying each page that a snapshot shares.
        let has_come_or_left = |_: &mut Progress, before: &Standing, after: &Standing| {
            before.is_online() != after.is_online() && before.contact != Contact::Lost
        };
        let came_or_left = self.shift(&[id], change, has_come_or_left);
        if !came_or_left.is_empty()
            && let Some(details) = &mut self.details[id]
        {
            details.seen_at = now.wall_ms();
        }
    }

    pub(super) fn restart_redelivery(&mut self, id: EntryId, now: Instant) {
        self.touch(&[id], |progress| progress.restart_redelivery(now));
    }

    /// Changes the exceptions of each entry in `ids`. Each id comes with a key, which is passed to `change`.
    /// Entries with the same exceptions and the same key share one call of `change`, and its result.
    pub(super) fn change_exceptions<Key: Copy + Eq + std::hash::Hash>(
        &mut self,
        ids: impl IntoIterator<Item = (EntryId, Key)>,
        numbers: Numbers,
        change: impl Fn(&mut Spans, Key),
    ) {
        struct Replacement {
            old: SharedExceptions,
            new: SharedExceptions,
            entries: u64,
        }
        let address = |exceptions: &SharedExceptions| exceptions.as_ref().map(Arc::as_ptr);

        let mut replacements = FxHashMap::default();
        for (id, key) in ids {
            let Some(entry) = self.get(id) else { continue };
            let old = &entry.details.exceptions;
            let replacement = replacements.entry((address(old), key)).or_insert_with(|| {
                let new = Exceptions::changed(old, numbers, |spans| change(spans, key));
                Replacement { old: old.clone(), new: if new == *old { old.clone() } else { new }, entries: 0 }
            });
            if address(&replacement.old) != address(&replacement.new) {
                replacement.entries += 1;
                if let Some(details) = &mut self.details[id] {
                    details.exceptions.clone_from(&replacement.new);
                }
                self.mark_unsaved(id as usize / PAGE_ROWS, Unsaved::Standings);
            }
        }
        for Replacement { old, new, entries } in replacements.into_values() {
            if entries > 0 {
                self.exception_index.replace(&old, &new, entries);
            }
        }
    }

    pub(super) fn set_shared_details(&mut self, id: EntryId, shared: Arc<SharedDetails>) {
        if let Some(details) = &mut self.details[id] {
            details.shared = shared;
            self.mark_unsaved(id as usize / PAGE_ROWS, Unsaved::Everything);
        }
    }

    /// An id for [`Entries::insert`], next to `neighbour` if that can be.
    pub(super) fn choose_id(&mut self, neighbour: Option<EntryId>) -> EntryId {
        self.id_pool.choose(neighbour)
    }

    pub(super) fn insert(&mut self, id: EntryId, details: Details, standing: Standing, now: Instant) {
        self.insert_at(id, details, Progress::new(WallMs::default(), None, now), standing);
        self.mark_unsaved(id as usize / PAGE_ROWS, Unsaved::Everything);
    }

    /// Puts an entry at `id`. Any ids that this skips become free.
    pub(super) fn insert_at(
        &mut self,
        id: EntryId,
        details: Details,
        progress: Progress,
        standing: Standing,
    ) {
        self.id_pool.take(id);
        while self.details.len() < self.id_pool.len() {
            self.progress_ids.push(NO_PROGRESS);
            self.details.push(None);
        }
        let cohort = self.cohorts.open(standing);
        let progress = self.progress.open(Progress { cohort, ..progress });
        self.count_in(progress, 1);
        self.failures.regroup(&[Regrouping { id, from: None, to: group(&standing, &details.reason) }]);
        self.exception_index.replace(&None, &details.exceptions, 1);
        self.details[id] = Some(details);
        self.progress_ids[id] = progress;
    }

    pub(super) fn remove(&mut self, id: EntryId) -> Option<(Details, Standing)> {
        let standing = *self.get(id)?.standing;
        let progress = std::mem::replace(&mut self.progress_ids[id], NO_PROGRESS);
        self.count_out(progress, 1);
        self.id_pool.release(id);
        self.mark_unsaved(id as usize / PAGE_ROWS, Unsaved::Everything);
        let details = self.details[id].take()?;
        self.failures.regroup(&[Regrouping { id, from: group(&standing, &details.reason), to: None }]);
        self.exception_index.replace(&details.exceptions, &None, 1);
        Some((details, standing))
    }

    pub(super) fn has_unsaved_pages(&self) -> bool {
        !self.unsaved.is_empty()
    }

    pub(super) fn mark_unsaved(&mut self, page: usize, unsaved: Unsaved) {
        if unsaved == Unsaved::Nothing {
            return;
        }
        self.revision = self.revision.wrapping_add(1);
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

    /// The standing of the entries that have `progress`, and when they last acked.
    pub(super) fn answers_in(&self, progress: ProgressId) -> Option<(&Standing, WallMs)> {
        Some((self.standing_of(progress)?, self.progress.get(progress)?.acked_at))
    }

    #[cfg(test)]
    pub(super) fn progress_rows(&self) -> usize {
        self.progress.len()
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

    pub(super) fn set_reason(&mut self, ids: &[EntryId], reason: &Text) {
        let mut regrouped = Vec::new();
        for &id in ids {
            if let Some(Entry { standing, details, .. }) =
                self.get(id).filter(|it| it.details.reason != *reason)
            {
                regrouped.push(Regrouping {
                    id,
                    from: group(standing, &details.reason),
                    to: group(standing, reason),
                });
                if let Some(details) = &mut self.details[id] {
                    details.reason.clone_from(reason);
                }
                self.mark_unsaved(id as usize / PAGE_ROWS, Unsaved::Standings);
            }
        }
        self.failures.regroup(&regrouped);
    }

    pub(super) fn change(&mut self, ids: &[EntryId], change: impl Fn(&mut Standing)) {
        self.shift(ids, change, |_, _, _| false);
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

    fn count_in(&mut self, progress: ProgressId, entries: u32) {
        if let Some(progress) = self.progress.get(progress) {
            self.cohorts.add(progress.cohort, entries);
        }
        self.progress.add(progress, entries);
        self.revision = self.revision.wrapping_add(1);
    }

    fn count_out(&mut self, progress: ProgressId, entries: u32) {
        if let Some(progress) = self.progress.get(progress) {
            self.cohorts.remove(progress.cohort, entries);
        }
        self.progress.remove(progress, entries);
    }
}
