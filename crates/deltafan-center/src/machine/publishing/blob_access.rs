//! What the machine's jobs need of blobs. Nothing on the machine's own task uses it.

use bytes::Bytes;
use deltafan_blobs::BlobStores;
use deltafan_core::{Blob, ChannelName};

/// The shell's side of large values. Both calls may block.
pub trait BlobAccess: Send + Sync {
    /// The bytes of a blob that is small enough to compare as text.
    fn read(&self, channel: &ChannelName, blob: Blob) -> Option<Bytes>;

    /// Where to keep the packs that are too large to push.
    fn packs(&self) -> &BlobStores;
}

/// For a center without a store, which keeps its blobs and its packs alike.
impl BlobAccess for BlobStores {
    fn read(&self, channel: &ChannelName, blob: Blob) -> Option<Bytes> {
        self.get(channel)?.find(blob.sha256)?.load().ok()
    }

    fn packs(&self) -> &BlobStores {
        self
    }
}
