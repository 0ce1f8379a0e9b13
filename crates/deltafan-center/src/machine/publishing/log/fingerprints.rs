//! Telling this history's positions from another's.
//!
//! When history drops a version, eight bytes of its digest stay in the store: for good, unless it has messages. They are read
//! only when someone turns up with so old a position, so memory does not grow.

use bytes::Bytes;
use deltafan_core::{Digest, Position, Version};

use crate::rows;
use crate::store::{Batch, Row, Scan, Table};

const FINGERPRINT_BYTES: usize = 8;
/// The most versions in a row, which bounds the rows that a lookup reads.
const RUN_VERSIONS: usize = 64;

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

/// The rows that may hold the fingerprint of `version`.
pub(super) fn scan_for(version: Version, scope: &str) -> Scan {
    let [from, until] = [0, RUN_VERSIONS as u64].map(|offset| rows::number_key(version.get() + offset));
    Scan::range(Table::Fingerprints, scope, from, until)
}

/// Whether the rows of [`scan_for`] show that the center published `position`.
pub(super) fn includes(found: &[Row], position: Position) -> bool {
    let matches = |row: &Row| {
        let from_end = rows::key_number(&row.key).ok()?.checked_sub(position.version.get())?;
        let joined: Bytes = rows::decode(&row.value).ok()?;
        Some(joined.rchunks(FINGERPRINT_BYTES).nth(from_end as usize)? == fingerprint(&position.digest))
    };
    found.first().and_then(matches) == Some(true)
}
