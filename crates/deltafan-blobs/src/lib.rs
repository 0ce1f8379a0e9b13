//! Large values on their way down: where a holder keeps them, how it fetches those that it lacks, and how it
//! serves them within a budget of memory.
//!
//! The center, the relay and the edge all use this. It knows no transport: a caller gives it a way to ask for a block.

mod blocks;
mod budget;
mod download;
mod downloads;
mod fetch;
mod file;
mod store;
mod stores;

pub use blocks::Blocks;
pub use budget::{Budget, Reservation};
pub use download::{Download, FetchError, Progress};
pub use downloads::Downloads;
pub use fetch::{Ending, FetchedBlobs, PASSED_ON_BYTES, Reply, fetch};
pub use file::UNSYNCED_BYTES;
pub use store::BlobStore;
pub use stores::{BlobStores, MAX_PUSHED_BYTES};

/// Runs `work` where it may block.
async fn blocking<Made: Send + 'static>(work: impl FnOnce() -> Made + Send + 'static) -> Made {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(made) => made,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and drops this task next.
        Err(Err(_)) => std::future::pending().await,
    }
}
