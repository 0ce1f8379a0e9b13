//! A count of commits, kept outside the database.
//!
//! SQLite takes a lost or damaged write-ahead log for one that ends early, and silently opens an
//! older state. The count is written after each commit and never synced, so it may lag, but it
//! is ahead of the database only if commits were lost.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use deltafan_server::files::{self, FileError};

use crate::store::OpenError;

pub(super) const SUFFIX: &str = "-commits";

pub(super) struct CommitCount(File);

impl CommitCount {
    /// Refuses if the database at `store`, which holds this many commits, once held more.
    pub(super) fn open(store: &Path, commits: i64) -> Result<Self, OpenError> {
        let path = files::with_suffix(store, SUFFIX);
        let file =
            OpenOptions::new().read(true).write(true).create(true).truncate(false).mode(0o600).open(&path);
        let count = Self(file.map_err(FileError::during("open", &path))?);
        match count.read() {
            Some(seen) if seen > commits => {
                Err(OpenError::CommitsLost { store: store.into(), count_file: path, lost: seen - commits })
            }
            _ => Ok(count),
        }
    }

    /// Writes the count and then its complement, by which a reader tells a count from what a crash may leave.
    pub(super) fn record(&self, commits: i64) {
        let _ = self.0.write_all_at([commits.to_be_bytes(), (!commits).to_be_bytes()].as_flattened(), 0);
    }

    fn read(&self) -> Option<i64> {
        let mut halves = [[0; 8]; 2];
        self.0.read_exact_at(halves.as_flattened_mut(), 0).ok()?;
        let [commits, complement] = halves.map(i64::from_be_bytes);
        (commits == !complement).then_some(commits)
    }
}
