//! The changes from one content to another: listed, packed, or in a blob of their own.
//!
//! A pack is one zstd frame of records, in which a value may be a patch of one that the receiver holds, or the
//! name of a blob. `docs/reference/protocol.md` has the format. Nothing in it is trusted: the digest of the result decides.

mod apply;
pub mod block;
mod patch;
mod reader;
mod steps;
mod writer;

use std::sync::Arc;

pub use apply::{Fetched, Receiver, Unapplied, Want};
use bytes::Bytes;
pub use reader::BadPack;
use serde::{Deserialize, Serialize};
pub use writer::Packing;

use crate::{Change, Value};

/// Changes of up to this size gain too little from packing to pay for it.
const MAX_LISTED_BYTES: usize = 1024;

/// What follows a record's key.
mod record {
    pub(super) const DELETED: u64 = 0;
    pub(super) const VALUE: u64 = 1;
    pub(super) const PATCHED: u64 = 2;
    pub(super) const BLOB: u64 = 3;
}

/// Changes as they travel. A copy is cheap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Changes {
    Listed(Arc<Vec<Change<Value>>>),
    /// A pack, which can be applied only to the content that it was packed against.
    Packed(Bytes),
    /// The records of a pack, which the receiver fetches unless it still holds the content that they lead to.
    InBlob(Value),
}

impl Changes {
    /// Whether a pack is likely to save bytes. Only a pack can name a blob to an edge.
    pub fn are_worth_packing(changes: &[Change<Value>]) -> bool {
        changes.iter().any(|change| change.blob().is_some())
            || changes.iter().map(Change::memory_bytes).sum::<usize>() > MAX_LISTED_BYTES
    }

    /// The changes, if they are listed.
    pub fn listed(&self) -> Option<&[Change<Value>]> {
        if let Self::Listed(changes) = self { Some(changes) } else { None }
    }

    /// The bytes of the keys and values, or of the pack. Blobs do not count.
    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Listed(changes) => changes.iter().map(Change::memory_bytes).sum(),
            Self::Packed(pack) => pack.len(),
            Self::InBlob(_) => 0,
        }
    }
}

impl Default for Changes {
    fn default() -> Self {
        Self::Listed(Arc::default())
    }
}

impl<Held: Into<Value>> From<Vec<Change<Held>>> for Changes {
    fn from(changes: Vec<Change<Held>>) -> Self {
        Self::Listed(Arc::new(changes.into_iter().map(Change::into_general).collect()))
    }
}
