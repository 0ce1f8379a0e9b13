//! The changes from one content to another, listed or packed.
//!
//! A pack is one zstd frame of records, in which a value may be a patch of one that the receiver holds.
//! `docs/protocol.md` has the format. Nothing in a pack is trusted: the digest of the result decides.

mod patch;
mod reader;
mod writer;

use std::sync::Arc;

use bytes::Bytes;
pub use reader::BadPack;
use serde::{Deserialize, Serialize};

use crate::{Change, Content};

/// Changes of up to this size gain too little from packing to pay for it.
const MAX_LISTED_BYTES: usize = 1024;

/// What follows a record's key.
mod record {
    pub(super) const DELETED: u64 = 0;
    pub(super) const VALUE: u64 = 1;
    pub(super) const PATCHED: u64 = 2;
}

/// The low bits of a step of a value. The others are its length.
mod step {
    pub(super) const BITS: u32 = 2;
    pub(super) const INSERT: u64 = 0;
    pub(super) const COPY: u64 = 1;
    pub(super) const ADD: u64 = 2;
}

/// Changes as they travel. A copy is cheap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Changes {
    Listed(Arc<Vec<Change>>),
    /// It means something only beside the content that it was packed against.
    Packed(Bytes),
}

impl Changes {
    /// Whether [`Changes::packed`] is likely to save bytes.
    pub fn are_worth_packing(changes: &[Change]) -> bool {
        changes.iter().map(Change::size_bytes).sum::<usize>() > MAX_LISTED_BYTES
    }

    /// The changes from `base` to `target`, packed if that is worth it and takes at most `max_bytes`.
    pub fn between(base: &Content, target: &Content, max_bytes: usize) -> Self {
        let changes = base.diff(target);
        let pack = Self::are_worth_packing(&changes).then(|| writer::pack(base, target, &changes, max_bytes));
        pack.flatten().map_or_else(|| changes.into(), Self::Packed)
    }

    /// The changes from `base` to `target`, packed however few they are.
    pub fn packed(base: &Content, target: &Content) -> Self {
        let changes = base.diff(target);
        writer::pack(base, target, &changes, usize::MAX).map_or_else(|| changes.into(), Self::Packed)
    }

    /// The list of changes. A pack is refused as soon as its keys and values pass `max_bytes`.
    pub fn unpack(self, base: &Content, max_bytes: usize) -> Result<Vec<Change>, BadPack> {
        match self {
            Self::Listed(changes) => Ok(Arc::unwrap_or_clone(changes)),
            Self::Packed(pack) => reader::unpack(&pack, base, max_bytes),
        }
    }

    /// The changes, unless they are packed.
    pub fn listed(&self) -> Option<&[Change]> {
        match self {
            Self::Listed(changes) => Some(changes),
            Self::Packed(_) => None,
        }
    }

    /// The bytes of the keys and values, or of the pack.
    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Listed(changes) => changes.iter().map(Change::size_bytes).sum(),
            Self::Packed(pack) => pack.len(),
        }
    }
}

impl Default for Changes {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl From<Vec<Change>> for Changes {
    fn from(changes: Vec<Change>) -> Self {
        Self::Listed(Arc::new(changes))
    }
}
