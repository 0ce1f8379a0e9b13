//! The one connection that writes to a lane's file.

use std::path::Path;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, Transaction, TransactionBehavior, ffi, params};

use super::commit_count::CommitCount;
use super::file::{self, CheckedFile};
use crate::store::changes::{Changes, KeyRange};
use crate::store::{FORMAT, OpenError, StoreError};

/// This is long enough for a reader to finish one page, and so short that a backup does not hold up writes.
const WAIT_FOR_READERS: Duration = Duration::from_millis(20);

/// Every delete overwrites its value on disk. Doing that only in an erasure would miss the scope's older values, which
/// were deleted long before. SQLite's own checkpoints are off, because they would run inside a commit.
const SETTINGS: &str = "
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA secure_delete = ON;
    PRAGMA temp_store = MEMORY;
    PRAGMA wal_autocheckpoint = 0;
    PRAGMA journal_size_limit = 8388608;
";

pub(super) struct Writer {
    connection: Connection,
    commit_count: CommitCount,
    /// A failed commit may be in the log, where a restart would find it.
    in_doubt: bool,
    /// The log may still hold values that were erased.
    is_erasing: bool,
}

impl Writer {
    pub(super) fn open(path: &Path, keys_fingerprint: &str) -> Result<Self, OpenError> {
        let CheckedFile { connection, commits } = file::open_checked(path, keys_fingerprint)?;
        let commit_count = CommitCount::open(path, commits)?;
        configure(&connection).map_err(StoreError::from)?;
        // A crash may have come between an erasure and the emptying of the log.
        let mut writer = Self { connection, commit_count, in_doubt: false, is_erasing: true };
        let _ = writer.empty_log();
        Ok(writer)
    }

    /// Stamps a file of an older format with the current one.
    pub(super) fn raise_format(&mut self) -> Result<(), StoreError> {
        if file::format_of(&self.connection)? < FORMAT {
            self.connection.pragma_update(None, "user_version", FORMAT)?;
        }
        Ok(())
    }

    pub(super) fn write(&mut self, changes: &Changes) -> Result<(), StoreError> {
        let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let commits = apply(&transaction, changes)?;
        if let Err(error) = transaction.commit() {
            if stopped_before_the_commit_record(&error) {
                return Err(error.into());
            }
            self.in_doubt = true;
            return Err(StoreError::UnknownOutcome(error.to_string()));
        }
        self.in_doubt = false;
        self.commit_count.record(commits);
        self.is_erasing |= !changes.erased.is_empty();
        Ok(())
    }

    /// Overwrites a failed commit that may be in the log with an empty one, so that no restart can bring it back.
    pub(super) fn settle_doubt(&mut self) -> Result<(), StoreError> {
        if self.in_doubt { self.write(&Changes::default()) } else { Ok(()) }
    }

    pub(super) fn is_erasing(&self) -> bool {
        self.is_erasing
    }

    /// How the log stands. This copies nothing.
    pub(super) fn log(&self) -> rusqlite::Result<Log> {
        Log::checkpoint(&self.connection, "NOOP")
    }

    /// Copies the rest of the log, so that the next commit starts it over.
    pub(super) fn finish_checkpoint(&mut self) -> Result<(), StoreError> {
        if self.is_erasing {
            return self.empty_log();
        }
        Log::checkpoint(&self.connection, "PASSIVE")?;
        Ok(())
    }

    /// Moves the log into the file and cuts it to nothing, unless a reader is in the way.
    pub(super) fn empty_log(&mut self) -> Result<(), StoreError> {
        let log = Log::checkpoint(&self.connection, "TRUNCATE")?;
        if !log.was_blocked {
            self.is_erasing = false;
        }
        Ok(())
    }
}

/// The write-ahead log, as a checkpoint left it.
pub(super) struct Log {
    pub(super) pages: i64,
    copied_pages: i64,
    was_blocked: bool,
}

impl Log {
    /// Runs a checkpoint in one of SQLite's modes.
    pub(super) fn checkpoint(connection: &Connection, mode: &str) -> rusqlite::Result<Self> {
        connection.query_row(&format!("PRAGMA wal_checkpoint({mode})"), [], |row| {
            let (was_blocked, pages, copied_pages) = row.try_into()?;
            Ok(Self { was_blocked, pages, copied_pages })
        })
    }

    pub(super) fn uncopied_pages(&self) -> i64 {
        self.pages - self.copied_pages
    }
}

pub(super) fn configure(connection: &Connection) -> rusqlite::Result<()> {
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    connection.busy_timeout(WAIT_FOR_READERS)?;
    connection.execute_batch(SETTINGS)
}

/// Applies the changes, and returns how many commits the file will have had with this one.
fn apply(transaction: &Transaction<'_>, changes: &Changes) -> rusqlite::Result<i64> {
    let mut erase = transaction.prepare_cached("DELETE FROM rows WHERE table_number = ?1 AND scope = ?2")?;
    for scope in &changes.erased {
        erase.execute(params![scope.table_number, scope.name.as_bytes()])?;
    }
    let mut delete = transaction.prepare_cached(
        "DELETE FROM rows WHERE table_number = ?1 AND scope = ?2 AND key >= ?3 AND key < ?4",
    )?;
    for KeyRange { scope, from, until } in &changes.deleted {
        delete.execute(params![scope.table_number, scope.name.as_bytes(), from, until])?;
    }
    let mut put = transaction.prepare_cached(
        "INSERT INTO rows VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET value = excluded.value",
    )?;
    for row in changes.puts() {
        put.execute(params![row.table_number, row.scope, row.key, row.value])?;
    }
    // A bound value stays in the statement, and this one may be huge.
    put.clear_bindings();
    transaction.prepare_cached("UPDATE store SET commits = commits + 1")?.execute([])?;
    transaction.prepare_cached("SELECT commits FROM store")?.query_row([], |row| row.get(0))
}

/// SQLite writes the commit record last, so after a failed write the log cannot hold it. After a failed sync it may.
fn stopped_before_the_commit_record(error: &rusqlite::Error) -> bool {
    error.sqlite_error().is_some_and(|error| {
        matches!(error.code, ErrorCode::DiskFull | ErrorCode::DatabaseBusy)
            || error.extended_code.get() == ffi::SQLITE_IOERR_WRITE
    })
}
