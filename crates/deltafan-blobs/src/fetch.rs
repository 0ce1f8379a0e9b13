//! Fetching all the blobs of one update.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use deltafan_core::Value;
use deltafan_core::pack::block::{BLOCK_BYTES, BlockName};
use deltafan_core::pack::{Fetched, Want};
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

use crate::{BlobStore, Budget, Download, FetchError, Progress, blocking};

/// One update asks for about this much at a time.
const WINDOW_BYTES: usize = 2 * BLOCK_BYTES as usize;
/// After a request that brought nothing, the pause doubles from this.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// The fetch fails after this many such requests in a row, which takes 13 s.
const MAX_FRUITLESS_REQUESTS: u32 = 8;
/// A relay pushes patches of up to this size to its edges along with the update. Edges ask for larger ones, since the
/// request is then a small part of the cost.
pub const PASSED_ON_BYTES: usize = 64 << 10;

/// What came of asking for a block.
#[derive(Debug)]
pub struct Reply {
    /// The block, or its start.
    pub bytes: Bytes,
    pub ending: Ending,
}

/// How a request for a block ended.
#[derive(Debug, PartialEq, Eq)]
pub enum Ending {
    Whole,
    /// The server has no such blob.
    Gone,
    /// It failed, and may work the next time.
    Broken(String),
    /// It failed, and this server is not worth asking again.
    Lost(String),
}

impl From<Ending> for Reply {
    fn from(ending: Ending) -> Self {
        Self { bytes: Bytes::new(), ending }
    }
}

/// What a fetch brought.
#[derive(Debug, Default)]
pub struct FetchedBlobs {
    pub values: Fetched,
    /// The bytes of all blocks that were asked for.
    pub travelled_bytes: u64,
    /// Some small blocks that each made a whole blob from its base.
    pub patches: Vec<(BlockName, Bytes)>,
}

impl FetchedBlobs {
    /// Reads every value into memory, and passes it through `keep`. This blocks.
    pub fn load(mut self, mut keep: impl FnMut(Bytes) -> Bytes) -> io::Result<Self> {
        for value in self.values.values_mut() {
            *value = keep(value.load()?).into();
        }
        Ok(self)
    }
}

/// Fetches `wants` into `store`, up to `at_once` at a time. `ask` gets a block's name, and about its largest size.
pub async fn fetch<Asking: Future<Output = Reply>>(
    store: &Arc<BlobStore>,
    wants: Vec<Want>,
    at_once: usize,
    ask: impl Fn(BlockName, usize) -> Asking,
) -> Result<FetchedBlobs, FetchError> {
    let has_pack = wants.iter().any(|want| want.is_pack);
    let downloads: Vec<_> = wants.into_iter().map(|want| Download::new(store, want)).collect();
    if !has_pack {
        // Every file that this update needs is now in use, so the other partial downloads can go and free the disk.
        let store = Arc::clone(store);
        blocking(move || store.collect_abandoned()).await;
    }
    let fetch = Fetch {
        ask,
        window: Budget::new(WINDOW_BYTES),
        fetched_blobs: Mutex::new(Ok(FetchedBlobs::default())),
    };
    // After a failure the other requests in flight still run to their ends, so that their bytes are kept.
    let run = |download| async {
        let result = fetch.run(download).await;
        let mut fetched_blobs = fetch.fetched_blobs.lock();
        match (&mut *fetched_blobs, result) {
            (Ok(fetched_blobs), Ok(value)) => {
                fetched_blobs.values.extend(value.map(|value| (value.hash(), value)))
            }
            (Ok(_), Err(error)) => *fetched_blobs = Err(error),
            (Err(_), _) => {}
        }
    };
    stream::iter(downloads).for_each_concurrent(at_once, run).await;
    fetch.fetched_blobs.into_inner()
}

struct Fetch<Ask> {
    ask: Ask,
    window: Budget,
    fetched_blobs: Mutex<Result<FetchedBlobs, FetchError>>,
}

impl<Ask: Fn(BlockName, usize) -> Asking, Asking: Future<Output = Reply>> Fetch<Ask> {
    /// `None` if another download has failed meanwhile.
    async fn run(&self, download: Download) -> Result<Option<Value>, FetchError> {
        let (mut download, mut progress) = advance(download, None).await?;
        let mut fruitless = 0;
        loop {
            let (name, size) = match progress {
                Progress::Done(value) => return Ok(Some(value)),
                Progress::Ask(name, lacking) => (name, lacking.min(BLOCK_BYTES) as usize),
            };
            let room = self.window.reserve(size).await;
            if self.fetched_blobs.lock().is_err() {
                return Ok(None);
            }
            let Reply { bytes, ending } = (self.ask)(name, size).await;
            let is_whole = ending == Ending::Whole;
            let arrived = (!bytes.is_empty()).then(|| Arrived { name, block: bytes.clone(), is_whole });
            (download, progress) = advance(download, arrived).await?;
            drop(room);

            let is_patch = name.offset == 0 && name.base.is_some() && is_whole;
            self.count(bytes, (is_patch && matches!(progress, Progress::Done(_))).then_some(name));
            fruitless =
                if matches!(progress, Progress::Ask(next, _) if next == name) { fruitless + 1 } else { 0 };
            match ending {
                _ if matches!(progress, Progress::Done(_)) => {}
                Ending::Gone => return Err(FetchError::Gone),
                Ending::Lost(cause) => return Err(FetchError::Unreachable(cause)),
                Ending::Broken(cause) if fruitless == MAX_FRUITLESS_REQUESTS => {
                    return Err(FetchError::Unreachable(cause));
                }
                Ending::Whole if fruitless == MAX_FRUITLESS_REQUESTS => {
                    return Err(FetchError::Wrong(name.blob));
                }
                _ if fruitless > 0 => tokio::time::sleep(FIRST_PAUSE * (1 << (fruitless - 1))).await,
                _ => {}
            }
        }
    }

    fn count(&self, block: Bytes, as_patch: Option<BlockName>) {
        let Ok(fetched_blobs) = &mut *self.fetched_blobs.lock() else { return };
        fetched_blobs.travelled_bytes += block.len() as u64;
        let patch_bytes = || {
            fetched_blobs.patches.iter().map(|(_, block)| size_of::<BlockName>() + block.len()).sum::<usize>()
        };
        if let Some(name) = as_patch.filter(|_| patch_bytes() + block.len() <= PASSED_ON_BYTES) {
            // A copy, since the block may be charged to a budget.
            fetched_blobs.patches.push((name, Bytes::copy_from_slice(&block)));
        }
    }
}

/// A block, or as much of it as came before the request broke.
struct Arrived {
    name: BlockName,
    block: Bytes,
    is_whole: bool,
}

/// Stores what has arrived, on a thread that may block, and finds what to ask for next.
async fn advance(
    mut download: Download,
    arrived: Option<Arrived>,
) -> Result<(Download, Progress), FetchError> {
    blocking(move || {
        if let Some(arrived) = arrived {
            download.take(arrived.name, &arrived.block, arrived.is_whole)?;
        }
        download.progress().map(|progress| (download, progress))
    })
    .await
}
