//! The net effect of many batches, in a form that a database can apply in three statements.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::scan::successor;
use super::{Batch, Row, Table, Write};

/// One scope of one table.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Scope {
    pub(super) table_number: u8,
    pub(super) name: String,
}

impl Scope {
    fn new(table: Table, name: String) -> Self {
        Self { table_number: table.number(), name }
    }
}

/// The rows of a scope with `from <= key < until`.
#[derive(Debug)]
pub(super) struct KeyRange {
    pub(super) scope: Scope,
    pub(super) from: Vec<u8>,
    pub(super) until: Vec<u8>,
}

/// A database must apply the erasures and the deletions first, and then the puts.
#[derive(Debug, Default)]
pub(super) struct Changes {
    pub(super) erased: Vec<Scope>,
    pub(super) deleted: Vec<KeyRange>,
    puts: BTreeMap<Scope, BTreeMap<Vec<u8>, Bytes>>,
}

/// One row to add or replace.
pub(super) struct Put<'a> {
    pub(super) table_number: u8,
    pub(super) scope: &'a [u8],
    pub(super) key: &'a [u8],
    pub(super) value: &'a [u8],
}

impl Changes {
    /// What the batches do when applied in order.
    pub(super) fn of_batches(batches: Vec<Batch>) -> Self {
        let mut changes = Self::default();
        for write in batches.into_iter().flat_map(Batch::into_writes) {
            match write {
                Write::Put { table, scope, key, value } => changes.put(Scope::new(table, scope), key, value),
                Write::Delete { table, scope, key } => {
                    let until = successor(&key);
                    changes.delete(KeyRange { scope: Scope::new(table, scope), from: key, until });
                }
                Write::DeleteRange { table, scope, from, until } => {
                    changes.delete(KeyRange { scope: Scope::new(table, scope), from, until });
                }
                Write::EraseScope { table, scope } => changes.erase(Scope::new(table, scope)),
            }
        }
        changes
    }

    /// The changes that put these rows into one table.
    pub(super) fn of_rows(table_number: u8, rows: Vec<Row>) -> Self {
        let mut changes = Self::default();
        for row in rows {
            changes.put(Scope { table_number, name: row.scope }, row.key, row.value);
        }
        changes
    }

    fn put(&mut self, scope: Scope, key: Vec<u8>, value: Bytes) {
        self.puts.entry(scope).or_default().insert(key, value);
    }

    fn delete(&mut self, range: KeyRange) {
        if range.from >= range.until {
            return;
        }
        // The database applies puts last, so the earlier puts that this deletion undoes must not reach it.
        if let Some(puts) = self.puts.get_mut(&range.scope) {
            puts.extract_if(range.from.clone()..range.until.clone(), |_, _| true).for_each(drop);
        }
        self.deleted.push(range);
    }

    fn erase(&mut self, scope: Scope) {
        self.puts.remove(&scope);
        self.erased.push(scope);
    }

    /// The puts in the order of the database's index, which is the cheapest order to insert them in.
    pub(super) fn puts(&self) -> impl Iterator<Item = Put<'_>> {
        self.puts.iter().flat_map(|(scope, rows)| {
            rows.iter().map(|(key, value)| Put {
                table_number: scope.table_number,
                scope: scope.name.as_bytes(),
                key,
                value,
            })
        })
    }
}
