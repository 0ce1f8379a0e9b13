//! The last acknowledged version of a channel: a snapshot, then the changes of each later ack.
//!
//! Blobs lie in a directory beside the file, each under its hash.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use deltafan_blobs::BlobStore;
use deltafan_core::replica::Received;
use deltafan_core::{Change, ChannelName, Content, Digest, Manifest, Signature, Value, Version};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::blocking;
use super::earlier_versions::EarlierVersions;
use super::record_file::{Found, RecordFile};
use crate::driver::Fetcher;
use crate::machine::Checkpoint;
use crate::{Error, Holding};

/// Format 1 has no blobs.
const FORMAT: u32 = 2;
/// The file is rewritten when its changes outweigh its snapshot by this much, so that an ack costs
/// what its changes do, on average, and the file stays within twice its snapshot.
const SLACK_BYTES: u64 = 256 * 1024;

/// What an edge starts from after a restart, with or without a network.
#[derive(Debug)]
pub struct LocalCopy<Held = Content> {
    channel: ChannelName,
    /// What the file held when it was opened, until a subscription takes it over.
    opened: Checkpoint,
    applied: Option<Received<Held>>,
    earlier: Vec<Received<Held>>,
    earlier_file: Option<EarlierVersions>,
    fetcher: Fetcher,
    was_damaged: bool,
    /// Erased values, and those of a deleted channel, must not linger in earlier records.
    starts_afresh: AtomicBool,
    // Shared with the thread that writes, which goes on even if the save is cancelled.
    writer: Option<Arc<Mutex<Writer>>>,
}

#[derive(Debug)]
struct Writer {
    file: RecordFile,
    blobs: Arc<BlobStore>,
    /// `None` while the file holds nothing to build on, as after a failed write.
    written: Option<Written>,
}

#[derive(Debug)]
struct Written {
    content: Manifest,
    snapshot_bytes: u64,
    total_bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Record<Changes = Vec<Change<Value>>> {
    channel: ChannelName,
    /// `None` once the only ack has been taken back.
    position: Option<(Version, Digest, Signature)>,
    deleted: bool,
    result: Option<String>,
    changes: Changes,
    /// The version was nacked before this ack, and the center may not have heard the withdrawal.
    #[serde(default)]
    overturns_nack: bool,
}

impl LocalCopy {
    /// Reads the copy at `path`. One that is missing, damaged or of another channel is empty.
    ///
    /// Large values are downloaded into the directory `PATH.blobs`, so that a restart does not lose what has come.
    pub fn open(channel: ChannelName, path: impl Into<PathBuf>) -> Result<Self, Error> {
        Self::read(channel, path.into(), false)
    }
}

impl LocalCopy<Manifest> {
    /// As [`LocalCopy::open`], but values of 64 KiB or more stay in `PATH.blobs`, and are read from there.
    /// Opening checks each of them against its hash.
    pub fn open_on_disk(channel: ChannelName, path: impl Into<PathBuf>) -> Result<Self, Error> {
        Self::read(channel, path.into(), true)
    }
}

impl<Held> LocalCopy<Held> {
    /// The channel that this is a copy of.
    pub fn channel(&self) -> &ChannelName {
        &self.channel
    }
}

impl<Held: Holding> LocalCopy<Held> {
    fn read(channel: ChannelName, path: PathBuf, leaves_on_disk: bool) -> Result<Self, Error> {
        let (file, dir) =
            (RecordFile::new(path.clone(), "copy").with_format(FORMAT), path.with_added_extension("blobs"));
        let earlier_file = EarlierVersions::beside(&path);
        let found = file.read::<Record>()?;
        let blobs = Arc::new(BlobStore::open(dir.clone()).map_err(|cause| Error::Disk { path: dir, cause })?);
        let earlier = earlier_file.read(&channel, &blobs)?;
        let mut copy = Self {
            earlier: earlier.iter().filter_map(Received::convert).collect(),
            earlier_file: Some(earlier_file),
            fetcher: Fetcher { store: Arc::clone(&blobs), leaves_on_disk },
            ..Self::in_memory(channel)
        };
        let mut written = None;
        match found {
            Found::Missing => {}
            Found::Damaged => copy.was_damaged = true,
            Found::Records { records, committed_bytes } => {
                let snapshot = records.iter().take(1).flat_map(|first| &first.changes);
                let snapshot_bytes = snapshot.map(Change::memory_bytes).sum::<usize>() as u64;
                if !copy.replay(records) {
                    file.damaged::<Record>();
                    copy.was_damaged = true;
                } else if let Some(total_bytes) = committed_bytes.filter(|_| copy.applied.is_some()) {
                    written = Some(Written { content: copy.opened.content(), snapshot_bytes, total_bytes });
                }
            }
        }
        copy.writer = Some(Arc::new(Mutex::new(Writer { file, blobs, written })));
        Ok(copy)
    }

    pub(crate) fn in_memory(channel: ChannelName) -> Self {
        Self {
            channel,
            opened: Checkpoint::default(),
            applied: None,
            earlier: Vec::new(),
            earlier_file: None,
            fetcher: Fetcher::default(),
            was_damaged: false,
            starts_afresh: AtomicBool::new(false),
            writer: None,
        }
    }

    /// The version that was last acknowledged.
    pub fn applied(&self) -> Option<&Received<Held>> {
        self.applied.as_ref()
    }

    /// Hands over the versions that [`Subscription::keep_earlier`](crate::Subscription::keep_earlier) last stored.
    pub fn take_earlier(&mut self) -> Vec<Received<Held>> {
        std::mem::take(&mut self.earlier)
    }

    pub(crate) async fn save_earlier(&self, versions: Vec<Received<Manifest>>) -> Result<(), Error> {
        let Some(file) = self.earlier_file.clone() else { return Ok(()) };
        let channel = self.channel.clone();
        blocking(move || file.write(channel, versions)).await
    }

    /// Whether the file was there, but unusable.
    pub fn was_damaged(&self) -> bool {
        self.was_damaged
    }

    pub(crate) fn checkpoint(&self) -> &Checkpoint {
        &self.opened
    }

    pub(crate) fn take_checkpoint(&mut self) -> (Checkpoint, Option<Received<Held>>) {
        (std::mem::take(&mut self.opened), self.applied.take())
    }

    pub(crate) fn fetcher(&self) -> &Fetcher {
        &self.fetcher
    }

    /// Has the next save leave no earlier record in the file.
    pub(crate) fn start_afresh(&mut self) {
        *self.starts_afresh.get_mut() = true;
    }

    pub(crate) async fn save(&self, checkpoint: &Checkpoint) -> Result<(), Error> {
        let Some(writer) = self.writer.clone() else { return Ok(()) };
        let applied = checkpoint.received.as_ref();
        let record = Record {
            channel: self.channel.clone(),
            position: applied.map(|applied| (applied.version, applied.content.digest(), applied.sig)),
            deleted: applied.is_some_and(|applied| applied.deleted),
            result: checkpoint.result.clone(),
            changes: (),
            overturns_nack: checkpoint.overturns_nack,
        };
        let content = checkpoint.content();
        let is_afresh = self.starts_afresh.load(Ordering::Relaxed) || record.deleted;
        blocking(move || writer.lock().write(record, content, is_afresh)).await?;
        self.starts_afresh.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// Gives false if the records do not add up to the digest that they claim.
    fn replay(&mut self, mut records: Vec<Record>) -> bool {
        // A blob that is missing or damaged leaves its key out, which the digest then shows.
        let changes = records.iter_mut().flat_map(|record| record.changes.drain(..));
        let store = &self.fetcher.store;
        let content = Manifest::from_changes(
            changes.map(|it| Change { value: it.value.and_then(|it| store.resolve(it)), ..it }),
        );
        let last = records.pop().filter(|last| last.channel == self.channel);
        let Some(Record { position: Some((version, digest, sig)), deleted, result, overturns_nack, .. }) =
            last
        else {
            return true;
        };
        let received = Received { version, content, sig, deleted };
        self.applied = received.convert().filter(|_| received.content.digest() == digest);
        if self.applied.is_some() {
            self.opened = Checkpoint { received: Some(received), result, overturns_nack };
        }
        self.applied.is_some()
    }
}

impl Writer {
    fn write(&mut self, record: Record<()>, content: Manifest, is_afresh: bool) -> Result<(), Error> {
        let has_room = |written: &Written| written.total_bytes < 2 * written.snapshot_bytes + SLACK_BYTES;
        let before = self.written.take().filter(has_room).filter(|_| !is_afresh);
        let diff = before.as_ref().map(|before| before.content.diff(&content));
        // These are stored as changes are. A copy of every entry would leave the allocator with megabytes.
        let mut changes: Vec<_> = match &diff {
            Some(diff) => diff.iter().map(|change| (&change.key, change.value.as_ref())).collect(),
            None => content.iter().map(|(key, value)| (key, Some(value))).collect(),
        };
        changes.sort_unstable_by_key(|(key, _)| *key);
        let synced = self.blobs.sync(changes.iter().filter_map(|(_, value)| Some((*value)?.blob()?.sha256)));
        synced.map_err(|cause| self.file.failed(cause))?;
        let Record { channel, position, deleted, result, changes: (), overturns_nack } = record;
        let record = Record { channel, position, deleted, result, changes, overturns_nack };
        let (snapshot_bytes, total_bytes) = match before {
            Some(before) => (before.snapshot_bytes, self.file.append(&record, before.total_bytes)?),
            None => self.file.replace(&record).map(|size_bytes| (size_bytes, size_bytes))?,
        };
        self.written = Some(Written { content, snapshot_bytes, total_bytes });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn received(version: u32, content: &Content) -> Received {
        let sig = Signature::from_bytes([7; 64]);
        Received { version: version.into(), content: content.clone(), sig, deleted: false }
    }

    fn acked(version: u32, content: &Content) -> Checkpoint {
        Checkpoint { received: Some(received(version, content).to_general()), ..Checkpoint::default() }
    }

    #[tokio::test]
    async fn copy_reopens_as_last_saved_and_its_file_stays_bounded() {
        let dir = tempfile::tempdir().unwrap();
        let open = || LocalCopy::open("c".parse().unwrap(), dir.path().join("copy")).unwrap();
        let (copy, mut content, mut random) = (open(), Content::default(), fastrand::Rng::with_seed(1));
        for version in 1..=80 {
            let key = random.u8(..4).to_string().parse().unwrap();
            let value = (random.u8(..4) > 0).then(|| vec![random.u8(..); 20_000].into());
            content = content.apply([Change { key, value }]);
            copy.save(&acked(version, &content)).await.unwrap();
            assert_eq!(open().applied(), Some(&received(version, &content)));
            assert!(std::fs::metadata(dir.path().join("copy")).unwrap().len() < 2 * SLACK_BYTES);
        }
        copy.save(&Checkpoint::default()).await.unwrap();
        assert!(open().applied().is_none() && !open().was_damaged());
    }

    #[tokio::test]
    async fn ack_of_one_key_writes_only_that_key() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("copy");
        let put = |number: u32| Change::put(number.to_string().parse().unwrap(), "value");
        let content = Content::from_changes((0..5000).map(put));
        let copy = LocalCopy::open("c".parse().unwrap(), &path).unwrap();
        copy.save(&acked(1, &content)).await.unwrap();
        let before = std::fs::metadata(&path).unwrap().len();
        let copy = LocalCopy::open("c".parse().unwrap(), &path).unwrap();
        copy.save(&acked(2, &content.apply([put(5000)]))).await.unwrap();
        assert!((100..250).contains(&(std::fs::metadata(&path).unwrap().len() - before)));
        assert!(LocalCopy::open("other".parse().unwrap(), &path).unwrap().applied().is_none());
    }
}
