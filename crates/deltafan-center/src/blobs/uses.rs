//! Who needs a channel's blobs and chunks, besides its versions: uploads, and publishes that are under way.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use deltafan_core::{Blob, ValueHash};
use parking_lot::Mutex;

use crate::permits::Permit;

/// Uploaded blobs wait for the publish that names them until the channel has had no upload for this long.
const QUIET_LIFE: Duration = Duration::from_secs(60 * 60);
/// No blob waits longer than this, even on a channel whose uploads never stop.
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 60 * 60);
/// The map of holds keeps room for this many, and gives back what a large upload has added to that.
const HELD_CAPACITY: usize = 1024;

/// How much a collection removes of what no version needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Collection {
    /// It spares all that is held, and the uploads that still wait for a publish.
    Routine,
    /// The channel was deleted or its history was erased. Only what a writer holds is spared.
    Erasing,
}

/// Why something is held.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Purpose {
    Reading,
    Writing,
}

#[derive(PartialEq, Eq, Hash)]
struct Held {
    hash: ValueHash,
    purpose: Purpose,
}

/// What the collector must know of one channel.
#[derive(Default)]
pub(super) struct Uses {
    state: Mutex<State>,
    /// The collector holds this lock for the whole of a collection.
    pub(super) collecting: tokio::sync::Mutex<()>,
    /// The collector holds this lock from deciding to remove some rows until they are gone.
    pub(super) removing: tokio::sync::Mutex<()>,
    /// Whether something may have become unused since the last collection.
    is_changed: AtomicBool,
    /// Whether there may be *strays*: chunks that no blob lists, which an unfinished upload leaves.
    has_strays: AtomicBool,
}

#[derive(Default)]
struct State {
    /// How many holds there are on each blob or chunk.
    held: HashMap<Held, usize>,
    /// The blobs that were uploaded, and wait for a publish to name them.
    unpublished: HashMap<ValueHash, Unpublished>,
    unpublished_bytes: u64,
    last_upload: Option<Instant>,
    /// While a collection is under way, this has all that has been in use at any time since it began.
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

    fn oldest_unpublished(&self) -> Option<ValueHash> {
        self.unpublished.iter().min_by_key(|(_, blob)| blob.since).map(|(hash, _)| *hash)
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

    /// Whether a further collection would have nothing to do.
    pub(super) fn is_settled(&self) -> bool {
        !self.is_changed.load(Ordering::Relaxed) && self.state.lock().unpublished.is_empty()
    }

    /// Notes what the collection must spare, and gives up on the uploads that are to wait no longer.
    pub(super) fn begin_collection(&self, collection: Collection) {
        let state = &mut *self.state.lock();
        let is_routine = collection == Collection::Routine;
        let may_wait = is_routine && state.last_upload.is_some_and(|at| at.elapsed() < QUIET_LIFE);
        state.keep_unpublished(|blob| may_wait && blob.since.elapsed() < LONGEST_LIFE);
        let holds = state.held.keys().filter(|held| is_routine || held.purpose == Purpose::Writing);
        state.spared = Some(holds.map(|held| held.hash).chain(state.unpublished.keys().copied()).collect());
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
    purpose: Purpose,
    hashes: Vec<ValueHash>,
    /// Whether it holds chunks that no blob lists yet.
    has_strays: bool,
}

impl Hold {
    pub(super) fn new(uses: Arc<Uses>) -> Self {
        Self { uses, purpose: Purpose::Writing, hashes: Vec::new(), has_strays: false }
    }

    /// Holds a blob for a reader, who does not keep it from being erased with its channel.
    pub(crate) async fn for_reading(mut self, blob: ValueHash) -> Self {
        self.purpose = Purpose::Reading;
        self.add([blob]).await;
        self
    }

    /// Holds these too. Any of them that the store has when this returns stays there.
    pub(crate) async fn add(&mut self, hashes: impl IntoIterator<Item = ValueHash>) {
        {
            let state = &mut *self.uses.state.lock();
            for hash in hashes {
                *state.held.entry(Held { hash, purpose: self.purpose }).or_default() += 1;
                if let Some(spared) = &mut state.spared {
                    spared.insert(hash);
                }
                self.hashes.push(hash);
            }
        }
        // The collector may have just decided to remove some of them, so this waits until it has.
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

    /// Keeps a held blob after this hold has ended, until it is published. If the channel's waiting blobs would then pass
    /// `max_bytes`, the oldest stop waiting, since they are likeliest to have been abandoned.
    pub(crate) fn await_publish(&self, blob: Blob, max_bytes: u64, quota: Option<Permit>) {
        let Blob { sha256, bytes } = blob;
        let state = &mut *self.uses.state.lock();
        let now = Instant::now();
        state.forget_unpublished(&sha256);
        while state.unpublished_bytes + bytes > max_bytes
            && let Some(oldest) = state.oldest_unpublished()
        {
            state.forget_unpublished(&oldest);
        }
        state.unpublished.insert(sha256, Unpublished { bytes, since: now, _quota: quota });
        state.unpublished_bytes += bytes;
        state.last_upload = Some(now);
    }

    /// The held blobs have been published, so their versions now decide how long they stay.
    pub(crate) fn note_published(&self) {
        let state = &mut *self.uses.state.lock();
        for hash in &self.hashes {
            state.forget_unpublished(hash);
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = self.uses.state.lock();
        for hash in self.hashes.drain(..) {
            if let Entry::Occupied(mut holds) = state.held.entry(Held { hash, purpose: self.purpose }) {
                *holds.get_mut() -= 1;
                if *holds.get() == 0 {
                    holds.remove();
                }
            }
        }
        state.held.shrink_to(HELD_CAPACITY);
        if self.has_strays { self.uses.mark_strays() } else { self.uses.mark_changed() }
    }
}
