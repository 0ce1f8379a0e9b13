//! Fetching the blobs of one channel's updates, beside the connection and across its breaks.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use deltafan_blobs::{BlobStore, Ending, FetchError, Haul, fetch};
use deltafan_core::limits::MAX_UPDATE_BYTES;
use deltafan_core::pack::Want;
use deltafan_core::protocol::Update;
use deltafan_core::{Manifest, Value};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::transport::{Endpoint, ask_for_block};

/// Each takes a connection of its own.
const BLOBS_AT_ONCE: usize = 4;
/// A relay that lacks a blob would otherwise be sent a new subscription at once, again and again.
const PAUSE_WHEN_GONE: Duration = Duration::from_secs(1);

/// Where a channel's blobs arrive.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fetcher {
    pub(crate) store: Arc<BlobStore>,
    /// If false they are read into memory, and the store only lets a download outlast a restart.
    pub(crate) leaves_on_disk: bool,
}

impl Fetcher {
    /// Fetches `wants` from whichever relay is in use at the time. `held` is the edge's own content.
    pub(super) fn fetch(
        &self,
        (update, wants): (&Update, &[Want]),
        held: Option<&Manifest>,
        relay: watch::Receiver<Option<Endpoint>>,
    ) -> impl Future<Output = Result<Haul, FetchError>> + Send + use<> {
        let (Self { store, leaves_on_disk }, channel, wants) =
            (self.clone(), update.channel.clone(), wants.to_vec());
        let versions = wants.iter().any(|want| want.is_pack).then_some((update.from, update.version));
        let replaced_bytes: u64 =
            wants.iter().filter_map(|want| want.base.as_ref()).map(|it| Value::len(&it.1)).sum();
        let memory_bytes = held.map_or(0, Manifest::total_bytes).saturating_sub(replaced_bytes)
            + wants.iter().map(|want| want.blob.bytes).sum::<u64>();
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
            if versions.is_none() && memory_bytes > MAX_UPDATE_BYTES as u64 {
                let cause =
                    format!("this client keeps values in memory, up to {MAX_UPDATE_BYTES} bytes a channel");
                return Err(io::Error::new(io::ErrorKind::OutOfMemory, cause).into());
            }
            let haul = match fetch(&store, wants.clone(), BLOBS_AT_ONCE, ask).await {
                Err(FetchError::Disk(_)) => fetch(&Arc::default(), wants, BLOBS_AT_ONCE, ask).await?,
                haul => haul?,
            };
            Ok(spawn_blocking(|| haul.load()).await.map_err(io::Error::other)??)
        }
    }

    /// Follows an update that is whole.
    pub(super) fn tidy(&self) {
        if !self.store.is_empty() {
            self.store.settle();
            let store = Arc::clone(&self.store);
            spawn_blocking(move || store.collect());
        }
    }
}
