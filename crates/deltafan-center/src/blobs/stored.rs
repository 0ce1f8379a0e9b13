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

/// A chunk's hash, and its length in four big-endian bytes.
const LISTED_CHUNK_BYTES: usize = 36;
const READS_AT_ONCE: usize = 4;

/// A row of [`Table::Blobs`].
#[derive(Serialize, Deserialize)]
pub(super) struct BlobRow {
    chunks: Bytes,
    /// The bytes of those that the channel lacked when the blob was stored.
    fresh_bytes: u64,
}

impl BlobRow {
    pub(super) fn encode(chunks: &[Chunk], fresh_bytes: u64) -> Bytes {
        let listed =
            chunks.iter().flat_map(|it| it.sha256.as_bytes().iter().copied().chain(it.len.to_be_bytes()));
        rows::encode(&Self { chunks: listed.collect(), fresh_bytes })
    }

    pub(super) fn decode(row: &[u8]) -> Result<Self, StoreError> {
        rows::decode(row).map_err(|fault| StoreError::Unavailable(format!("a blob cannot be read: {fault}")))
    }

    pub(super) fn chunks(&self) -> impl Iterator<Item = Chunk> {
        self.chunks.as_chunks::<LISTED_CHUNK_BYTES>().0.iter().map(|&[hash @ .., a, b, c, d]| Chunk {
            sha256: ValueHash::from_bytes(hash),
            len: u32::from_be_bytes([a, b, c, d]),
        })
    }
}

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
        let (mut end, mut wanted) = (0, Vec::new());
        for Chunk { sha256, len } in self.row.chunks() {
            let start = end;
            end += u64::from(len);
            if start < range.end && range.start < end {
                wanted.push((
                    sha256,
                    range.start.saturating_sub(start) as usize..(range.end.min(end) - start) as usize,
                ));
            }
        }
        let (store, channel) = (Arc::clone(&self.store), self.channel.clone());
        let read = move |(hash, within): (ValueHash, Range<usize>)| {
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
        stream::iter(wanted)
            .map(read)
            .buffered(READS_AT_ONCE)
            .inspect_err(|error| tracing::warn!(%error, "cannot read a large value"))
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

    /// The value, which only a thread that may block can read, and its chunks.
    pub(super) fn into_chunked(self) -> (Value, Vec<Chunk>) {
        let chunks = self.row.chunks().collect();
        (Value::stored(self.blob, Arc::new(self)), chunks)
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
