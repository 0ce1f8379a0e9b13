//! Changing many entries at once. Every ack takes this path.
//!
//! Entries that share a progress change in the same way. So the change is worked out once for each progress,
//! as a [`Move`], and each entry only gets the number of its new progress.

use smallvec::SmallVec;

use super::Entries;
use super::cohorts::Cohorts;
use super::failures::{Failure, Regrouping, group};
use super::paged::PAGE_ROWS;
use super::progress::{NO_PROGRESS, Progress, ProgressId, ProgressTable};
use crate::machine::counting::ledger::entry::{Entry, EntryId};
use crate::machine::counting::ledger::standing::Standing;
use crate::machine::counting::ledger::storing::unsaved::Unsaved;

/// The most moves that one shift keeps at hand.
const MAX_CACHED_MOVES: usize = 1024;

/// An entry that the caller of [`Entries::shift`] has asked to hear of.
pub(crate) struct Shifted {
    pub(crate) id: EntryId,
    pub(crate) before: Standing,
}

/// Entries on their way from one progress to another.
#[derive(Clone, Copy, Default)]
struct Move {
    from: ProgressId,
    to: ProgressId,
    /// How many entries have made this move so far.
    entries: u32,
    unsaved: Unsaved,
    /// Whether the entries must go into another group of failures.
    changes_failure: bool,
    /// Whether the caller wants their ids.
    is_wanted: bool,
}

impl Entries {
    /// Applies `change` to the standing of each of `ids`, and then `touch` to its progress. `touch` is also
    /// given the standing before and after the change. Returns the entries for which `touch` returned true.
    ///
    /// Both functions run once for each progress, and not for each entry.
    pub(in crate::machine::counting::ledger) fn shift(
        &mut self,
        ids: &[EntryId],
        change: impl Fn(&mut Standing),
        touch: impl Fn(&mut Progress, &Standing, &Standing) -> bool,
    ) -> Vec<Shifted> {
        if ids.is_empty() {
            return Vec::new();
        }
        // The moves are cached by the low bits of the progress that they start from.
        let cache_len = ids.len().min(MAX_CACHED_MOVES).next_power_of_two();
        let mut cache =
            SmallVec::<[_; 1]>::from_elem(Move { from: NO_PROGRESS, ..Move::default() }, cache_len);
        let cache = &mut cache[..];
        let mut evicted = Vec::new();
        let mut notable = Vec::new();

        self.progress_ids.warm(ids);
        let page_of = |id: &EntryId| *id as usize / PAGE_ROWS;
        for run in ids.chunk_by(|left, right| page_of(left) == page_of(right)) {
            let number = page_of(&run[0]);
            let page = self.progress_ids.page_mut(number);
            let mut unsaved = Unsaved::Nothing;
            for &id in run {
                let progress = &mut page[id as usize % PAGE_ROWS];
                let moved = &mut cache[*progress as usize & (cache.len() - 1)];
                if moved.from != *progress {
                    if moved.entries > 0 {
                        evicted.push(*moved);
                    }
                    *moved = Move::begin(*progress, &change, &touch, &mut self.progress, &mut self.cohorts);
                }
                *progress = moved.to;
                moved.entries += 1;
                unsaved = unsaved.max(moved.unsaved);
                if moved.changes_failure || moved.is_wanted {
                    notable.push((id, *moved));
                }
            }
            self.mark_unsaved(number, unsaved);
        }

        // The old standings are read here, before the counts below close the cohorts that have become empty.
        let regrouped: Vec<_> =
            notable.iter().filter_map(|(id, moved)| self.regrouping(*id, moved)).collect();
        self.failures.regroup(&regrouped);
        let wanted = notable
            .iter()
            .filter(|(_, moved)| moved.is_wanted)
            .filter_map(|(id, moved)| Some(Shifted { id: *id, before: *self.standing_of(moved.from)? }))
            .collect();

        // Adding comes first, so that no progress or cohort is closed while entries are on their way to it.
        let moves =
            || cache.iter().chain(&evicted).filter(|moved| moved.entries > 0 && moved.from != moved.to);
        for moved in moves() {
            self.count_in(moved.to, moved.entries);
        }
        for moved in moves() {
            self.count_out(moved.from, moved.entries);
        }
        if self.details.len() == 1 {
            self.drop_spare_rows();
        }
        wanted
    }

    /// `None` if the move leaves the entry in its group of failures.
    fn regrouping(&self, id: EntryId, moved: &Move) -> Option<Regrouping> {
        let reason = &self.details[id].as_ref().filter(|_| moved.changes_failure)?.reason;
        let from = group(self.standing_of(moved.from)?, reason);
        let to = group(self.standing_of(moved.to)?, reason);
        Some(Regrouping { id, from, to })
    }

    /// Rebuilds the tables of a channel with one entry, without the free rows that a move leaves behind. Each
    /// device of a fleet may have such a channel, so those rows would add up.
    fn drop_spare_rows(&mut self) {
        const ONLY_ENTRY: EntryId = 0;
        let Some(Entry { standing, progress, .. }) = self.get(ONLY_ENTRY) else { return };
        let standing = *standing;
        let progress = progress.clone();
        self.cohorts = Cohorts::default();
        self.progress = ProgressTable::default();
        let cohort = self.cohorts.open(standing);
        self.progress_ids[ONLY_ENTRY] = self.progress.open(Progress { cohort, ..progress });
        self.cohorts.add(cohort, 1);
        self.progress.add(self.progress_ids[ONLY_ENTRY], 1);
    }
}

impl Move {
    /// Works out where the entries with the progress `from` go, and opens that progress and its cohort.
    fn begin(
        from: ProgressId,
        change: impl Fn(&mut Standing),
        touch: impl Fn(&mut Progress, &Standing, &Standing) -> bool,
        table: &mut ProgressTable,
        cohorts: &mut Cohorts,
    ) -> Self {
        let Some(old) = table.get(from) else { return Self { from, to: from, ..Self::default() } };
        let before = *cohorts.standing(old.cohort);
        let mut after = before;
        change(&mut after);
        let mut new = old.clone();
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
