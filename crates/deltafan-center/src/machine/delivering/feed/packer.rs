//! The memory that packs may take while they are on their way to relays.

use std::sync::Arc;

use deltafan_blobs::Budget;
use deltafan_core::pack::Packing;
use deltafan_core::{Changes, ChannelName, Manifest};

use crate::machine::publishing::blob_access::BlobAccess;

/// Half of what one link may queue, so that packs alone never end a link.
const BUDGET_BYTES: usize = 256 << 20;
/// A lookup's pack may take this fraction of what is free, so that there is always room for a small one.
const SHARE_FRACTION: usize = 4;

/// A pack is a copy that a slow relay keeps alive, while listed values are the channel's own. So changes are listed
/// when their pack fits neither the budget, which all copies of a packer share, nor the disk.
#[derive(Clone)]
pub(crate) struct Packer {
    budget: Budget,
    blobs: Arc<dyn BlobAccess>,
}

impl Packer {
    pub(crate) fn new(blobs: Arc<dyn BlobAccess>) -> Self {
        Self { budget: Budget::new(BUDGET_BYTES), blobs }
    }

    /// The changes of a transfer. It `is_a_return` if the relay has probably just held `target`.
    pub(super) fn between(
        &self,
        channel: &ChannelName,
        (base, target): (&Manifest, &Manifest),
        is_a_return: bool,
    ) -> Changes {
        self.pack(Packing::new(base, target), |packing| {
            self.blobs.packs().pack(channel, packing, &[], is_a_return).ok()
        })
    }

    /// The changes of a lookup, which lead back to a version that the relay needs only as a base.
    pub(super) fn back_to(&self, base: &Manifest, old: &Manifest) -> Changes {
        let max_bytes = self.budget.free_bytes() / SHARE_FRACTION;
        self.pack(Packing::for_a_base(base, old), |packing| packing.pack(&[], max_bytes).map(Changes::Packed))
    }

    fn pack(&self, packing: Packing, pack: impl FnOnce(&Packing) -> Option<Changes>) -> Changes {
        let charge = |changes| match changes {
            Changes::Packed(pack) => Some(Changes::Packed(self.budget.try_reserve(pack.len())?.charge(pack))),
            other => Some(other),
        };
        let packed = Changes::are_worth_packing(packing.changes()).then(|| pack(&packing)).flatten();
        packed.and_then(charge).unwrap_or_else(|| packing.into_changes().into())
    }
}

#[cfg(test)]
mod tests {
    use deltafan_blobs::BlobStores;
    use deltafan_core::Change;

    use super::*;

    #[test]
    fn large_changes_are_listed_while_the_budget_is_low_and_small_packs_still_fit() {
        let (packer, mut noise) =
            (Packer { budget: Budget::new(30_000), blobs: Arc::new(BlobStores::default()) }, vec![0; 20_000]);
        fastrand::Rng::with_seed(1).fill(&mut noise);
        let changes = |value: &[u8]| {
            let target = Manifest::from_changes([Change::put("k".parse().unwrap(), value.to_vec())]);
            packer.between(&"c".parse().unwrap(), (&Manifest::default(), &target), false)
        };
        let held = [changes(&noise), changes(&noise), changes(&[0; 20_000])];
        assert_eq!(held.each_ref().map(|changes| changes.listed().is_some()), [false, true, false]);
        drop(held);
        assert!(changes(&noise).listed().is_none());
    }
}
