//! One lane's file: its writer, and the checkpoints that copy its log into it while commits go on.

use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rusqlite::Connection;

use super::file;
use super::writer::{self, Log, Writer};
use crate::store::changes::Changes;
use crate::store::{OpenError, StoreError};

/// A log of this many pages is due for a checkpoint, as by SQLite's own default.
const CHECKPOINT_PAGES: i64 = 1000;
/// After this many passes a checkpoint stops the writer, which bounds the log however fast commits come.
const CHECKPOINT_PASSES: usize = 4;

pub(super) struct LaneFile {
    writer: Mutex<Writer>,
    /// A checkpoint holds this lock throughout. Whoever needs both locks takes this one first.
    checkpointer: Mutex<Connection>,
}

impl LaneFile {
    pub(super) fn open(path: &Path, keys_fingerprint: &str) -> Result<Self, OpenError> {
        let writer = Writer::open(path, keys_fingerprint)?;
        let checkpointer = file::connect(path).map_err(StoreError::from)?;
        writer::configure(&checkpointer).map_err(StoreError::from)?;
        Ok(Self { writer: Mutex::new(writer), checkpointer: Mutex::new(checkpointer) })
    }

    pub(super) fn writer(&self) -> MutexGuard<'_, Writer> {
        self.writer.lock()
    }

    /// Commits, and starts a checkpoint on another thread if one is due.
    pub(super) fn write(self: Arc<Self>, changes: &Changes) -> Result<(), StoreError> {
        let result = self.writer().write(changes);
        if !self.checkpointer.is_locked() && self.is_checkpoint_due() {
            tokio::task::spawn_blocking(move || self.checkpoint_if_due());
        }
        result
    }

    fn is_checkpoint_due(&self) -> bool {
        let writer = self.writer();
        let is_long = |log: Log| log.pages >= CHECKPOINT_PAGES && log.uncopied_pages() > 0;
        writer.is_erasing() || writer.log().is_ok_and(is_long)
    }

    /// Copies most of the log into the file while commits go on, and locks the writer out only for the rest.
    pub(super) fn checkpoint_if_due(&self) -> Result<(), StoreError> {
        let Some(checkpointer) = self.checkpointer.try_lock().filter(|_| self.is_checkpoint_due()) else {
            return Ok(());
        };
        for pass in 1..=CHECKPOINT_PASSES {
            if Log::checkpoint(&checkpointer, "PASSIVE")?.uncopied_pages() > 0 {
                // A reader, such as a backup, still needs the log. Holding the writer would not help.
                break;
            }
            let mut writer = self.writer();
            if pass == CHECKPOINT_PASSES || writer.log()?.uncopied_pages() < CHECKPOINT_PAGES {
                return writer.finish_checkpoint();
            }
        }
        Ok(())
    }

    /// Waits for any checkpoint in progress, and then leaves no log behind unless a reader is in the way.
    pub(super) fn empty_log(&self) -> Result<(), StoreError> {
        let _checkpointer = self.checkpointer.lock();
        self.writer().empty_log()
    }
}
