//! What a subscriber is to be sent next.

use std::sync::Arc;

use deltafan_core::{Changes, Content, Signature, UpdateKey, Version, protocol::Update};

use super::notice::{EdgeError, Notice};
use crate::replication::Edition;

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

    /// At least the bytes of the keys and values that it will hold.
    pub fn most_bytes(&self) -> usize {
        match &self.from {
            Some(from) if from.version() == self.to.version() => 0,
            Some(from) if from.version() == self.to.step.from => self.to.step.size_bytes,
            Some(from) => from.content.size_bytes() + self.to.content.size_bytes(),
            None => self.to.content.size_bytes(),
        }
    }

    /// Works the update out, with its changes listed.
    pub fn to_update(&self) -> Update {
        self.to_update_with(|old, new| old.diff(new).into())
    }

    /// Works the update out, with the changes that `between` finds from one content to the other.
    pub fn to_update_with(&self, between: impl FnOnce(&Content, &Content) -> Changes) -> Update {
        let (to, from) = (&self.to, self.from.as_ref().map(|from| from.content.clone()).unwrap_or_default());
        Update {
            channel: to.channel.clone(),
            from: self.from_version(),
            version: to.version(),
            digest: to.position().digest,
            sig: self.sig,
            deleted: to.deleted,
            empty_sig: self.empty_sig(),
            changes: between(&from, &to.content),
        }
    }
}
