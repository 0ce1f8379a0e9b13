//! Who needs a channel's blobs and chunks, besides its versions: uploads, and publishes that are under way.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::{Blob, ValueHash};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// How long a blob waits for the publish that names it. Any upload to the channel starts the time again.
const UNPUBLISHED_LIFE: Duration = Duration::from_secs(60 * 60);

#[derive(Default)]
pub(super) struct Uses {
    state: Mutex<State>,
    /// Locked for the whole of a collection.
    pub(super) collecting: tokio::sync::Mutex<()>,
    /// Locked while rows are being removed.
    pub(super) removing: tokio::sync::Mutex<()>,
    is_changed: AtomicBool,
    /// Some chunks may belong to no blob.
    has_strays: AtomicBool,
}

#[derive(Default)]
struct State {
    /// How many holds each hash has.
    held: HashMap<ValueHash, usize>,
    unpublished: HashMap<ValueHash, (u64, OwnedSemaphorePermit)>,
    unpublished_bytes: u64,
    last_upload: Option<Instant>,
    /// During a collection: all that has been in use at any time since it began.
    spared: Option<HashSet<ValueHash>>,
}

impl Uses {
    pub(super) fn mark_changed(&self) {
        self.is_changed.store(true, Ordering::Relaxed);
    }

    pub(super) fn take_changed(&self) -> bool {
        self.is_changed.swap(false, Ordering::Relaxed)
    }

    pub(super) fn mark_strays(&self) {
        self.has_strays.store(true, Ordering::Relaxed);
        self.mark_changed();
    }

    pub(super) fn take_strays(&self) -> bool {
        self.has_strays.swap(false, Ordering::Relaxed)
    }

    pub(super) fn is_settled(&self) -> bool {
        !self.is_changed.load(Ordering::Relaxed) && self.state.lock().unpublished.is_empty()
    }

    /// Blobs that wait for a publish are spared, unless they have waited too long or the channel `is_deleted`.
    pub(super) fn begin_collection(&self, is_deleted: bool) {
        let state = &mut *self.state.lock();
        if is_deleted || state.last_upload.is_some_and(|at| at.elapsed() > UNPUBLISHED_LIFE) {
            (state.unpublished, state.unpublished_bytes) = Default::default();
        }
        state.spared = Some(state.held.keys().chain(state.unpublished.keys()).copied().collect());
    }

    pub(super) fn is_spared(&self, hash: &ValueHash) -> bool {
        self.state.lock().spared.as_ref().is_none_or(|spared| spared.contains(hash))
    }

    pub(super) fn end_collection(&self) {
        self.state.lock().spared = None;
    }
}

/// Keeps some of a channel's blobs and chunks from being collected.
pub(crate) struct Hold {
    uses: Arc<Uses>,
    unpublished: Arc<Semaphore>,
    hashes: Vec<ValueHash>,
    has_strays: bool,
}

impl Hold {
    pub(super) fn new(uses: Arc<Uses>, unpublished: Arc<Semaphore>) -> Self {
        Self { uses, unpublished, hashes: Vec::new(), has_strays: false }
    }

    /// Whatever the store has of these on return, it keeps.
    pub(crate) async fn add(&mut self, hashes: impl IntoIterator<Item = ValueHash>) {
        {
            let state = &mut *self.uses.state.lock();
            for hash in hashes {
                *state.held.entry(hash).or_default() += 1;
                state.spared.iter_mut().for_each(|spared| _ = spared.insert(hash));
                self.hashes.push(hash);
            }
        }
        drop(self.uses.removing.lock().await);
    }

    /// As [`Hold::add`], for chunks that no blob lists yet.
    pub(super) async fn add_chunks(&mut self, hashes: impl IntoIterator<Item = ValueHash>) {
        self.has_strays = true;
        self.uses.state.lock().last_upload = Some(Instant::now());
        self.add(hashes).await;
    }

    /// Lets go of the chunks, which the held `blob` now lists.
    pub(super) fn for_only(mut self, blob: ValueHash) -> Self {
        self.has_strays = false;
        let mut hold = Self::new(Arc::clone(&self.uses), Arc::clone(&self.unpublished));
        hold.hashes.extend(self.hashes.extract_if(.., |hash| *hash == blob));
        hold
    }

    /// Keeps a held blob after this hold has ended, until it is published.
    pub(crate) fn await_publish(&self, blob: Blob, max_bytes: u64) -> Result<(), Refusal> {
        let state = &mut *self.uses.state.lock();
        state.last_upload = Some(Instant::now());
        let Entry::Vacant(place) = state.unpublished.entry(blob.sha256) else { return Ok(()) };
        let permit = Arc::clone(&self.unpublished).try_acquire_owned().ok();
        let permit = permit.filter(|_| state.unpublished_bytes + blob.bytes <= max_bytes).ok_or_else(|| {
            let message = format!(
                "too many blobs wait for a publish; a channel's may have {} (the center's --max-channel-size), \
                 and are dropped an hour after its last upload",
                ByteSize(max_bytes)
            );
            Refusal::new(ErrorCode::LimitReached, message)
        })?;
        place.insert((blob.bytes, permit));
        state.unpublished_bytes += blob.bytes;
        Ok(())
    }

    /// The held blobs have been published, so their versions now decide how long they stay.
    pub(crate) fn note_published(&self) {
        let state = &mut *self.uses.state.lock();
        for hash in &self.hashes {
            state.unpublished_bytes -= state.unpublished.remove(hash).map_or(0, |(bytes, _)| bytes);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = self.uses.state.lock();
        for hash in self.hashes.drain(..) {
            if let Entry::Occupied(mut holds) = state.held.entry(hash) {
                if *holds.get() > 1 { *holds.get_mut() -= 1 } else { _ = holds.remove() }
            }
        }
        state.held.shrink_to(1024);
        if self.has_strays { self.uses.mark_strays() } else { self.uses.mark_changed() }
    }
}
