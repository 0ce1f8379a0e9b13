//! Telling this history's positions from another's.
//!
//! When history drops a version, eight bytes of its digest stay in the store for good. They are read
//! only when someone turns up with so old a position, so memory does not grow.

use bytes::Bytes;
use deltafan_core::{Digest, Position};

use super::Channel;
use crate::machine::rows;
use crate::store::{Batch, Row, Scan, Table};

const FINGERPRINT_BYTES: usize = 8;
/// The most versions in a row, which bounds the rows that a lookup reads.
const RUN_VERSIONS: usize = 64;

/// What the center makes of a position.
#[derive(Debug)]
pub(crate) enum Verdict {
    /// The center published it.
    Ours,
    /// A recovery has dealt with it, whoever published it.
    LeftBehind,
    /// It is from another history.
    Foreign,
    /// Only the store can tell: give these rows to [`Verdict::from_rows`].
    Stored(Scan),
}

fn fingerprint(digest: &Digest) -> &[u8] {
    &digest.as_bytes()[..FINGERPRINT_BYTES]
}

/// Writes runs of consecutive versions, each under the last of them.
pub(super) fn write_fingerprints(positions: &[Position], scope: &str, batch: &mut Batch) {
    let runs = positions.chunk_by(|before, after| before.version == after.version.previous());
    for run in runs.flat_map(|run| run.chunks(RUN_VERSIONS)) {
        let joined: Bytes = run.iter().flat_map(|position| fingerprint(&position.digest)).copied().collect();
        let key = rows::number_key(run[run.len() - 1].version.get());
        batch.put(Table::Fingerprints, scope, key, rows::encode(&joined));
    }
}

impl Verdict {
    /// Settles a [`Verdict::Stored`].
    pub(crate) fn from_rows(position: Position, found: &[Row]) -> Self {
        let matches = |row: &Row| {
            let from_end = rows::key_number(&row.key).ok()?.checked_sub(position.version.get())?;
            let joined: Bytes = rows::decode(&row.value).ok()?;
            Some(joined.rchunks(FINGERPRINT_BYTES).nth(from_end as usize)? == fingerprint(&position.digest))
        };
        if found.first().and_then(matches) == Some(true) { Self::Ours } else { Self::Foreign }
    }
}

impl Channel {
    pub(crate) fn verdict_on(&self, position: Position) -> Verdict {
        let (record, version) = (&self.head.record, position.version);
        let digest = self.history.entry(version).map(|entry| entry.position.digest);
        if digest == Some(position.digest) || (version.is_zero() && position == Position::default()) {
            Verdict::Ours
        } else if version < record.recovered_at() || version.is_zero() {
            Verdict::LeftBehind
        } else if digest.is_some() || !record.has_published(version) {
            Verdict::Foreign
        } else {
            let [from, until] =
                [0, RUN_VERSIONS as u64].map(|offset| rows::number_key(version.get() + offset));
            Verdict::Stored(Scan::range(Table::Fingerprints, self.name.as_str(), from, until))
        }
    }
}
