//! One version of a channel, with its content and the size of the change that led to it.

use bytes::Bytes;
use deltafan_core::{
    Change, ChannelName, Manifest, Position, RolledBack, SignedPosition, UpdateKey, Value, Version,
    pack::block::BlockName,
};

use super::BadTransfer;
use crate::reclaim;

/// One version of a channel, with its content.
#[derive(Debug)]
pub struct Edition {
    pub channel: ChannelName,
    /// An edition that came from a lookup has no signatures, and so serves only as the start of a delta.
    pub signed: SignedPosition,
    pub content: Manifest,
    /// Whether this is the empty version that deleted the channel.
    pub deleted: bool,
    /// The earlier versions that were rolled back.
    pub(crate) rolled_back: RolledBack,
    pub(crate) step: Step,
}

/// The change by which the relay reached an edition. Most edges make the same step, so this tells the size of their
/// delta without computing it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Step {
    pub(crate) from: Version,
    pub(crate) size: Size,
    /// Whether it leads back to content that the relay, and so most edges, held a moment ago.
    pub(crate) is_a_return: bool,
    /// The small patches by which the edition's blobs came. They are pushed to the edges as they are.
    pub(crate) patches: Box<[(BlockName, Bytes)]>,
}

/// The size of some keys and values.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Size {
    /// Without their blobs.
    pub(crate) memory_bytes: usize,
    /// With their blobs.
    pub(crate) total_bytes: u64,
}

impl Size {
    pub(crate) fn of_all<'a>(contents: impl IntoIterator<Item = &'a Manifest>) -> Self {
        contents.into_iter().fold(Self::default(), |sum, content| Self {
            memory_bytes: sum.memory_bytes + content.memory_bytes(),
            total_bytes: sum.total_bytes + content.total_bytes(),
        })
    }

    /// An upper bound on the size of the difference. It is exact for the step by which the relay reached `to`.
    pub(crate) fn between(from: Option<&Edition>, to: &Edition) -> Self {
        match from {
            Some(from) if from.version() == to.version() => Self::default(),
            Some(from) if from.version() == to.step.from => to.step.size,
            from => Self::of_all(from.into_iter().chain([to]).map(|edition| &edition.content)),
        }
    }

    pub(super) fn of_changes(changes: &[Change<Value>]) -> Self {
        let memory_bytes = changes.iter().map(Change::memory_bytes).sum();
        let blob_bytes: u64 = changes.iter().filter_map(Change::blob).map(|blob| blob.bytes).sum();
        Self { memory_bytes, total_bytes: memory_bytes as u64 + blob_bytes }
    }
}

impl Edition {
    /// An edition with no known predecessor.
    pub fn new(channel: ChannelName, signed: SignedPosition, content: Manifest, deleted: bool) -> Self {
        let step = Step { size: Size::of_all([&content]), ..Step::default() };
        Self { channel, signed, content, deleted, rolled_back: RolledBack::default(), step }
    }

    /// Its version and digest.
    pub fn position(&self) -> Position {
        self.signed.position
    }

    /// Its version.
    pub fn version(&self) -> Version {
        self.signed.position.version
    }

    /// Whether the content has the digest, and a trusted key signed it.
    pub fn check(&self, keys: &[UpdateKey]) -> Result<(), BadTransfer> {
        if self.content.digest() != self.position().digest {
            return Err(BadTransfer::WrongDigest(self.version()));
        }
        // An empty version has a second signature, which says whether it is a deletion. A cache of an older format
        // lacks it. That is accepted, and edges then keep the content that they have.
        let is_borne_out = self.signed.empty_signatures.is_empty()
            || self.signed.bears_out(&self.channel, self.deleted, keys);
        if !self.signed.is_vouched_for(&self.channel, keys) || !is_borne_out {
            return Err(BadTransfer::Unsigned(self.version()));
        }
        Ok(())
    }
}

impl Drop for Edition {
    fn drop(&mut self) {
        if self.content.memory_bytes() >= reclaim::LARGE_BYTES {
            reclaim::drop_elsewhere(std::mem::take(&mut self.content));
        }
    }
}
