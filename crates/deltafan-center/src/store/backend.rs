//! What SQLite and PostgreSQL each provide.

use futures_util::future::BoxFuture;

use super::changes::Changes;
use super::{Lane, Page, Scan, StoreError};

/// Rows to read: the live ones, or a snapshot.
pub(super) trait Rows: Send + Sync {
    fn scan(&self, scan: Scan) -> BoxFuture<'_, Result<Page, StoreError>>;
}

/// A back end, for the length of one term.
pub(super) trait Backend: Rows {
    /// Applies the changes atomically and durably. A lane has one write at a time.
    fn write(&self, lane: Lane, changes: Changes) -> BoxFuture<'_, Result<(), StoreError>>;

    /// The rows as they are now, unmoved by later writes. The ledger is no newer than the rest.
    fn snapshot(&self) -> BoxFuture<'_, Result<Box<dyn Rows>, StoreError>>;

    /// Whether no other center can have become the active one.
    fn holds_lease(&self) -> bool;

    /// Ends the term, after its last write.
    fn release(&self) -> BoxFuture<'_, ()>;
}

/// Runs work that would stall the runtime.
pub(super) async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(tokio::task::JoinError::try_into_panic) {
        Ok(outcome) => outcome,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task too.
        Err(Err(_)) => std::future::pending().await,
    }
}
