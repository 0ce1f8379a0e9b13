//! The store in SQLite: one file for each lane, in the data directory.

mod commit_count;
mod file;
mod lane;
mod rows;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use deltafan_server::files::{self, FileError};
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use self::lane::LaneFile;
use self::rows::{LiveRows, Snapshot};
use super::backend::{Backend, Rows};
use super::changes::Changes;
use super::lane::ByLane;
use super::{Lane, OpenError, Page, Scan, StoreError};
use crate::blocking;
use crate::keys::RootSecret;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A lane's files have the name of its database, followed by one of these.
const FILE_SUFFIXES: [&str; 4] = ["", "-wal", "-shm", commit_count::SUFFIX];

fn path_of(dir: &Path, lane: Lane) -> PathBuf {
    dir.join(match lane {
        Lane::Main => "store.sqlite",
        Lane::Ledger => "ledger.sqlite",
    })
}

/// Whether a store was ever completed in `dir`.
pub(super) fn has_traces_in(dir: &Path) -> Result<bool, FileError> {
    let main = path_of(dir, Lane::Main);
    for suffix in FILE_SUFFIXES {
        if files::exists(&files::with_suffix(&main, suffix))? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Deletes whatever files of a store there are in `dir`.
pub(super) fn remove_from(dir: &Path) -> Result<(), FileError> {
    for lane in [Lane::Ledger, Lane::Main] {
        for suffix in FILE_SUFFIXES {
            files::remove_if_present(&files::with_suffix(&path_of(dir, lane), suffix))?;
        }
    }
    Ok(())
}

#[derive(Clone)]
pub(super) struct Sqlite {
    dir: PathBuf,
    rows: LiveRows,
    lanes: ByLane<Arc<LaneFile>>,
}

impl Sqlite {
    /// Makes an empty store, in place of whatever an unfinished attempt has left.
    pub(super) fn create(dir: &Path, secret: &RootSecret) -> Result<(), OpenError> {
        remove_from(dir)?;
        // The main file comes last, because its presence says that the store is complete.
        for lane in [Lane::Ledger, Lane::Main] {
            file::create(&path_of(dir, lane), &secret.fingerprint())?;
        }
        Ok(())
    }

    /// Opens a store, after checking that it is whole and was made with these keys.
    pub(super) fn open(dir: &Path, secret: &RootSecret) -> Result<Self, OpenError> {
        let open = |lane| LaneFile::open(&path_of(dir, lane), &secret.fingerprint()).map(Arc::new);
        let lanes = ByLane { main: open(Lane::Main)?, ledger: open(Lane::Ledger)? };
        // Both files are checked first, so that a store which is refused keeps its format.
        lanes.main.writer().raise_format()?;
        lanes.ledger.writer().raise_format()?;
        Ok(Self { dir: dir.into(), rows: LiveRows::new(dir), lanes })
    }

    /// The lock on the directory already keeps other centers out, so this waits only until any write in doubt is settled.
    pub(super) async fn campaign(&self, ended: &CancellationToken) -> Self {
        while self.with_each_lane(|lane| lane.writer().settle_doubt()).await.is_err() {
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
        // A checkpoint that a reader blocked is tried again, even if no commit follows.
        let sqlite = self.clone();
        tokio::spawn(ended.clone().run_until_cancelled_owned(async move {
            loop {
                tokio::time::sleep(RETRY_INTERVAL).await;
                let _ = sqlite.with_each_lane(LaneFile::checkpoint_if_due).await;
            }
        }));
        self.clone()
    }

    async fn with_each_lane(&self, work: fn(&LaneFile) -> Result<(), StoreError>) -> Result<(), StoreError> {
        let lanes = self.lanes.clone();
        blocking::run(move || work(&lanes.main).and_then(|()| work(&lanes.ledger))).await
    }
}

impl Rows for Sqlite {
    fn scan(&self, scan: Scan) -> BoxFuture<'_, Result<Page, StoreError>> {
        self.rows.scan(scan)
    }
}

impl Backend for Sqlite {
    fn write(&self, lane: Lane, changes: Changes) -> BoxFuture<'_, Result<(), StoreError>> {
        let file = self.lanes[lane].clone();
        Box::pin(blocking::run(move || file.write(&changes)))
    }

    fn snapshot(&self) -> BoxFuture<'_, Result<Box<dyn Rows>, StoreError>> {
        let dir = self.dir.clone();
        Box::pin(blocking::run(move || Ok(Box::new(Snapshot::take(&dir)?) as Box<dyn Rows>)))
    }

    fn holds_lease(&self) -> bool {
        true
    }

    fn release(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            if let Err(error) = self.with_each_lane(LaneFile::empty_log).await {
                tracing::warn!(%error, "the write-ahead log stays until the next start");
            }
        })
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}
