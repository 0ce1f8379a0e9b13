//! Reading, on connections of its own, so that it never waits for a commit.

use std::path::Path;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rusqlite::{Connection, params};

use super::{file, path_of};
use crate::blocking;
use crate::store::backend::Rows;
use crate::store::{Lane, Page, Row, Scan, StoreError};

/// One connection for each lane.
#[derive(Clone)]
pub(super) struct Readers(Arc<[Mutex<Connection>; 2]>);

impl Readers {
    /// Readers that see each commit.
    pub(super) fn live(dir: &Path) -> Result<Self, StoreError> {
        let connect = |lane| file::connect(&path_of(dir, lane)).map(Mutex::new);
        Ok(Self(Arc::new([connect(Lane::Main)?, connect(Lane::Ledger)?])))
    }

    /// Readers that see no later commit.
    pub(super) fn snapshot(dir: &Path) -> Result<Self, StoreError> {
        let readers = Self::live(dir)?;
        // The ledger first, so that it holds no answer to a version that the main lane lacks.
        for lane in [Lane::Ledger, Lane::Main] {
            let connection = readers.0[lane as usize].lock();
            connection.execute_batch("BEGIN")?;
            connection.query_row("SELECT commits FROM store", [], |_| Ok(()))?;
        }
        Ok(readers)
    }
}

impl Rows for Readers {
    fn scan(&self, scan: Scan) -> BoxFuture<'_, Result<Page, StoreError>> {
        let connections = self.0.clone();
        let lane = Lane::of_table_number(scan.table_number);
        Box::pin(blocking::run(move || Ok(read_page(&connections[lane as usize].lock(), scan)?)))
    }
}

fn read_page(connection: &Connection, scan: Scan) -> rusqlite::Result<Page> {
    let mut statement = connection.prepare_cached(
        "SELECT CAST(scope AS TEXT), key, value FROM rows
         WHERE table_number = ?1 AND (scope, key) >= (?2, ?3) AND (scope, key) < (?4, ?5)
         ORDER BY scope, key",
    )?;
    let bounds = params![scan.table_number, scan.from.0, scan.from.1, scan.until.0, scan.until.1];
    let rows = statement.query_map(bounds, |row| {
        Ok(Row { scope: row.get(0)?, key: row.get(1)?, value: row.get::<_, Vec<u8>>(2)?.into() })
    })?;
    scan.fill_page(rows)
}
