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
    /// It is boxed so that a delivery stays small, since one is made for every edge and update.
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

/// An update whose changes have not been computed yet. Thousands of subscribers share the same one.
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

    /// A signature that identifies everything in the update except the version that it starts from. Encodings
    /// are shared under this key.
    ///
    /// An empty version is identified by its second signature. One that was read from an older cache gains
    /// that signature when the link comes up, and must then be encoded again.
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

    /// An upper bound on the size of the keys and values that it will hold.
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

    /// The update for an edge that takes packs. With `may_list`, changes that are too few to be worth packing
    /// are listed.
    pub fn to_packed(&self, stores: &BlobStores, may_list: bool) -> Update {
        let base = self.base();
        let step = &self.to.step;
        let packing = Packing::new(&base, &self.to.content);
        if may_list && !Changes::are_worth_packing(packing.changes()) {
            return self.with_changes(packing.into_changes().into());
        }
        let changes =
            stores.pack(&self.to.channel, &packing, &step.patches, step.is_a_return && self.from.is_some());
        // A large pack is stored as a blob for the edge to fetch. While the disk is full, it is sent in the
        // update.
        let pushed = || packing.pack(&step.patches, usize::MAX).map(Changes::Packed);
        self.with_changes(changes.ok().or_else(pushed).unwrap_or_default())
    }

    /// The update, with `changes` as its body.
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
            rolled_back: to.rolled_back.between(self.from_version(), to.version()),
            changes,
        }
    }
}
