//! Blobs: kept and collected at the center, and fetched a block at a time by relays and edges.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use deltafan_blobs::{BlobStore, Download, FetchError, FetchedBlobs, Progress};
use deltafan_center::machine::Read;
use deltafan_core::{
    ChannelName, Value, ValueHash,
    chunk::chunks_of,
    pack::{
        Want,
        block::{self, BlockName},
    },
};

use super::{STATE, World, links::Above, name_of};
use crate::facts::Fact;

/// So small that a list takes several.
const BLOCK_BYTES: u64 = 700;

/// The blobs in the center's store.
#[derive(Clone, Default)]
pub(super) struct CenterBlobs(BTreeMap<ValueHash, Stored>);

#[derive(Clone)]
struct Stored {
    value: Value,
    /// The publishes that name it, and have no answer yet.
    holds: usize,
    /// The serial at which the last of them ended.
    released: u64,
}

impl CenterBlobs {
    pub(super) fn hold(&mut self, value: &Value) {
        self.0.entry(value.hash()).or_insert(Stored { value: value.clone(), holds: 0, released: 0 }).holds +=
            1;
    }

    pub(super) fn release(&mut self, value: &Value, serial: u64) {
        if let Some(stored) = self.0.get_mut(&value.hash()) {
            (stored.holds, stored.released) = (stored.holds.saturating_sub(1), serial);
        }
    }
}

/// Who fetches, and from whom.
pub(super) trait Fetcher: 'static {
    /// Whether the fetch should go on.
    fn is_current(&self, world: &World) -> bool;
    fn ask(&self, world: &mut World, name: BlockName) -> Result<Bytes, FetchError>;
    fn end(self, world: &mut World, outcome: Result<FetchedBlobs, FetchError>);
}

impl World {
    /// Removes what no version needs, so that a blob which the center forgot to name is missed.
    pub(super) fn collect_blobs(&mut self) {
        let (began, life) = (self.next_serial(), self.center.life);
        self.read(STATE, Read::blobs, move |world, needed| {
            if world.center.life == life {
                world
                    .center
                    .blobs
                    .0
                    .retain(|hash, it| needed.contains(hash) || it.holds > 0 || it.released > began);
            }
        });
    }

    fn block_from_center(&self, channel: &ChannelName, name: BlockName) -> Result<Bytes, FetchError> {
        let stored = |hash| self.center.blobs.0.get(&hash).map(|stored| stored.value.clone());
        make_block(name, |hash| stored(hash).or_else(|| self.center.packs.get(channel)?.find(hash)))
    }

    pub(super) fn block_from_relay(&self, relay: usize, name: BlockName) -> Result<Bytes, FetchError> {
        self.block_from(Some(relay), &name_of(STATE), name)
    }

    /// A relay asks those above it for what it lacks.
    pub(super) fn block_from(
        &self,
        holder: Above,
        channel: &ChannelName,
        name: BlockName,
    ) -> Result<Bytes, FetchError> {
        let Some(relay) = holder else { return self.block_from_center(channel, name) };
        let node = &self.relays[relay];
        let process = node.process.as_ref().ok_or_else(|| FetchError::Unreachable("it is down".into()))?;
        match (make_block(name, |hash| node.blobs.get(channel)?.find(hash)), process.link) {
            (Err(_), Some(link)) if process.welcomed && self.is_open(link) => {
                self.block_from(self.ends[&link].1, channel, name)
            }
            (made, _) => made,
        }
    }

    pub(super) fn fetch(&mut self, fetcher: impl Fetcher, store: &BlobStore, wants: &[Want]) {
        let downloads = wants.iter().map(|want| Download::new(store, want.clone())).collect();
        self.after(0..1, |world| world.fetch_on(fetcher, downloads, FetchedBlobs::default(), true));
    }

    fn fetch_on(
        &mut self,
        fetcher: impl Fetcher,
        mut downloads: VecDeque<Download>,
        mut fetched_blobs: FetchedBlobs,
        is_first: bool,
    ) {
        if !fetcher.is_current(self) {
            return;
        }
        match self.fetch_a_block(&fetcher, &mut downloads, &mut fetched_blobs, is_first) {
            Ok(()) if !downloads.is_empty() => {
                let delay_ms = if self.stormy { 1..1500 } else { 1..10 };
                self.after(delay_ms, |world| world.fetch_on(fetcher, downloads, fetched_blobs, false));
            }
            outcome => fetcher.end(self, outcome.map(|()| fetched_blobs)),
        }
    }

    fn fetch_a_block(
        &mut self,
        fetcher: &impl Fetcher,
        downloads: &mut VecDeque<Download>,
        fetched_blobs: &mut FetchedBlobs,
        is_first: bool,
    ) -> Result<(), FetchError> {
        let Some(download) = downloads.front_mut() else { return Ok(()) };
        if let Progress::Ask(name, _) = download.progress()? {
            let (mut block, mut is_whole) = (fetcher.ask(self, name)?.to_vec(), true);
            if is_first && name.offset > 0 {
                self.note(Fact::Happened("resumed"));
            }
            match self.random.u8(..if self.stormy { 12 } else { 1 }) {
                1 => (_, is_whole) = (block.truncate(self.random.usize(..block.len())), false),
                2 => *block.last_mut().expect("no block is empty") ^= 1,
                _ => {}
            }
            download.take(name, &block, is_whole)?;
            if name.offset == 0 && name.base.is_some() && matches!(download.progress()?, Progress::Done(_)) {
                self.note(Fact::Happened("blob patched"));
                fetched_blobs.patches.push((name, block.into()));
            }
        }
        if let Progress::Done(value) = download.progress()? {
            fetched_blobs.values.insert(value.hash(), value);
            downloads.pop_front();
        }
        Ok(())
    }
}

/// What a holder does with its store once it has taken a version.
pub(super) fn tidy(store: &BlobStore) {
    store.settle();
    store.collect();
}

fn make_block(name: BlockName, find: impl Fn(ValueHash) -> Option<Value>) -> Result<Bytes, FetchError> {
    let value = find(name.blob).ok_or(FetchError::Gone)?;
    let block = match name.base.and_then(find) {
        Some(base) => block::patch(
            block::Chunked { value: &value, chunks: &chunks_of(&value)? },
            block::Chunked { value: &base, chunks: &chunks_of(&base)? },
            name.offset,
            BLOCK_BYTES,
        ),
        None => block::plain(&value, name.offset, BLOCK_BYTES),
    };
    Ok(block?.bytes)
}
