//! Each update is encoded once per format, however many subscribers ask and on whichever thread.
//!
//! A long update is encoded a stretch at a time, as its readers get there, and within the relay's budget.

use std::{collections::HashMap, sync::Arc, time::Instant};

use bytes::Bytes;
use deltafan_blobs::{BlobStores, Budget, MAX_PUSHED_BYTES, Reservation};
use deltafan_core::{ChannelName, Position, Signature, Version, protocol::STRETCH_BYTES};
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, SetOnce},
};

use super::{Encoded, Format, Rest, Start};
use crate::fanout::Difference;

/// A larger update is encoded on another thread, so that it delays no other channel.
const MAX_INLINE_BYTES: u64 = 32 << 10;
/// While slow readers hold the budget, stretches are this small, and outside it. So nobody waits for those readers, and
/// each further one takes less than its socket does.
const SMALL_STRETCH_BYTES: usize = 32 << 10;
/// As JSON, at most.
const STRETCH_ROOM_BYTES: usize = 3 * STRETCH_BYTES;
const MAX_BACKGROUND_ENCODERS: usize = 4;
/// What may be kept though nobody is being sent it.
const MAX_IDLE_ENTRIES: usize = 1024;
const MAX_IDLE_BYTES: usize = 32 << 20;
/// The packs of idle updates may take this much of the disk.
const MAX_IDLE_PACK_BYTES: u64 = 1 << 30;

/// The bytes of an update, or of one stretch of it. They may still be in the making.
#[derive(Debug, Default)]
pub(crate) struct Encoding(SetOnce<(Option<Encoded>, Option<Reservation>)>);

impl Encoding {
    /// `Some(None)` if a value could not be read.
    pub(crate) fn get(&self) -> Option<Option<&Encoded>> {
        self.0.get().map(|(encoded, _)| encoded.as_ref())
    }

    pub(crate) async fn finished(&self) -> Option<&Encoded> {
        self.0.wait().await.0.as_ref()
    }

    /// Its first part, which counts as being sent for as long as it exists.
    pub(crate) fn into_body(self: Arc<Self>) -> Bytes {
        struct Body(Arc<Encoding>);

        impl AsRef<[u8]> for Body {
            fn as_ref(&self) -> &[u8] {
                self.0.get().flatten().and_then(|encoded| encoded.parts.first()).map_or(&[], |part| part)
            }
        }

        Bytes::from_owner(Body(self))
    }

    /// `None` while somebody is being sent it, since dropping it would then free nothing.
    fn if_idle(self: &Arc<Self>) -> Option<Option<&Encoded>> {
        self.get().filter(|_| Arc::strong_count(self) == 1)
    }
}

/// The signature stands for the channel, the position reached and the key.
type Key = (Option<Position>, Signature, Format, Start);

struct Entry {
    encoding: Arc<Encoding>,
    channel: ChannelName,
    version: Version,
    used_at: Instant,
}

#[derive(Default)]
struct Entries {
    by_key: HashMap<Key, Entry>,
    added_since_trim: usize,
}

pub(crate) struct Encodings {
    entries: Mutex<Entries>,
    stores: Arc<BlobStores>,
    budget: Budget,
    runtime: Handle,
    background: Arc<Semaphore>,
    updates_encoded: IntCounter,
    snapshots_encoded: IntCounter,
}

impl Encodings {
    pub(crate) fn new(
        (stores, budget): (Arc<BlobStores>, Budget),
        updates_encoded: IntCounter,
        snapshots_encoded: IntCounter,
    ) -> Self {
        Self {
            entries: Mutex::default(),
            stores,
            budget,
            runtime: Handle::current(),
            background: Arc::new(Semaphore::new(MAX_BACKGROUND_ENCODERS)),
            updates_encoded,
            snapshots_encoded,
        }
    }

    /// The shared encoding of an update's start, begun now if nobody has asked for it yet.
    pub(crate) fn of(&self, difference: &Difference, format: Format, now: Instant) -> Arc<Encoding> {
        self.stretch(difference, format, Start::default(), now)
    }

    /// The same for the next stretch of a long update.
    pub(crate) fn of_rest(&self, Rest(difference, format, start): &Rest, now: Instant) -> Arc<Encoding> {
        self.stretch(difference, *format, *start, now)
    }

    /// Drops what is past the limits, and the idle updates to versions that `is_served` denies.
    pub(crate) fn tidy(&self, is_served: impl Fn(&ChannelName, Version) -> bool) {
        let mut entries = self.entries.lock();
        entries.by_key.retain(|_, entry| {
            entry.encoding.if_idle().is_none_or(|it| it.is_some() && is_served(&entry.channel, entry.version))
        });
        entries.trim();
    }

    fn stretch(&self, difference: &Difference, format: Format, start: Start, now: Instant) -> Arc<Encoding> {
        let key =
            (difference.from.as_ref().map(|from| from.position()), difference.identity(), format, start);
        let mut entries = self.entries.lock();
        if let Some(entry) = entries.by_key.get_mut(&key) {
            entry.used_at = now;
            return Arc::clone(&entry.encoding);
        }
        let encoding = Arc::new(Encoding::default());
        let (channel, version) = (difference.to.channel.clone(), difference.to.version());
        entries.by_key.insert(key, Entry { encoding: Arc::clone(&encoding), channel, version, used_at: now });
        let size = difference.most_bytes();
        let most_bytes = if format.is_packed() { size.memory_bytes as u64 } else { size.total_bytes };
        entries.added_since_trim += if most_bytes > MAX_INLINE_BYTES { MAX_IDLE_ENTRIES / 8 } else { 1 };
        if entries.added_since_trim >= MAX_IDLE_ENTRIES {
            entries.trim();
        }
        drop(entries);
        self.encode(difference.clone(), (format, start), most_bytes, Arc::clone(&encoding));
        encoding
    }

    fn encode(
        &self,
        difference: Difference,
        (format, start): (Format, Start),
        most_bytes: u64,
        to: Arc<Encoding>,
    ) {
        if start == Start::default() {
            self.updates_encoded.inc();
            self.snapshots_encoded.inc_by(difference.from.is_none().into());
        }
        let (stores, budget) = (Arc::clone(&self.stores), self.budget.clone());
        let work = move || {
            let is_long = !format.is_packed() && most_bytes > MAX_PUSHED_BYTES as u64;
            let room = is_long.then(|| budget.try_reserve(STRETCH_ROOM_BYTES)).flatten();
            let stretch_bytes = if is_long && room.is_none() { SMALL_STRETCH_BYTES } else { STRETCH_BYTES };
            let encoded = format.encode(&difference, start, stretch_bytes, &stores);
            let channel = &difference.to.channel;
            let encoded = encoded
                .inspect_err(|cause| tracing::error!(%channel, %cause, "cannot read a large value"))
                .ok();
            let size_bytes = encoded.as_ref().map_or(0, Encoded::size_bytes);
            _ = to.0.set((encoded, room.map(|room| room.shrink_to(size_bytes))));
        };
        if most_bytes <= MAX_INLINE_BYTES {
            return work();
        }
        let background = Arc::clone(&self.background);
        self.runtime.spawn(async move {
            let _turn = background.acquire().await;
            tokio::task::spawn_blocking(work).await
        });
    }
}

impl Entries {
    /// Keeps the most recently used of the idle entries.
    fn trim(&mut self) {
        self.added_since_trim = 0;
        let idle = self.by_key.iter().filter_map(|(key, entry)| {
            let encoded = entry.encoding.if_idle()??;
            Some((
                entry.used_at,
                encoded.size_bytes(),
                encoded.pack.as_ref().map_or(0, |pack| pack.len()),
                *key,
            ))
        });
        let mut idle: Vec<_> = idle.collect();
        idle.sort_unstable_by_key(|(used_at, ..)| std::cmp::Reverse(*used_at));
        let (mut total_bytes, mut total_pack_bytes) = (0, 0);
        for (rank, (_, size_bytes, pack_bytes, key)) in idle.into_iter().enumerate() {
            (total_bytes, total_pack_bytes) = (total_bytes + size_bytes, total_pack_bytes + pack_bytes);
            if rank >= MAX_IDLE_ENTRIES
                || total_bytes > MAX_IDLE_BYTES
                || total_pack_bytes > MAX_IDLE_PACK_BYTES
            {
                self.by_key.remove(&key);
            }
        }
    }
}
