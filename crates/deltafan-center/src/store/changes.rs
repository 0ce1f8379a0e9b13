//! The net effect of many batches, in a form that a database can apply in three statements.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::scan::successor;
use super::{Batch, Row, Write};

/// A table's number and a scope.
pub(super) type Scope = (u8, String);

/// Removals, and then puts.
#[derive(Debug, Default)]
pub(super) struct Changes {
    pub(super) erased: Vec<Scope>,
    /// Keys from the first, up to but not including the second.
    pub(super) deleted: Vec<(Scope, Vec<u8>, Vec<u8>)>,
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
                Write::Put { table, scope, key, value } => {
                    changes.put(table.number(), Row { scope, key, value })
                }
                Write::Delete { table, scope, key } => {
                    let until = successor(&key);
                    changes.delete((table.number(), scope), key, until);
                }
                Write::DeleteRange { table, scope, from, until } => {
                    changes.delete((table.number(), scope), from, until)
                }
                Write::EraseScope { table, scope } => {
                    let scope = (table.number(), scope);
                    changes.puts.remove(&scope);
                    changes.erased.push(scope);
                }
            }
        }
        changes
    }

    /// Puts these rows.
    pub(super) fn of_rows(table_number: u8, rows: Vec<Row>) -> Self {
        let mut changes = Self::default();
        rows.into_iter().for_each(|row| changes.put(table_number, row));
        changes
    }

    fn put(&mut self, table_number: u8, row: Row) {
        self.puts.entry((table_number, row.scope)).or_default().insert(row.key, row.value);
    }

    fn delete(&mut self, scope: Scope, from: Vec<u8>, until: Vec<u8>) {
        if from >= until {
            return;
        }
        if let Some(puts) = self.puts.get_mut(&scope) {
            puts.extract_if(from.clone()..until.clone(), |_, _| true).for_each(drop);
        }
        self.deleted.push((scope, from, until));
    }

    /// In the order of the index, which is the cheapest to insert in.
    pub(super) fn puts(&self) -> impl Iterator<Item = Put<'_>> {
        self.puts.iter().flat_map(|((table_number, scope), rows)| {
            rows.iter().map(|(key, value)| Put {
                table_number: *table_number,
                scope: scope.as_bytes(),
                key,
                value,
            })
        })
    }
}
