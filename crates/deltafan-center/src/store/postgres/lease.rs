//! Winning the lease, keeping it and giving it back.
//!
//! Each step is a single statement outside any transaction, so that a center which freezes between
//! two of them holds no lock. Only the database's clock decides that a lease has expired.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_postgres::Client;
use tokio_postgres::types::Type;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::{RECONNECT_INTERVAL, connect, writer};
use crate::postgres::{Connection, Database, DatabaseError, within};
use crate::store::Lane;
use crate::store::lane::ByLane;
use crate::store::status::StatusReporter;

const RENEWALS_PER_LEASE: u32 = 6;
const RELEASE_TIMEOUT: Duration = Duration::from_millis(500);

const TAKE: &str = "
    UPDATE deltafan_lease
    SET term = term + 1, holder_url = $1, expires_at = clock_timestamp() + make_interval(secs => $2)
    WHERE expires_at <= clock_timestamp()
    RETURNING term";

/// A renewal does not wait for the disk, where it would queue behind a large publish. If the database crashes and
/// loses the renewal, the lease only expires sooner.
const EXTEND: &str = "
    UPDATE deltafan_lease SET expires_at = clock_timestamp() + make_interval(secs => $2)
    WHERE term = $1 AND set_config('synchronous_commit', 'off', true) = 'off'";

/// Makes the lanes refuse writes of earlier terms. It waits for any write in progress, so the counts are final.
const FENCE_LANES: &str = "UPDATE deltafan_lanes SET term = $1 WHERE term < $1 RETURNING lane, commits";

pub(super) enum Bid {
    Won(Won),
    /// The center with this URL holds the lease.
    HeldBy(String),
}

pub(super) struct Won {
    pub(super) term: i64,
    /// How many commits each lane has had.
    pub(super) commits: ByLane<i64>,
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
        return Ok(Bid::HeldBy(holder.try_get("holder_url")?));
    };
    let term: i64 = taken.try_get("term")?;
    writer::end_unfinished_writes(client, None).await?;
    let commits = fence_lanes(client, term).await?;
    Ok(Bid::Won(Won { term, commits, asked_at, duration }))
}

/// Gives both lanes to `term`, and returns how many commits each has had.
async fn fence_lanes(client: &Client, term: i64) -> Result<ByLane<i64>, DatabaseError> {
    let fenced = client.query_typed(FENCE_LANES, &[(&term, Type::INT8)]).await?;
    let commits_of = |lane: Lane| {
        for row in &fenced {
            if row.try_get::<_, i16>("lane")? == lane.number() {
                return Ok(row.try_get("commits")?);
            }
        }
        Err(DatabaseError::new("another center took the lease meanwhile"))
    };
    Ok(ByLane { main: commits_of(Lane::Main)?, ledger: commits_of(Lane::Ledger)? })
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
        status: StatusReporter,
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

    /// This center counts from before it sent the last renewal, so its lease ends no later than the database thinks.
    pub(super) fn is_held(&self) -> bool {
        Instant::now() < *self.held_until.lock()
    }

    /// Waits until the lease has been given back, or left to expire.
    pub(super) async fn released(&self) {
        self.keeper.wait().await;
    }
}

/// The task that renews the lease.
struct Keeper {
    term: i64,
    duration: Duration,
    held_until: Arc<Mutex<Instant>>,
    connection: Option<Connection>,
    database: Database,
    status: StatusReporter,
}

impl Keeper {
    async fn run(mut self, ended: CancellationToken) {
        if let Some(cause) = ended.run_until_cancelled(self.renew_until_lost()).await {
            tracing::warn!(term = self.term, "lost the lease: {cause}");
        }
        ended.cancel();
        // A lease that expires now lets a standby take over at once.
        let _ = within(RELEASE_TIMEOUT, self.extend(Duration::ZERO)).await;
    }

    /// Returns why the lease was lost.
    async fn renew_until_lost(&mut self) -> &'static str {
        loop {
            let asked_at = Instant::now();
            let deadline = *self.held_until.lock();
            if asked_at >= deadline {
                return "it could not be renewed in time";
            }
            let pause = match within(deadline - asked_at, self.extend(self.duration)).await {
                Ok(false) => return "another center has taken over",
                Ok(true) => {
                    *self.held_until.lock() = asked_at + self.duration;
                    self.status.report_up();
                    self.duration / RENEWALS_PER_LEASE
                }
                Err(error) => {
                    self.connection = None;
                    self.status.report_down(&error);
                    RECONNECT_INTERVAL
                }
            };
            let wake_at = (Instant::now() + pause).min(*self.held_until.lock());
            tokio::time::sleep_until(wake_at).await;
        }
    }

    /// Makes the lease expire this long from now. Returns false if another center has taken it.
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
