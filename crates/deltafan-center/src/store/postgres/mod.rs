//! The store in PostgreSQL, where several centers can share it.
//!
//! The center that holds the lease is the active one. Each time that the lease changes hands its
//! term number grows, and every write checks that number inside its own transaction.

mod lease;
mod rows;
mod schema;
mod writer;

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use self::lease::{Bid, Lease};
use self::rows::{LiveRows, Snapshot};
use self::writer::Writer;
use super::backend::{Backend, Rows};
use super::backup::{Pages, TablePage};
use super::changes::Changes;
use super::data_dir::{DataDir, Use};
use super::lane::ByLane;
use super::status::StatusReporter;
use super::{Lane, OpenError, Page, Scan, StoreError};
use crate::keys::RootSecret;
use crate::postgres::{Connection, Database, DatabaseError, within};

/// How long to wait for a statement that moves little data.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(10);
const IMPORT_COMMIT_TIMEOUT: Duration = Duration::from_secs(600);
const BID_INTERVAL: Duration = Duration::from_millis(100);
const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);

/// These override the server's defaults. Commits must be durable. The planner must use the primary key, which is the
/// only good plan for the store's statements, even while the statistics still say that the table is empty.
const SESSION_SETTINGS: &str = "
    SET default_transaction_isolation = 'read committed';
    SET idle_in_transaction_session_timeout = '60s';
    SET enable_seqscan = off;
    SET enable_bitmapscan = off;
    SET enable_hashjoin = off;
    SET enable_mergejoin = off;
    SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
";

/// A session with the store's settings.
async fn connect(database: &Database) -> Result<Connection, DatabaseError> {
    let connection = database.connect().await?;
    within(STATEMENT_TIMEOUT, connection.batch_execute(SESSION_SETTINGS)).await?;
    Ok(connection)
}

pub(super) async fn has_store(database: &Database) -> Result<bool, OpenError> {
    Ok(schema::exists(&*connect(database).await?).await?)
}

/// Refuses a database that holds a store, or cannot be reached.
pub(super) async fn require_no_store(database: &Database) -> Result<(), OpenError> {
    if has_store(database).await? {
        return Err(OpenError::Occupied(format!("the database {database}")));
    }
    Ok(())
}

/// Makes a store of these rows, in one transaction, in a database that has none. Returns their number.
pub(super) async fn import(
    database: &Database,
    secret: &RootSecret,
    mut pages: Pages,
) -> Result<u64, OpenError> {
    require_no_store(database).await?;
    let connection = connect(database).await?;
    within(STATEMENT_TIMEOUT, connection.batch_execute("BEGIN")).await?;
    schema::create(&connection, secret).await?;
    let mut row_count = 0;
    while let Some(TablePage { table_number, rows }) = pages.try_next().await? {
        row_count += rows.len() as u64;
        let changes = Changes::of_rows(table_number, rows);
        within(rows::time_to_apply(&changes), rows::apply(&connection, &changes)).await?;
    }
    within(IMPORT_COMMIT_TIMEOUT, connection.batch_execute("COMMIT")).await?;
    Ok(row_count)
}

pub(super) struct Postgres {
    database: Database,
    lease_duration: Duration,
    status: StatusReporter,
}

impl Postgres {
    pub(super) fn new(database: Database, lease_duration: Duration, status: StatusReporter) -> Self {
        Self { database, lease_duration, status }
    }

    /// The center's keys, checked against the store if that can be reached now.
    pub(super) async fn check_at_start(&self, dir: &DataDir) -> Result<RootSecret, OpenError> {
        let was_used = dir.past_use()?.is_some();
        let checked = async {
            let connection = connect(&self.database).await?;
            let store_exists = was_used || schema::exists(&connection).await?;
            let secret = if store_exists { dir.existing_secret()? } else { dir.secret_for_new_store()? };
            self.prepare(&connection, dir, &secret).await.map(|()| secret)
        };
        match checked.await {
            Err(OpenError::Database(error)) if !error.is_misconfiguration() => {
                self.report_down(&error);
                if was_used { dir.existing_secret() } else { dir.secret_for_new_store() }
            }
            result => result,
        }
    }

    /// Makes the store on a first start, and checks that it is one that this center may use.
    async fn prepare(
        &self,
        connection: &Connection,
        dir: &DataDir,
        secret: &RootSecret,
    ) -> Result<(), OpenError> {
        if !schema::exists(connection).await? {
            if dir.past_use()?.is_some() {
                return Err(OpenError::damaged(format!("the store in {}", self.database), "missing"));
            }
            schema::create(connection, secret).await?;
        }
        schema::check(connection, &self.database, secret).await?;
        dir.record_use(Use::Postgres)
    }

    /// Bids for the lease until this center has it, and waits for a database that is down.
    pub(super) async fn campaign(
        &self,
        dir: &DataDir,
        secret: &RootSecret,
        advertised_url: &str,
        ended: &CancellationToken,
    ) -> Result<Arc<dyn Backend>, OpenError> {
        loop {
            match self.bid_on_one_connection(dir, secret, advertised_url, ended).await {
                Err(OpenError::Database(error)) => self.report_down(&error),
                result => return result,
            }
            tokio::time::sleep(RECONNECT_INTERVAL).await;
        }
    }

    async fn bid_on_one_connection(
        &self,
        dir: &DataDir,
        secret: &RootSecret,
        advertised_url: &str,
        ended: &CancellationToken,
    ) -> Result<Arc<dyn Backend>, OpenError> {
        let connection = connect(&self.database).await?;
        self.prepare(&connection, dir, secret).await?;
        let won = loop {
            let bid =
                within(self.lease_duration, lease::bid(&connection, advertised_url, self.lease_duration))
                    .await?;
            self.status.report_up();
            match bid {
                Bid::Won(won) => break won,
                // If the holder has this center's URL, it is this center before a crash. Forwarding there would loop.
                Bid::HeldBy(url) => {
                    self.status.report_active_center(Some(url).filter(|url| url != advertised_url))
                }
            }
            tokio::time::sleep(BID_INTERVAL).await;
        };
        self.status.report_active_center(None);
        // While this center stood by, a newer release may have been the active one.
        schema::check(&connection, &self.database, secret).await?;
        schema::raise_format(&connection).await?;
        let lease = Lease::keep(&won, connection, self.database.clone(), ended.clone(), self.status.clone());
        let writer =
            |lane| Writer::new(self.database.clone(), lane, won.term, won.commits[lane], ended.clone());
        Ok(Arc::new(LeasedStore {
            lease,
            writers: ByLane::from_fn(|lane| Mutex::new(writer(lane))),
            rows: LiveRows::new(self.database.clone()),
            database: self.database.clone(),
        }))
    }

    fn report_down(&self, error: &DatabaseError) {
        self.status.report_down(error);
        self.status.report_active_center(None);
    }
}

/// The store, as the holder of the lease uses it.
struct LeasedStore {
    lease: Lease,
    writers: ByLane<Mutex<Writer>>,
    rows: LiveRows,
    database: Database,
}

impl Rows for LeasedStore {
    fn scan(&self, scan: Scan) -> BoxFuture<'_, Result<Page, StoreError>> {
        self.rows.scan(scan)
    }
}

impl Backend for LeasedStore {
    fn write(&self, lane: Lane, changes: Changes) -> BoxFuture<'_, Result<(), StoreError>> {
        Box::pin(async move { self.writers[lane].lock().await.write(&changes).await })
    }

    fn snapshot(&self) -> BoxFuture<'_, Result<Box<dyn Rows>, StoreError>> {
        Box::pin(async { Ok(Box::new(Snapshot::take(&self.database).await?) as Box<dyn Rows>) })
    }

    fn holds_lease(&self) -> bool {
        self.lease.is_held()
    }

    fn release(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.lease.released())
    }
}
