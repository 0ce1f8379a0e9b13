//! The relay's large values: on its disk, on their way from the center, and on their way to edges.

use std::{collections::HashMap, io, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use deltafan_blobs::{BlobStores, Blocks, Budget, Ending, FetchError, FetchedBlobs, fetch};
use deltafan_core::{
    ChannelName, Manifest, Value,
    chunk::chunks_of,
    pack::{
        Want,
        block::{self, Block, BlockName},
    },
};
use deltafan_link::{BlockRequest, ChildId, Route, quic::BlockLink};
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::sync::Semaphore;

const DIR_NAME: &str = "blobs";
/// The memory for blocks and JSON updates that are on their way to edges, or are kept for the next edge that asks.
const OUTGOING_BYTES: usize = 176 << 20;
/// The bytes of large blocks that may be asked of the center at once. Small blocks do not wait for this room.
const INCOMING_BYTES: usize = 32 << 20;
const SMALL_BLOCK_BYTES: usize = 256 << 10;
/// How many blobs of one channel are fetched at once.
const BLOBS_AT_ONCE: usize = 16;
/// How many of the edges' requests are passed on to the center at once. This leaves room for the relay's own.
const FORWARDED_AT_ONCE: usize = 4;
/// The relay makes patches only between values of up to this size, because it must read both through. The center
/// makes the others, from its lists of their chunks.
const MAX_PATCHED_BYTES: u64 = 32 << 20;
/// While the disk is full, this much of blobs is held in memory.
const UNSTORED_BYTES: usize = 64 << 20;
const REPAIR_PERIOD: Duration = Duration::from_secs(2);
const PAUSE_AFTER_DISK_FAILURE: Duration = Duration::from_secs(5);

/// Why an edge gets no block.
#[derive(Debug)]
pub(crate) enum NoBlock {
    /// Nobody that the relay can ask has the blob.
    Gone,
    /// The block cannot be had now, for this reason.
    Unavailable(String),
}

/// Which blocks a request takes. See [`BlockRequest::only_a_patch`].
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted {
    AnyBlock,
    OnlyAPatch,
}

pub(crate) struct Blobs {
    pub(crate) stores: Arc<BlobStores>,
    pub(crate) outgoing: Budget,
    incoming: Budget,
    unstored: Budget,
    blocks: Blocks,
    /// The link to the center or the parent, while there is one.
    center: Mutex<Option<BlockLink>>,
    children: Mutex<HashMap<ChildId, BlockLink>>,
    forwards: Semaphore,
}

impl Blobs {
    /// Checks every blob in the data directory against its hash. This blocks.
    pub(crate) fn open(data: &Path) -> io::Result<Self> {
        let outgoing = Budget::new(OUTGOING_BYTES);
        Ok(Self {
            stores: Arc::new(BlobStores::open(data.join(DIR_NAME))?),
            incoming: Budget::new(INCOMING_BYTES),
            unstored: Budget::new(UNSTORED_BYTES),
            blocks: Blocks::new(outgoing.clone()),
            outgoing,
            center: Mutex::default(),
            children: Mutex::default(),
            forwards: Semaphore::new(FORWARDED_AT_ONCE),
        })
    }

    pub(crate) fn set_center(&self, center: Option<BlockLink>) {
        *self.center.lock() = center;
    }

    pub(crate) fn set_child(&self, child: ChildId, link: Option<BlockLink>) {
        match link {
            Some(link) => self.children.lock().insert(child, link),
            None => self.children.lock().remove(&child),
        };
    }

    /// Fetches the blobs of a transfer to the disk. If the disk fails, it fetches them into memory where they fit.
    pub(crate) async fn download(
        &self,
        center: &BlockLink,
        channel: &ChannelName,
        wants: Vec<Want>,
        disk_failures: &IntCounter,
    ) -> Result<FetchedBlobs, FetchError> {
        let ask = |name, size_bytes| async move {
            let charged_bytes = if size_bytes > SMALL_BLOCK_BYTES { size_bytes } else { 0 };
            let _room = self.incoming.reserve(charged_bytes).await;
            let reply = center.ask(&request(channel, name, Wanted::AnyBlock)).await;
            if reply.ending == Ending::Whole {
                // Most edges are about to ask for the same block.
                self.blocks.keep(
                    channel,
                    name,
                    Block { bytes: reply.bytes.clone(), is_patch: name.base.is_some() },
                );
            }
            reply
        };
        let cause = match fetch(&self.stores.of(channel), wants.clone(), BLOBS_AT_ONCE, ask).await {
            Err(FetchError::Disk(cause)) => cause,
            result => return result,
        };
        disk_failures.inc();
        let total_bytes = wants.iter().map(|want| want.blob.bytes as usize).sum();
        let Some(mut room) = self.unstored.try_reserve(total_bytes) else {
            tokio::time::sleep(PAUSE_AFTER_DISK_FAILURE).await;
            return Err(cause.into());
        };
        tracing::error!(%channel, %cause, "cannot store a large value; serving it from memory");
        let fetched_blobs = fetch(&Arc::default(), wants, BLOBS_AT_ONCE, ask).await?;
        Ok(fetched_blobs.load(|bytes| room.charge(bytes))?)
    }

    /// Fetches again the blobs that a read has found damaged. It never ends.
    pub(crate) async fn keep_repairing(&self, disk_failures: &IntCounter) {
        loop {
            tokio::time::sleep(REPAIR_PERIOD).await;
            let Some(center) = self.center.lock().clone() else { continue };
            for (channel, store) in self.stores.all() {
                for blob in store.damaged() {
                    _ = self.download(&center, &channel, vec![blob.into()], disk_failures).await;
                }
            }
        }
    }

    /// Removes a channel's blobs from the disk and from memory, except those that a content in `kept` names.
    pub(crate) fn erase_all_but<'a>(
        &self,
        channel: &ChannelName,
        kept: impl IntoIterator<Item = &'a Manifest>,
    ) {
        if let Some(store) = self.stores.get(channel) {
            store.erase_all_but(kept);
            self.blocks.erase(channel);
        }
    }

    /// A block for an edge. It is made here if it can be, and else asked of the center.
    pub(crate) async fn block(&self, channel: &ChannelName, name: BlockName) -> Result<Bytes, NoBlock> {
        Ok(self.find_block(channel, name, Wanted::AnyBlock).await?.bytes)
    }

    /// As [`Self::block`], for a child.
    pub(crate) async fn block_for_child(&self, request: BlockRequest) -> Result<Bytes, NoBlock> {
        let wanted = if request.only_a_patch { Wanted::OnlyAPatch } else { Wanted::AnyBlock };
        let block = self.find_block(&request.channel, request.name, wanted).await?;
        if wanted == Wanted::OnlyAPatch && !block.is_patch {
            return Err(NoBlock::Gone);
        }
        Ok(block.bytes)
    }

    async fn find_block(
        &self,
        channel: &ChannelName,
        name: BlockName,
        wanted: Wanted,
    ) -> Result<Block, NoBlock> {
        let find = |hash| self.stores.get(channel)?.find(hash);
        let value = find(name.blob).filter(|value| name.offset < value.len());
        let is_small = |value: &Value| value.len() <= MAX_PATCHED_BYTES;
        let base = name.base.and_then(find).filter(|base| is_small(base) && value.iter().all(is_small));
        let make_or_fetch = async {
            let Some(value) = value else { return self.forward(channel, name, wanted).await };
            // The request names a base that this relay cannot patch from. The center may be able to.
            let lacks_base = name.base.is_some() && base.is_none();
            if lacks_base && let Ok(patch) = self.forward(channel, name, Wanted::OnlyAPatch).await {
                return Ok(patch);
            }
            let made = self.blocks.make(move |size| match base {
                Some(base) => block::patch(
                    block::Chunked { value: &value, chunks: &chunks_of(&value)? },
                    block::Chunked { value: &base, chunks: &chunks_of(&base)? },
                    name.offset,
                    size,
                ),
                None => block::plain(&value, name.offset, size),
            });
            made.await.map_err(|cause| NoBlock::Unavailable(cause.to_string()))
        };
        self.blocks.get(channel, name, make_or_fetch).await
    }

    /// A block for the center, which is recovering the fleet's content.
    pub(crate) async fn block_for_center(&self, request: BlockRequest) -> io::Result<Option<Bytes>> {
        if let Some((child, route)) = request.route.split_first() {
            let Some(child) = self.children.lock().get(&child).cloned() else { return Ok(None) };
            let reply = child.ask(&BlockRequest { route, ..request }).await;
            return match reply.ending {
                Ending::Whole => Ok(Some(reply.bytes)),
                Ending::Gone => Ok(None),
                Ending::Broken(cause) | Ending::Lost(cause) => Err(io::Error::other(cause)),
            };
        }
        let BlockName { blob, offset, .. } = request.name;
        let Some(value) = self.stores.get(&request.channel).and_then(|store| store.find(blob)) else {
            return Ok(None);
        };
        Ok(Some(self.blocks.make(move |size| block::plain(&value, offset, size)).await?.bytes))
    }

    /// Asks the center, or the parent, for a block that this relay cannot make.
    async fn forward(
        &self,
        channel: &ChannelName,
        name: BlockName,
        wanted: Wanted,
    ) -> Result<Block, NoBlock> {
        let _turn = self.forwards.acquire().await;
        let center = self.center.lock().clone().ok_or(NoBlock::Gone)?;
        let reply = center.ask(&request(channel, name, wanted)).await;
        match reply.ending {
            Ending::Whole => {
                let room = self.outgoing.try_reserve(reply.bytes.len().saturating_sub(SMALL_BLOCK_BYTES));
                let mut room =
                    room.ok_or_else(|| NoBlock::Unavailable("slow readers hold this relay's memory".into()))?;
                Ok(Block { bytes: room.charge(reply.bytes), is_patch: wanted == Wanted::OnlyAPatch })
            }
            Ending::Gone => Err(NoBlock::Gone),
            Ending::Broken(cause) | Ending::Lost(cause) => Err(NoBlock::Unavailable(cause)),
        }
    }
}

fn request(channel: &ChannelName, name: BlockName, wanted: Wanted) -> BlockRequest {
    let only_a_patch = wanted == Wanted::OnlyAPatch;
    BlockRequest { channel: channel.clone(), name, only_a_patch, route: Route::default() }
}
