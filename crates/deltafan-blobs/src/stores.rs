//! A server's stores. Each channel has its own, so that knowing a hash never gives access to another channel's data.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use deltafan_core::pack::Packing;
use deltafan_core::pack::block::BlockName;
use deltafan_core::{Changes, ChannelName};
use parking_lot::Mutex;

use crate::store::list;
use crate::{BlobStore, blocking};

/// A larger pack is fetched and not pushed, so that it can resume and holds up no other channel.
pub const MAX_PUSHED_BYTES: usize = 256 << 10;
/// The limit for a rollback is lower, since most receivers still hold its content and so fetch nothing.
const MAX_PUSHED_RETURN_BYTES: usize = 1 << 10;
const COLLECTION_PERIOD: Duration = Duration::from_secs(1);

/// Only a channel that has blobs takes room here. The default keeps them in memory.
#[derive(Debug, Default)]
pub struct BlobStores {
    dir: Option<PathBuf>,
    stores: Mutex<HashMap<ChannelName, Arc<BlobStore>>>,
}

impl BlobStores {
    /// The stores below `dir`. This reads and hashes every file that is there.
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        let mut stores = HashMap::new();
        for path in list(&dir)? {
            if let Some(channel) = path.file_name().and_then(|name| name.to_str()?.parse().ok()) {
                stores.insert(channel, Arc::new(BlobStore::open(path)?));
            }
        }
        Ok(Self { dir: Some(dir), stores: Mutex::new(stores) })
    }

    /// The channel's store, if it may hold anything.
    pub fn get(&self, channel: &ChannelName) -> Option<Arc<BlobStore>> {
        self.stores.lock().get(channel).cloned()
    }

    /// The channel's store, to add to.
    pub fn of(&self, channel: &ChannelName) -> Arc<BlobStore> {
        let empty = || Arc::new(BlobStore::empty(self.dir.as_ref().map(|dir| dir.join(channel.as_str()))));
        Arc::clone(self.stores.lock().entry(channel.clone()).or_insert_with(empty))
    }

    /// Packs the changes, along with those of `blocks` that belong to them. A pack that is too large to push is kept
    /// here as a blob instead. That one leaves the blocks out, so that every server makes the same blob.
    ///
    /// `is_a_return` is true if the changes lead back to the content before.
    pub fn pack(
        &self,
        channel: &ChannelName,
        packing: &Packing,
        blocks: &[(BlockName, Bytes)],
        is_a_return: bool,
    ) -> io::Result<Changes> {
        match packing.pack(blocks, if is_a_return { MAX_PUSHED_RETURN_BYTES } else { MAX_PUSHED_BYTES }) {
            Some(pack) => Ok(Changes::Packed(pack)),
            None => self.of(channel).put(|out| packing.write_records(&[], out)).map(Changes::InBlob),
        }
    }

    /// Every channel's store.
    pub fn all(&self) -> Vec<(ChannelName, Arc<BlobStore>)> {
        self.stores.lock().clone().into_iter().collect()
    }

    fn collect(&self) {
        for (_, store) in self.all() {
            store.collect();
        }
        self.stores.lock().retain(|_, store| Arc::strong_count(store) > 1 || !store.remove_if_empty());
    }

    /// Collects once a second, for as long as the stores exist.
    pub async fn keep_collecting(stores: Weak<Self>) {
        while let Some(stores) = stores.upgrade() {
            if !stores.stores.lock().is_empty() {
                blocking(move || stores.collect()).await;
            }
            tokio::time::sleep(COLLECTION_PERIOD).await;
        }
    }
}
