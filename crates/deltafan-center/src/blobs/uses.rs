//! Who needs a channel's blobs and chunks, besides its versions: uploads, and publishes that are under way.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use deltafan_core::{Blob, ValueHash};
use parking_lot::Mutex;

use crate::permits::Permit;

/// How long blobs wait for the publish that names them, after the channel's last upload.
const QUIET_LIFE: Duration = Duration::from_secs(60 * 60);
/// And after their own, on a channel whose uploads never stop.
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 60 * 60);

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
    /// How many holds each hash has, and whether those are only for reading.
    held: HashMap<(ValueHash, bool), usize>,
    unpublished: HashMap<ValueHash, Unpublished>,
    unpublished_bytes: u64,
    last_upload: Option<Instant>,
    /// During a collection: all that has been in use at any time since it began.
    spared: Option<HashSet<ValueHash>>,
}

struct Unpublished {
    bytes: u64,
    since: Instant,
    _quota: Option<Permit>,
}

impl State {
    fn keep_unpublished(&mut self, mut stays: impl FnMut(&Unpublished) -> bool) {
        self.unpublished.retain(|_, blob| stays(blob));
        self.unpublished_bytes = self.unpublished.values().map(|blob| blob.bytes).sum();
    }

    fn forget_unpublished(&mut self, hash: &ValueHash) {
        self.unpublished_bytes -= self.unpublished.remove(hash).map_or(0, |blob| blob.bytes);
    }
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

    /// Blobs that wait for a publish are spared, unless they have waited too long. If the channel `is_deleted`, neither
    /// those are, nor those that are being read.
    pub(super) fn begin_collection(&self, is_deleted: bool) {
        let state = &mut *self.state.lock();
        let is_awaited = !is_deleted && state.last_upload.is_some_and(|at| at.elapsed() < QUIET_LIFE);
        state.keep_unpublished(|blob| is_awaited && blob.since.elapsed() < LONGEST_LIFE);
        let held = state.held.keys().filter(|(_, is_read)| !(is_deleted && *is_read)).map(|(hash, _)| hash);
        state.spared = Some(held.chain(state.unpublished.keys()).copied().collect());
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
    is_for_reading: bool,
    hashes: Vec<ValueHash>,
    has_strays: bool,
}

impl Hold {
    pub(super) fn new(uses: Arc<Uses>) -> Self {
        Self { uses, is_for_reading: false, hashes: Vec::new(), has_strays: false }
    }

    /// Holds a blob for a reader, who does not keep it from being erased with its channel.
    pub(crate) async fn for_reading(mut self, blob: ValueHash) -> Self {
        self.is_for_reading = true;
        self.add([blob]).await;
        self
    }

    /// Whatever the store has of these on return, it keeps.
    pub(crate) async fn add(&mut self, hashes: impl IntoIterator<Item = ValueHash>) {
        {
            let state = &mut *self.uses.state.lock();
            for hash in hashes {
                *state.held.entry((hash, self.is_for_reading)).or_default() += 1;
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
        let mut hold = Self::new(Arc::clone(&self.uses));
        hold.hashes.extend(self.hashes.extract_if(.., |hash| *hash == blob));
        hold
    }

    /// Keeps a held blob after this hold has ended, until it is published. If the channel's then pass `max_bytes`, the
    /// oldest stop waiting, since they are likeliest to have been abandoned.
    pub(crate) fn await_publish(&self, Blob { sha256, bytes }: Blob, max_bytes: u64, quota: Option<Permit>) {
        let (state, now) = (&mut *self.uses.state.lock(), Instant::now());
        state.forget_unpublished(&sha256);
        while state.unpublished_bytes + bytes > max_bytes
            && let Some(oldest) =
                state.unpublished.iter().min_by_key(|(_, blob)| blob.since).map(|(hash, _)| *hash)
        {
            state.forget_unpublished(&oldest);
        }
        state.unpublished.insert(sha256, Unpublished { bytes, since: now, _quota: quota });
        (state.unpublished_bytes, state.last_upload) = (state.unpublished_bytes + bytes, Some(now));
    }

    /// The held blobs have been published, so their versions now decide how long they stay.
    pub(crate) fn note_published(&self) {
        let state = &mut *self.uses.state.lock();
        self.hashes.iter().for_each(|hash| state.forget_unpublished(hash));
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = self.uses.state.lock();
        for hash in self.hashes.drain(..) {
            if let Entry::Occupied(mut holds) = state.held.entry((hash, self.is_for_reading)) {
                if *holds.get() > 1 { *holds.get_mut() -= 1 } else { _ = holds.remove() }
            }
        }
        state.held.shrink_to(1024);
        if self.has_strays { self.uses.mark_strays() } else { self.uses.mark_changed() }
    }
}
