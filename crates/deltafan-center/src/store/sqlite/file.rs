//! Making a lane's file, and refusing one that is not whole.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use deltafan_server::files::{self, FileError};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use crate::store::{FORMAT, OpenError};

const MAGIC: &[u8; 16] = b"SQLite format 3\0";

/// The rows are in an ordinary table with an index, because `WITHOUT ROWID` is slow with large values.
const SCHEMA: &str = "
    CREATE TABLE store (keys_fingerprint TEXT NOT NULL, commits INTEGER NOT NULL) STRICT;
    CREATE TABLE rows (
        table_number INTEGER NOT NULL,
        scope BLOB NOT NULL,
        key BLOB NOT NULL,
        value BLOB NOT NULL,
        PRIMARY KEY (table_number, scope, key)
    ) STRICT;
";

/// Opens an existing file, never creating one.
pub(super) fn connect(path: &Path) -> rusqlite::Result<Connection> {
    Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX)
}

/// Builds the file under another name, so that one with the real name is always complete.
pub(super) fn create(path: &Path, keys_fingerprint: &str) -> Result<(), FileError> {
    let partial = files::with_suffix(path, files::PARTIAL_SUFFIX);
    files::create_private_file(&partial)?;
    let build = || {
        let connection = connect(&partial)?;
        connection.execute_batch("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;")?;
        // The file then shrinks when large values go.
        connection.pragma_update(None, "auto_vacuum", "FULL")?;
        connection.execute_batch(SCHEMA)?;
        connection.execute("INSERT INTO store VALUES (?1, 0)", [keys_fingerprint])?;
        connection.pragma_update(None, "user_version", FORMAT)?;
        connection.pragma_update(None, "journal_mode", "WAL")?;
        connection.close().map_err(|(_, error)| error)
    };
    build().map_err(io::Error::other).map_err(FileError::during("create", path))?;
    files::move_into_place(&partial, path)
}

/// A file that is whole, has a known format, and was made with the right keys.
pub(super) struct CheckedFile {
    /// Closing it leaves the files as they are, so that a start which is refused later changes nothing.
    pub(super) connection: Connection,
    /// How many commits the file holds.
    pub(super) commits: i64,
}

pub(super) fn open_checked(path: &Path, keys_fingerprint: &str) -> Result<CheckedFile, OpenError> {
    check_magic(path)?;
    let failed = |error: rusqlite::Error| match error.sqlite_error_code() {
        None | Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) => {
            OpenError::damaged(path.display(), format!("damaged ({error})"))
        }
        Some(_) => FileError::during("open", path)(io::Error::other(error)).into(),
    };
    let connection = connect(path).map_err(failed)?;
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).map_err(failed)?;
    let format = format_of(&connection).map_err(failed)?;
    if format > FORMAT {
        return Err(OpenError::NewerFormat { what: path.display().to_string(), format });
    }
    let check: String =
        connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0)).map_err(failed)?;
    if check != "ok" {
        let fault = check.lines().last().unwrap_or_default();
        return Err(OpenError::damaged(path.display(), format!("damaged ({fault})")));
    }
    let (made_with, commits): (String, i64) = connection
        .query_row("SELECT keys_fingerprint, commits FROM store", [], |row| row.try_into())
        .map_err(failed)?;
    if made_with != keys_fingerprint {
        return Err(OpenError::WrongKeys(path.display().to_string()));
    }
    Ok(CheckedFile { connection, commits })
}

pub(super) fn format_of(connection: &Connection) -> rusqlite::Result<i32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// This check comes before SQLite sees the file, because SQLite would take an empty file for a new database, and
/// delete the log beside it.
fn check_magic(path: &Path) -> Result<(), OpenError> {
    let mut start = [0; MAGIC.len()];
    let damage = match File::open(path).and_then(|mut file| file.read_exact(&mut start)) {
        Ok(()) if start == *MAGIC => return Ok(()),
        Ok(()) => "damaged (it is not a SQLite file)",
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => "damaged (it is empty or cut short)",
        Err(error) if error.kind() == io::ErrorKind::NotFound => "missing",
        Err(error) => return Err(FileError::during("read", path)(error).into()),
    };
    Err(OpenError::damaged(path.display(), damage))
}
