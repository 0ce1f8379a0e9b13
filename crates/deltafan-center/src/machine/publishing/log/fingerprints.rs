//! Telling this history's positions from another's.
//!
//! When history drops a version, eight bytes of its digest stay in the store. They stay for good, except on a message
//! channel. They are read only when a relay turns up with so old a position, so they take no memory.

use bytes::Bytes;
use deltafan_core::{Digest, Position, Version};

use crate::rows;
use crate::store::{Batch, Row, Scan, Table};

const FINGERPRINT_BYTES: usize = 8;
/// The most versions in one stored row, which bounds the rows that a lookup reads.
const RUN_VERSIONS: usize = 64;

fn fingerprint(digest: &Digest) -> &[u8] {
    &digest.as_bytes()[..FINGERPRINT_BYTES]
}

/// Writes runs of consecutive versions, each as one row whose key is its last version.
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
    let from = rows::number_key(version.get());
    let until = rows::number_key(version.get() + RUN_VERSIONS as u64);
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
