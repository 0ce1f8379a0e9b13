//! Fetching a channel's blobs, beside the connection and across its breaks, and removing those that are no longer used.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use deltafan_blobs::{Ending, FetchError, FetchedBlobs};
use deltafan_core::ChannelName;
use deltafan_core::limits::MAX_UPDATE_BYTES;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::disk::{BlobStorage, LargeValues};
use crate::machine::Download;
use crate::transport::{Endpoint, ask_for_block};

/// Each blob that is being fetched takes a connection of its own.
const BLOBS_AT_ONCE: usize = 4;
/// Without this pause, a relay that lacks a blob would be sent a new subscription at once, again and again.
const PAUSE_WHEN_GONE: Duration = Duration::from_secs(1);
const PAUSE_BETWEEN_REMOVALS: Duration = Duration::from_secs(1);
/// With the pause above, the application has about an hour to let go of blobs that must not linger.
const REMOVALS_AFTER_FRESH_START: u32 = 3600;

/// Fetches the blobs of `download`. Each block comes from whichever relay is in use at the time.
pub(super) async fn fetch(
    storage: BlobStorage,
    channel: ChannelName,
    download: Download,
    latest_relay: watch::Receiver<Option<Endpoint>>,
) -> Result<FetchedBlobs, FetchError> {
    let Download { wants, pack } = download;
    let channel = &channel;
    let latest_relay = &latest_relay;
    let ask = |block, _size_bytes| async move {
        let Some(endpoint) = latest_relay.borrow().clone() else {
            return Ending::Lost("no relay".into()).into();
        };
        let reply = ask_for_block(&endpoint, channel, block, pack).await;
        if reply.ending == Ending::Gone {
            sleep(PAUSE_WHEN_GONE).await;
        }
        reply
    };
    if storage.large_values == LargeValues::OnDisk {
        return deltafan_blobs::fetch(&storage.store, wants, BLOBS_AT_ONCE, ask).await;
    }
    let total_bytes: u64 = wants.iter().map(|want| want.blob.bytes).sum();
    if total_bytes > MAX_UPDATE_BYTES as u64 {
        let cause = format!("this client keeps values in memory, up to {MAX_UPDATE_BYTES} bytes an update");
        return Err(io::Error::new(io::ErrorKind::OutOfMemory, cause).into());
    }
    let fetched_blobs = match deltafan_blobs::fetch(&storage.store, wants.clone(), BLOBS_AT_ONCE, ask).await {
        // The values end up in memory anyway, so a store in memory serves if the disk fails.
        Err(FetchError::Disk(_)) => deltafan_blobs::fetch(&Arc::default(), wants, BLOBS_AT_ONCE, ask).await?,
        result => result?,
    };
    let loading = spawn_blocking(|| fetched_blobs.load(|bytes| bytes));
    Ok(loading.await.map_err(io::Error::other)??)
}

/// Removes the blobs that nothing uses now. Call this only while no update waits for blobs.
pub(super) fn remove_unused(storage: &BlobStorage) {
    remove_repeatedly(storage, 1);
}

/// As [`remove_unused`], and then removes each other blob as soon as the application lets go of it. This follows a
/// snapshot or a deletion, since what came before may have been erased.
pub(super) fn remove_as_released(storage: &BlobStorage) {
    remove_repeatedly(storage, REMOVALS_AFTER_FRESH_START);
}

fn remove_repeatedly(storage: &BlobStorage, times: u32) {
    if storage.store.is_empty() {
        return;
    }
    storage.store.settle();
    let store = Arc::downgrade(&storage.store);
    tokio::spawn(async move {
        for _ in 0..times {
            let Some(store) = store.upgrade().filter(|store| !store.is_empty()) else { return };
            _ = spawn_blocking(move || store.collect()).await;
            sleep(PAUSE_BETWEEN_REMOVALS).await;
        }
    });
}
