//! The part of an entry that every ack changes. Entries that were heard of together share one.
//!
//! So an entry holds only a number, an ack touches four bytes of it, and the rest is done once for all.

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
    /// Its cohort is set when an entry is given it.
    pub(crate) fn new(acked_at: WallMs, result: Text, now: Instant) -> Self {
        Self { cohort: NO_COHORT, tries: 0, quiet_since: now, acked_at, result }
    }

    pub(crate) fn restart_redelivery(&mut self, now: Instant) {
        (self.quiet_since, self.tries) = (now, 0);
    }
}

#[derive(Debug, Clone)]
enum Row {
    Used {
        progress: Progress,
        entries: u32,
    },
    /// The free rows make a list, so that a snapshot need not copy one.
    Free {
        next: Option<ProgressId>,
    },
}

/// A copy is a snapshot, and costs one pointer for each page.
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
        let id = self.recent.into_iter().find(|id| self.get(*id) == Some(&progress)).unwrap_or_else(|| {
            let row = Row::Used { progress, entries: 0 };
            let Some(id) = self.first_free else { return self.rows.push(row) };
            if let Row::Free { next } = std::mem::replace(&mut self.rows[id], row) {
                self.first_free = next;
            }
            id
        });
        let place = self.recent.iter().position(|own| *own == id).unwrap_or(self.recent.len() - 1);
        self.recent.copy_within(..place, 1);
        self.recent[0] = id;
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
