//! Writing to one lane, and finding out what became of a commit whose reply was lost.
//!
//! Each write is *fenced*: its own transaction checks that this center still holds the lease.

use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::try_join3;
use tokio_postgres::Client;
use tokio_postgres::types::{ToSql, Type};
use tokio_util::sync::CancellationToken;

use super::{RECONNECT_INTERVAL, STATEMENT_TIMEOUT, connect, rows};
use crate::postgres::{Connection, Database, DatabaseError, within};
use crate::store::changes::Changes;
use crate::store::{Lane, StoreError};

const RESOLUTION_TIMEOUT: Duration = Duration::from_secs(5);

/// The row's lock is held until the commit, so a takeover comes wholly before or after the write.
/// The count of commits also stops a write to a database that has lost some of them in a failover.
const FENCE: &str = "
    UPDATE deltafan_lanes SET commits = commits + 1
    WHERE lane = $1 AND term = $2 AND commits = $3
      AND EXISTS (SELECT FROM deltafan_lease WHERE term = $2 AND expires_at > clock_timestamp())";

/// This is an update rather than a read, because an update waits for the transaction in doubt to end, and for a
/// synchronous standby to have it.
const COUNT_COMMITS: &str =
    "UPDATE deltafan_lanes SET commits = commits WHERE lane = $1 AND term = $2 RETURNING commits";

const END_WRITES: &str = "
    SELECT pg_terminate_backend(pid) FROM pg_locks
    WHERE relation = 'deltafan_lanes'::regclass AND mode = 'RowExclusiveLock'
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND pid = coalesce($1, pid)";

/// Ends every session that is in the middle of a write, or only `session` if it is given. The write of a frozen center
/// would otherwise block its lane.
pub(super) async fn end_unfinished_writes(
    client: &Client,
    session: Option<i32>,
) -> Result<(), DatabaseError> {
    client.execute_typed(END_WRITES, &[(&session, Type::INT4)]).await?;
    Ok(())
}

pub(super) struct Writer {
    database: Database,
    lane: i16,
    term: i64,
    /// How many commits the lane has had, in all terms.
    commits: i64,
    ended: CancellationToken,
    /// A write takes the connection out of here. Any failure then drops it, which also ends the transaction.
    connection: Option<Connection>,
    /// The id of the server's process for the newest connection.
    session: Option<i32>,
}

impl Writer {
    pub(super) fn new(
        database: Database,
        lane: Lane,
        term: i64,
        commits: i64,
        ended: CancellationToken,
    ) -> Self {
        Self { database, lane: lane.number(), term, commits, ended, connection: None, session: None }
    }

    pub(super) async fn write(&mut self, changes: &Changes) -> Result<(), StoreError> {
        let ended = self.ended.clone();
        let staged = ended.run_until_cancelled(self.stage(changes)).await;
        let connection = staged.unwrap_or(Err(StoreError::LeaseLost))?;

        let committed = ended
            .run_until_cancelled(within(rows::time_to_apply(changes), connection.batch_execute("COMMIT")))
            .await;
        match committed {
            Some(Ok(())) => self.connection = Some(connection),
            Some(Err(error)) => {
                drop(connection);
                // The commit may have happened although its reply was lost. The lane's count tells.
                match ended.run_until_cancelled(within(RESOLUTION_TIMEOUT, self.count_commits())).await {
                    Some(Ok(commits)) if commits == self.commits + 1 => {}
                    Some(Ok(commits)) if commits == self.commits => return Err(error.into()),
                    _ => return Err(StoreError::UnknownOutcome(error.to_string())),
                }
            }
            None => return Err(StoreError::UnknownOutcome("the lease ran out during the commit".into())),
        }
        self.commits += 1;
        Ok(())
    }

    /// Does all of a write but its commit. If this fails, the store is unchanged.
    async fn stage(&mut self, changes: &Changes) -> Result<Connection, StoreError> {
        let connection = self.take_connection().await?;
        let fence: [(&(dyn ToSql + Sync), Type); 3] =
            [(&self.lane, Type::INT2), (&self.term, Type::INT8), (&self.commits, Type::INT8)];
        // The driver sends these in order, without waiting for the replies in between.
        let statements = try_join3(
            connection.batch_execute("BEGIN").err_into::<DatabaseError>(),
            connection.execute_typed(FENCE, &fence).err_into(),
            rows::apply(&connection, changes),
        );
        let ((), fenced_rows, ()) = within(rows::time_to_apply(changes), statements).await?;
        if fenced_rows == 1 { Ok(connection) } else { Err(StoreError::LeaseLost) }
    }

    async fn take_connection(&mut self) -> Result<Connection, DatabaseError> {
        if let Some(connection) = self.connection.take().filter(|connection| !connection.is_closed()) {
            return Ok(connection);
        }
        let connection = connect(&self.database).await?;
        if self.session.is_some() {
            // The server may not have noticed yet that the connection before is gone.
            within(STATEMENT_TIMEOUT, end_unfinished_writes(&connection, self.session)).await?;
        }
        let row =
            within(STATEMENT_TIMEOUT, connection.query_typed_one("SELECT pg_backend_pid()", &[])).await?;
        self.session = Some(row.try_get(0)?);
        Ok(connection)
    }

    /// The lane's final count of commits. Tries until the database replies.
    async fn count_commits(&mut self) -> Result<i64, DatabaseError> {
        loop {
            if let Ok(connection) = self.take_connection().await
                && let Ok(row) = connection
                    .query_typed_opt(COUNT_COMMITS, &[(&self.lane, Type::INT2), (&self.term, Type::INT8)])
                    .await
            {
                self.connection = Some(connection);
                let row = row.ok_or_else(|| DatabaseError::new("another center has taken over"))?;
                return Ok(row.try_get("commits")?);
            }
            tokio::time::sleep(RECONNECT_INTERVAL).await;
        }
    }
}
