//! Rows in a map. Tests hold the real back ends to its behaviour, and the simulation uses it as its store.

use std::collections::BTreeMap;
use std::convert::Infallible;

use bytes::Bytes;

use super::scan::Place;
use super::{Batch, Page, Row, Scan, Table, Write};

/// A store's rows, without its I/O.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MemoryRows {
    rows: BTreeMap<Address, Bytes>,
}

/// Where a row is among those of all tables.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Address {
    table_number: u8,
    place: Place,
}

impl Address {
    fn new(table_number: u8, scope: &str, key: &[u8]) -> Self {
        Self { table_number, place: Place::new(scope, key) }
    }
}

impl MemoryRows {
    /// Applies a batch.
    pub fn apply(&mut self, batch: &Batch) {
        for write in batch.writes() {
            match write {
                Write::Put { table, scope, key, value } => {
                    self.rows.insert(Address::new(table.number(), scope, key), value.clone());
                }
                Write::Delete { table, scope, key } => {
                    self.rows.remove(&Address::new(table.number(), scope, key));
                }
                Write::DeleteRange { table, scope, from, until } => {
                    self.remove(Scan::range(*table, scope, from.clone(), until.clone()));
                }
                Write::EraseScope { table, scope } => self.remove(Scan::scope(*table, scope)),
            }
        }
    }

    /// The value of one row.
    pub fn get(&self, table: Table, scope: &str, key: &[u8]) -> Option<Bytes> {
        self.rows.get(&Address::new(table.number(), scope, key)).cloned()
    }

    /// One page of rows.
    pub fn scan(&self, scan: Scan) -> Page {
        let mut rows = self.rows_of(&scan);
        let rows = std::iter::from_fn(|| if scan.is_backward { rows.next_back() } else { rows.next() });
        let Ok(page) = scan.clone().fill_page(rows.map(Ok::<_, Infallible>));
        page
    }

    /// Every row of `scan`.
    pub fn scan_all(&self, scan: Scan) -> Vec<Row> {
        let mut rows = Vec::new();
        let mut next = Some(scan);
        while let Some(scan) = next {
            let page = self.scan(scan);
            rows.extend(page.rows);
            next = page.next;
        }
        rows
    }

    fn rows_of(&self, scan: &Scan) -> impl DoubleEndedIterator<Item = Row> {
        let from = Address { table_number: scan.table_number, place: scan.from.clone() };
        let until = Address { table_number: scan.table_number, place: scan.until.clone() };
        // A scan that ends before it starts is empty, but the map would panic at such a range.
        let until = until.max(from.clone());
        self.rows.range(from..until).map(|(address, value)| Row {
            scope: String::from_utf8_lossy(&address.place.scope).into_owned(),
            key: address.place.key.clone(),
            value: value.clone(),
        })
    }

    fn remove(&mut self, scan: Scan) {
        let table_number = scan.table_number;
        for row in self.scan_all(scan) {
            self.rows.remove(&Address::new(table_number, &row.scope, &row.key));
        }
    }
}
