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
use crate::store::changes::{Changes, Put};
use crate::store::pool::Pool;
use crate::store::{Page, Row, Scan, StoreError};

/// A page may end with one value as large as a whole publish.
const SCAN_TIMEOUT: Duration = Duration::from_secs(60);
/// The slowest database that is waited for, with the cost of a row counted as so many bytes.
const SLOWEST_BYTES_PER_SECOND: usize = 2 << 20;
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
        let (tables, scopes): (Vec<i16>, Vec<&[u8]>) =
            changes.erased.iter().map(|(table, scope)| (i16::from(*table), scope.as_bytes())).collect();
        client.execute_typed(ERASE, &[(&tables, Type::INT2_ARRAY), (&scopes, BYTES)]).await?;
    }
    if !changes.deleted.is_empty() {
        let mut ranges = Columns::default();
        for ((table, scope), from, until) in &changes.deleted {
            ranges.push(*table, [scope.as_bytes(), from, until]);
        }
        ranges.execute(client, DELETE).await?;
    }
    let mut statements = Vec::new();
    let mut statement_bytes = STATEMENT_BYTES;
    for row in changes.puts() {
        if statement_bytes >= STATEMENT_BYTES {
            statements.push(Columns::default());
            statement_bytes = 0;
        }
        statement_bytes += cost_bytes(&row);
        if let Some(rows) = statements.last_mut() {
            rows.push(row.table_number, [row.scope, row.key, row.value]);
        }
    }
    for rows in statements {
        rows.execute(client, PUT).await?;
    }
    Ok(())
}

/// Many rows as four arrays, which is how one statement takes them.
#[derive(Default)]
struct Columns<'a> {
    tables: Vec<i16>,
    bytes: [Vec<&'a [u8]>; 3],
}

impl<'a> Columns<'a> {
    fn push(&mut self, table_number: u8, fields: [&'a [u8]; 3]) {
        self.tables.push(table_number.into());
        self.bytes.iter_mut().zip(fields).for_each(|(column, field)| column.push(field));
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

async fn read_page(client: &Client, scan: Scan) -> Result<Page, DatabaseError> {
    // A comparison of pairs ends an index scan only once the scope changes, so it is not used within one.
    let bounds = if scan.from.0 == scan.until.0 {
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
    let [page_rows, page_bytes] =
        [scan.page_rows, scan.page_bytes].map(|limit| i64::try_from(limit).unwrap_or(i64::MAX));
    let rows = client
        .query_typed(
            &statement,
            &[
                (&table_number, Type::INT2),
                (&scan.from.0, Type::BYTEA),
                (&scan.from.1, Type::BYTEA),
                (&scan.until.0, Type::BYTEA),
                (&scan.until.1, Type::BYTEA),
                (&page_rows, Type::INT8),
                (&page_bytes, Type::INT8),
            ],
        )
        .await?;
    let rows = rows.into_iter().map(|row| {
        Ok(Row {
            scope: String::from_utf8_lossy(row.try_get(0)?).into_owned(),
            key: row.try_get(1)?,
            value: Bytes::copy_from_slice(row.try_get(2)?),
        })
    });
    // A page is many megabytes to copy.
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
