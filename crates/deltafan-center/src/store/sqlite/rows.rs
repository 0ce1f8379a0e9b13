//! Reading, on connections of its own, so that it never waits for a commit.

use std::path::Path;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rusqlite::{Connection, params};

use super::{file, path_of};
use crate::blocking;
use crate::store::backend::Rows;
use crate::store::pool::Pool;
use crate::store::{Lane, Page, Row, Scan, StoreError};

/// Readers that see each commit.
#[derive(Clone)]
pub(super) struct LiveRows {
    dir: Arc<Path>,
    /// By lane.
    pools: [Arc<Pool<Connection>>; 2],
}

impl LiveRows {
    pub(super) fn new(dir: &Path) -> Self {
        Self { dir: dir.into(), pools: Lane::ALL.map(|_| Arc::new(Pool::new())) }
    }
}

impl Rows for LiveRows {
    fn scan(&self, scan: Scan) -> BoxFuture<'_, Result<Page, StoreError>> {
        let lane = Lane::of_table_number(scan.table_number);
        let (dir, pool) = (self.dir.clone(), self.pools[lane as usize].clone());
        Box::pin(async move {
            let (turn, idle) = pool.take().await;
            blocking::run(move || {
                let connection = idle.map_or_else(|| file::connect(&path_of(&dir, lane)), Ok)?;
                let page = read_page(&connection, scan)?;
                pool.put_back(turn, connection);
                Ok(page)
            })
            .await
        })
    }
}

/// Readers that see no later commit: one connection for each lane.
pub(super) struct Snapshot(Arc<[Mutex<Connection>; 2]>);

impl Snapshot {
    pub(super) fn take(dir: &Path) -> Result<Self, StoreError> {
        let begin = |lane| {
            let connection = file::connect(&path_of(dir, lane))?;
            connection.execute_batch("BEGIN")?;
            connection.query_row("SELECT commits FROM store", [], |_| Ok(()))?;
            Ok::<_, StoreError>(Mutex::new(connection))
        };
        // The ledger comes first, so that it holds no answer to a version that the main lane lacks.
        let ledger = begin(Lane::Ledger)?;
        Ok(Self(Arc::new([begin(Lane::Main)?, ledger])))
    }
}

impl Rows for Snapshot {
    fn scan(&self, scan: Scan) -> BoxFuture<'_, Result<Page, StoreError>> {
        let connections = self.0.clone();
        let lane = Lane::of_table_number(scan.table_number);
        Box::pin(blocking::run_bulk(move || Ok(read_page(&connections[lane as usize].lock(), scan)?)))
    }
}

fn read_page(connection: &Connection, scan: Scan) -> rusqlite::Result<Page> {
    let direction = scan.direction();
    let mut statement = connection.prepare_cached(&format!(
        "SELECT CAST(scope AS TEXT), key, iif(?6, value, x'') FROM rows
         WHERE table_number = ?1 AND (scope, key) >= (?2, ?3) AND (scope, key) < (?4, ?5)
         ORDER BY scope {direction}, key {direction}",
    ))?;
    let bounds =
        params![scan.table_number, scan.from.0, scan.from.1, scan.until.0, scan.until.1, scan.has_values];
    let rows = statement.query_map(bounds, |row| {
        Ok(Row { scope: row.get(0)?, key: row.get(1)?, value: row.get::<_, Vec<u8>>(2)?.into() })
    })?;
    scan.fill_page(rows)
}
