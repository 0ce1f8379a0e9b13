//! The outbox table.
//!
//! A row is pending for as long as it is there. The reader keeps no position that could pass a row, so it finds
//! a transaction that commits late like any other.

use std::collections::BTreeMap;
use std::time::Duration;

use deltafan_api::PublishRequest;
use deltafan_center::postgres::{Connection, Database, DatabaseError, within};
use deltafan_core::{Change, ChannelName, Invalid};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};

/// What `--print-schema` prints.
pub(super) const SCHEMA: &str = include_str!("schema.sql");

const STATEMENT_TIMEOUT: Duration = Duration::from_secs(120);

/// Opens the transaction around each statement.
///
/// The table is empty one moment and huge the next, so its statistics would mislead the planner. These settings
/// make it use the indexes. They last only for the transaction, because a connection pooler may give the
/// session to the application next.
const BEGIN: &str = "
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL enable_seqscan = off;
    SET LOCAL enable_bitmapscan = off;
    SET LOCAL enable_sort = off;
    SET LOCAL enable_hashjoin = off;
    SET LOCAL enable_mergejoin = off;
    SET LOCAL enable_material = off;
    SET LOCAL jit = off;";

/// Groups are ordered by their last row. A transaction that waited for another's lock inserts after that one
/// has committed, so it is published after it, whichever began first.
const NEXT_GROUPS: &str = "
    SELECT transaction_id::text, convert_to(channel, getdatabaseencoding()) AS stored_channel, idempotency_key::text
    FROM deltafan_outbox AS last
    WHERE set_aside_reason IS NULL AND channel <> ALL ($1) AND id = (
        SELECT max(id) FROM deltafan_outbox
        WHERE transaction_id = last.transaction_id AND channel = last.channel AND set_aside_reason IS NULL)
    ORDER BY id LIMIT 256";

const OLDEST_AGE: &str = "
    SELECT extract(epoch FROM clock_timestamp() - created_at)::float8 FROM deltafan_outbox
    WHERE set_aside_reason IS NULL ORDER BY id LIMIT 1";

const IN_GROUP: &str = r#"transaction_id = $1::xid8 AND set_aside_reason IS NULL
    AND channel = convert_from($2, getdatabaseencoding()) COLLATE "default""#;

/// The pending rows that one transaction inserted for one channel. They become one version.
pub(super) struct Group {
    transaction_id: String,
    /// The channel's name in the database's encoding, since a bad name may have no form in UTF-8.
    stored_channel: Vec<u8>,
    pub(super) channel: String,
    pub(super) idempotency_key: String,
}

impl Group {
    fn parameters(&self) -> [(&(dyn ToSql + Sync), Type); 2] {
        [(&self.transaction_id, Type::TEXT), (&self.stored_channel, Type::BYTEA)]
    }
}

/// One row, as the application wrote it.
pub(super) struct Row {
    key: String,
    value: Option<Vec<u8>>,
    message: Option<String>,
}

pub(super) struct Publish {
    pub(super) channel: ChannelName,
    pub(super) request: PublishRequest,
}

/// The publish that a group's rows ask for. The same rows always give the same request, because the center
/// refuses another request under an idempotency key that it knows.
pub(super) fn publish_of(group: &Group, rows: Vec<Row>) -> Result<Publish, Invalid> {
    let mut values = BTreeMap::new();
    let mut message = None;
    for row in rows {
        values.insert(row.key.parse()?, row.value);
        message = row.message.or(message);
    }
    let changes =
        values.into_iter().map(|(key, value)| Change { key, value: value.map(Into::into) }).collect();
    let request = PublishRequest { changes, message, ..PublishRequest::default() };
    Ok(Publish { channel: group.channel.parse()?, request })
}

pub(super) struct Table(Connection);

impl Table {
    /// Connects, and checks that the table is there.
    pub(super) async fn open(database: &Database) -> Result<Self, DatabaseError> {
        let table = Self(database.connect().await?);
        table.oldest_age_seconds().await?;
        Ok(table)
    }

    /// The oldest groups, apart from those of these channels.
    pub(super) async fn next_groups(&self, skipped: &[&str]) -> Result<Vec<Group>, DatabaseError> {
        let rows = self.query(NEXT_GROUPS, &[(&skipped, Type::TEXT_ARRAY)]).await?;
        let group = |row: &tokio_postgres::Row| {
            let idempotency_key = format!("outbox-{}", row.try_get::<_, &str>("idempotency_key")?);
            let stored_channel: Vec<u8> = row.try_get("stored_channel")?;
            let channel = String::from_utf8_lossy(&stored_channel).into_owned();
            Ok(Group {
                transaction_id: row.try_get("transaction_id")?,
                stored_channel,
                channel,
                idempotency_key,
            })
        };
        rows.iter().map(group).collect()
    }

    /// How long the oldest pending row has waited; 0 if there is none.
    pub(super) async fn oldest_age_seconds(&self) -> Result<f64, DatabaseError> {
        Ok(self.query(OLDEST_AGE, &[]).await?.first().map_or(Ok(0.0), |row| row.try_get(0))?)
    }

    /// The bytes of the group's keys, values and messages, without reading them.
    pub(super) async fn size_bytes(&self, group: &Group) -> Result<i64, DatabaseError> {
        let statement = format!(
            "SELECT coalesce(sum(octet_length(key)::bigint + coalesce(octet_length(value), 0)
                 + coalesce(octet_length(message), 0)), 0)::bigint
             FROM deltafan_outbox WHERE {IN_GROUP}"
        );
        Ok(self.query(&statement, &group.parameters()).await?.first().map_or(Ok(0), |row| row.try_get(0))?)
    }

    /// The group's rows, in the order of their insertion. There are none if another process has dealt with it.
    pub(super) async fn rows(&self, group: &Group) -> Result<Vec<Row>, DatabaseError> {
        let statement =
            format!("SELECT key, value, message FROM deltafan_outbox WHERE {IN_GROUP} ORDER BY id");
        let rows = self.query(&statement, &group.parameters()).await?;
        rows.into_iter()
            .map(|row| {
                Ok(Row {
                    key: row.try_get("key")?,
                    value: row.try_get("value")?,
                    message: row.try_get("message")?,
                })
            })
            .collect()
    }

    /// Deletes a group that has been published, and returns its number of rows.
    ///
    /// Earlier rows for its keys that were set aside go too, since trying them again would bring old values back.
    pub(super) async fn delete(&self, group: &Group) -> Result<u64, DatabaseError> {
        // `IS TRUE` has PostgreSQL hash the keys once, where a join would go through them for each row.
        let statement = format!(
            r#"WITH published AS (DELETE FROM deltafan_outbox WHERE {IN_GROUP} RETURNING id, key),
               outdated AS (
                   DELETE FROM deltafan_outbox
                   WHERE set_aside_reason IS NOT NULL
                       AND channel = convert_from($2, getdatabaseencoding()) COLLATE "default"
                       AND id < (SELECT max(id) FROM published)
                       AND (key IN (SELECT key FROM published)) IS TRUE)
               SELECT count(*) FROM published"#
        );
        let rows = self.query(&statement, &group.parameters()).await?;
        let count: i64 = rows.first().map_or(Ok(0), |row| row.try_get(0))?;
        Ok(count.unsigned_abs())
    }

    /// Returns the number of rows set aside.
    pub(super) async fn set_aside(&self, group: &Group, reason: &str) -> Result<u64, DatabaseError> {
        let statement = format!("UPDATE deltafan_outbox SET set_aside_reason = $3 WHERE {IN_GROUP}");
        let store = async |reason: &str| {
            let [transaction_id, channel] = group.parameters();
            let parameters = [transaction_id, channel, (&reason, Type::TEXT)];
            self.alone(self.0.execute_typed(&statement, &parameters)).await
        };
        match store(reason).await {
            Err(error) if is_about_encoding(&error) => {
                store(&reason.replace(|character: char| !character.is_ascii(), "?")).await
            }
            result => result,
        }
    }

    async fn query(
        &self,
        statement: &str,
        parameters: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<tokio_postgres::Row>, DatabaseError> {
        self.alone(self.0.query_typed(statement, parameters)).await
    }

    /// Runs a statement in a transaction of its own.
    ///
    /// The driver sends each request when it is first polled. So `BEGIN`, the statement and `COMMIT` leave
    /// together, with no other channel's statement between them, and take one round trip. If the statement
    /// fails, PostgreSQL takes the `COMMIT` as a rollback.
    async fn alone<T>(
        &self,
        statement: impl Future<Output = Result<T, tokio_postgres::Error>>,
    ) -> Result<T, DatabaseError> {
        within(STATEMENT_TIMEOUT, async {
            let (begun, result, committed) =
                tokio::join!(biased; self.0.batch_execute(BEGIN), statement, self.0.batch_execute("COMMIT"));
            begun?;
            let value = result?;
            committed.map(|()| value)
        })
        .await
    }
}

/// Whether some text has no form in UTF-8, or none in the database's encoding.
pub(super) fn is_about_encoding(error: &DatabaseError) -> bool {
    matches!(
        error.state(),
        Some(&SqlState::CHARACTER_NOT_IN_REPERTOIRE | &SqlState::UNTRANSLATABLE_CHARACTER)
    )
}
