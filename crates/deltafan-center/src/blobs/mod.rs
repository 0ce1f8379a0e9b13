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

pub(crate) use self::stored::StoredBlob;
pub(crate) use self::upload::{BATCH_BYTES, BlobUpload};
pub(crate) use self::uses::Hold;
use self::uses::Uses;
use crate::machine::BlobAccess;
use crate::store::{Store, StoreError};

/// The blocks that are on their way to relays, or kept for the next of them.
const OUTGOING_BYTES: usize = 128 << 20;

/// Lasts as long as one term.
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

    /// Keeps whatever is added to it from being collected.
    pub(crate) fn hold(&self, channel: &ChannelName) -> Hold {
        Hold::new(self.uses_of(channel))
    }

    pub(crate) fn upload(&self, channel: &ChannelName) -> BlobUpload {
        BlobUpload::new(Arc::clone(&self.store), channel.clone(), self.hold(channel))
    }

    /// Stores a value that is at hand.
    pub(crate) async fn put(&self, channel: &ChannelName, value: &Value) -> Result<(Blob, Hold), StoreError> {
        let (mut upload, mut pieces) = (self.upload(channel), value.pieces(0..value.len()));
        loop {
            let piece;
            (piece, pieces) = crate::blocking::run(move || (pieces.next(), pieces)).await;
            let Some(piece) = piece else { return upload.finish().await };
            upload =
                upload.write(&piece.map_err(|error| StoreError::Unavailable(error.to_string()))?).await?;
        }
    }

    pub(crate) async fn open(
        &self,
        channel: &ChannelName,
        hash: ValueHash,
    ) -> Result<Option<StoredBlob>, StoreError> {
        StoredBlob::open(Arc::clone(&self.store), channel, hash, self.runtime.clone()).await
    }

    /// What a relay has asked for. `None` if there is no such block.
    pub(crate) async fn block(&self, request: BlockRequest) -> io::Result<Option<Bytes>> {
        let BlockRequest { channel, name, only_a_patch, .. } = request;
        let open = async |hash| self.open(&channel, hash).await.map_err(io::Error::other);
        let make = async {
            let base = match name.base {
                Some(base) => open(base).await?.map(StoredBlob::into_chunked),
                None => None,
            };
            let value = match self.packs.get(&channel).and_then(|packs| packs.find(name.blob)) {
                Some(pack) => Some((pack, Vec::new())),
                None => open(name.blob).await?.map(StoredBlob::into_chunked),
            };
            let is_wanted =
                |(value, _): &(Value, _)| name.offset < value.len() && (base.is_some() || !only_a_patch);
            let (value, chunks) = value.filter(is_wanted).ok_or(io::ErrorKind::NotFound)?;
            let made = self.blocks.make(move |size| match base.filter(|_| !chunks.is_empty()) {
                Some((base, base_chunks)) => {
                    block::patch((&value, &chunks), (&base, &base_chunks), name.offset, size)
                }
                None => block::plain(&value, name.offset, size),
            });
            made.await
        };
        match self.blocks.get(&channel, name, make).await {
            Ok(block) => Ok((block.is_patch || !only_a_patch).then_some(block.bytes)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// A write may have left some of the channel's blobs unused.
    pub(crate) fn note_write(&self, channel: &ChannelName) {
        self.channels.lock().get(channel).inspect(|uses| uses.mark_changed());
    }

    fn uses_of(&self, channel: &ChannelName) -> Arc<Uses> {
        Arc::clone(self.channels.lock().entry(channel.clone()).or_default())
    }
}

impl BlobAccess for Blobs {
    fn read(&self, channel: &ChannelName, blob: Blob) -> Option<Bytes> {
        self.runtime
            .block_on(async { self.open(channel, blob.sha256).await.ok()??.read(0..blob.bytes).await.ok() })
    }

    fn packs(&self) -> &BlobStores {
        &self.packs
    }
}
