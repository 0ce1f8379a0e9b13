//! The relay's large values: on its disk, on their way from the center, and on their way to edges.

use std::{collections::HashMap, io, path::Path, sync::Arc, time::Duration};

use bytes::Bytes;
use deltafan_blobs::{BlobStores, Blocks, Budget, Ending, FetchError, Haul, fetch};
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
/// All that is on its way to edges, or kept for the next of them: blocks, and updates as JSON.
const OUTGOING_BYTES: usize = 176 << 20;
/// The large blocks that are asked of the center at once. Small ones do not wait for them.
const INCOMING_BYTES: usize = 32 << 20;
const SMALL_BLOCK_BYTES: usize = 256 << 10;
/// The blobs of one channel that are fetched at once.
const BLOBS_AT_ONCE: usize = 16;
/// Edges' requests that are passed on to the center at once, so that they leave it room for the relay's own.
const FORWARDED_AT_ONCE: usize = 4;
/// A patch of larger values is left to the center, which need not read them through.
const MAX_PATCHED_BYTES: u64 = 32 << 20;
/// While the disk is full, this much of blobs is held in memory.
const UNSTORED_BYTES: usize = 64 << 20;
const REPAIR_PERIOD: Duration = Duration::from_secs(2);
const PAUSE_AFTER_DISK_FAILURE: Duration = Duration::from_secs(5);

/// Why an edge gets no block.
#[derive(Debug)]
pub(crate) enum NoBlock {
    Gone,
    Unavailable(String),
}

pub(crate) struct Blobs {
    pub(crate) stores: Arc<BlobStores>,
    pub(crate) outgoing: Budget,
    incoming: Budget,
    unstored: Budget,
    blocks: Blocks,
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

    /// Fetches the blobs of a transfer.
    pub(crate) async fn download(
        &self,
        center: &BlockLink,
        channel: &ChannelName,
        wants: Vec<Want>,
        disk_failures: &IntCounter,
    ) -> Result<Haul, FetchError> {
        let ask = |name, size_bytes| async move {
            let _room =
                self.incoming.reserve(if size_bytes > SMALL_BLOCK_BYTES { size_bytes } else { 0 }).await;
            let reply = center.ask(&request(channel, name, false)).await;
            if reply.ending == Ending::Whole {
                // Most edges are about to ask for the same.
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
            outcome => return outcome,
        };
        disk_failures.inc();
        let Some(mut room) =
            self.unstored.try_reserve(wants.iter().map(|want| want.blob.bytes as usize).sum())
        else {
            tokio::time::sleep(PAUSE_AFTER_DISK_FAILURE).await;
            return Err(cause.into());
        };
        tracing::error!(%channel, %cause, "cannot store a large value; serving it from memory");
        Ok(fetch(&Arc::default(), wants, BLOBS_AT_ONCE, ask).await?.load(|bytes| room.charge(bytes))?)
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

    /// Removes all of a channel's blobs that `kept` lack, from the disk and from memory.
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
        Ok(self.find_block(channel, name, false).await?.bytes)
    }

    /// The same for a relay below.
    pub(crate) async fn block_for_child(&self, request: BlockRequest) -> Result<Bytes, NoBlock> {
        let block = self.find_block(&request.channel, request.name, request.only_a_patch).await?;
        (block.is_patch || !request.only_a_patch).then_some(block.bytes).ok_or(NoBlock::Gone)
    }

    async fn find_block(
        &self,
        channel: &ChannelName,
        name: BlockName,
        only_a_patch: bool,
    ) -> Result<Block, NoBlock> {
        let find = |hash| self.stores.get(channel)?.find(hash);
        let value = find(name.blob).filter(|value| name.offset < value.len());
        let is_small = |value: &Value| value.len() <= MAX_PATCHED_BYTES;
        let base = name.base.and_then(find).filter(|base| is_small(base) && value.iter().all(is_small));
        let block = self.blocks.get(channel, name, async {
            let value = match value {
                None => return self.forward(channel, name, only_a_patch).await,
                Some(_)
                    if name.base.is_some()
                        && base.is_none()
                        && let Ok(patch) = self.forward(channel, name, true).await =>
                {
                    return Ok(patch);
                }
                Some(value) => value,
            };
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
        });
        block.await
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

    async fn forward(
        &self,
        channel: &ChannelName,
        name: BlockName,
        only_a_patch: bool,
    ) -> Result<Block, NoBlock> {
        let _turn = self.forwards.acquire().await;
        let center = self.center.lock().clone().ok_or(NoBlock::Gone)?;
        let reply = center.ask(&request(channel, name, only_a_patch)).await;
        match reply.ending {
            Ending::Whole => {
                let room = self.outgoing.try_reserve(reply.bytes.len().saturating_sub(SMALL_BLOCK_BYTES));
                let mut room =
                    room.ok_or_else(|| NoBlock::Unavailable("slow readers hold this relay's memory".into()))?;
                Ok(Block { bytes: room.charge(reply.bytes), is_patch: only_a_patch })
            }
            Ending::Gone => Err(NoBlock::Gone),
            Ending::Broken(cause) | Ending::Lost(cause) => Err(NoBlock::Unavailable(cause)),
        }
    }
}

fn request(channel: &ChannelName, name: BlockName, only_a_patch: bool) -> BlockRequest {
    BlockRequest { channel: channel.clone(), name, only_a_patch, route: Route::default() }
}
