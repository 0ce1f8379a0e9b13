//! The files of a message channel's progress. Of those that can be read, the one saved last counts.
//!
//! | file | written |
//! | --- | --- |
//! | `cursor` | Atomically, so that it outlasts a power cut. |
//! | `cursor.recent` | In place and without a sync, so that it outlasts only the process. |
//! | `cursor.spare-0`, `cursor.spare-1` | In place and in turns, while `cursor` cannot be. Their room is taken beforehand, so a full disk does not stop the command that cleans it up. |

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::Mutex;

use super::{RecordFile, blocking};
use crate::error::Error;
use crate::machine::Progress;

/// The format that is written. Format 1, which has only the cursor, is still read.
const FORMAT: u32 = 2;
/// More than the largest progress, whose spans and outputs are bounded.
const SPARE_BYTES: u64 = 16 * 1024;

#[derive(Debug)]
pub(crate) struct ProgressFiles {
    /// This is locked because a save goes on even if its caller gives up, and must not overlap with the next.
    durable: Arc<Mutex<Durable>>,
    recent: RecordFile,
}

impl ProgressFiles {
    /// Opens the files, and gives the progress that they hold.
    pub(crate) fn open(directory: &Path) -> Result<(Self, Option<Progress>), Error> {
        let (durable, stored) = Durable::open(directory)?;
        let recent = record_file(directory.join("cursor.recent"));
        let progress = match stored {
            Some(progress) => Some(progress.or_later(recent.read_last()?)),
            None => {
                // `cursor` is missing, so `cursor.recent` may be stale.
                recent.remove()?;
                None
            }
        };
        Ok((Self { durable: Arc::new(Mutex::new(durable)), recent }, progress))
    }

    /// Saves so that the progress outlasts a power cut.
    pub(crate) async fn save(&self, progress: Progress) -> Result<(), Error> {
        let mut durable = Arc::clone(&self.durable).lock_owned().await;
        blocking(move || durable.save(&progress)).await
    }

    /// Saves as the process stops, without a sync unless the directory must be made again. The message that is being
    /// interrupted may have erased it, as a factory reset does before it reboots.
    pub(crate) fn save_at_stop(&self, progress: &Progress) {
        match self.durable.try_lock() {
            Ok(mut durable) if !durable.directory.exists() => {
                if let Err(error) = durable.save(progress) {
                    tracing::warn!("{error}");
                }
            }
            _ => self.save_unsynced(progress),
        }
    }

    /// Saves so that the progress outlasts the process. A failure is no worse than a power cut, so it is only logged.
    pub(crate) fn save_unsynced(&self, progress: &Progress) {
        if let Err(error) = self.recent.overwrite(progress) {
            tracing::warn!("{error}");
        }
    }
}

fn record_file(path: PathBuf) -> RecordFile {
    RecordFile::new(path, "cursor").with_format(FORMAT)
}

/// The files that outlast a power cut.
#[derive(Debug)]
struct Durable {
    directory: PathBuf,
    main: RecordFile,
    spares: [Spare; 2],
    /// The spare that has the newest progress, if one has. The next write goes to the other, since a power cut may
    /// tear it.
    newest_spare: Option<usize>,
    /// Whether both spares are empty and have their room.
    are_spares_ready: bool,
}

impl Durable {
    fn open(directory: &Path) -> Result<(Self, Option<Progress>), Error> {
        let main = record_file(directory.join("cursor"));
        let spares = ["cursor.spare-0", "cursor.spare-1"].map(|name| Spare { path: directory.join(name) });
        let mut progress = main.read_last::<Progress>()?;
        let mut newest_spare = None;
        for (index, spare) in spares.iter().enumerate() {
            if let Some(found) = spare.read()?
                && progress.as_ref().is_none_or(|newest| found.serial() > newest.serial())
            {
                progress = Some(found);
                newest_spare = Some(index);
            }
        }
        let mut durable =
            Self { directory: directory.into(), main, spares, newest_spare, are_spares_ready: false };
        if newest_spare.is_none() {
            durable.prepare_spares();
        }
        Ok((durable, progress))
    }

    fn save(&mut self, progress: &Progress) -> Result<(), Error> {
        // A message may have erased the directory, and would run again if its end were not stored.
        if !self.directory.exists() {
            let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.directory);
            created.map_err(|cause| Error::Disk { path: self.directory.clone(), cause })?;
            self.are_spares_ready = false;
        }
        match self.main.replace(progress) {
            Ok(_) => {
                self.newest_spare = None;
                self.prepare_spares();
                Ok(())
            }
            Err(error) => {
                let index = self.newest_spare.map_or(0, |newest| (newest + 1) % self.spares.len());
                self.are_spares_ready = false;
                self.spares[index].write(Some(progress)).map_err(|_| error)?;
                self.newest_spare = Some(index);
                Ok(())
            }
        }
    }

    /// Empties the spares, since an old progress in one would be believed if `cursor` were damaged.
    fn prepare_spares(&mut self) {
        if !self.are_spares_ready {
            let prepared =
                self.spares.iter().try_for_each(|spare| spare.write(None).and_then(|()| spare.reserve()));
            self.are_spares_ready = prepared.inspect_err(|error| tracing::warn!("{error}")).is_ok();
        }
    }
}

/// A file whose room on the disk is taken beforehand.
#[derive(Debug)]
struct Spare {
    path: PathBuf,
}

impl Spare {
    fn read(&self) -> Result<Option<Progress>, Error> {
        Ok(record_file(self.path.clone()).read_last::<Option<Progress>>()?.flatten())
    }

    fn write(&self, progress: Option<&Progress>) -> Result<(), Error> {
        record_file(self.path.clone()).overwrite(&progress)?;
        let synced = File::open(&self.path).and_then(|file| file.sync_data());
        synced.map_err(|cause| self.failed(cause))
    }

    /// Pads the file with bytes that a reader ignores, and makes its name durable.
    fn reserve(&self) -> Result<(), Error> {
        let pad = || {
            let mut file = OpenOptions::new().append(true).open(&self.path)?;
            let missing_bytes = SPARE_BYTES.saturating_sub(file.metadata()?.len());
            if missing_bytes > 0 {
                file.write_all(&vec![0; missing_bytes as usize])?;
                file.sync_all()?;
                File::open(self.path.with_file_name("."))?.sync_all()?;
            }
            Ok(())
        };
        pad().map_err(|cause| self.failed(cause))
    }

    fn failed(&self, cause: io::Error) -> Error {
        Error::Disk { path: self.path.clone(), cause }
    }
}
