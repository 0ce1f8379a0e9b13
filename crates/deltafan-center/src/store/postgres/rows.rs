//! The statements that read and change rows.

use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::{STATEMENT_TIMEOUT, connect};
use crate::blocking;
use crate::postgres::{Connection, Database, DatabaseError, within};
use crate::store::backend::Rows;
use crate::store::changes::{Changes, KeyRange, Put};
use crate::store::pool::Pool;
use crate::store::{Page, Row, Scan, StoreError};

/// This is long, because a page may end with one value as large as a whole publish.
const SCAN_TIMEOUT: Duration = Duration::from_secs(60);
/// A write times out if the database takes it more slowly than this.
const SLOWEST_BYTES_PER_SECOND: usize = 2 << 20;
/// Each row costs as much as this many bytes, besides its key and value.
const ROW_COST_BYTES: usize = 512;
/// A statement takes no further row past this cost.
const STATEMENT_BYTES: usize = 8 << 20;

const BYTES: Type = Type::BYTEA_ARRAY;

const ERASE: &str = "
    DELETE FROM deltafan_rows AS present USING unnest($1, $2) AS gone (table_number, scope)
    WHERE present.table_number = gone.table_number AND present.scope = gone.scope";

const DELETE: &str = "
    DELETE FROM deltafan_rows AS present USING unnest($1, $2, $3, $4) AS gone (table_number, scope, first, until)
    WHERE present.table_number = gone.table_number AND present.scope = gone.scope
      AND present.key >= gone.first AND present.key < gone.until";

const PUT: &str = "
    INSERT INTO deltafan_rows SELECT * FROM unnest($1, $2, $3, $4)
    ON CONFLICT (table_number, scope, key) DO UPDATE SET value = excluded.value";

/// How long to wait for [`apply`].
pub(super) fn time_to_apply(changes: &Changes) -> Duration {
    let cost_bytes =
        changes.puts().map(|row| cost_bytes(&row)).sum::<usize>() + changes.deleted.len() * ROW_COST_BYTES;
    // How many rows an erasure removes is not known here.
    let erasing = if changes.erased.is_empty() { Duration::ZERO } else { SCAN_TIMEOUT };
    STATEMENT_TIMEOUT + erasing + Duration::from_secs((cost_bytes / SLOWEST_BYTES_PER_SECOND) as u64)
}

fn cost_bytes(row: &Put<'_>) -> usize {
    ROW_COST_BYTES + row.key.len() + row.value.len()
}

/// Applies the changes within the session's open transaction.
pub(super) async fn apply(client: &Client, changes: &Changes) -> Result<(), DatabaseError> {
    if !changes.erased.is_empty() {
        let tables: Vec<i16> = changes.erased.iter().map(|scope| scope.table_number.into()).collect();
        let scopes: Vec<&[u8]> = changes.erased.iter().map(|scope| scope.name.as_bytes()).collect();
        client.execute_typed(ERASE, &[(&tables, Type::INT2_ARRAY), (&scopes, BYTES)]).await?;
    }
    if !changes.deleted.is_empty() {
        let mut ranges = Columns::default();
        for KeyRange { scope, from, until } in &changes.deleted {
            ranges.push(scope.table_number, [scope.name.as_bytes(), from, until]);
        }
        ranges.execute(client, DELETE).await?;
    }
    let mut rows = Columns::default();
    let mut statement_bytes = 0;
    for row in changes.puts() {
        if statement_bytes >= STATEMENT_BYTES {
            rows.execute(client, PUT).await?;
            rows = Columns::default();
            statement_bytes = 0;
        }
        statement_bytes += cost_bytes(&row);
        rows.push(row.table_number, [row.scope, row.key, row.value]);
    }
    if !rows.tables.is_empty() {
        rows.execute(client, PUT).await?;
    }
    Ok(())
}

/// Many rows as four arrays, which is how one statement takes them.
#[derive(Default)]
struct Columns<'a> {
    tables: Vec<i16>,
    /// The scopes, and then either keys and values, or the two ends of ranges of keys.
    bytes: [Vec<&'a [u8]>; 3],
}

impl<'a> Columns<'a> {
    fn push(&mut self, table_number: u8, fields: [&'a [u8]; 3]) {
        self.tables.push(table_number.into());
        for (column, field) in self.bytes.iter_mut().zip(fields) {
            column.push(field);
        }
    }

    async fn execute(&self, client: &Client, statement: &str) -> Result<u64, tokio_postgres::Error> {
        let [second, third, fourth] = &self.bytes;
        client
            .execute_typed(
                statement,
                &[(&self.tables, Type::INT2_ARRAY), (second, BYTES), (third, BYTES), (fourth, BYTES)],
            )
            .await
    }
}

/// The places of the columns in what [`read_page`] selects.
const SCOPE_COLUMN: usize = 0;
const KEY_COLUMN: usize = 1;
const VALUE_COLUMN: usize = 2;

async fn read_page(client: &Client, scan: Scan) -> Result<Page, DatabaseError> {
    // With a comparison of pairs, PostgreSQL reads the index on until the scope changes. So a range within one scope
    // compares each column by itself.
    let bounds = if scan.from.scope == scan.until.scope {
        "scope = $2 AND key >= $3 AND scope = $4 AND key < $5"
    } else {
        "(scope, key) >= ($2, $3) AND (scope, key) < ($4, $5)"
    };
    let value = if scan.has_values { "value" } else { "''::bytea" };
    let order = format!("scope {0}, key {0}", scan.direction());
    let statement = format!(
        "SELECT scope, key, value FROM (
             SELECT scope, key, {value} AS value,
                    sum(octet_length({value})) OVER (ORDER BY {order} ROWS UNBOUNDED PRECEDING) AS running_bytes
             FROM deltafan_rows WHERE table_number = $1 AND {bounds} ORDER BY {order} LIMIT $6
         ) AS page
         WHERE running_bytes - octet_length(value) < $7 ORDER BY {order}"
    );
    let table_number = i16::from(scan.table_number);
    let page_rows = i64::try_from(scan.page_rows).unwrap_or(i64::MAX);
    let page_bytes = i64::try_from(scan.page_bytes).unwrap_or(i64::MAX);
    let rows = client
        .query_typed(
            &statement,
            &[
                (&table_number, Type::INT2),
                (&scan.from.scope, Type::BYTEA),
                (&scan.from.key, Type::BYTEA),
                (&scan.until.scope, Type::BYTEA),
                (&scan.until.key, Type::BYTEA),
                (&page_rows, Type::INT8),
                (&page_bytes, Type::INT8),
            ],
        )
        .await?;
    let rows = rows.into_iter().map(|row| {
        Ok(Row {
            scope: String::from_utf8_lossy(row.try_get(SCOPE_COLUMN)?).into_owned(),
            key: row.try_get(KEY_COLUMN)?,
            value: Bytes::copy_from_slice(row.try_get(VALUE_COLUMN)?),
        })
    });
    // Copying a page of many megabytes would hold up the other tasks on this thread.
    blocking::run(move || scan.fill_page(rows)).await
}

/// Reads what is committed, on connections that are opened again when they fail.
pub(super) struct LiveRows {
    database: Database,
    pool: Pool<Connection>,
}

impl LiveRows {
    pub(super) fn new(database: Database) -> Self {
        Self { database, pool: Pool::new() }
    }

    async fn read(&self, scan: Scan) -> Result<Page, DatabaseError> {
        let (turn, idle) = self.pool.take().await;
        let connection = match idle.filter(|connection| !connection.is_closed()) {
            Some(connection) => connection,
            None => connect(&self.database).await?,
        };
        let page = read_page(&connection, scan).await?;
        self.pool.put_back(turn, connection);
        Ok(page)
    }
}

impl Rows for LiveRows {
    fn scan(&self, scan: Scan) -> BoxFuture<'_, Result<Page, StoreError>> {
        // What broke one connection has probably broken the idle ones, perhaps without closing them.
        Box::pin(async {
            Ok(within(SCAN_TIMEOUT, self.read(scan)).await.inspect_err(|_| self.pool.close_idle())?)
        })
    }
}

/// Reads the rows of one moment.
pub(super) struct Snapshot(Connection);

impl Snapshot {
    pub(super) async fn take(database: &Database) -> Result<Self, DatabaseError> {
        let connection = connect(database).await?;
        let begin = connection
            .batch_execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT FROM deltafan_store");
        within(STATEMENT_TIMEOUT, begin).await?;
        Ok(Self(connection))
    }
}

impl Rows for Snapshot {
    fn scan(&self, scan: Scan) -> BoxFuture<'_, Result<Page, StoreError>> {
        Box::pin(async { Ok(within(SCAN_TIMEOUT, read_page(&self.0, scan)).await?) })
    }
}
