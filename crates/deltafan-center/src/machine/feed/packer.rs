//! The memory that packs may take while they are on their way to relays.

use std::sync::Arc;

use bytes::Bytes;
use deltafan_core::{Changes, Content};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Half of what one link may queue, so that packs alone never end a link.
const BUDGET_BYTES: usize = 256 << 20;
/// One pack may take this fraction of what is free, so that there is always room for a small one.
const SHARE_FRACTION: usize = 4;

/// A pack is a copy that a slow relay keeps alive, while listed values are the channel's own. So changes
/// are listed when their pack does not fit the budget, which all copies of a packer share.
#[derive(Debug, Clone)]
pub(crate) struct Packer(Arc<Semaphore>);

struct Charged {
    pack: Bytes,
    _bytes: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.pack
    }
}

impl Default for Packer {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(BUDGET_BYTES)))
    }
}

impl Packer {
    pub(super) fn between(&self, base: &Content, target: &Content) -> Changes {
        match Changes::between(base, target, self.0.available_permits() / SHARE_FRACTION) {
            Changes::Packed(pack) => match Arc::clone(&self.0).try_acquire_many_owned(pack.len() as u32) {
                Ok(bytes) => Changes::Packed(Bytes::from_owner(Charged { pack, _bytes: bytes })),
                Err(_) => base.diff(target).into(),
            },
            listed => listed,
        }
    }
}

#[cfg(test)]
mod tests {
    use deltafan_core::Change;

    use super::*;

    #[test]
    fn large_changes_are_listed_while_the_budget_is_low_and_small_packs_still_fit() {
        let (packer, mut noise) = (Packer(Arc::new(Semaphore::new(100_000))), vec![0; 20_000]);
        fastrand::Rng::with_seed(1).fill(&mut noise);
        let changes = |value: &[u8]| {
            let target = Content::from_changes([Change::put("k".parse().unwrap(), value.to_vec())]);
            packer.between(&Content::default(), &target)
        };
        let held = [changes(&noise), changes(&noise), changes(&[0; 20_000])];
        assert_eq!(held.each_ref().map(|changes| changes.listed().is_some()), [false, true, false]);
        drop(held);
        assert!(changes(&noise).listed().is_none());
    }
}
