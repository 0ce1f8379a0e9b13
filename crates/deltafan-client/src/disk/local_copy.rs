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
use super::earlier_versions::{EarlierVersions, resolve_blob};
use super::record_file::{Found, RecordFile};
use crate::error::Error;
use crate::holding::Holding;
use crate::machine::Checkpoint;

/// The format that is written. Format 1, which has no blobs, is still read.
const FORMAT: u32 = 2;
/// The file is rewritten when its changes outweigh its snapshot by this much, so that an ack costs
/// what its changes do, on average, and the file stays within twice its snapshot.
const SLACK_BYTES: u64 = 256 * 1024;

/// Where a channel's blobs arrive.
#[derive(Clone, Debug, Default)]
pub(crate) struct BlobStorage {
    pub(crate) store: Arc<BlobStore>,
    pub(crate) large_values: LargeValues,
}

/// Where the application reads its large values from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum LargeValues {
    /// They are loaded into memory, and the store only lets a download outlast a restart.
    #[default]
    InMemory,
    /// They stay in the store.
    OnDisk,
}

/// What an edge starts from after a restart, with or without a network.
#[derive(Debug)]
pub struct LocalCopy<Held = Content> {
    channel: ChannelName,
    /// What the file held when it was opened, until a subscription takes it over.
    opened: Checkpoint,
    /// The version in `opened`, in the form in which the application is given it.
    applied: Option<Received<Held>>,
    earlier: Vec<Received<Held>>,
    earlier_file: Option<EarlierVersions>,
    blobs: BlobStorage,
    was_damaged: bool,
    /// Whether the next save rewrites the file, so that erased values do not linger in its earlier records.
    starts_afresh: AtomicBool,
    /// `None` for a copy without a file. The thread that writes shares it, and goes on even if the save is cancelled.
    writer: Option<Arc<Mutex<Writer>>>,
}

#[derive(Debug)]
struct Writer {
    file: RecordFile,
    blobs: Arc<BlobStore>,
    /// `None` while the file holds nothing to build on, as after a failed write.
    written: Option<Written>,
}

/// What the file holds, on which the next record builds.
#[derive(Debug)]
struct Written {
    content: Manifest,
    snapshot_bytes: u64,
    total_bytes: u64,
}

/// One ack. It is stored as a list, so the order of the fields must stay, here and in [`SignedVersion`].
#[derive(Serialize, Deserialize)]
struct Record<Changes = Vec<Change<Value>>> {
    channel: ChannelName,
    /// `None` once the only ack has been taken back.
    position: Option<SignedVersion>,
    deleted: bool,
    result: Option<String>,
    /// The changes since the record before. Those of the first record make a snapshot.
    changes: Changes,
    /// The version was nacked before this ack, and the center may not have heard the withdrawal.
    #[serde(default)]
    overturns_nack: bool,
}

#[derive(Serialize, Deserialize)]
struct SignedVersion {
    version: Version,
    digest: Digest,
    sig: Signature,
}

impl LocalCopy {
    /// Reads the copy at `path`. One that is missing, damaged or of another channel is empty.
    ///
    /// Large values are downloaded into the directory `PATH.blobs`, so that a restart does not lose what has come.
    pub fn open(channel: ChannelName, path: impl Into<PathBuf>) -> Result<Self, Error> {
        Self::read(channel, path.into(), LargeValues::InMemory)
    }
}

impl LocalCopy<Manifest> {
    /// As [`LocalCopy::open`], but values of 64 KiB or more stay in `PATH.blobs`, and are read from there.
    /// Opening checks each of them against its hash.
    pub fn open_on_disk(channel: ChannelName, path: impl Into<PathBuf>) -> Result<Self, Error> {
        Self::read(channel, path.into(), LargeValues::OnDisk)
    }
}

impl<Held> LocalCopy<Held> {
    /// The channel that this is a copy of.
    pub fn channel(&self) -> &ChannelName {
        &self.channel
    }
}

impl<Held: Holding> LocalCopy<Held> {
    fn read(channel: ChannelName, path: PathBuf, large_values: LargeValues) -> Result<Self, Error> {
        let file = RecordFile::new(path.clone(), "copy").with_format(FORMAT);
        let dir = path.with_added_extension("blobs");
        let earlier_file = EarlierVersions::beside(&path);
        let found = file.read::<Record>()?;
        let blobs = Arc::new(BlobStore::open(dir.clone()).map_err(|cause| Error::Disk { path: dir, cause })?);
        let earlier = earlier_file.read(&channel, &blobs)?;
        let mut copy = Self {
            earlier: earlier.iter().filter_map(Received::convert).collect(),
            earlier_file: Some(earlier_file),
            blobs: BlobStorage { store: Arc::clone(&blobs), large_values },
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
            blobs: BlobStorage::default(),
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

    pub(crate) fn take_checkpoint(&mut self) -> Checkpoint {
        std::mem::take(&mut self.opened)
    }

    pub(crate) fn take_applied(&mut self) -> Option<Received<Held>> {
        self.applied.take()
    }

    pub(crate) fn blobs(&self) -> &BlobStorage {
        &self.blobs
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
            position: applied.map(|applied| SignedVersion {
                version: applied.version,
                digest: applied.content.digest(),
                sig: applied.sig,
            }),
            deleted: applied.is_some_and(|applied| applied.deleted),
            result: checkpoint.result.clone(),
            changes: (),
            overturns_nack: checkpoint.overturns_nack,
        };
        let content = checkpoint.content();
        let is_afresh = self.starts_afresh.load(Ordering::Relaxed) || record.deleted;
        blocking(move || {
            let mut writer = writer.lock();
            if is_afresh {
                writer.written = None;
            }
            writer.write(record, content)
        })
        .await?;
        self.starts_afresh.store(false, Ordering::Relaxed);
        Ok(())
    }

    /// Rebuilds the last acked version. Returns false if the records do not add up to the digest that they claim.
    fn replay(&mut self, mut records: Vec<Record>) -> bool {
        // A blob that is missing or damaged leaves its key out, which the digest then shows.
        let changes = records.iter_mut().flat_map(|record| record.changes.drain(..));
        let content = Manifest::from_changes(changes.map(|change| resolve_blob(change, &self.blobs.store)));
        let last = records.pop().filter(|last| last.channel == self.channel);
        let Some(Record { position: Some(position), deleted, result, overturns_nack, .. }) = last else {
            return true;
        };
        let SignedVersion { version, digest, sig } = position;
        let received = Received { version, content, sig, deleted };
        self.applied = received.convert().filter(|_| received.content.digest() == digest);
        if self.applied.is_some() {
            self.opened = Checkpoint { received: Some(received), result, overturns_nack };
        }
        self.applied.is_some()
    }
}

impl Writer {
    /// Appends `record` with the changes that lead to `content`, or rewrites the file with a snapshot.
    fn write(&mut self, record: Record<()>, content: Manifest) -> Result<(), Error> {
        let has_room = |written: &Written| written.total_bytes < 2 * written.snapshot_bytes + SLACK_BYTES;
        let before = self.written.take().filter(has_room);
        let diff = before.as_ref().map(|before| before.content.diff(&content));
        // These pairs are encoded exactly as a `Change` is. They only borrow, because a copy of every entry would leave
        // the allocator holding megabytes.
        let mut changes: Vec<_> = match &diff {
            Some(diff) => diff.iter().map(|change| (&change.key, change.value.as_ref())).collect(),
            None => content.iter().map(|(key, value)| (key, Some(value))).collect(),
        };
        changes.sort_unstable_by_key(|(key, _)| *key);
        let blob_hashes = changes.iter().filter_map(|(_, value)| Some((*value)?.blob()?.sha256));
        self.blobs.sync(blob_hashes).map_err(|cause| self.file.failed(cause))?;
        let Record { channel, position, deleted, result, changes: (), overturns_nack } = record;
        let record = Record { channel, position, deleted, result, changes, overturns_nack };
        let total_bytes = match &before {
            Some(before) => self.file.append(&record, before.total_bytes)?,
            None => self.file.replace(&record)?,
        };
        let snapshot_bytes = before.map_or(total_bytes, |before| before.snapshot_bytes);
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
        let copy = open();
        let mut content = Content::default();
        let mut random = fastrand::Rng::with_seed(1);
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
