//! The last acknowledged version of a channel: a snapshot, then the changes of each later ack.

use std::path::PathBuf;
use std::sync::Arc;

use deltafan_core::replica::Received;
use deltafan_core::{Change, ChannelName, Content, Digest, Signature, Version};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::blocking;
use super::record_file::{Found, RecordFile};
use crate::Error;
use crate::machine::Checkpoint;

/// The file is rewritten when its changes outweigh its snapshot by this much, so that an ack costs
/// what its changes do, on average, and the file stays within twice its snapshot.
const SLACK_BYTES: u64 = 256 * 1024;

/// What an edge starts from after a restart, with or without a network.
#[derive(Debug)]
pub struct LocalCopy {
    channel: ChannelName,
    /// What the file held when it was opened, until a subscription takes it over.
    opened: Checkpoint,
    was_damaged: bool,
    // Shared with the thread that writes, which goes on even if the save is cancelled.
    writer: Option<Arc<Mutex<Writer>>>,
}

#[derive(Debug)]
struct Writer {
    file: RecordFile,
    /// `None` while the file holds nothing to build on, as after a failed write.
    written: Option<Written>,
}

#[derive(Debug)]
struct Written {
    content: Content,
    snapshot_bytes: u64,
    total_bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Record {
    channel: ChannelName,
    /// `None` once the only ack has been taken back.
    position: Option<(Version, Digest, Signature)>,
    deleted: bool,
    result: Option<String>,
    changes: Vec<Change>,
    /// The version was nacked before this ack, and the center may not have heard the withdrawal.
    #[serde(default)]
    overturns_nack: bool,
}

impl LocalCopy {
    /// Reads the copy at `path`. One that is missing, damaged or of another channel is empty.
    pub fn open(channel: ChannelName, path: impl Into<PathBuf>) -> Result<Self, Error> {
        let file = RecordFile::new(path.into(), "copy");
        let mut copy = Self::in_memory(channel);
        let mut written = None;
        match file.read::<Record>()? {
            Found::Missing => {}
            Found::Damaged => copy.was_damaged = true,
            Found::Records { records, committed_bytes } => {
                let snapshot_bytes =
                    records.iter().take(1).flat_map(|first| &first.changes).map(Change::size_bytes);
                let snapshot_bytes = snapshot_bytes.sum::<usize>() as u64;
                if !copy.replay(records) {
                    file.damaged::<Record>();
                    copy.was_damaged = true;
                } else if copy.applied().is_some() {
                    written = Some(Written {
                        content: copy.opened.content(),
                        snapshot_bytes,
                        total_bytes: committed_bytes,
                    });
                }
            }
        }
        copy.writer = Some(Arc::new(Mutex::new(Writer { file, written })));
        Ok(copy)
    }

    pub(crate) fn in_memory(channel: ChannelName) -> Self {
        Self { channel, opened: Checkpoint::default(), was_damaged: false, writer: None }
    }

    /// The channel that this is a copy of.
    pub fn channel(&self) -> &ChannelName {
        &self.channel
    }

    /// The version that was last acknowledged.
    pub fn applied(&self) -> Option<&Received> {
        self.opened.received.as_ref()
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

    pub(crate) async fn save(&self, checkpoint: &Checkpoint) -> Result<(), Error> {
        let Some(writer) = self.writer.clone() else { return Ok(()) };
        let applied = checkpoint.received.as_ref();
        let record = Record {
            channel: self.channel.clone(),
            position: applied.map(|applied| (applied.version, applied.content.digest(), applied.sig)),
            deleted: applied.is_some_and(|applied| applied.deleted),
            result: checkpoint.result.clone(),
            changes: Vec::new(),
            overturns_nack: checkpoint.overturns_nack,
        };
        let content = checkpoint.content();
        blocking(move || writer.lock().write(record, content)).await
    }

    /// Gives false if the records do not add up to the digest that they claim.
    fn replay(&mut self, mut records: Vec<Record>) -> bool {
        let content = Content::from_changes(records.iter_mut().flat_map(|record| record.changes.drain(..)));
        let last = records.pop().filter(|last| last.channel == self.channel);
        let Some(Record { position: Some((version, digest, sig)), deleted, result, overturns_nack, .. }) =
            last
        else {
            return true;
        };
        if content.digest() != digest {
            return false;
        }
        self.opened = Checkpoint {
            received: Some(Received { version, content, sig, deleted }),
            result,
            overturns_nack,
        };
        true
    }
}

impl Writer {
    fn write(&mut self, mut record: Record, content: Content) -> Result<(), Error> {
        // The values of a deleted channel must not linger in earlier records.
        let has_room = |written: &Written| written.total_bytes < 2 * written.snapshot_bytes + SLACK_BYTES;
        let (snapshot_bytes, total_bytes) =
            match self.written.take().filter(has_room).filter(|_| !record.deleted) {
                Some(written) => {
                    record.changes = written.content.diff(&content);
                    (written.snapshot_bytes, self.file.append(&record, written.total_bytes)?)
                }
                None => {
                    record.changes = content.snapshot();
                    self.file.replace(&record).map(|size_bytes| (size_bytes, size_bytes))?
                }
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
        Checkpoint { received: Some(received(version, content)), ..Checkpoint::default() }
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
