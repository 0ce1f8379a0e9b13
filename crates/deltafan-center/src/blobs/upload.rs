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

/// Whether all the bytes of an upload have arrived.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    /// More bytes may come, so those after the last whole chunk wait for them.
    MoreToCome,
    Complete,
}

/// Bytes that have been cut into chunks.
struct Cut {
    /// Each whole chunk, with its bytes.
    chunks: Vec<(Chunk, Bytes)>,
    rest: Bytes,
    /// The upload's hasher, which has now seen the whole chunks too.
    hasher: Sha256,
}

impl Cut {
    /// `offset` is where `bytes` start in the blob.
    fn new(bytes: Bytes, offset: u64, progress: Progress, hasher: Sha256) -> Self {
        let chunks = chunk::cut(&bytes, offset, progress == Progress::Complete);
        let mut cut = Self { chunks: Vec::with_capacity(chunks.len()), rest: bytes, hasher };
        for chunk in chunks {
            let chunk_bytes = cut.rest.split_to(chunk.len as usize);
            cut.hasher.update(&chunk_bytes);
            cut.chunks.push((chunk, chunk_bytes));
        }
        cut
    }
}

/// A blob on its way into the store. If it is dropped unfinished, the next collection removes its chunks.
pub(crate) struct BlobUpload {
    store: Arc<dyn Store>,
    channel: ChannelName,
    hold: Hold,
    unwritten: BytesMut,
    /// It has seen all the bytes before `unwritten`.
    hasher: Sha256,
    chunks: Vec<Chunk>,
    written_bytes: u64,
    /// The size of the chunks that the channel did not have yet.
    fresh_bytes: u64,
}

impl BlobUpload {
    pub(super) fn new(store: Arc<dyn Store>, channel: ChannelName, hold: Hold) -> Self {
        Self {
            store,
            channel,
            hold,
            unwritten: BytesMut::new(),
            hasher: Sha256::new(),
            chunks: Vec::new(),
            written_bytes: 0,
            fresh_bytes: 0,
        }
    }

    pub(crate) async fn write(mut self, piece: &[u8]) -> Result<Self, StoreError> {
        self.unwritten.extend_from_slice(piece);
        if self.unwritten.len() < BATCH_BYTES {
            return Ok(self);
        }
        let batch = self.next_batch(Progress::MoreToCome).await?;
        self.commit(batch).await
    }

    /// The blob is durable on return, and is not collected while its hold lasts. It must not be empty.
    pub(crate) async fn finish(mut self) -> Result<(Blob, Hold), StoreError> {
        let mut batch = self.next_batch(Progress::Complete).await?;
        let blob = Blob { sha256: self.hasher.clone().into(), bytes: self.written_bytes };
        self.hold.add([blob.sha256]).await;
        let scope = self.channel.as_str();
        let key = blob.sha256.as_bytes();
        // An existing row is not replaced, because it records how much room the blob took when it was new.
        if self.store.get(Table::Blobs, scope, key).await?.is_none() {
            batch.put(Table::Blobs, scope, *key, BlobRow::encode(&self.chunks, self.fresh_bytes));
        }
        let finished = self.commit(batch).await?;
        Ok((blob, finished.hold.for_only(blob.sha256)))
    }

    /// A commit cannot be cancelled. So a task of its own keeps the hold until the commit ends, even if the caller goes.
    async fn commit(self, batch: Batch) -> Result<Self, StoreError> {
        if batch.is_empty() {
            return Ok(self);
        }
        let committing = tokio::spawn(async move { self.store.commit(batch).await.map(|()| self) });
        committing.await.map_err(|cause| StoreError::Unavailable(cause.to_string()))?
    }

    /// Cuts what has arrived into chunks, and returns a batch that puts those which the store does not have.
    async fn next_batch(&mut self, progress: Progress) -> Result<Batch, StoreError> {
        let bytes = self.unwritten.split().freeze();
        let offset = self.written_bytes;
        let hasher = self.hasher.clone();
        let Cut { chunks, rest, hasher } =
            blocking::run_behind(move || Cut::new(bytes, offset, progress, hasher)).await;
        self.hasher = hasher;
        self.unwritten = BytesMut::from(&rest[..]);
        self.hold.add_chunks(chunks.iter().map(|(chunk, _)| chunk.sha256)).await;

        let scope = self.channel.as_str();
        let checks = chunks.iter().map(|(chunk, _)| {
            let row = Scan::row(Table::Chunks, scope, chunk.sha256.as_bytes()).without_values();
            self.store.scan(row).map_ok(|page| !page.rows.is_empty())
        });
        let found: Vec<bool> =
            stream::iter(checks.collect::<Vec<_>>()).buffered(CHECKS_AT_ONCE).try_collect().await?;

        let mut batch = Batch::new();
        let mut seen = HashSet::new();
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
