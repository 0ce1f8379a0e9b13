//! Winning the lease, keeping it and giving it back.
//!
//! Each step is a single statement outside any transaction, so that a center which freezes between
//! two of them holds no lock. Only the database's clock decides that a lease has expired.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_postgres::Client;
use tokio_postgres::types::Type;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{RECONNECT_INTERVAL, connect, writer};
use crate::postgres::{Connection, Database, DatabaseError, within};
use crate::store::StoreStatus;

const RENEWALS_PER_LEASE: u32 = 6;
const RELEASE_TIMEOUT: Duration = Duration::from_millis(500);

const TAKE: &str = "
    UPDATE deltafan_lease
    SET term = term + 1, holder_url = $1, expires_at = clock_timestamp() + make_interval(secs => $2)
    WHERE expires_at <= clock_timestamp()
    RETURNING term";

/// It does not wait for the disk, where it would queue behind a large publish. A renewal that a
/// crash of the database loses only makes the lease expire sooner.
const EXTEND: &str = "
    UPDATE deltafan_lease SET expires_at = clock_timestamp() + make_interval(secs => $2)
    WHERE term = $1 AND set_config('synchronous_commit', 'off', true) = 'off'";

/// Waits for any write that is still in progress, so what is read afterwards is final.
const FENCE_LANES: &str = "UPDATE deltafan_lanes SET term = $1 WHERE term < $1 RETURNING lane, commits";

pub(super) enum Bid {
    Won(Won),
    /// With the holder's URL.
    HeldBy(String),
}

pub(super) struct Won {
    pub(super) term: i64,
    /// How many commits each lane has had.
    pub(super) commits: [i64; 2],
    asked_at: Instant,
    duration: Duration,
}

/// Takes the lease if it has expired, and shuts the former holder out.
pub(super) async fn bid(client: &Client, url: &str, duration: Duration) -> Result<Bid, DatabaseError> {
    let asked_at = Instant::now();
    let taken =
        client.query_typed_opt(TAKE, &[(&url, Type::TEXT), (&duration.as_secs_f64(), Type::FLOAT8)]).await?;
    let Some(taken) = taken else {
        let holder = client.query_typed_one("SELECT holder_url FROM deltafan_lease", &[]).await?;
        return Ok(Bid::HeldBy(holder.try_get(0)?));
    };
    let term: i64 = taken.try_get(0)?;
    writer::end_unfinished_writes(client, None).await?;
    let mut commits = [None; 2];
    for row in client.query_typed(FENCE_LANES, &[(&term, Type::INT8)]).await? {
        if let Some(lane) = commits.get_mut(row.try_get::<_, i16>(0)? as usize) {
            *lane = Some(row.try_get(1)?);
        }
    }
    let [Some(main), Some(ledger)] = commits else {
        return Err(DatabaseError::new("another center took the lease meanwhile"));
    };
    Ok(Bid::Won(Won { term, commits: [main, ledger], asked_at, duration }))
}

/// A lease that a task renews until the term ends.
pub(super) struct Lease {
    held_until: Arc<Mutex<Instant>>,
    keeper: TaskTracker,
}

impl Lease {
    /// Cancels `ended` when the lease is lost, and gives the lease back when `ended` is cancelled.
    pub(super) fn keep(
        won: &Won,
        connection: Connection,
        database: Database,
        ended: CancellationToken,
        status: watch::Sender<StoreStatus>,
    ) -> Self {
        let lease = Self {
            held_until: Arc::new(Mutex::new(won.asked_at + won.duration)),
            keeper: TaskTracker::new(),
        };
        let keeper = Keeper {
            term: won.term,
            duration: won.duration,
            held_until: lease.held_until.clone(),
            connection: Some(connection),
            database,
            status,
        };
        lease.keeper.spawn(keeper.run(ended));
        lease.keeper.close();
        lease
    }

    /// Counted from before the last renewal was sent, so it ends no later than in the database.
    pub(super) fn is_held(&self) -> bool {
        Instant::now() < *self.held_until.lock()
    }

    /// Waits until the lease has been given back, or left to expire.
    pub(super) async fn released(&self) {
        self.keeper.wait().await;
    }
}

struct Keeper {
    term: i64,
    duration: Duration,
    held_until: Arc<Mutex<Instant>>,
    connection: Option<Connection>,
    database: Database,
    status: watch::Sender<StoreStatus>,
}

impl Keeper {
    async fn run(mut self, ended: CancellationToken) {
        if let Some(cause) = ended.run_until_cancelled(self.renew_until_lost()).await {
            tracing::warn!(term = self.term, "lost the lease: {cause}");
        }
        ended.cancel();
        let _ = within(RELEASE_TIMEOUT, self.extend(Duration::ZERO)).await;
    }

    async fn renew_until_lost(&mut self) -> &'static str {
        loop {
            let (asked_at, deadline) = (Instant::now(), *self.held_until.lock());
            if asked_at >= deadline {
                return "it could not be renewed in time";
            }
            let pause = match within(deadline - asked_at, self.extend(self.duration)).await {
                Ok(false) => return "another center has taken over",
                Ok(true) => {
                    *self.held_until.lock() = asked_at + self.duration;
                    StoreStatus::report_store(&self.status, Ok(()));
                    self.duration / RENEWALS_PER_LEASE
                }
                Err(error) => {
                    self.connection = None;
                    StoreStatus::report_store(&self.status, Err(&error));
                    RECONNECT_INTERVAL
                }
            };
            let wake_at = (Instant::now() + pause).min(*self.held_until.lock());
            tokio::time::sleep_until(wake_at).await;
        }
    }

    /// Makes the lease expire this long from now. False if it is no longer ours.
    async fn extend(&mut self, duration: Duration) -> Result<bool, DatabaseError> {
        let connection = match &mut self.connection {
            Some(connection) => connection,
            none => none.insert(connect(&self.database).await?),
        };
        let extended = connection
            .execute_typed(EXTEND, &[(&self.term, Type::INT8), (&duration.as_secs_f64(), Type::FLOAT8)])
            .await?;
        Ok(extended == 1)
    }
}
