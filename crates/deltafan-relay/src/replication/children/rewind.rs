//! Replying to a child's lookup from the parent's own history, as work for any thread.

use std::sync::Arc;

use deltafan_core::{Changes, pack::Packing};
use deltafan_link::{Down, Lookup, LookupOutcome};

use crate::replication::{ChannelView, Edition, Size};

/// Larger changes are listed. A list shares its values with the parent's history, and so takes no more memory.
const MAX_LOOKUP_PACK_BYTES: usize = 4 << 20;

/// The way from a child's stable version, `base`, back to the version that it has asked about, `old`.
#[derive(Debug)]
pub(in crate::replication) struct Rewind {
    lookup: Lookup,
    base: Arc<Edition>,
    old: Arc<Edition>,
}

impl Rewind {
    /// `None` if the parent's history cannot settle the lookup, which then goes to the center.
    pub(super) fn of(view: &ChannelView, lookup: &Lookup) -> Option<Self> {
        let base = view.find(lookup.base)?;
        let old = view.find(lookup.version)?;
        let is_same_history = lookup.signed.as_ref().is_none_or(|signed| signed.position == old.position());
        if !is_same_history || lookup.version >= lookup.base {
            return None;
        }
        Some(Self { lookup: lookup.clone(), base: Arc::clone(base), old: Arc::clone(old) })
    }

    /// Roughly the bytes that making the reply goes through.
    pub(in crate::replication) fn size_bytes(&self) -> usize {
        Size::between(Some(&self.old), &self.base).memory_bytes
    }

    pub(in crate::replication) fn into_reply(self) -> Down {
        let packing = Packing::for_a_base(&self.base.content, &self.old.content);
        let changes = match packing.pack(&[], MAX_LOOKUP_PACK_BYTES) {
            Some(pack) => Changes::Packed(pack),
            None => packing.into_changes().into(),
        };
        Down::LookedUp {
            lookup: self.lookup,
            outcome: LookupOutcome::Found { position: self.old.position(), changes },
        }
    }
}
