//! Content as an application sees it, with every value in memory.

use std::ops::Deref;

use bytes::Bytes;

use crate::{Change, Key, Manifest, Value};

/// The whole content of one version. It never changes, and cloning it costs nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Content(Manifest);

/// A manifest is no [`Content`] while some of its values are blobs.
#[derive(Debug, thiserror::Error)]
#[error("some values are on disk, and not in memory")]
pub struct HasBlobs;

impl Content {
    /// The content that a snapshot's changes describe.
    pub fn from_changes(changes: impl IntoIterator<Item = Change>) -> Self {
        Self::default().apply(changes)
    }

    /// This content after `changes`. Of two changes to one key, the later wins.
    #[must_use]
    pub fn apply(&self, changes: impl IntoIterator<Item = Change>) -> Self {
        Self(self.0.apply(changes))
    }

    /// The bytes of all values.
    pub fn value_bytes(&self) -> usize {
        self.0.value_bytes() as usize
    }

    /// The bytes of all keys and values.
    pub fn size_bytes(&self) -> usize {
        self.0.memory_bytes()
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Option<&Bytes> {
        self.0.get(key)?.in_memory()
    }

    /// Every key and value, in the order of the keys' hashes.
    pub fn iter(&self) -> impl Iterator<Item = (&Key, &Bytes)> {
        self.iter_hashed().map(|(key, value, _)| (key, value))
    }

    /// As [`Self::iter`], with the SHA-256 of each value.
    pub fn iter_hashed(&self) -> impl Iterator<Item = (&Key, &Bytes, &[u8; 32])> {
        self.0.iter_hashed().filter_map(|(key, value, hash)| Some((key, value.in_memory()?, hash)))
    }

    /// The net changes that turn this content into `target`, sorted by key.
    pub fn diff(&self, target: &Self) -> Vec<Change> {
        let in_memory = |change: Change<Value>| Change {
            key: change.key,
            value: change.value.and_then(|value| value.in_memory().cloned()),
        };
        self.0.diff(target).into_iter().map(in_memory).collect()
    }

    /// Every key and value as a change, sorted by key.
    pub fn snapshot(&self) -> Vec<Change> {
        Self::default().diff(self)
    }
}

impl Deref for Content {
    type Target = Manifest;

    fn deref(&self) -> &Manifest {
        &self.0
    }
}

impl From<Content> for Manifest {
    fn from(content: Content) -> Self {
        content.0
    }
}

impl TryFrom<Manifest> for Content {
    type Error = HasBlobs;

    fn try_from(manifest: Manifest) -> Result<Self, HasBlobs> {
        if manifest.has_blobs() { Err(HasBlobs) } else { Ok(Self(manifest)) }
    }
}
