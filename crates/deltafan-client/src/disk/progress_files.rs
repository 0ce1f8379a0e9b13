//! A message channel's progress: a file that outlasts a power cut, and a later copy that outlasts only the process.

use std::path::Path;
use std::sync::Arc;

use tokio::sync::Mutex;

use super::{RecordFile, blocking};
use crate::Error;
use crate::machine::Progress;

/// Format 1 has only the cursor.
const FORMAT: u32 = 2;

#[derive(Debug)]
pub(crate) struct ProgressFiles {
    /// A save goes on even if its caller gives up, and must not meet the next.
    durable: Arc<Mutex<RecordFile>>,
    recent: RecordFile,
}

impl ProgressFiles {
    pub(crate) fn open(directory: &Path) -> Result<(Self, Option<Progress>), Error> {
        let [durable, recent] = ["cursor", "cursor.recent"]
            .map(|name| RecordFile::new(directory.join(name), "cursor").with_format(FORMAT));
        let progress = match durable.read_last::<Progress>()? {
            Some(progress) => Some(progress.or_later(recent.read_last()?)),
            // Without the other, nothing tells whether it is the later one.
            None => recent.remove().map(|()| None)?,
        };
        Ok((Self { durable: Arc::new(Mutex::new(durable)), recent }, progress))
    }

    pub(crate) async fn save(&self, progress: Progress) -> Result<(), Error> {
        let file = Arc::clone(&self.durable).lock_owned().await;
        blocking(move || file.replace(&progress).map(drop)).await
    }

    /// Failing at this is no worse than a power cut, so it is only logged.
    pub(crate) fn save_unsynced(&self, progress: &Progress) {
        if let Err(error) = self.recent.overwrite(progress) {
            tracing::warn!("{error}");
        }
    }
}
