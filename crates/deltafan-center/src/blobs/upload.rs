//! Storing a blob as its bytes arrive.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use deltafan_core::chunk::{self, Chunk};
use deltafan_core::{Blob, ChannelName};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use sha2::{Digest, Sha256};

use super::Hold;
use super::stored::BlobRow;
use crate::blocking;
use crate::store::{Batch, Scan, Store, StoreError, Table};

/// One commit writes about this much, which is all that another channel's publish can wait behind.
pub(crate) const BATCH_BYTES: usize = 4 << 20;
const CHECKS_AT_ONCE: usize = 4;

/// If it is dropped unfinished, the next collection takes its chunks.
pub(crate) struct BlobUpload {
    store: Arc<dyn Store>,
    channel: ChannelName,
    hold: Hold,
    unwritten: BytesMut,
    /// Of the bytes before `unwritten`.
    hasher: Sha256,
    chunks: Vec<Chunk>,
    written_bytes: u64,
    fresh_bytes: u64,
}

impl BlobUpload {
    pub(super) fn new(store: Arc<dyn Store>, channel: ChannelName, hold: Hold) -> Self {
        let (unwritten, hasher, chunks) = Default::default();
        Self { store, channel, hold, unwritten, hasher, chunks, written_bytes: 0, fresh_bytes: 0 }
    }

    pub(crate) async fn write(mut self, piece: &[u8]) -> Result<Self, StoreError> {
        self.unwritten.extend_from_slice(piece);
        if self.unwritten.len() < BATCH_BYTES {
            return Ok(self);
        }
        let batch = self.next_batch(false).await?;
        self.commit(batch).await
    }

    /// The blob is durable on return, and is not collected while its hold lasts. It must not be empty.
    pub(crate) async fn finish(mut self) -> Result<(Blob, Hold), StoreError> {
        let mut batch = self.next_batch(true).await?;
        let blob = Blob { sha256: self.hasher.clone().into(), bytes: self.written_bytes };
        self.hold.add([blob.sha256]).await;
        let (scope, key) = (self.channel.as_str(), blob.sha256.as_bytes());
        // A row that is there tells what the blob cost when it was new.
        if self.store.get(Table::Blobs, scope, key).await?.is_none() {
            batch.put(Table::Blobs, scope, *key, BlobRow::encode(&self.chunks, self.fresh_bytes));
        }
        Ok((blob, self.commit(batch).await?.hold.for_only(blob.sha256)))
    }

    /// A commit cannot be called back, so the hold lasts until it has ended, even if the caller goes.
    async fn commit(self, batch: Batch) -> Result<Self, StoreError> {
        if batch.is_empty() {
            return Ok(self);
        }
        let committing = tokio::spawn(async move { self.store.commit(batch).await.map(|()| self) });
        committing.await.map_err(|cause| StoreError::Unavailable(cause.to_string()))?
    }

    /// Puts the whole chunks of what has arrived, but for those that the store has.
    async fn next_batch(&mut self, is_last: bool) -> Result<Batch, StoreError> {
        let (bytes, mut hasher, offset) =
            (self.unwritten.split().freeze(), self.hasher.clone(), self.written_bytes);
        let (chunks, rest);
        (chunks, rest, self.hasher) = blocking::run_behind(move || {
            let mut rest = bytes.clone();
            let with_bytes = |chunk: Chunk| (chunk, rest.split_to(chunk.len as usize));
            let chunks: Vec<(Chunk, Bytes)> =
                chunk::cut(&bytes, offset, is_last).into_iter().map(with_bytes).collect();
            chunks.iter().for_each(|(_, bytes)| hasher.update(bytes));
            (chunks, rest, hasher)
        })
        .await;
        self.unwritten = BytesMut::from(&rest[..]);
        self.hold.add_chunks(chunks.iter().map(|(chunk, _)| chunk.sha256)).await;

        let (scope, mut batch, mut seen) = (self.channel.as_str(), Batch::new(), HashSet::new());
        let checks = chunks.iter().map(|(chunk, _)| {
            let row = Scan::row(Table::Chunks, scope, chunk.sha256.as_bytes()).without_values();
            self.store.scan(row).map_ok(|page| !page.rows.is_empty())
        });
        let found: Vec<bool> =
            stream::iter(checks.collect::<Vec<_>>()).buffered(CHECKS_AT_ONCE).try_collect().await?;
        for ((chunk, bytes), is_stored) in chunks.into_iter().zip(found) {
            self.written_bytes += u64::from(chunk.len);
            self.chunks.push(chunk);
            if !is_stored && seen.insert(chunk.sha256) {
                self.fresh_bytes += u64::from(chunk.len);
                batch.put(Table::Chunks, scope, *chunk.sha256.as_bytes(), bytes);
            }
        }
        Ok(batch)
    }
}
