//! Fetching the blobs of one channel's updates, beside the connection and across its breaks.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use deltafan_blobs::{BlobStore, Ending, FetchError, Haul, fetch};
use deltafan_core::limits::MAX_UPDATE_BYTES;
use deltafan_core::pack::Want;
use deltafan_core::protocol::Update;
use deltafan_core::{ChannelName, Version};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::transport::{Endpoint, ask_for_block};

/// Each takes a connection of its own.
const BLOBS_AT_ONCE: usize = 4;
/// A relay that lacks a blob would otherwise be sent a new subscription at once, again and again.
const PAUSE_WHEN_GONE: Duration = Duration::from_secs(1);
const ROUNDS_AFTER_FRESH_START: u32 = 3600;

/// Where a channel's blobs arrive.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fetcher {
    pub(crate) store: Arc<BlobStore>,
    /// If false they are read into memory, and the store only lets a download outlast a restart.
    pub(crate) leaves_on_disk: bool,
}

impl Fetcher {
    /// Fetches what an update wants, from whichever relay is in use at the time.
    pub(super) fn fetch(
        &self,
        channel: ChannelName,
        (update, wants): (&Update, &[Want]),
        relay: watch::Receiver<Option<Endpoint>>,
    ) -> impl Future<Output = Result<Haul, FetchError>> + Send + use<> {
        let versions = wants.iter().any(|want| want.is_pack).then_some((update.from, update.version));
        self.fetch_blobs(channel, (wants.to_vec(), versions), relay)
    }

    /// A pack needs its update's `versions`.
    pub(super) fn fetch_blobs(
        &self,
        channel: ChannelName,
        (wants, versions): (Vec<Want>, Option<(Version, Version)>),
        relay: watch::Receiver<Option<Endpoint>>,
    ) -> impl Future<Output = Result<Haul, FetchError>> + Send + use<> {
        let Self { store, leaves_on_disk } = self.clone();
        async move {
            let (channel, relay) = (&channel, &relay);
            let ask = |name, _| async move {
                let Some(endpoint) = relay.borrow().clone() else {
                    return Ending::Lost("no relay".into()).into();
                };
                let reply = ask_for_block(&endpoint, channel, name, versions).await;
                if reply.ending == Ending::Gone {
                    tokio::time::sleep(PAUSE_WHEN_GONE).await;
                }
                reply
            };
            if leaves_on_disk {
                return fetch(&store, wants, BLOBS_AT_ONCE, ask).await;
            }
            if wants.iter().map(|want| want.blob.bytes).sum::<u64>() > MAX_UPDATE_BYTES as u64 {
                let cause =
                    format!("this client keeps values in memory, up to {MAX_UPDATE_BYTES} bytes an update");
                return Err(io::Error::new(io::ErrorKind::OutOfMemory, cause).into());
            }
            let haul = match fetch(&store, wants.clone(), BLOBS_AT_ONCE, ask).await {
                Err(FetchError::Disk(_)) => fetch(&Arc::default(), wants, BLOBS_AT_ONCE, ask).await?,
                haul => haul?,
            };
            Ok(spawn_blocking(|| haul.load(|bytes| bytes)).await.map_err(io::Error::other)??)
        }
    }

    /// Follows an update that is whole. If it `starts_afresh`, earlier blobs go as soon as the application lets go of them.
    pub(super) fn tidy(&self, starts_afresh: bool) {
        if self.store.is_empty() {
            return;
        }
        self.store.settle();
        let store = Arc::downgrade(&self.store);
        tokio::spawn(async move {
            for _ in 0..if starts_afresh { ROUNDS_AFTER_FRESH_START } else { 1 } {
                let Some(store) = store.upgrade().filter(|store| !store.is_empty()) else { return };
                _ = spawn_blocking(move || store.collect()).await;
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
    }
}
