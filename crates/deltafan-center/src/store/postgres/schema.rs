//! The store's tables, in the first schema of the session's search path.

use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use super::STATEMENT_TIMEOUT;
use crate::keys::RootSecret;
use crate::postgres::{Database, DatabaseError, within};
use crate::store::{FORMAT, OpenError};

/// Values are stored without compression, because compressing a large publish takes longer than writing it.
const TABLES: &str = "
    CREATE TABLE deltafan_store (format integer NOT NULL, keys_fingerprint text PRIMARY KEY);
    CREATE TABLE deltafan_lease (
        single boolean PRIMARY KEY DEFAULT true CHECK (single),
        term bigint NOT NULL,
        holder_url text NOT NULL,
        expires_at timestamptz NOT NULL
    );
    CREATE TABLE deltafan_lanes (lane smallint PRIMARY KEY, term bigint NOT NULL, commits bigint NOT NULL);
    CREATE TABLE deltafan_rows (
        table_number smallint,
        scope bytea,
        key bytea,
        value bytea NOT NULL,
        PRIMARY KEY (table_number, scope, key)
    );
    ALTER TABLE deltafan_rows ALTER value SET STORAGE EXTERNAL;
    INSERT INTO deltafan_lease VALUES (true, 0, '', '-infinity');
    INSERT INTO deltafan_lanes VALUES (0, 0, 0), (1, 0, 0);
";

pub(super) async fn exists(client: &Client) -> Result<bool, DatabaseError> {
    let query = client.query_typed_one("SELECT to_regclass('deltafan_store') IS NOT NULL", &[]);
    Ok(within(STATEMENT_TIMEOUT, query).await?.try_get(0)?)
}

/// Makes an empty store, atomically, unless another center makes one at the same moment.
pub(super) async fn create(client: &Client, secret: &RootSecret) -> Result<(), DatabaseError> {
    let statements =
        format!("{TABLES} INSERT INTO deltafan_store VALUES ({FORMAT}, '{}');", secret.fingerprint());
    let lost_race = [SqlState::DUPLICATE_TABLE, SqlState::DUPLICATE_OBJECT, SqlState::UNIQUE_VIOLATION];
    match within(STATEMENT_TIMEOUT, client.batch_execute(&statements)).await {
        Err(error)
            if error.state().is_some_and(|state| lost_race.contains(state))
                && exists(client).await == Ok(true) =>
        {
            Ok(())
        }
        result => result,
    }
}

/// Refuses a store of a newer format, or one made with other keys.
pub(super) async fn check(
    client: &Client,
    database: &Database,
    secret: &RootSecret,
) -> Result<(), OpenError> {
    let what = format!("the store in {database}");
    let query = client.query_typed_opt("SELECT * FROM deltafan_store", &[]);
    let row = within(STATEMENT_TIMEOUT, query).await?.ok_or_else(|| OpenError::damaged(&what, "emptied"))?;
    let format = row.try_get("format").map_err(DatabaseError::from)?;
    if format > FORMAT {
        return Err(OpenError::NewerFormat { what, format });
    }
    if row.try_get::<_, &str>("keys_fingerprint").map_err(DatabaseError::from)? != secret.fingerprint() {
        return Err(OpenError::WrongKeys(what));
    }
    Ok(())
}

/// Stamps a store of an older format with the current one. Only the holder of the lease may, because an
/// older release can be the active center while this one stands by.
pub(super) async fn raise_format(client: &Client) -> Result<(), DatabaseError> {
    let statement = format!("UPDATE deltafan_store SET format = {FORMAT} WHERE format < {FORMAT}");
    within(STATEMENT_TIMEOUT, client.batch_execute(&statement)).await
}
