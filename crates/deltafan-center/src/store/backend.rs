//! What SQLite and PostgreSQL each provide.

use futures_util::future::BoxFuture;

use super::changes::Changes;
use super::{Lane, Page, Scan, StoreError};

/// Rows that can be read: either the live ones, or a snapshot.
pub(super) trait Rows: Send + Sync {
    fn scan(&self, scan: Scan) -> BoxFuture<'_, Result<Page, StoreError>>;
}

/// A back end, for the length of one term.
pub(super) trait Backend: Rows {
    /// Applies the changes atomically and durably. A lane has one write at a time.
    fn write(&self, lane: Lane, changes: Changes) -> BoxFuture<'_, Result<(), StoreError>>;

    /// The rows as they are now, whatever is written later. The ledger's rows are no newer than the others.
    fn snapshot(&self) -> BoxFuture<'_, Result<Box<dyn Rows>, StoreError>>;

    /// Whether it is certain that no other center has become the active one.
    fn holds_lease(&self) -> bool;

    /// Ends the term, after its last write.
    fn release(&self) -> BoxFuture<'_, ()>;
}
