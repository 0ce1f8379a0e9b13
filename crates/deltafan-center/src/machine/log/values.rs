//! The rows that store a channel's values, and those that undo a version.

use deltafan_core::{Change, Content, Key, Version};
use sha2::{Digest as _, Sha256};

use crate::machine::rows::{self, BadRow};
use crate::store::{Batch, Row, Table};

/// A row of undoing changes ends with the change that takes it past this.
const UNDO_PART_BYTES: usize = 4 << 20;
/// A longer key does not fit in the store's index, so its row is named by its hash.
const MAX_ROW_KEY_BYTES: usize = 1024;
/// Starts the row key of a long key. No UTF-8 holds this byte.
const HASHED_KEY: u8 = 0xff;

/// Writes what undoes `changes` to `old`, and returns its size.
pub(super) fn write_undo(
    scope: &str,
    version: Version,
    old: &Content,
    changes: &[Change],
    batch: &mut Batch,
) -> u64 {
    let mut undoing = changes
        .iter()
        .map(|change| Change { key: change.key.clone(), value: old.get(change.key.as_str()).cloned() })
        .peekable();
    let (mut part_number, mut written_bytes) = (0_u32, 0);
    while undoing.peek().is_some() {
        let (mut part, mut part_bytes) = (Vec::new(), 0);
        while let Some(change) = undoing.next_if(|_| part_bytes < UNDO_PART_BYTES) {
            part_bytes += change.size_bytes();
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

pub(super) fn write_value(scope: &str, change: Change, batch: &mut Batch) {
    let key = change.key.as_str().as_bytes();
    let is_long = key.len() > MAX_ROW_KEY_BYTES;
    let row_key = if is_long { [&[HASHED_KEY][..], &Sha256::digest(key)].concat() } else { key.to_vec() };
    match &change.value {
        None => batch.delete(Table::Values, scope, row_key),
        Some(_) if is_long => batch.put(Table::Values, scope, row_key, rows::encode(&change)),
        Some(value) => batch.put(Table::Values, scope, row_key, value.clone()),
    }
}

/// The key and value that a row of [`Table::Values`] holds.
pub(super) fn read_value_row(row: Row) -> Result<Change, BadRow> {
    if row.key.first() == Some(&HASHED_KEY) {
        return rows::decode(&row.value);
    }
    let key: Key = str::from_utf8(&row.key).map_err(BadRow::damaged)?.parse().map_err(BadRow::damaged)?;
    Ok(Change::put(key, row.value))
}
