//! A channel's recent versions. Memory holds only an index of them; values and notes stay in the store.

use std::collections::VecDeque;
use std::sync::Arc;

use deltafan_api::Cause;
use deltafan_core::{Digest, Position, RolledBack, ValueHash, Version, VersionRange, is_default};
use serde::{Deserialize, Serialize};

use super::fingerprints::write_fingerprints;
use super::numbering::Numbered;
use super::state::Record;
use super::undone::{Rollback, undone_by};
use crate::machine::counting::ledger::{UndoneVersions, VersionCounts};
use crate::machine::running::settings::Settings;
use crate::machine::running::time::WallMs;
use crate::rows::{self, BadRow};
use crate::store::{Batch, Row, Table};

/// A rollout needs the newest version and the one before.
const MIN_VERSIONS: usize = 2;
/// A full history drops one in this many of its versions at once, which makes for fewer, larger deletes.
const TRIM_FRACTION: usize = 16;
/// The final counts of up to this many versions are kept after the versions are dropped, so that a late wait still learns of a rollback.
const LINGERING_COUNTS: usize = 100;
/// A new version looks this far back for one with the same author, so that the two can share the name.
const AUTHOR_LOOKBACK: usize = 8;
/// No history is this large, and sums of smaller sizes cannot overflow.
const IMPOSSIBLE_BYTES: u64 = 1 << 60;

/// The stored row of one version.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct VersionRow {
    pub(crate) digest: Digest,
    pub(crate) published_at: WallMs,
    pub(crate) author: String,
    pub(crate) message: Option<String>,
    pub(crate) cause: Cause,
    pub(crate) changes: u64,
    pub(crate) restored: Option<Version>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) skipped_policy: bool,
    pub(crate) undo_bytes: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) retired: Option<Arc<Retired>>,
    /// Its newest message, or 0, on a channel that has ever had messages.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) last_message: Option<u64>,
    /// How many messages it sent. Formats 1 and 2 do not say.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) sent: u64,
}

impl VersionRow {
    pub(super) fn numbered(&self, version: Version) -> Option<Numbered> {
        self.last_message.map(|last| Numbered {
            version,
            last,
            is_send: self.cause == Cause::Message,
            sent: self.sent,
        })
    }
}

/// The blobs that a version replaced or deleted. They stay in the store for as long as it can be undone.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Retired {
    pub(crate) blobs: Vec<ValueHash>,
    /// About what the store keeps for them alone.
    pub(super) bytes: u64,
}

/// What memory holds of one version.
#[derive(Debug, Clone)]
pub(crate) struct Summary {
    pub(crate) position: Position,
    pub(crate) published_at: WallMs,
    pub(super) author: Arc<str>,
    pub(crate) restored: Option<Version>,
    pub(super) undo_bytes: u64,
    pub(crate) retired: Option<Arc<Retired>>,
}

impl Summary {
    pub(super) fn of(version: Version, row: &VersionRow) -> Self {
        Self {
            position: Position { version, digest: row.digest },
            published_at: row.published_at,
            author: row.author.as_str().into(),
            restored: row.restored,
            undo_bytes: row.undo_bytes,
            retired: row.retired.clone(),
        }
    }

    fn kept_bytes(&self) -> u64 {
        self.undo_bytes.saturating_add(self.retired.as_ref().map_or(0, |retired| retired.bytes))
    }
}

#[derive(Debug, Default)]
pub(crate) struct History {
    /// Oldest first. The last is the channel's newest version.
    summaries: VecDeque<Summary>,
    kept_bytes: u64,
    /// How the edges stood with a version when the next one came, sorted by version. Only a version that had failures
    /// or was rolled back is here.
    final_counts: VecDeque<(Version, VersionCounts)>,
    /// What the rollbacks among those versions undid.
    undone: Box<[UndoneVersions]>,
}

/// What one commit drops from history.
#[derive(Debug, Default)]
pub(super) struct Trim {
    dropped: Vec<Position>,
    /// The final counts of the versions below this go too.
    first_counted: Version,
}

impl History {
    pub(super) fn load_version(&mut self, row: &Row) -> Result<Option<Numbered>, BadRow> {
        let version = version_of(row)?;
        let row = rows::decode(&row.value)?;
        let summary = Summary::of(version, &row);
        if self.kept_bytes.saturating_add(summary.kept_bytes()) > IMPOSSIBLE_BYTES {
            return Err(BadRow::damaged("its size is impossible"));
        }
        self.push(summary);
        Ok(row.numbered(version))
    }

    pub(super) fn load_final_counts(&mut self, row: &Row) -> Result<(), BadRow> {
        self.final_counts.push_back((version_of(row)?, rows::decode(&row.value)?));
        Ok(())
    }

    pub(crate) fn summaries(&self) -> impl DoubleEndedIterator<Item = &Summary> {
        self.summaries.iter()
    }

    pub(crate) fn summaries_above(&self, version: Version) -> impl Iterator<Item = &Summary> {
        self.summaries.range(self.summaries.partition_point(|summary| summary.position.version <= version)..)
    }

    pub(crate) fn summary(&self, version: Version) -> Option<&Summary> {
        let place = self.summaries.binary_search_by_key(&version, |summary| summary.position.version).ok()?;
        self.summaries.get(place)
    }

    pub(crate) fn published_at(&self, version: Version) -> Option<WallMs> {
        self.summary(version).map(|summary| summary.published_at)
    }

    pub(crate) fn final_counts_of(&self, version: Version) -> Option<&VersionCounts> {
        let place = self.final_counts.binary_search_by_key(&version, |(own, _)| *own).ok()?;
        self.final_counts.get(place).map(|(_, counts)| counts)
    }

    pub(crate) fn is_rolled_back(&self, version: Version) -> bool {
        self.undone_with(version).is_some()
    }

    /// What relays and edges are told of the rollbacks since the version `since`.
    pub(crate) fn rolled_back(&self, since: Version) -> RolledBack {
        let undone = self.undone.iter().filter(|undone| undone.last >= since);
        undone.map(|undone| VersionRange { first: undone.first, last: undone.last }).collect()
    }

    pub(super) fn undone(&self) -> &[UndoneVersions] {
        &self.undone
    }

    /// The versions that one rollback undid, if `version` is among them.
    pub(super) fn undone_with(&self, version: Version) -> Option<&UndoneVersions> {
        let place = self.undone.partition_point(|undone| undone.last < version);
        self.undone.get(place).filter(|undone| undone.first <= version)
    }

    /// Whether it can still tell if `version` was undone. `rolled_back_at` is the version of the newest rollback.
    pub(super) fn knows_if_undone(&self, version: Version, rolled_back_at: Version) -> bool {
        let may_have_dropped_counts = self.final_counts.len() >= LINGERING_COUNTS;
        let is_covered = self.final_counts.front().is_some_and(|(oldest, _)| *oldest <= version);
        version >= rolled_back_at || !may_have_dropped_counts || is_covered || self.summary(version).is_some()
    }

    /// Works out what is undone. Call it once all rows are read, and after each change to the final counts.
    pub(super) fn find_undone(&mut self) {
        let rolled_back = self.final_counts.iter().filter(|(_, counts)| counts.rolled_back);
        let rollbacks = rolled_back.map(|(replaced, counts)| {
            // In formats 1 and 2, only the row of the next version says which version the rollback restored.
            let restored = counts.restored.or_else(|| self.summaries_above(*replaced).next()?.restored);
            Rollback {
                restored: restored.unwrap_or(replaced.previous()),
                replaced: *replaced,
                ended_a_rollout: counts.in_waves,
            }
        });
        self.undone = undone_by(rollbacks);
    }

    /// Whether over half of the edges that were there had failed `version` when the next one came.
    pub(crate) fn was_rejected(&self, version: Version) -> bool {
        let counts = self.final_counts_of(version).map(|stored| stored.counts);
        counts.is_some_and(|counts| counts.failed > counts.acked + counts.pending)
    }

    /// The size of all that the store holds to undo versions.
    pub(super) fn kept_bytes(&self) -> u64 {
        self.kept_bytes
    }

    /// Where a rollback goes if it names no version: to the newest earlier content that differs from the present one,
    /// and was neither rolled back nor rejected.
    pub(crate) fn rollback_target(
        &self,
        erased_below: Version,
        is_rejected: impl Fn(Version) -> bool,
    ) -> Option<Version> {
        let mut summaries = self.summaries().rev().peekable();
        let mut unwanted = vec![summaries.peek()?.position.digest];
        // What lies between a rollback and the version that it restored was given up along with it.
        let mut ceiling = Version::MAX;
        for summary in summaries.take_while(|summary| summary.position.version > erased_below) {
            let Position { version, digest } = summary.position;
            if self.is_rolled_back(version) || is_rejected(version) {
                unwanted.push(digest);
            }
            if version > ceiling {
                continue;
            }
            if !unwanted.contains(&digest) {
                return Some(version);
            }
            ceiling = summary.restored.unwrap_or(version);
        }
        None
    }

    /// Picks what must go to make room for `added`, and all from before a deletion or an erasure.
    pub(super) fn plan_trim(&self, added: &[Summary], erased_below: Version, settings: &Settings) -> Trim {
        let mut versions = self.summaries.len() + added.len();
        let mut bytes = self.kept_bytes + added.iter().map(Summary::kept_bytes).sum::<u64>();
        let limit = settings.history_versions;
        let wanted = if versions > limit { limit - limit / TRIM_FRACTION } else { versions };

        let mut dropped = Vec::new();
        for summary in self.summaries.iter().chain(added) {
            let is_surplus = versions > MIN_VERSIONS && (versions > wanted || bytes > settings.history_bytes);
            if !is_surplus && summary.position.version >= erased_below {
                break;
            }
            versions -= 1;
            bytes -= summary.kept_bytes();
            dropped.push(summary.position);
        }
        let Some(last_dropped) = dropped.last() else { return Trim::default() };
        let lingering = self
            .final_counts
            .len()
            .checked_sub(LINGERING_COUNTS)
            .and_then(|place| self.final_counts.get(place))
            .map(|(version, _)| *version);
        Trim {
            first_counted: lingering.unwrap_or_default().min(last_dropped.version).max(erased_below),
            dropped,
        }
    }

    pub(super) fn adopt(
        &mut self,
        added: Vec<Summary>,
        final_counts: Vec<(Version, VersionCounts)>,
        trim: &Trim,
    ) {
        for summary in added {
            self.push(summary);
        }
        self.kept_bytes -=
            self.summaries.drain(..trim.dropped.len()).map(|summary| summary.kept_bytes()).sum::<u64>();
        let has_new_counts = !final_counts.is_empty();
        for (version, counts) in final_counts {
            match self.final_counts.binary_search_by_key(&version, |(own, _)| *own) {
                Ok(place) => self.final_counts[place] = (version, counts),
                Err(place) => self.final_counts.insert(place, (version, counts)),
            }
        }
        let dropped = self.final_counts.partition_point(|(version, _)| *version < trim.first_counted);
        self.final_counts.drain(..dropped);
        if has_new_counts || dropped > 0 {
            self.find_undone();
        }
    }

    fn push(&mut self, mut summary: Summary) {
        let mut recent = self.summaries.iter().rev().take(AUTHOR_LOOKBACK);
        if let Some(earlier) = recent.find(|earlier| earlier.author == summary.author) {
            summary.author = Arc::clone(&earlier.author);
        }
        make_room_for_one(&mut self.summaries);
        self.kept_bytes += summary.kept_bytes();
        self.summaries.push_back(summary);
    }
}

impl Trim {
    pub(super) fn write(&self, scope: &str, record: &Record, batch: &mut Batch) {
        let Some(last) = self.dropped.last() else { return };
        let first_kept = rows::number_key(last.version.get() + 1);
        batch.delete_range(Table::Versions, scope, [], first_kept.clone());
        // The undo rows of a large deleted channel are erased later, in small commits.
        if !record.is_erasing {
            batch.delete_range(Table::History, scope, [], first_kept);
        }
        if !self.first_counted.is_zero() {
            batch.delete_range(Table::Outcomes, scope, [], rows::number_key(self.first_counted.get()));
        }
        write_fingerprints(&self.dropped, scope, batch);
        let oldest = record.horizons().fingerprinted;
        if !oldest.is_zero() {
            batch.delete_range(Table::Fingerprints, scope, [], rows::number_key(oldest.get()));
        }
    }
}

/// Grows a full list by an eighth. Doubling it would waste memory in each of many idle channels.
pub(super) fn make_room_for_one<Item>(list: &mut VecDeque<Item>) {
    if list.len() == list.capacity() {
        list.reserve_exact(list.len() / 8 + 1);
    }
}

/// The version that a row's key starts with.
pub(crate) fn version_of(row: &Row) -> Result<Version, BadRow> {
    Version::try_from(rows::key_number(&row.key)?).map_err(BadRow::damaged)
}
