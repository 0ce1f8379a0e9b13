//! The costly half of making a version: its content, and the rows that store it and undo it.

use bytes::Bytes;
use deltafan_core::{Change, ChannelName, Content, Key, Version};
use sha2::{Digest as _, Sha256};

use crate::machine::rows::{self, BadRow};
use crate::store::{Batch, Row, Table};

/// A row of undoing changes ends with the change that takes it past this.
const UNDO_PART_BYTES: usize = 4 << 20;
/// A longer key does not fit in the store's index, so its row is named by its hash.
const MAX_ROW_KEY_BYTES: usize = 1024;
/// Starts the row key of a long key. No UTF-8 holds this byte.
const HASHED_KEY: u8 = 0xff;
/// Work of up to about this many bytes hashed or copied is quicker done than handed over.
const LIGHT_WORK_BYTES: usize = 1 << 20;
const LIGHT_CHANGES: usize = 64;

/// What a version is made from.
#[derive(Debug, Clone)]
pub(crate) struct Basis {
    pub(super) channel: ChannelName,
    pub(super) content: Content,
    /// The version to be made.
    pub(super) version: Version,
    /// False where there is no earlier content to return to.
    pub(super) keeps_undo: bool,
}

pub(crate) struct Draft {
    pub(super) content: Content,
    pub(super) changes: u64,
    pub(super) undo_bytes: u64,
    pub(super) batch: Batch,
}

/// Whether applying `changes` to `content` is too little work to be worth a job.
pub(super) fn is_light(content: &Content, changes: &[Change]) -> bool {
    // A change rehashes one of 256 groups of 64-byte leaves, and copies the value that it replaces.
    let cost = |change: &Change| {
        content.len() / 4 + change.size_bytes() + content.get(change.key.as_str()).map_or(0, Bytes::len)
    };
    changes.len() <= LIGHT_CHANGES && changes.iter().map(cost).sum::<usize>() <= LIGHT_WORK_BYTES
}

impl Basis {
    pub(crate) fn draft(&self, content: Content) -> Draft {
        let changes = self.content.diff(&content);
        self.draft_with(content, changes)
    }

    /// `changes` must be the net difference from the basis to `content`.
    pub(super) fn draft_with(&self, content: Content, changes: Vec<Change>) -> Draft {
        let mut batch = Batch::new();
        let undo_bytes = if self.keeps_undo { self.write_undo(&changes, &mut batch) } else { 0 };
        let count = changes.len() as u64;
        for change in changes {
            write_value(self.channel.as_str(), change, &mut batch);
        }
        Draft { content, changes: count, undo_bytes, batch }
    }

    /// The empty version that takes every stored value with it.
    pub(super) fn draft_erasure(&self) -> Draft {
        let mut batch = Batch::new();
        for table in [Table::Values, Table::History, Table::Versions, Table::Outcomes, Table::Expiries] {
            batch.erase_scope(table, self.channel.as_str());
        }
        Draft { content: Content::default(), changes: self.content.len() as u64, undo_bytes: 0, batch }
    }

    fn write_undo(&self, changes: &[Change], batch: &mut Batch) -> u64 {
        let mut undoing = changes
            .iter()
            .map(|change| Change {
                key: change.key.clone(),
                value: self.content.get(change.key.as_str()).cloned(),
            })
            .peekable();
        let (mut part_number, mut written_bytes) = (0_u32, 0);
        while undoing.peek().is_some() {
            let (mut part, mut part_bytes) = (Vec::new(), 0);
            while let Some(change) = undoing.next_if(|_| part_bytes < UNDO_PART_BYTES) {
                part_bytes += change.size_bytes();
                part.push(change);
            }
            let key = [&rows::number_key(self.version.get())[..], &part_number.to_be_bytes()].concat();
            let value = rows::encode(&part);
            written_bytes += value.len() as u64;
            batch.put(Table::History, self.channel.as_str(), key, value);
            part_number += 1;
        }
        written_bytes
    }
}

fn write_value(scope: &str, change: Change, batch: &mut Batch) {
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
pub(crate) fn read_value_row(row: Row) -> Result<Change, BadRow> {
    if row.key.first() == Some(&HASHED_KEY) {
        return rows::decode(&row.value);
    }
    let key: Key = str::from_utf8(&row.key).map_err(BadRow::damaged)?.parse().map_err(BadRow::damaged)?;
    Ok(Change::put(key, row.value))
}
