//! Rows in a map: what the back ends must behave like, and the store of a simulation.

use std::collections::BTreeMap;
use std::convert::Infallible;

use bytes::Bytes;

use super::scan::Place;
use super::{Batch, Page, Row, Scan, Table, Write};

/// A store's rows, without its I/O.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct MemoryRows {
    rows: BTreeMap<(u8, Place), Bytes>,
}

impl MemoryRows {
    /// Applies a batch.
    pub fn apply(&mut self, batch: &Batch) {
        for write in batch.writes() {
            match write {
                Write::Put { table, scope, key, value } => {
                    self.rows.insert((table.number(), (scope.clone().into(), key.clone())), value.clone());
                }
                Write::Delete { table, scope, key } => {
                    self.rows.remove(&(table.number(), (scope.clone().into(), key.clone())));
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
        self.rows.get(&(table.number(), (scope.into(), key.into()))).cloned()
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
        let pages = std::iter::successors(Some(self.scan(scan)), |page| Some(self.scan(page.next.clone()?)));
        pages.flat_map(|page| page.rows).collect()
    }

    fn rows_of(&self, scan: &Scan) -> impl DoubleEndedIterator<Item = Row> {
        let until = scan.until.clone().max(scan.from.clone());
        self.rows.range((scan.table_number, scan.from.clone())..(scan.table_number, until)).map(
            |((_, (scope, key)), value)| Row {
                scope: String::from_utf8_lossy(scope).into_owned(),
                key: key.clone(),
                value: value.clone(),
            },
        )
    }

    fn remove(&mut self, scan: Scan) {
        let table = scan.table_number;
        for row in self.scan_all(scan) {
            self.rows.remove(&(table, (row.scope.into(), row.key)));
        }
    }
}
