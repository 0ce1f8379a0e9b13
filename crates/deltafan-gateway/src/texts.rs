//! A cache of the texts that clients are sent. Each text is made once, and shared by all who read it.

use std::{io, sync::Arc};

use bytes::Bytes;
use deltafan_core::{Digest, Value, ValueHash};
use deltafan_server::HttpError;
use md5::{Digest as _, Md5};
use quick_cache::{
    DefaultHashBuilder, OptionsBuilder, Weighter,
    sync::{Cache, DefaultLifecycle},
};
use tokio::{sync::Semaphore, task::spawn_blocking};

use crate::refusal::unavailable;

/// The longest text. Both protocols send a configuration whole, and Nacos's clients take messages of up to 10 MiB.
pub(crate) const MAX_BYTES: u64 = 8 << 20;
const CACHED_BYTES: u64 = 64 << 20;
/// What an entry weighs besides its text.
const ENTRY_BYTES: u64 = 512;
const ESTIMATED_ENTRIES: usize = 1024;
/// How many texts are made at once. Each takes a thread, and a few times its own size in memory.
const MAKERS: usize = 2;

/// A text's key in the cache. It names all that the text depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Name {
    Value(ValueHash),
    /// A value as a JSON string.
    Quoted(ValueHash),
    /// A whole channel, and the form that it is put in.
    Content(Digest, String),
}

pub(crate) struct Text {
    pub(crate) bytes: Bytes,
    /// The MD5 of `bytes`, in hex.
    pub(crate) md5: String,
}

/// A text, or why the protocol cannot carry it.
pub(crate) type Made = Result<Arc<Text>, Arc<str>>;

/// Why there is no text.
pub(crate) enum Fault {
    /// The protocol cannot carry the value, for this reason. That never changes, so it is cached.
    Unfit(String),
    /// The value could not be read from the disk. That is not cached.
    Unreadable(io::Error),
}

#[derive(Clone)]
struct BySize;

impl Weighter<Name, Made> for BySize {
    fn weight(&self, _: &Name, made: &Made) -> u64 {
        ENTRY_BYTES + made.as_ref().map_or(0, |text| text.bytes.len() as u64)
    }
}

pub(crate) struct Texts {
    cache: Cache<Name, Made, BySize>,
    makers: Arc<Semaphore>,
}

impl Default for Texts {
    fn default() -> Self {
        let mut options = OptionsBuilder::new();
        let options = options
            .shards(1)
            .estimated_items_capacity(ESTIMATED_ENTRIES)
            .weight_capacity(CACHED_BYTES)
            .build();
        let options = options.expect("all that a cache needs is given");
        let cache =
            Cache::with_options(options, BySize, DefaultHashBuilder::default(), DefaultLifecycle::default());
        Self { cache, makers: Arc::new(Semaphore::new(MAKERS)) }
    }
}

impl Texts {
    /// Returns the text. It calls `make`, which may block, unless the text is cached or another caller is making it.
    pub(crate) async fn get(
        &self,
        name: Name,
        make: impl FnOnce() -> Result<String, Fault> + Send + 'static,
    ) -> Result<Made, HttpError> {
        if let Some(made) = self.cache.get(&name) {
            return Ok(made);
        }
        let making = async {
            let turn = Arc::clone(&self.makers).acquire_owned().await;
            let work = move || {
                let _turn = turn;
                match make() {
                    Ok(text) => {
                        Ok(Ok(Arc::new(Text { md5: hex::encode(Md5::digest(&text)), bytes: text.into() })))
                    }
                    Err(Fault::Unfit(reason)) => Ok(Err(reason.into())),
                    Err(Fault::Unreadable(cause)) => Err(cause),
                }
            };
            spawn_blocking(work).await?
        };
        // This future is boxed, so that it does not enlarge every poll that waits.
        let made: io::Result<Made> = Box::pin(self.cache.get_or_insert_async(&name, making)).await;
        made.map_err(|cause| unavailable(format!("this relay cannot read a large value: {cause}")))
    }
}

/// Reads a value as text. This may block, since a large value is on the disk.
pub(crate) fn load(value: &Value) -> Result<String, Fault> {
    check_size(value.len())?;
    let bytes = value.load().map_err(Fault::Unreadable)?;
    String::from_utf8(bytes.to_vec()).map_err(|_| Fault::Unfit("is not UTF-8 text".into()))
}

pub(crate) fn check_size(bytes: u64) -> Result<(), Fault> {
    if bytes > MAX_BYTES { Err(Fault::Unfit("is larger than 8 MiB".into())) } else { Ok(()) }
}
