//! A channel's recent versions. Memory holds only an index of them; values and notes stay in the store.

use std::collections::VecDeque;

use deltafan_api::{Cause, Counts, Reason, RegionCounts};
use deltafan_core::{Digest, Position, Version};
use serde::{Deserialize, Serialize};

use super::fingerprints::write_fingerprints;
use crate::machine::Settings;
use crate::machine::rows::{self, BadRow};
use crate::machine::time::WallMs;
use crate::store::{Batch, Row, Table};

/// A rollout needs the newest version and the one before.
const MIN_VERSIONS: usize = 2;
/// A full history drops this fraction of its versions at once, which makes for fewer, larger deletes.
const TRIM_FRACTION: usize = 16;
/// Up to this many outcomes outlive their versions, so that a late wait still learns of a rollback.
const LINGERING_OUTCOMES: usize = 100;

/// The stored account of one version.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct VersionRow {
    pub(super) digest: Digest,
    pub(super) published_at: WallMs,
    pub(super) author: String,
    pub(super) message: Option<String>,
    pub(super) cause: Cause,
    pub(super) changes: u64,
    pub(super) restored: Option<Version>,
    pub(super) undo_bytes: u64,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Entry {
    pub(crate) position: Position,
    pub(crate) published_at: WallMs,
    pub(super) restored: Option<Version>,
    pub(super) undo_bytes: u64,
}

impl Entry {
    pub(super) fn of(version: Version, row: &VersionRow) -> Self {
        Self {
            position: Position { version, digest: row.digest },
            published_at: row.published_at,
            restored: row.restored,
            undo_bytes: row.undo_bytes,
        }
    }
}

/// How the edges last stood with a version that was rolled back, or that some of them failed.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Outcome {
    pub(crate) counts: Counts,
    pub(crate) regions: Vec<RegionCounts>,
    pub(crate) reasons: Vec<Reason>,
    pub(crate) rolled_back: bool,
}

#[derive(Debug, Default)]
pub(crate) struct History {
    /// Oldest first. The last is the channel's newest version.
    entries: VecDeque<Entry>,
    undo_bytes: u64,
    /// Sorted by version.
    outcomes: VecDeque<(Version, Outcome)>,
}

/// What one commit drops from history.
#[derive(Debug, Default)]
pub(super) struct Trim {
    dropped: Vec<Position>,
    /// Outcomes below this go too.
    first_outcome: Version,
}

impl History {
    pub(crate) fn load_version(&mut self, row: &Row) -> Result<(), BadRow> {
        self.push(Entry::of(version_of(row)?, &rows::decode(&row.value)?));
        Ok(())
    }

    pub(crate) fn load_outcome(&mut self, row: &Row) -> Result<(), BadRow> {
        self.outcomes.push_back((version_of(row)?, rows::decode(&row.value)?));
        Ok(())
    }

    pub(crate) fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.entries.iter()
    }

    pub(crate) fn entries_above(&self, version: Version) -> impl Iterator<Item = &Entry> {
        self.entries.range(self.entries.partition_point(|entry| entry.position.version <= version)..)
    }

    pub(crate) fn entry(&self, version: Version) -> Option<&Entry> {
        let place = self.entries.binary_search_by_key(&version, |entry| entry.position.version).ok()?;
        self.entries.get(place)
    }

    pub(crate) fn published_at(&self, version: Version) -> Option<WallMs> {
        self.entry(version).map(|entry| entry.published_at)
    }

    pub(crate) fn outcome(&self, version: Version) -> Option<&Outcome> {
        let place = self.outcomes.binary_search_by_key(&version, |(own, _)| *own).ok()?;
        Some(&self.outcomes[place].1)
    }

    pub(crate) fn is_rolled_back(&self, version: Version) -> bool {
        self.outcome(version).is_some_and(|outcome| outcome.rolled_back)
    }

    /// Picks what must go to make room for `added`, and all from before a deletion.
    pub(super) fn plan_trim(&self, added: &[Entry], erased_below: Version, settings: &Settings) -> Trim {
        let mut versions = self.entries.len() + added.len();
        let mut bytes = self.undo_bytes + added.iter().map(|entry| entry.undo_bytes).sum::<u64>();
        let limit = settings.history_versions;
        let wanted = if versions > limit { limit - limit / TRIM_FRACTION } else { versions };

        let mut dropped = Vec::new();
        for entry in self.entries.iter().chain(added) {
            let is_surplus = versions > MIN_VERSIONS && (versions > wanted || bytes > settings.history_bytes);
            if !is_surplus && entry.position.version >= erased_below {
                break;
            }
            (versions, bytes) = (versions - 1, bytes - entry.undo_bytes);
            dropped.push(entry.position);
        }
        let Some(last_dropped) = dropped.last() else { return Trim::default() };
        let lingering =
            self.outcomes.len().checked_sub(LINGERING_OUTCOMES).map(|place| self.outcomes[place].0);
        Trim {
            first_outcome: lingering.unwrap_or_default().min(last_dropped.version).max(erased_below),
            dropped,
        }
    }

    pub(super) fn adopt(&mut self, added: Vec<Entry>, outcomes: Vec<(Version, Outcome)>, trim: &Trim) {
        added.into_iter().for_each(|entry| self.push(entry));
        self.undo_bytes -=
            self.entries.drain(..trim.dropped.len()).map(|entry| entry.undo_bytes).sum::<u64>();
        self.outcomes.extend(outcomes);
        self.outcomes.drain(..self.outcomes.partition_point(|(version, _)| *version < trim.first_outcome));
    }

    fn push(&mut self, entry: Entry) {
        make_room_for_one(&mut self.entries);
        self.undo_bytes += entry.undo_bytes;
        self.entries.push_back(entry);
    }
}

impl Trim {
    pub(super) fn write(&self, scope: &str, batch: &mut Batch) {
        let Some(last) = self.dropped.last() else { return };
        for table in [Table::Versions, Table::History] {
            batch.delete_range(table, scope, [], rows::number_key(last.version.get() + 1));
        }
        if !self.first_outcome.is_zero() {
            batch.delete_range(Table::Outcomes, scope, [], rows::number_key(self.first_outcome.get()));
        }
        write_fingerprints(&self.dropped, scope, batch);
    }
}

/// Grows a full list by an eighth and not by double, since every idle channel pays for the slack.
pub(super) fn make_room_for_one<Item>(list: &mut VecDeque<Item>) {
    if list.len() == list.capacity() {
        list.reserve_exact(list.len() / 8 + 1);
    }
}

/// The version that a row's key starts with.
pub(super) fn version_of(row: &Row) -> Result<Version, BadRow> {
    Version::try_from(rows::key_number(&row.key)?).map_err(BadRow::damaged)
}
