//! What a subscriber is to be sent next.

use std::sync::Arc;

use deltafan_blobs::BlobStores;
use deltafan_core::{Changes, Manifest, Signature, UpdateKey, Version, pack::Packing, protocol::Update};

use super::notice::{EdgeError, Notice};
use crate::replication::{Edition, Size};

/// One message, or one update in as many parts as it takes.
#[derive(Debug)]
pub enum Delivery {
    Update(Difference),
    /// Boxed, so that a delivery stays small for the sweep.
    Notice(Box<Notice>),
}

impl Delivery {
    /// Whether this is the response to a pull. A pull goes on waiting after any other delivery.
    pub fn ends_pull(&self) -> bool {
        let Self::Notice(notice) = self else { return true };
        match **notice {
            Notice::Current(..)
            | Notice::Pong(_)
            | Notice::Error(_, EdgeError::Stale | EdgeError::Deleted) => false,
            Notice::Audit(..) | Notice::Error(..) => true,
        }
    }
}

impl From<Notice> for Delivery {
    fn from(notice: Notice) -> Self {
        Self::Notice(Box::new(notice))
    }
}

/// An update that has not been worked out yet. Thousands of subscribers share the same one.
#[derive(Clone, Debug)]
pub struct Difference {
    /// `None` for a snapshot.
    pub from: Option<Arc<Edition>>,
    pub to: Arc<Edition>,
    /// The key that the subscriber checks signatures with.
    key: UpdateKey,
    sig: Signature,
}

impl Difference {
    /// `None` while `to` has no signature by `key`, as for a moment after a key is added.
    pub fn signed_by(key: &UpdateKey, from: Option<&Arc<Edition>>, to: &Arc<Edition>) -> Option<Self> {
        Some(Self { key: *key, sig: to.signed.signature_by(key)?, from: from.cloned(), to: Arc::clone(to) })
    }

    /// A signature that stands for everything in the update but its start, so encodings can be shared
    /// by it. An empty version from an older cache gains its second signature when the link comes up.
    pub fn identity(&self) -> Signature {
        self.empty_sig().unwrap_or(self.sig)
    }

    fn empty_sig(&self) -> Option<Signature> {
        self.to.signed.empty_signature_by(&self.key)
    }

    /// The version that it starts from.
    pub fn from_version(&self) -> Version {
        self.from.as_ref().map_or(Version::ZERO, |from| from.version())
    }

    /// At least the size of the keys and values that it will hold.
    pub(crate) fn most_bytes(&self) -> Size {
        Size::between(self.from.as_deref(), &self.to)
    }

    /// The content that it starts from.
    pub fn base(&self) -> Manifest {
        self.from.as_ref().map(|from| from.content.clone()).unwrap_or_default()
    }

    /// The update with its changes listed, which an edge can take only if none is a blob.
    pub fn to_update(&self) -> Update {
        self.with_changes(self.base().diff(&self.to.content).into())
    }

    /// The update for an edge that takes packs. Few changes are listed, if that is allowed.
    pub fn to_packed(&self, stores: &BlobStores, may_list: bool) -> Update {
        let (base, step) = (self.base(), &self.to.step);
        let packing = Packing::new(&base, &self.to.content);
        if may_list && !Changes::are_worth_packing(packing.changes()) {
            return self.with_changes(packing.into_changes().into());
        }
        let changes =
            stores.pack(&self.to.channel, &packing, &step.patches, step.is_a_return && self.from.is_some());
        // While the disk is full, even a large pack is pushed.
        let pushed = || packing.pack(&step.patches, usize::MAX).map(Changes::Packed);
        self.with_changes(changes.ok().or_else(pushed).unwrap_or_default())
    }

    /// The update, as far as `changes` do not tell it.
    pub fn with_changes(&self, changes: Changes) -> Update {
        let to = &self.to;
        Update {
            channel: to.channel.clone(),
            from: self.from_version(),
            version: to.version(),
            digest: to.position().digest,
            sig: self.sig,
            deleted: to.deleted,
            empty_sig: self.empty_sig(),
            changes,
        }
    }
}
