//! What a caller may assume after the store has failed.

use std::path::PathBuf;

use deltafan_server::files::FileError;

use crate::keys::KeysError;
use crate::postgres::{DatabaseError, UrlError};

/// Why a read or a commit did not succeed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// The read or write did not happen, and never will. The store is as it was, and may be tried again.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    /// The batch may or may not be in the store. No later batch is applied, and this center's
    /// term is over: it must load its state afresh before it writes again.
    #[error("the store did not say whether the write happened: {0}")]
    UnknownOutcome(String),
    /// The read or write did not happen. This center's term is over, so every later one fails too.
    #[error("this center is no longer the active one")]
    LeaseLost,
}

impl From<DatabaseError> for StoreError {
    fn from(error: DatabaseError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

/// Why a center must not start on this data, or why it cannot be restored or moved.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The file system refused.
    #[error(transparent)]
    File(#[from] FileError),
    /// The key file cannot be used.
    #[error(transparent)]
    Keys(#[from] KeysError),
    /// The PostgreSQL URL cannot be used.
    #[error(transparent)]
    Url(#[from] UrlError),
    /// PostgreSQL refused, or is out of reach.
    #[error(transparent)]
    Database(#[from] DatabaseError),
    /// Rows could not be read or written.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// A file or a table that an earlier start made is gone or unreadable.
    #[error(
        "{what} is {damage}, and the center will not start without its data: \
         put it back, or restore a backup into an empty directory with `deltafan restore`"
    )]
    Damaged { what: String, damage: String },
    /// The write-ahead log lacks commits that were confirmed.
    #[error(
        "{} is damaged: its last {lost} commits are gone; restore a backup with `deltafan restore`, \
         or accept the loss by deleting {}",
        store.display(), count_file.display()
    )]
    CommitsLost { store: PathBuf, count_file: PathBuf, lost: i64 },
    /// A later release wrote the store or the backup.
    #[error("{what} has format {format}, which is newer than this release; upgrade deltafan")]
    NewerFormat { what: String, format: i32 },
    /// There is a store, but no keys.
    #[error(
        "the key file {} is missing, and the store is useless without it: \
         put it back, or give --keys the directory of the keys that the store was made with",
        .0.display()
    )]
    KeysMissing(PathBuf),
    /// The keys are another deployment's.
    #[error(
        "{0} was made with other keys than these; give --keys the directory of the keys that it was made with"
    )]
    WrongKeys(String),
    /// The data directory was last used with SQLite, and now `--store` is given.
    #[error(
        "{} holds a SQLite store, which --store would leave behind: \
         move it with `deltafan store move`, or give another --data",
        .0.display()
    )]
    UsesSqlite(PathBuf),
    /// The data directory was last used with PostgreSQL, and now `--store` is not given.
    #[error("{} belongs to a center whose store is in PostgreSQL: give --store, or another --data", .0.display())]
    UsesPostgres(PathBuf),
    /// A restore began here and did not end.
    #[error("the restore into {} did not finish; run `deltafan restore` again", .0.display())]
    RestoreUnfinished(PathBuf),
    /// A restore or a move would overwrite something.
    #[error("{0} already holds a center's data, which is never overwritten; name an empty one")]
    Occupied(String),
    /// There is nothing to move.
    #[error("{} holds no SQLite store; give --data the center's data directory", .0.display())]
    NoStore(PathBuf),
    /// There is nothing to mark as restored.
    #[error(
        "there is no store here; give --data, and --store if the center takes it, as the center has them"
    )]
    NothingToMark,
    /// A center holds the lease of the store that is to be marked as restored.
    #[error("a center is active on this store; stop it and all standbys first")]
    StillActive,
    /// A backup file is not whole, or not a backup.
    #[error("{} is {damage}", path.display())]
    BadBackup { path: PathBuf, damage: &'static str },
}

impl OpenError {
    pub(super) fn damaged(what: impl ToString, damage: impl ToString) -> Self {
        Self::Damaged { what: what.to_string(), damage: damage.to_string() }
    }
}
