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

use super::{
    encoded::{Encoded, Rest, Start},
    format::Format,
};
use crate::fanout::Difference;

/// A larger update is encoded on another thread, so that it delays no other channel.
const MAX_INLINE_BYTES: u64 = 32 << 10;
/// While slow readers hold the whole budget, stretches are this small and are not counted against it. So
/// nobody waits for those readers, and each further reader takes less memory than its socket does.
const SMALL_STRETCH_BYTES: usize = 32 << 10;
/// The most that one stretch can take as JSON.
const STRETCH_ROOM_BYTES: usize = 3 * STRETCH_BYTES;
const MAX_BACKGROUND_ENCODERS: usize = 4;
/// An entry is *idle* while nobody is being sent it. These bound the idle entries that are kept.
const MAX_IDLE_ENTRIES: usize = 1024;
const MAX_IDLE_BYTES: usize = 32 << 20;
/// The packs of idle updates may take this much of the disk.
const MAX_IDLE_PACK_BYTES: u64 = 1 << 30;

/// The cache is trimmed after this many large updates, or after [`MAX_IDLE_ENTRIES`] small ones.
const LARGE_UPDATES_PER_TRIM: usize = 8;

/// The bytes of an update, or of one stretch of it. Another thread may still be making them.
#[derive(Debug, Default)]
pub(crate) struct Encoding(SetOnce<Finished>);

#[derive(Debug)]
struct Finished {
    /// This is `None` if a large value could not be read.
    encoded: Option<Encoded>,
    /// The share of the relay's budget that the bytes take, which is given back when they are dropped.
    _room: Option<Reservation>,
}

/// How far an [`Encoding`] has got.
pub(crate) enum Progress<'a> {
    Pending,
    Ready(&'a Encoded),
    /// A large value could not be read.
    Failed,
}

impl Encoding {
    pub(crate) fn progress(&self) -> Progress<'_> {
        match self.0.get() {
            None => Progress::Pending,
            Some(Finished { encoded: Some(encoded), .. }) => Progress::Ready(encoded),
            Some(Finished { encoded: None, .. }) => Progress::Failed,
        }
    }

    pub(crate) fn ready(&self) -> Option<&Encoded> {
        self.0.get()?.encoded.as_ref()
    }

    /// Whether the encoding is ready or has failed.
    pub(crate) fn is_finished(&self) -> bool {
        self.0.get().is_some()
    }

    /// Waits for the bytes. Returns `None` if a large value could not be read.
    pub(crate) async fn finished(&self) -> Option<&Encoded> {
        self.0.wait().await.encoded.as_ref()
    }

    /// The one part of a response's body. The encoding is not idle for as long as these bytes exist.
    pub(crate) fn into_body(self: Arc<Self>) -> Bytes {
        struct Body(Arc<Encoding>);

        impl AsRef<[u8]> for Body {
            fn as_ref(&self) -> &[u8] {
                self.0.ready().and_then(|encoded| encoded.parts.first()).map_or(&[], |part| part)
            }
        }

        Bytes::from_owner(Body(self))
    }

    /// Whether only the cache holds the encoding. Dropping any other would free nothing.
    fn is_idle(self: &Arc<Self>) -> bool {
        self.is_finished() && Arc::strong_count(self) == 1
    }
}

/// All that the bytes of a stretch depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    from: Option<Position>,
    /// The signature stands for the channel, the position reached and the signing key.
    sig: Signature,
    format: Format,
    start: Start,
}

struct Entry {
    encoding: Arc<Encoding>,
    channel: ChannelName,
    version: Version,
    used_at: Instant,
}

#[derive(Default)]
struct Entries {
    by_key: HashMap<Key, Entry>,
    /// How much was added since the last trim, counted in small updates.
    added_since_trim: usize,
}

/// The relay's cache of encodings, which all workers and requests share.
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
        stores: Arc<BlobStores>,
        budget: Budget,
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

    /// The shared encoding of the next stretch of a long update.
    pub(crate) fn of_rest(&self, rest: &Rest, now: Instant) -> Arc<Encoding> {
        self.stretch(&rest.difference, rest.format, rest.start, now)
    }

    /// Drops the idle entries that have failed, that lead to a version which is no longer served, or that are
    /// past the limits.
    pub(crate) fn tidy(&self, is_served: impl Fn(&ChannelName, Version) -> bool) {
        let mut entries = self.entries.lock();
        entries.by_key.retain(|_, entry| {
            let encoding = &entry.encoding;
            !encoding.is_idle() || (encoding.ready().is_some() && is_served(&entry.channel, entry.version))
        });
        entries.trim();
    }

    fn stretch(&self, difference: &Difference, format: Format, start: Start, now: Instant) -> Arc<Encoding> {
        let from = difference.from.as_ref().map(|from| from.position());
        let key = Key { from, sig: difference.identity(), format, start };
        let mut entries = self.entries.lock();
        if let Some(entry) = entries.by_key.get_mut(&key) {
            entry.used_at = now;
            return Arc::clone(&entry.encoding);
        }
        let encoding = Arc::new(Encoding::default());
        let entry = Entry {
            encoding: Arc::clone(&encoding),
            channel: difference.to.channel.clone(),
            version: difference.to.version(),
            used_at: now,
        };
        entries.by_key.insert(key, entry);
        let size = difference.most_bytes();
        let most_bytes = if format.is_packed() { size.memory_bytes as u64 } else { size.total_bytes };
        let is_large = most_bytes > MAX_INLINE_BYTES;
        entries.added_since_trim += if is_large { MAX_IDLE_ENTRIES / LARGE_UPDATES_PER_TRIM } else { 1 };
        if entries.added_since_trim >= MAX_IDLE_ENTRIES {
            entries.trim();
        }
        drop(entries);
        self.encode(difference.clone(), format, start, most_bytes, Arc::clone(&encoding));
        encoding
    }

    /// Fills `encoding`: at once if the update is small, and otherwise on another thread.
    fn encode(
        &self,
        difference: Difference,
        format: Format,
        start: Start,
        most_bytes: u64,
        encoding: Arc<Encoding>,
    ) {
        if start == Start::default() {
            self.updates_encoded.inc();
            self.snapshots_encoded.inc_by(difference.from.is_none().into());
        }
        let stores = Arc::clone(&self.stores);
        let budget = self.budget.clone();
        let work = move || {
            let is_long = !format.is_packed() && most_bytes > MAX_PUSHED_BYTES as u64;
            let room = if is_long { budget.try_reserve(STRETCH_ROOM_BYTES) } else { None };
            let stretch_bytes = if is_long && room.is_none() { SMALL_STRETCH_BYTES } else { STRETCH_BYTES };
            let encoded = Encoded::new(&difference, format, start, stretch_bytes, &stores);
            let channel = &difference.to.channel;
            let encoded = encoded
                .inspect_err(|cause| tracing::error!(%channel, %cause, "cannot read a large value"))
                .ok();
            let size_bytes = encoded.as_ref().map_or(0, Encoded::size_bytes);
            let _ = encoding.0.set(Finished { encoded, _room: room.map(|room| room.shrink_to(size_bytes)) });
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
        struct Idle {
            key: Key,
            used_at: Instant,
            size_bytes: usize,
            pack_bytes: u64,
        }

        self.added_since_trim = 0;
        let mut idle = Vec::new();
        for (key, entry) in &self.by_key {
            if entry.encoding.is_idle()
                && let Some(encoded) = entry.encoding.ready()
            {
                let pack_bytes = encoded.pack.as_ref().map_or(0, |pack| pack.len());
                idle.push(Idle {
                    key: *key,
                    used_at: entry.used_at,
                    size_bytes: encoded.size_bytes(),
                    pack_bytes,
                });
            }
        }
        idle.sort_unstable_by_key(|entry| std::cmp::Reverse(entry.used_at));
        let mut total_bytes = 0;
        let mut total_pack_bytes = 0;
        for (rank, entry) in idle.iter().enumerate() {
            total_bytes += entry.size_bytes;
            total_pack_bytes += entry.pack_bytes;
            if rank >= MAX_IDLE_ENTRIES
                || total_bytes > MAX_IDLE_BYTES
                || total_pack_bytes > MAX_IDLE_PACK_BYTES
            {
                self.by_key.remove(&entry.key);
            }
        }
    }
}
