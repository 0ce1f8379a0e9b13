//! What an edge keeps across restarts.

mod earlier_versions;
mod local_copy;
mod progress_files;
mod record_file;

pub use local_copy::LocalCopy;
pub(crate) use local_copy::{BlobStorage, LargeValues};
pub(crate) use progress_files::ProgressFiles;
pub use record_file::RecordFile;

use crate::error::Error;

/// Runs disk work off the runtime's threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.unwrap_or(Err(Error::Closed))
}
