//! The store: an ordered table of rows, `(table, scope, key) -> value`, changed in atomic batches.
//!
//! It does not know what the rows mean. That keeps the back ends small and alike, and lets a
//! simulation put [`MemoryRows`] in their place.

mod batch;
mod error;
mod memory;
mod scan;
mod table;

use bytes::Bytes;
use futures_util::future::BoxFuture;

pub use batch::{Batch, Write};
pub use error::StoreError;
pub use memory::MemoryRows;
pub use scan::{Page, Row, Scan};
pub use table::{Lane, Table};

/// Durable rows, with one writer: the active center.
pub trait Store: Send + Sync {
    /// Applies all of `batch` or none of it, and answers once that is durable.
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
    /// Every row of `scan`, page after page. Only for ranges known to fit in memory.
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
