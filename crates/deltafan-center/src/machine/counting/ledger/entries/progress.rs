//! An entry's progress: the part that every ack changes.
//!
//! Entries that were last heard of in the same report share one progress, and each holds only its number. So
//! an ack changes four bytes of an entry, and the rest of the work is done once for all of them.

use std::time::Instant;

use super::cohorts::CohortId;
use super::failures::Text;
use super::paged::Paged;
use crate::machine::running::time::WallMs;

pub(crate) type ProgressId = u32;

pub(crate) const NO_PROGRESS: ProgressId = ProgressId::MAX;
const NO_COHORT: CohortId = CohortId::MAX;

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Progress {
    pub(crate) cohort: CohortId,
    /// The probes since it last came or made progress.
    pub(crate) tries: u8,
    /// When it last came, made progress or was probed.
    pub(crate) quiet_since: Instant,
    /// Zero if it has never acked.
    pub(crate) acked_at: WallMs,
    pub(crate) result: Text,
}

impl Progress {
    /// A progress without a cohort. That is filled in when the entry is inserted.
    pub(crate) fn new(acked_at: WallMs, result: Text, now: Instant) -> Self {
        Self { cohort: NO_COHORT, tries: 0, quiet_since: now, acked_at, result }
    }

    pub(crate) fn restart_redelivery(&mut self, now: Instant) {
        self.quiet_since = now;
        self.tries = 0;
    }
}

#[derive(Debug, Clone)]
enum Row {
    Used {
        progress: Progress,
        entries: u32,
    },
    /// Free rows are linked to each other, so that there is no separate list for a snapshot to copy.
    Free {
        next: Option<ProgressId>,
    },
}

/// A clone is a snapshot, and costs one pointer for each page.
#[derive(Debug, Clone, Default)]
pub(crate) struct ProgressTable {
    rows: Paged<Row>,
    first_free: Option<ProgressId>,
    /// The rows last opened, newest first. Only these are searched for an equal one.
    recent: [ProgressId; 6],
}

impl ProgressTable {
    /// `None` for a number that no entry has.
    pub(crate) fn get(&self, id: ProgressId) -> Option<&Progress> {
        match self.rows.get(id)? {
            Row::Used { progress, .. } => Some(progress),
            Row::Free { .. } => None,
        }
    }

    /// A row with `progress`. If it is new, the caller must [`add`](Self::add) to it.
    pub(crate) fn open(&mut self, progress: Progress) -> ProgressId {
        let equal = self.recent.into_iter().find(|id| self.get(*id) == Some(&progress));
        let id = equal.unwrap_or_else(|| self.insert(progress));
        let place = self.recent.iter().position(|own| *own == id).unwrap_or(self.recent.len() - 1);
        self.recent.copy_within(..place, 1);
        self.recent[0] = id;
        id
    }

    fn insert(&mut self, progress: Progress) -> ProgressId {
        let row = Row::Used { progress, entries: 0 };
        let Some(id) = self.first_free else { return self.rows.push(row) };
        if let Row::Free { next } = std::mem::replace(&mut self.rows[id], row) {
            self.first_free = next;
        }
        id
    }

    pub(crate) fn add(&mut self, id: ProgressId, added: u32) {
        if let Row::Used { entries, .. } = &mut self.rows[id] {
            *entries += added;
        }
    }

    /// A row that no entry has any more is freed.
    pub(crate) fn remove(&mut self, id: ProgressId, removed: u32) {
        match &mut self.rows[id] {
            Row::Used { entries, .. } if *entries > removed => *entries -= removed,
            row => *row = Row::Free { next: self.first_free.replace(id) },
        }
    }

    #[cfg(test)]
    pub(crate) fn len(&self) -> usize {
        (0..self.rows.len() as ProgressId).filter_map(|id| self.get(id)).count()
    }
}
