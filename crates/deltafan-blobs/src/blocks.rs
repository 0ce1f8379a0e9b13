//! Making each block once, for all who ask for it.

use std::io;
use std::sync::Arc;

use deltafan_core::ChannelName;
use deltafan_core::pack::block::{BLOCK_BYTES, Block, BlockName, MAX_BLOCK_BYTES};
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, Weighter};
use tokio::sync::Semaphore;

use crate::{Budget, blocking};

/// How much of the budget the cache may keep for blocks that are not being sent to anyone.
const CACHED_BYTES: u64 = 48 << 20;
/// The memory that a cache entry takes besides its block.
const ENTRY_BYTES: u64 = 512;
/// How many blocks are made at once. Each takes a thread, and up to 20 MiB.
const MAKERS: usize = 2;
/// When slow readers have used up the budget, blocks are made this small and are not charged to it. So nobody waits
/// for those readers, and each further reader takes about as much memory as its socket does.
const SMALL_BLOCK_BYTES: u64 = 64 << 10;

type Key = (ChannelName, BlockName);

#[derive(Clone)]
struct BySize;

impl Weighter<Key, Block> for BySize {
    fn weight(&self, _: &Key, block: &Block) -> u64 {
        ENTRY_BYTES + block.bytes.len() as u64
    }
}

/// The blocks that a server has lately made or received.
pub struct Blocks {
    cache: Cache<Key, Block, BySize>,
    budget: Budget,
    makers: Arc<Semaphore>,
}

impl Blocks {
    /// `budget` should have 128 MiB or more.
    pub fn new(budget: Budget) -> Self {
        let options = OptionsBuilder::new()
            .shards(1)
            .estimated_items_capacity(1024)
            .weight_capacity(CACHED_BYTES)
            .build();
        let options = options.expect("all that a cache needs is given");
        let cache =
            Cache::with_options(options, BySize, DefaultHashBuilder::default(), DefaultLifecycle::default());
        Self { cache, budget, makers: Arc::new(Semaphore::new(MAKERS)) }
    }

    /// Returns the block. `find` runs only if the block is not cached and no other caller is finding it already.
    pub async fn get<Fault>(
        &self,
        channel: &ChannelName,
        name: BlockName,
        find: impl Future<Output = Result<Block, Fault>>,
    ) -> Result<Block, Fault> {
        self.cache.get_or_insert_async(&(channel.clone(), name), find).await
    }

    /// Remembers a block that came from elsewhere, if there is room.
    pub fn keep(&self, channel: &ChannelName, name: BlockName, block: Block) {
        if let Some(mut room) = self.budget.try_reserve(block.bytes.len()) {
            self.cache.insert((channel.clone(), name), Block { bytes: room.charge(block.bytes), ..block });
        }
    }

    /// Forgets the blocks of a channel that is deleted.
    pub fn erase(&self, channel: &ChannelName) {
        self.cache.retain(|(own, _), _| own != channel);
    }

    /// Runs `make` on another thread, with the size of block that the budget allows.
    pub async fn make(
        &self,
        make: impl FnOnce(u64) -> io::Result<Block> + Send + 'static,
    ) -> io::Result<Block> {
        let turn = Arc::clone(&self.makers).acquire_owned().await;
        let room = self.budget.try_reserve(MAX_BLOCK_BYTES);
        blocking(move || {
            let block = make(if room.is_some() { BLOCK_BYTES } else { SMALL_BLOCK_BYTES });
            drop(turn);
            let Some(mut room) = room else { return block };
            block.map(|block| Block { bytes: room.charge(block.bytes), ..block })
        })
        .await
    }
}
