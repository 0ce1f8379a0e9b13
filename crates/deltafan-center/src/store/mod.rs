//! The store: an ordered table of rows, `(table, scope, key) -> value`, changed in atomic batches.
//!
//! It does not know what the rows mean. That keeps the back ends small and alike, and lets a
//! simulation put [`MemoryRows`] in their place.
//!
//! A center opens its [`Storage`] once, and then *campaigns*: it waits until it may be the active center. That
//! starts a [`Term`], and only a term gives access to the [`Store`].

mod backend;
pub mod backup;
mod batch;
mod changes;
mod data_dir;
mod error;
mod group_commit;
mod lane;
mod memory;
mod pool;
mod postgres;
mod recorder;
mod scan;
mod sqlite;
mod status;
mod storage;
mod table;
mod term;

use bytes::Bytes;
use futures_util::future::BoxFuture;

pub use batch::{Batch, Write};
pub use error::{OpenError, StoreError};
pub use lane::Lane;
pub use memory::MemoryRows;
pub(crate) use recorder::{CommitResult, Recorder};
pub use scan::{Page, Row, Scan};
pub use status::StoreStatus;
pub use storage::{DEFAULT_LEASE, Storage, StorageSettings};
pub use table::Table;
pub use term::Term;

/// The version of the stored format, on both back ends. Raise it when the meaning of any row changes.
///
/// Every row of formats 1 and 2 is valid in format 3, so an older store is only stamped with the new number.
/// The stamp makes an older release refuse the store, whose new rows it would misread.
const FORMAT: i32 = 3;

/// Durable rows, with one writer: the active center.
pub trait Store: Send + Sync {
    /// Applies all of `batch` or none of it, and returns once that is durable.
    ///
    /// The batch is queued by the call itself, so batches of one lane are applied in the order of
    /// the calls, and dropping the future does not take one back. A batch that fails does not stop
    /// those behind it: wait for a batch before sending one that depends on it.
    fn commit(&self, batch: Batch) -> BoxFuture<'static, Result<(), StoreError>>;

    /// The value of one row.
    fn get(
        &self,
        table: Table,
        scope: &str,
        key: &[u8],
    ) -> BoxFuture<'static, Result<Option<Bytes>, StoreError>>;

    /// One page of rows, in order.
    fn scan(&self, scan: Scan) -> BoxFuture<'static, Result<Page, StoreError>>;
}

impl dyn Store {
    /// Reads every row of `scan`, page after page. Use it only for a range that is known to fit in memory.
    pub async fn scan_all(&self, scan: Scan) -> Result<Vec<Row>, StoreError> {
        let mut rows = Vec::new();
        let mut next = Some(scan);
        while let Some(scan) = next {
            let page = self.scan(scan).await?;
            rows.extend(page.rows);
            next = page.next;
        }
        Ok(rows)
    }
}
