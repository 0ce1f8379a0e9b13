//! The tokens' rows in the store, read and written in pieces so small that no publish waits for them.

use std::sync::Arc;

use bytes::Bytes;
use deltafan_api::{ErrorCode, Refusal};
use tokio::sync::Semaphore;

use crate::new_event::NewEvent;
use crate::store::{Batch, Page, Scan, Store, StoreError, Table};

const PAGE_ROWS: usize = 1024;
/// A commit takes no further row past either of these. Publishes get the store's writer in between.
const COMMIT_ROWS: usize = 256;
const COMMIT_BYTES: usize = 256 << 10;
/// Few, so that a storm of renewals leaves the store's other connections free.
const CONCURRENT_READS: usize = 2;

/// A row's key, and its new value or `None` to delete it.
pub(super) type RowChange = (String, Option<Vec<u8>>);

pub(super) struct TokenTable {
    store: Arc<dyn Store>,
    reads: Semaphore,
}

impl TokenTable {
    pub(super) fn new(store: Arc<dyn Store>) -> Self {
        Self { store, reads: Semaphore::new(CONCURRENT_READS) }
    }

    pub(super) async fn get(&self, scope: &str, key: &str) -> Result<Option<Bytes>, Refusal> {
        let _turn = self.reads.acquire().await;
        Ok(self.store.get(Table::Tokens, scope, key.as_bytes()).await?)
    }

    /// The values of `keys`, which must be sorted. Keys that lie close together share a read.
    pub(super) async fn get_many(&self, scope: &str, keys: &[String]) -> Result<Vec<Option<Bytes>>, Refusal> {
        let mut values = Vec::with_capacity(keys.len());
        while let wanted @ [first, ..] = &keys[values.len()..] {
            let scan = Scan::range(Table::Tokens, scope, first.as_str(), [0xff]);
            let Page { rows, next } = self.read(scan.page_rows(wanted.len().min(PAGE_ROWS))).await?;
            let end = rows.last().filter(|_| next.is_some()).map(|last| last.key.as_slice());
            let covered = wanted.iter().take_while(|key| end.is_none_or(|end| key.as_bytes() <= end));
            values.extend(covered.map(|key| {
                let found = rows.binary_search_by(|row| row.key.as_slice().cmp(key.as_bytes()));
                found.ok().map(|index| rows[index].value.clone())
            }));
        }
        Ok(values)
    }

    /// A scan of a scope's rows, from a key on, for [`Self::read`].
    pub(super) fn scan_from(scope: &str, key: &str) -> Scan {
        Scan::range(Table::Tokens, scope, key, [0xff]).page_rows(PAGE_ROWS)
    }

    pub(super) async fn read(&self, scan: Scan) -> Result<Page, Refusal> {
        let _turn = self.reads.acquire().await;
        Ok(self.store.scan(scan).await?)
    }

    pub(super) async fn count(&self, scope: &str) -> Result<usize, Refusal> {
        let (mut count, mut next) = (0, Some(Self::scan_from(scope, "")));
        while let Some(scan) = next {
            let page = self.read(scan).await?;
            (count, next) = (count + page.rows.len(), page.next);
        }
        Ok(count)
    }

    pub(super) async fn commit(&self, batch: Batch) -> Result<(), Refusal> {
        Ok(self.store.commit(batch).await?)
    }

    /// Makes the changes in order, in many commits. Returns how many are durable, and why the rest are not.
    pub(super) async fn change(
        &self,
        scope: &str,
        changes: impl IntoIterator<Item = RowChange>,
    ) -> (usize, Result<(), Refusal>) {
        self.change_recording(scope, changes, |_| None).await
    }

    /// As [`Self::change`]. Each commit has the event that `event_of` gives for its keys.
    pub(super) async fn change_recording(
        &self,
        scope: &str,
        changes: impl IntoIterator<Item = RowChange>,
        mut event_of: impl FnMut(&[String]) -> Option<NewEvent>,
    ) -> (usize, Result<(), Refusal>) {
        let (mut changes, mut durable) = (changes.into_iter().peekable(), 0);
        while changes.peek().is_some() {
            let (mut batch, mut keys, mut size_bytes) = (Batch::new(), Vec::new(), 0);
            while batch.writes().len() < COMMIT_ROWS
                && size_bytes < COMMIT_BYTES
                && let Some((key, value)) = changes.next()
            {
                size_bytes += value.as_ref().map_or(0, Vec::len);
                keys.push(key.clone());
                match value {
                    Some(value) => batch.put(Table::Tokens, scope, key, value),
                    None => batch.delete(Table::Tokens, scope, key),
                }
            }
            event_of(&keys).into_iter().for_each(|event| batch.record(event));
            if let Err(refusal) = self.commit(batch).await {
                return (durable, Err(refusal));
            }
            durable += keys.len();
        }
        (durable, Ok(()))
    }

    /// Makes a few changes and stores their event, all in one commit.
    pub(super) async fn set_recording(
        &self,
        scope: &str,
        changes: impl IntoIterator<Item = RowChange>,
        event: NewEvent,
    ) -> Result<(), Refusal> {
        let mut event = Some(event);
        self.change_recording(scope, changes, |_| event.take()).await.1
    }

    /// Makes one change.
    pub(super) async fn set(&self, scope: &str, key: &str, value: Option<Vec<u8>>) -> Result<(), Refusal> {
        self.change(scope, [(key.to_owned(), value)]).await.1
    }
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        let code = match error {
            StoreError::UnknownOutcome(_) => ErrorCode::OutcomeUnknown,
            StoreError::Unavailable(_) | StoreError::LeaseLost => ErrorCode::Unavailable,
        };
        Self::new(code, format!("{error}; try again shortly"))
    }
}
