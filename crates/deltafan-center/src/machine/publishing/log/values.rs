//! The rows that store a channel's values, and those that undo a version.

use std::collections::{BTreeMap, HashSet};

use deltafan_core::limits::MIN_BLOB_BYTES;
use deltafan_core::{Blob, Change, Key, Manifest, Value, ValueHash, Version};
use sha2::{Digest as _, Sha256};

use super::history::Retired;
use crate::rows::{self, BadRow};
use crate::store::{Batch, Row, Table, Write};

/// The changes that undo a version are split into rows of about this size.
const UNDO_PART_BYTES: usize = 4 << 20;
/// A longer key does not fit in the store's index, so its row is named by its hash.
const MAX_ROW_KEY_BYTES: usize = 1024;
/// Starts the row key of a long key or a blob, whose row holds the whole change. No UTF-8 holds this byte.
const HASHED_KEY: u8 = 0xff;
/// A blob's list of chunks takes at most about one byte for this many of the blob's own.
const CHUNK_LIST_FRACTION: u64 = 4096;
/// What history is charged for each blob that it keeps, for the blob's hash in memory and its row in the store.
const RETIRED_BLOB_BYTES: u64 = 1024;

/// Writes what undoes `changes`, and returns its size. `old_values` has the value that each of them replaces.
pub(super) fn write_undo(
    scope: &str,
    version: Version,
    old_values: &[Option<&Value>],
    changes: &[Change<Value>],
    batch: &mut Batch,
) -> u64 {
    let mut undoing = changes
        .iter()
        .zip(old_values)
        .map(|(change, old_value)| Change { key: change.key.clone(), value: old_value.cloned() })
        .peekable();
    let mut part_number = 0_u32;
    let mut written_bytes = 0;
    while undoing.peek().is_some() {
        let mut part = Vec::new();
        let mut part_bytes = 0;
        while let Some(change) = undoing.next_if(|_| part_bytes < UNDO_PART_BYTES) {
            part_bytes += change.memory_bytes() + size_of::<Blob>();
            part.push(change);
        }
        let key = [&rows::number_key(version.get())[..], &part_number.to_be_bytes()].concat();
        let value = rows::encode(&part);
        written_bytes += value.len() as u64;
        batch.put(Table::History, scope, key, value);
        part_number += 1;
    }
    written_bytes
}

/// The blobs of `old` that `changes` replace or delete, if any.
///
/// History is charged for the bytes that an old blob does not share with the new one. A new blob that is not in
/// `fresh_bytes` was not uploaded: it comes from history, which has been charged for it already.
pub(super) fn retired_by(
    changes: &[Change<Value>],
    old: &Manifest,
    fresh_bytes: &BTreeMap<ValueHash, u64>,
) -> Option<Retired> {
    let moved: HashSet<_> = changes.iter().filter_map(Change::blob).map(|blob| blob.sha256).collect();
    let mut retired = Retired { blobs: Vec::new(), bytes: 0 };
    for change in changes.iter().filter(|_| old.has_blobs()) {
        let Some(blob) = old.get(change.key.as_str()).and_then(Value::blob) else { continue };
        let shared_bytes = change
            .blob()
            .map_or(0, |new| new.bytes.saturating_sub(*fresh_bytes.get(&new.sha256).unwrap_or(&0)));
        let gone_bytes = if moved.contains(&blob.sha256) { 0 } else { blob.bytes };
        retired.bytes +=
            gone_bytes.saturating_sub(shared_bytes) + gone_bytes / CHUNK_LIST_FRACTION + RETIRED_BLOB_BYTES;
        retired.blobs.push(blob.sha256);
    }
    (!retired.blobs.is_empty()).then_some(retired)
}

/// Takes the row of a key from `old` to what `change` says.
pub(super) fn write_value(scope: &str, old: Option<&Value>, change: &Change<Value>, batch: &mut Batch) {
    let old_key = old.map(|old| row_key(&change.key, old));
    let new_key = change.value.as_ref().map(|new| row_key(&change.key, new));
    if old_key != new_key
        && let Some(old_key) = old_key
    {
        batch.delete(Table::Values, scope, old_key);
    }
    let Some(key) = new_key else { return };
    match &change.value {
        Some(Value::InMemory(bytes)) if key.first() != Some(&HASHED_KEY) => {
            batch.put(Table::Values, scope, key, bytes.clone())
        }
        _ => batch.put(Table::Values, scope, key, rows::encode(change)),
    }
}

fn row_key(key: &Key, value: &Value) -> Vec<u8> {
    let key = key.as_str().as_bytes();
    let is_hashed = key.len() > MAX_ROW_KEY_BYTES || value.blob().is_some();
    if is_hashed { [&[HASHED_KEY][..], &Sha256::digest(key)].concat() } else { key.to_vec() }
}

/// The key and value that a row of [`Table::Values`] holds.
pub(super) fn read_value_row(row: Row) -> Result<Change<Value>, BadRow> {
    if row.key.first() == Some(&HASHED_KEY) {
        return rows::decode(&row.value);
    }
    let key: Key = str::from_utf8(&row.key).map_err(BadRow::damaged)?.parse().map_err(BadRow::damaged)?;
    Ok(Change::put(key, row.value).into_general())
}

/// A value that is large enough to be a blob, but is stored whole in its row. Format 1 has no blobs.
pub(crate) struct LargeValue {
    scope: String,
    key: Key,
    value: Value,
}

impl LargeValue {
    pub(crate) fn of(row: &Row) -> Option<Self> {
        if row.value.len() < MIN_BLOB_BYTES {
            return None;
        }
        let Change { key, value } = read_value_row(row.clone()).ok()?;
        Some(Self { scope: row.scope.clone(), key, value: value.filter(|value| value.blob().is_none())? })
    }

    pub(crate) fn value(&self) -> &Value {
        &self.value
    }

    /// What puts `blob` in the value's place, and the row that then stands for it.
    pub(crate) fn replace_with(self, blob: Blob) -> Option<(Batch, Row)> {
        let change = Change { key: self.key, value: Some(blob.into()) };
        let mut batch = Batch::new();
        write_value(&self.scope, Some(&self.value), &change, &mut batch);
        let Write::Put { scope, key, value, .. } = batch.writes().last()?.clone() else { return None };
        Some((batch, Row { scope, key, value }))
    }
}
