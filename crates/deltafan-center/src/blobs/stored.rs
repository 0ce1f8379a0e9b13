//! One blob as the store has it.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use bytes::Bytes;
use deltafan_core::chunk::Chunk;
use deltafan_core::{Blob, ChannelName, Source, Value, ValueHash};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use crate::rows;
use crate::store::{Store, StoreError, Table};

/// A row lists each chunk as its hash, and then its length in four big-endian bytes.
const LISTED_CHUNK_BYTES: usize = 36;
const READS_AT_ONCE: usize = 4;

/// A row of [`Table::Blobs`].
#[derive(Serialize, Deserialize)]
pub(super) struct BlobRow {
    chunks: Bytes,
    /// The size of the chunks that the channel did not have yet when the blob was stored.
    fresh_bytes: u64,
}

impl BlobRow {
    pub(super) fn encode(chunks: &[Chunk], fresh_bytes: u64) -> Bytes {
        let mut listed = Vec::with_capacity(chunks.len() * LISTED_CHUNK_BYTES);
        for chunk in chunks {
            listed.extend_from_slice(chunk.sha256.as_bytes());
            listed.extend_from_slice(&chunk.len.to_be_bytes());
        }
        rows::encode(&Self { chunks: listed.into(), fresh_bytes })
    }

    pub(super) fn decode(row: &[u8]) -> Result<Self, StoreError> {
        rows::decode(row).map_err(|fault| StoreError::Unavailable(format!("a blob cannot be read: {fault}")))
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = Chunk> {
        let (listed, _remainder) = self.chunks.as_chunks::<LISTED_CHUNK_BYTES>();
        listed.iter().map(|&[hash @ .., a, b, c, d]| Chunk {
            sha256: ValueHash::from_bytes(hash),
            len: u32::from_be_bytes([a, b, c, d]),
        })
    }
}

/// A value, and the chunks that it is stored as. Reading the value blocks the thread.
pub(super) struct ChunkedValue {
    pub(super) value: Value,
    pub(super) chunks: Vec<Chunk>,
}

/// The part of one chunk that a read needs.
struct ChunkPart {
    hash: ValueHash,
    within: Range<usize>,
}

/// A blob whose list of chunks has been read. The chunks themselves are read when they are needed.
pub(crate) struct StoredBlob {
    store: Arc<dyn Store>,
    channel: ChannelName,
    blob: Blob,
    row: BlobRow,
    runtime: Handle,
}

impl StoredBlob {
    pub(super) async fn open(
        store: Arc<dyn Store>,
        channel: &ChannelName,
        sha256: ValueHash,
        runtime: Handle,
    ) -> Result<Option<Self>, StoreError> {
        let Some(row) = store.get(Table::Blobs, channel.as_str(), sha256.as_bytes()).await? else {
            return Ok(None);
        };
        let row = BlobRow::decode(&row)?;
        let blob = Blob { sha256, bytes: row.chunks().map(|chunk| u64::from(chunk.len)).sum() };
        Ok(Some(Self { store, channel: channel.clone(), blob, row, runtime }))
    }

    pub(crate) fn blob(&self) -> Blob {
        self.blob
    }

    pub(crate) fn fresh_bytes(&self) -> u64 {
        self.row.fresh_bytes
    }

    /// The bytes of `range`, a chunk at a time. Each is checked against its hash.
    pub(crate) fn stream(&self, range: Range<u64>) -> impl Stream<Item = io::Result<Bytes>> + Send + use<> {
        let store = Arc::clone(&self.store);
        let channel = self.channel.clone();
        let read = move |ChunkPart { hash, within }| {
            let reading = store.get(Table::Chunks, channel.as_str(), hash.as_bytes());
            async move {
                let chunk = reading.await.map_err(io::Error::other)?;
                let chunk = chunk.filter(|chunk| within.end <= chunk.len() && ValueHash::of(chunk) == hash);
                let chunk = chunk.ok_or_else(|| {
                    io::Error::other(format!("the store's chunk {hash} is gone or damaged"))
                })?;
                Ok(chunk.slice(within))
            }
        };
        stream::iter(self.parts_of(range))
            .map(read)
            .buffered(READS_AT_ONCE)
            .inspect_err(|error| tracing::warn!(%error, "cannot read a large value"))
    }

    fn parts_of(&self, range: Range<u64>) -> Vec<ChunkPart> {
        let mut parts = Vec::new();
        let mut chunk_start = 0;
        for chunk in self.row.chunks() {
            let chunk_end = chunk_start + u64::from(chunk.len);
            if chunk_start < range.end && range.start < chunk_end {
                let from = range.start.saturating_sub(chunk_start) as usize;
                let until = (range.end.min(chunk_end) - chunk_start) as usize;
                parts.push(ChunkPart { hash: chunk.sha256, within: from..until });
            }
            chunk_start = chunk_end;
        }
        parts
    }

    pub(super) async fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        // Each chunk is freed once it is copied, so the value is never in memory twice.
        let mut bytes =
            Vec::with_capacity(range.end.min(self.blob.bytes).saturating_sub(range.start) as usize);
        let mut chunks = std::pin::pin!(self.stream(range));
        while let Some(chunk) = chunks.try_next().await? {
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes.into())
    }

    pub(super) fn into_chunked(self) -> ChunkedValue {
        let chunks = self.row.chunks().collect();
        ChunkedValue { value: Value::stored(self.blob, Arc::new(self)), chunks }
    }
}

impl Source for StoredBlob {
    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        self.runtime.block_on(self.read(range))
    }
}

impl fmt::Debug for StoredBlob {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.blob.fmt(out)
    }
}
