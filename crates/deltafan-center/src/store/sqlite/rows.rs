//! Reading rows. Readers have connections of their own, so they never wait for a commit.

use std::path::Path;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rusqlite::{Connection, params};

use super::{file, path_of};
use crate::blocking;
use crate::store::backend::Rows;
use crate::store::lane::ByLane;
use crate::store::pool::Pool;
use crate::store::{Lane, Page, Row, Scan, StoreError};

/// Readers that see each commit.
#[derive(Clone)]
pub(super) struct LiveRows {
    dir: Arc<Path>,
    pools: ByLane<Arc<Pool<Connection>>>,
}

impl LiveRows {
    pub(super) fn new(dir: &Path) -> Self {
        Self { dir: dir.into(), pools: ByLane::from_fn(|_| Arc::new(Pool::new())) }
    }
}

impl Rows for LiveRows {
    fn scan(&self, scan: Scan) -> BoxFuture<'_, Result<Page, StoreError>> {
        let lane = Lane::of_table_number(scan.table_number);
        let dir = self.dir.clone();
        let pool = self.pools[lane].clone();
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
pub(super) struct Snapshot(Arc<ByLane<Mutex<Connection>>>);

impl Snapshot {
    pub(super) fn take(dir: &Path) -> Result<Self, StoreError> {
        let begin = |lane| {
            let connection = file::connect(&path_of(dir, lane))?;
            connection.execute_batch("BEGIN")?;
            // SQLite fixes what a transaction sees at its first read, and not at BEGIN.
            connection.query_row("SELECT commits FROM store", [], |_| Ok(()))?;
            Ok::<_, StoreError>(Mutex::new(connection))
        };
        // The ledger comes first, so that it holds no answer to a version that the main lane lacks.
        let ledger = begin(Lane::Ledger)?;
        Ok(Self(Arc::new(ByLane { main: begin(Lane::Main)?, ledger })))
    }
}

impl Rows for Snapshot {
    fn scan(&self, scan: Scan) -> BoxFuture<'_, Result<Page, StoreError>> {
        let connections = self.0.clone();
        let lane = Lane::of_table_number(scan.table_number);
        Box::pin(blocking::run_bulk(move || Ok(read_page(&connections[lane].lock(), scan)?)))
    }
}

fn read_page(connection: &Connection, scan: Scan) -> rusqlite::Result<Page> {
    let direction = scan.direction();
    let mut statement = connection.prepare_cached(&format!(
        "SELECT CAST(scope AS TEXT), key, iif(?6, value, x'') FROM rows
         WHERE table_number = ?1 AND (scope, key) >= (?2, ?3) AND (scope, key) < (?4, ?5)
         ORDER BY scope {direction}, key {direction}",
    ))?;
    let bounds = params![
        scan.table_number,
        scan.from.scope,
        scan.from.key,
        scan.until.scope,
        scan.until.key,
        scan.has_values
    ];
    let rows = statement.query_map(bounds, |row| {
        let (scope, key, value): (String, Vec<u8>, Vec<u8>) = row.try_into()?;
        Ok(Row { scope, key, value: value.into() })
    })?;
    scan.fill_page(rows)
}
