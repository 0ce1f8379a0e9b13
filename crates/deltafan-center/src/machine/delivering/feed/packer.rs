//! Packing large changes for relays, within a budget for the memory that packs take on their way.

use std::sync::Arc;

use deltafan_blobs::Budget;
use deltafan_core::pack::Packing;
use deltafan_core::{Changes, ChannelName, Manifest};

use crate::machine::publishing::blob_access::BlobAccess;

/// This is half of what one link may queue, so that packs alone never fill a queue and end a link.
const BUDGET_BYTES: usize = 256 << 20;
/// A lookup's pack may take this fraction of what is free, so that there is always room for a small one.
const SHARE_FRACTION: usize = 4;

/// Packs changes, or lists them if their pack fits neither the budget nor the disk. All clones share one budget.
///
/// Listing is the safe choice because a pack is a copy that a slow relay keeps alive, while listed values are shared
/// with the channel's own content.
#[derive(Clone)]
pub(crate) struct Packer {
    budget: Budget,
    blobs: Arc<dyn BlobAccess>,
}

/// The content that a transfer's changes lead to.
pub(super) struct Target<'a> {
    pub(super) content: &'a Manifest,
    /// Whether the relay has probably just held this content, as before a rollback.
    pub(super) is_a_return: bool,
}

impl Packer {
    pub(crate) fn new(blobs: Arc<dyn BlobAccess>) -> Self {
        Self { budget: Budget::new(BUDGET_BYTES), blobs }
    }

    /// The changes of a transfer.
    pub(super) fn between(&self, channel: &ChannelName, base: &Manifest, target: Target) -> Changes {
        self.pack(Packing::new(base, target.content), |packing| {
            self.blobs.packs().pack(channel, packing, &[], target.is_a_return).ok()
        })
    }

    /// The changes of a lookup, which lead back to a version that the relay needs only as a base.
    pub(super) fn back_to(&self, base: &Manifest, old: &Manifest) -> Changes {
        let max_bytes = self.budget.free_bytes() / SHARE_FRACTION;
        self.pack(Packing::for_a_base(base, old), |packing| packing.pack(&[], max_bytes).map(Changes::Packed))
    }

    fn pack(&self, packing: Packing, pack: impl FnOnce(&Packing) -> Option<Changes>) -> Changes {
        if Changes::are_worth_packing(packing.changes())
            && let Some(packed) = pack(&packing)
            && let Some(charged) = self.charge(packed)
        {
            return charged;
        }
        packing.into_changes().into()
    }

    /// Counts a pack in memory against the budget until it is dropped. `None` if it does not fit.
    fn charge(&self, changes: Changes) -> Option<Changes> {
        match changes {
            Changes::Packed(pack) => {
                let mut room = self.budget.try_reserve(pack.len())?;
                Some(Changes::Packed(room.charge(pack)))
            }
            other => Some(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use deltafan_blobs::BlobStores;
    use deltafan_core::Change;

    use super::*;

    #[test]
    fn large_changes_are_listed_while_the_budget_is_low_and_small_packs_still_fit() {
        let packer = Packer { budget: Budget::new(30_000), blobs: Arc::new(BlobStores::default()) };
        let mut noise = vec![0; 20_000];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        let changes = |value: &[u8]| {
            let content = Manifest::from_changes([Change::put("k".parse().unwrap(), value.to_vec())]);
            packer.between(
                &"c".parse().unwrap(),
                &Manifest::default(),
                Target { content: &content, is_a_return: false },
            )
        };
        let held = [changes(&noise), changes(&noise), changes(&[0; 20_000])];
        assert_eq!(held.each_ref().map(|changes| changes.listed().is_some()), [false, true, false]);
        drop(held);
        assert!(changes(&noise).listed().is_none());
    }
}
