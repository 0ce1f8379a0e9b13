//! The tokens' rows in the store, read and written in pieces so small that no publish waits for them.

use std::sync::Arc;

use bytes::Bytes;
use deltafan_api::{ErrorCode, Refusal};
use tokio::sync::Semaphore;

use crate::new_event::NewEvent;
use crate::store::{Batch, Page, Row, Scan, Store, StoreError, Table};

const PAGE_ROWS: usize = 1024;
/// A commit takes no further row past either of these. Publishes get the store's writer in between.
const COMMIT_ROWS: usize = 256;
const COMMIT_BYTES: usize = 256 << 10;
/// This is small, so that a storm of renewals leaves most of the store's connections free.
const CONCURRENT_READS: usize = 2;
/// Keys are UTF-8 text, which never holds this byte, so it sorts after all of them.
const AFTER_EVERY_KEY: [u8; 1] = [0xff];

pub(super) struct RowChange {
    key: String,
    /// Without a value, the row is deleted.
    value: Option<Vec<u8>>,
}

impl RowChange {
    pub(super) fn put(key: &str, value: Vec<u8>) -> Self {
        Self { key: key.to_owned(), value: Some(value) }
    }

    pub(super) fn delete(key: &str) -> Self {
        Self { key: key.to_owned(), value: None }
    }
}

/// How far a series of changes has got.
pub(super) struct Progress {
    /// This many of the changes are durable, counted from the first.
    pub(super) durable: usize,
    /// Why the others are not.
    pub(super) result: Result<(), Refusal>,
}

/// The rows of one scope, a page at a time.
pub(super) struct Pages<'a> {
    table: &'a TokenTable,
    next: Option<Scan>,
}

impl Pages<'_> {
    pub(super) async fn next(&mut self) -> Result<Option<Vec<Row>>, Refusal> {
        let Some(scan) = self.next.take() else { return Ok(None) };
        let page = self.table.read(scan).await?;
        self.next = page.next;
        Ok(Some(page.rows))
    }
}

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
            let scan = Scan::range(Table::Tokens, scope, first.as_str(), AFTER_EVERY_KEY);
            let Page { rows, next } = self.read(scan.page_rows(wanted.len().min(PAGE_ROWS))).await?;
            // A full page says nothing of the keys after its last row, so those need another read.
            let end = rows.last().filter(|_| next.is_some()).map(|last| last.key.as_slice());
            let covered = wanted.iter().take_while(|key| end.is_none_or(|end| key.as_bytes() <= end));
            values.extend(covered.map(|key| {
                let found = rows.binary_search_by(|row| row.key.as_slice().cmp(key.as_bytes()));
                found.ok().map(|index| rows[index].value.clone())
            }));
        }
        Ok(values)
    }

    /// The rows of a scope, from the key `from` on.
    pub(super) fn pages_from(&self, scope: &str, from: &str) -> Pages<'_> {
        let scan = Scan::range(Table::Tokens, scope, from, AFTER_EVERY_KEY).page_rows(PAGE_ROWS);
        Pages { table: self, next: Some(scan) }
    }

    /// Every row of a scope. Use it only for one that the center holds in memory anyway.
    pub(super) async fn read_all(&self, scope: &str) -> Result<Vec<Row>, Refusal> {
        let mut all = Vec::new();
        let mut pages = self.pages_from(scope, "");
        while let Some(rows) = pages.next().await? {
            all.extend(rows);
        }
        Ok(all)
    }

    pub(super) async fn count(&self, scope: &str) -> Result<usize, Refusal> {
        let mut count = 0;
        let mut pages = self.pages_from(scope, "");
        while let Some(rows) = pages.next().await? {
            count += rows.len();
        }
        Ok(count)
    }

    async fn read(&self, scan: Scan) -> Result<Page, Refusal> {
        let _turn = self.reads.acquire().await;
        Ok(self.store.scan(scan).await?)
    }

    pub(super) async fn commit(&self, batch: Batch) -> Result<(), Refusal> {
        Ok(self.store.commit(batch).await?)
    }

    /// Makes the changes in order, in many commits. It stops at the first commit that fails.
    pub(super) async fn change(&self, scope: &str, changes: impl IntoIterator<Item = RowChange>) -> Progress {
        self.change_recording(scope, changes, |_| None).await
    }

    /// As [`Self::change`]. Each commit has the event that `event_of` gives for its keys.
    pub(super) async fn change_recording(
        &self,
        scope: &str,
        changes: impl IntoIterator<Item = RowChange>,
        mut event_of: impl FnMut(&[String]) -> Option<NewEvent>,
    ) -> Progress {
        let mut changes = changes.into_iter().peekable();
        let mut durable = 0;
        while changes.peek().is_some() {
            let mut batch = Batch::new();
            let mut keys = Vec::new();
            let mut size_bytes = 0;
            while batch.writes().len() < COMMIT_ROWS
                && size_bytes < COMMIT_BYTES
                && let Some(RowChange { key, value }) = changes.next()
            {
                size_bytes += value.as_ref().map_or(0, Vec::len);
                keys.push(key.clone());
                match value {
                    Some(value) => batch.put(Table::Tokens, scope, key, value),
                    None => batch.delete(Table::Tokens, scope, key),
                }
            }
            if let Some(event) = event_of(&keys) {
                batch.record(event);
            }
            if let Err(refusal) = self.commit(batch).await {
                return Progress { durable, result: Err(refusal) };
            }
            durable += keys.len();
        }
        Progress { durable, result: Ok(()) }
    }

    /// Makes a few changes and stores their event, all in one commit.
    pub(super) async fn set_recording(
        &self,
        scope: &str,
        changes: impl IntoIterator<Item = RowChange>,
        event: NewEvent,
    ) -> Result<(), Refusal> {
        let mut event = Some(event);
        self.change_recording(scope, changes, |_| event.take()).await.result
    }

    /// Makes one change.
    pub(super) async fn set(&self, scope: &str, change: RowChange) -> Result<(), Refusal> {
        self.change(scope, [change]).await.result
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
