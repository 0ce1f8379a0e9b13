//! Large values in the store. The state machine knows only their names.
//!
//! A blob is a list of chunks, and a channel keeps each chunk once. So history holds only what an edit changed, and a
//! patch reads only that. Chunks are written a few at a time before their version is published, and so delay nobody.
//!
//! | table | key within a channel's scope | value |
//! | --- | --- | --- |
//! | `Blobs` | a blob's hash | its chunks |
//! | `Chunks` | a chunk's hash | its bytes |

mod collector;
mod stored;
mod upload;
mod uses;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use deltafan_blobs::{BlobStores, Blocks, Budget};
use deltafan_core::pack::block;
use deltafan_core::{Blob, ChannelName, Value, ValueHash};
use deltafan_link::BlockRequest;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use self::stored::ChunkedValue;
pub(crate) use self::stored::StoredBlob;
pub(crate) use self::upload::{BATCH_BYTES, BlobUpload};
pub(crate) use self::uses::Hold;
use self::uses::Uses;
use crate::blocking;
use crate::machine::BlobAccess;
use crate::store::{Store, StoreError};

/// The memory for blocks that are on their way to relays, or are kept for the next relay that asks.
const OUTGOING_BYTES: usize = 128 << 20;

/// The large values of all channels, for the length of one term.
pub(crate) struct Blobs {
    store: Arc<dyn Store>,
    /// The packs that are too large to push, in the center's own directory.
    packs: Arc<BlobStores>,
    blocks: Blocks,
    /// Every channel that has blobs, or may have.
    channels: Mutex<BTreeMap<ChannelName, Arc<Uses>>>,
    runtime: Handle,
}

impl Blobs {
    pub(crate) fn new(store: Arc<dyn Store>, packs: Arc<BlobStores>) -> Self {
        Self {
            store,
            packs,
            blocks: Blocks::new(Budget::new(OUTGOING_BYTES)),
            channels: Mutex::default(),
            runtime: Handle::current(),
        }
    }

    pub(crate) fn packs(&self) -> &Arc<BlobStores> {
        &self.packs
    }

    /// An empty hold, which keeps whatever is added to it from being collected.
    pub(crate) fn hold(&self, channel: &ChannelName) -> Hold {
        Hold::new(self.uses_of(channel))
    }

    pub(crate) fn upload(&self, channel: &ChannelName) -> BlobUpload {
        BlobUpload::new(Arc::clone(&self.store), channel.clone(), self.hold(channel))
    }

    /// Stores a value that is at hand.
    pub(crate) async fn put(&self, channel: &ChannelName, value: &Value) -> Result<(Blob, Hold), StoreError> {
        let mut upload = self.upload(channel);
        let mut pieces = value.pieces(0..value.len());
        loop {
            // Reading a piece may block, so the iterator goes to another thread and comes back with the piece.
            let (piece, rest) = blocking::run(move || (pieces.next(), pieces)).await;
            pieces = rest;
            let Some(piece) = piece else { return upload.finish().await };
            let piece = piece.map_err(|error| StoreError::Unavailable(error.to_string()))?;
            upload = upload.write(&piece).await?;
        }
    }

    pub(crate) async fn open(
        &self,
        channel: &ChannelName,
        hash: ValueHash,
    ) -> Result<Option<StoredBlob>, StoreError> {
        StoredBlob::open(Arc::clone(&self.store), channel, hash, self.runtime.clone()).await
    }

    async fn open_chunked(&self, channel: &ChannelName, hash: ValueHash) -> io::Result<Option<ChunkedValue>> {
        let stored = self.open(channel, hash).await.map_err(io::Error::other)?;
        Ok(stored.map(StoredBlob::into_chunked))
    }

    /// The block that a relay has asked for, or `None` if there is no such block.
    pub(crate) async fn block(&self, request: BlockRequest) -> io::Result<Option<Bytes>> {
        let BlockRequest { channel, name, only_a_patch, .. } = request;
        // This runs only if the block is not in the cache.
        let make = async {
            let base = match name.base {
                Some(base) => self.open_chunked(&channel, base).await?,
                None => None,
            };
            let wanted = match self.packs.get(&channel).and_then(|packs| packs.find(name.blob)) {
                Some(pack) => ChunkedValue { value: pack, chunks: Vec::new() },
                None => self.open_chunked(&channel, name.blob).await?.ok_or(io::ErrorKind::NotFound)?,
            };
            if name.offset >= wanted.value.len() || (only_a_patch && base.is_none()) {
                return Err(io::ErrorKind::NotFound.into());
            }
            // A patch is made by comparing chunks, and a pack has none.
            let base = base.filter(|_| !wanted.chunks.is_empty());
            let made = self.blocks.make(move |size| match base {
                Some(base) => block::patch(
                    block::Chunked { value: &wanted.value, chunks: &wanted.chunks },
                    block::Chunked { value: &base.value, chunks: &base.chunks },
                    name.offset,
                    size,
                ),
                None => block::plain(&wanted.value, name.offset, size),
            });
            made.await
        };
        match self.blocks.get(&channel, name, make).await {
            Ok(block) => Ok((block.is_patch || !only_a_patch).then_some(block.bytes)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Tells the collector that a write may have left some of the channel's blobs unused.
    pub(crate) fn note_write(&self, channel: &ChannelName) {
        if let Some(uses) = self.channels.lock().get(channel) {
            uses.mark_changed();
        }
    }

    fn uses_of(&self, channel: &ChannelName) -> Arc<Uses> {
        Arc::clone(self.channels.lock().entry(channel.clone()).or_default())
    }
}

impl BlobAccess for Blobs {
    fn read(&self, channel: &ChannelName, blob: Blob) -> Option<Bytes> {
        self.runtime.block_on(async {
            let Ok(Some(stored)) = self.open(channel, blob.sha256).await else { return None };
            stored.read(0..blob.bytes).await.ok()
        })
    }

    fn packs(&self) -> &BlobStores {
        &self.packs
    }
}
