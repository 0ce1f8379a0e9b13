//! Each update is encoded once per format, however many subscribers ask and on whichever thread.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use deltafan_core::{ChannelName, Position, Signature, Version};
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::{
    runtime::Handle,
    sync::{Semaphore, SetOnce},
};

use super::Format;
use crate::{fanout::Difference, reclaim};

/// A larger update is encoded on another thread, so that it delays no other channel.
const MAX_INLINE_BYTES: usize = 32 << 10;
const MAX_BACKGROUND_ENCODERS: usize = 4;
/// What may be kept though nobody is being sent it.
const MAX_IDLE_ENTRIES: usize = 1024;
const MAX_IDLE_BYTES: usize = 256 << 20;
/// Even the largest is kept this long, so that a storm of reconnects builds it once.
const SHORTEST_IDLE: Duration = Duration::from_secs(10);

/// An update's bytes, which may still be in the making.
#[derive(Debug, Default)]
pub(crate) struct Encoding(SetOnce<Box<[Bytes]>>);

impl Encoding {
    pub(crate) fn parts(&self) -> Option<&[Bytes]> {
        self.0.get().map(|parts| &**parts)
    }

    pub(crate) async fn finished(&self) -> &[Bytes] {
        self.0.wait().await
    }

    /// `None` while somebody is being sent it, since dropping it would then free nothing.
    fn idle_bytes(self: &Arc<Self>) -> Option<usize> {
        let parts = self
            .parts()
            .filter(|parts| Arc::strong_count(self) == 1 && parts.iter().all(Bytes::is_unique))?;
        Some(parts.iter().map(Bytes::len).sum())
    }
}

impl Drop for Encoding {
    fn drop(&mut self) {
        if self
            .parts()
            .is_some_and(|parts| parts.iter().map(Bytes::len).sum::<usize>() >= reclaim::LARGE_BYTES)
        {
            reclaim::drop_elsewhere(std::mem::take(&mut self.0));
        }
    }
}

/// The signature stands for the channel, the position reached and the key.
type Key = (Option<Position>, Signature, Format);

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
    runtime: Handle,
    background: Arc<Semaphore>,
    updates_encoded: IntCounter,
    snapshots_encoded: IntCounter,
}

impl Encodings {
    pub(crate) fn new(updates_encoded: IntCounter, snapshots_encoded: IntCounter) -> Self {
        Self {
            entries: Mutex::default(),
            runtime: Handle::current(),
            background: Arc::new(Semaphore::new(MAX_BACKGROUND_ENCODERS)),
            updates_encoded,
            snapshots_encoded,
        }
    }

    /// The shared encoding, begun now if nobody has asked for it yet.
    pub(crate) fn of(&self, difference: &Difference, format: Format, now: Instant) -> Arc<Encoding> {
        let key = (difference.from.as_ref().map(|from| from.position()), difference.identity(), format);
        let mut entries = self.entries.lock();
        if let Some(entry) = entries.by_key.get_mut(&key) {
            entry.used_at = now;
            return Arc::clone(&entry.encoding);
        }
        let encoding = Arc::new(Encoding::default());
        let (channel, version) = (difference.to.channel.clone(), difference.to.version());
        entries.by_key.insert(key, Entry { encoding: Arc::clone(&encoding), channel, version, used_at: now });
        entries.added_since_trim += 1;
        if entries.added_since_trim >= MAX_IDLE_ENTRIES {
            entries.trim(now);
        }
        drop(entries);
        self.encode(difference.clone(), format, Arc::clone(&encoding));
        encoding
    }

    /// Drops what is past the limits, and the idle updates to versions that `is_served` denies.
    pub(crate) fn tidy(&self, now: Instant, is_served: impl Fn(&ChannelName, Version) -> bool) {
        let mut entries = self.entries.lock();
        entries.by_key.retain(|_, entry| {
            entry.encoding.idle_bytes().is_none() || is_served(&entry.channel, entry.version)
        });
        entries.trim(now);
    }

    fn encode(&self, difference: Difference, format: Format, encoding: Arc<Encoding>) {
        self.updates_encoded.inc();
        self.snapshots_encoded.inc_by(difference.from.is_none().into());
        let inline = difference.most_bytes() <= MAX_INLINE_BYTES;
        let work = move || drop(encoding.0.set(format.encode(&difference)));
        if inline {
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
    fn trim(&mut self, now: Instant) {
        self.added_since_trim = 0;
        let idle = self
            .by_key
            .iter()
            .filter_map(|(key, entry)| Some((entry.used_at, entry.encoding.idle_bytes()?, *key)));
        let mut idle: Vec<_> = idle.collect();
        idle.sort_unstable_by_key(|(used_at, ..)| std::cmp::Reverse(*used_at));
        let mut total_bytes = 0;
        for (rank, (used_at, size_bytes, key)) in idle.into_iter().enumerate() {
            let spared = total_bytes <= MAX_IDLE_BYTES && now < used_at + SHORTEST_IDLE;
            if rank >= MAX_IDLE_ENTRIES || (total_bytes + size_bytes > MAX_IDLE_BYTES && !spared) {
                self.by_key.remove(&key);
            } else {
                total_bytes += size_bytes;
            }
        }
    }
}
