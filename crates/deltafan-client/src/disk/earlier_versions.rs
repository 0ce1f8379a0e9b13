//! The versions before the applied one that an application may still go back to.
//!
//! They lie in `PATH.earlier` beside the local copy, and share its blobs. The file does not depend on what the copy
//! holds, so a crash between the saving of the two loses nothing.

use std::path::Path;

use deltafan_blobs::BlobStore;
use deltafan_core::replica::Received;
use deltafan_core::{Change, ChannelName, Digest, Manifest, Signature, Value, Version};
use serde::{Deserialize, Serialize};

use super::RecordFile;
use crate::error::Error;

#[derive(Clone, Debug)]
pub(super) struct EarlierVersions(RecordFile);

#[derive(Serialize, Deserialize)]
struct Record {
    channel: ChannelName,
    versions: Vec<Stored>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: Version,
    digest: Digest,
    sig: Signature,
    deleted: bool,
    /// The changes from the version before it in the record. Those of the first version make a snapshot.
    changes: Vec<Change<Value>>,
}

/// Connects a stored change to its blob in the store, if it names one. If the blob is gone, the change deletes its key.
pub(super) fn resolve_blob(change: Change<Value>, blobs: &BlobStore) -> Change<Value> {
    Change { key: change.key, value: change.value.and_then(|value| blobs.resolve(value)) }
}

impl EarlierVersions {
    pub(super) fn beside(copy: &Path) -> Self {
        Self(RecordFile::new(copy.with_added_extension("earlier"), "earlier"))
    }

    /// Reads the versions, and leaves out any that has lost a blob. This blocks.
    pub(super) fn read(
        &self,
        channel: &ChannelName,
        blobs: &BlobStore,
    ) -> Result<Vec<Received<Manifest>>, Error> {
        let Some(record) = self.0.read_last::<Record>()?.filter(|record| record.channel == *channel) else {
            return Ok(Vec::new());
        };
        let mut versions = Vec::new();
        let mut content = Manifest::default();
        for Stored { version, digest, sig, deleted, changes } in record.versions {
            content = content.apply(changes.into_iter().map(|change| resolve_blob(change, blobs)));
            if content.digest() == digest {
                versions.push(Received { version, content: content.clone(), sig, deleted });
            }
        }
        Ok(versions)
    }

    /// Stores the versions in place of those before. Their blobs were synced when they were acked. This blocks.
    pub(super) fn write(&self, channel: ChannelName, versions: Vec<Received<Manifest>>) -> Result<(), Error> {
        if versions.is_empty() {
            return self.0.remove();
        }
        let mut record = Record { channel, versions: Vec::new() };
        let mut before = Manifest::default();
        for Received { version, content, sig, deleted } in versions {
            let changes = before.diff(&content);
            record.versions.push(Stored { version, digest: content.digest(), sig, deleted, changes });
            before = content;
        }
        self.0.replace(&record).map(drop)
    }
}
