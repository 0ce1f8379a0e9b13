//! Giving memory back without holding up a loop that serves edges.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{LazyLock, mpsc},
};

/// Less than this is freed faster than it is handed to another thread.
pub(crate) const LARGE_BYTES: usize = 128 << 10;
const QUEUED_VALUES: usize = 1024;
const SMALLEST_SHRUNK_CAPACITY: usize = 1024;

/// Drops a large value on another thread, since freeing a million keys takes hundreds of milliseconds and
/// any loop may be the last to hold them. If that thread is behind or absent, the value is dropped here.
pub(crate) fn drop_elsewhere(value: impl Send + 'static) {
    static QUEUE: LazyLock<mpsc::SyncSender<Box<dyn Send>>> = LazyLock::new(|| {
        let (queue, queued) = mpsc::sync_channel(QUEUED_VALUES);
        let _ =
            std::thread::Builder::new().name("reclaim".into()).spawn(|| queued.into_iter().for_each(drop));
        queue
    });
    let _ = QUEUE.try_send(Box::new(value));
}

/// Frees the room of a map that has lost nearly all its entries, and returns whether it did.
pub(crate) fn shrink_if_sparse<Key: Eq + Hash, Value>(map: &mut HashMap<Key, Value>) -> bool {
    let sparse = map.capacity() >= SMALLEST_SHRUNK_CAPACITY && map.len() < map.capacity() / 16;
    if sparse {
        map.shrink_to_fit();
    }
    sparse
}
