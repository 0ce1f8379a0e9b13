//! Which versions have been rolled back. A rollback undoes every version above the one that it restores.

use deltafan_core::Version;
use rangemap::RangeMap;

use crate::machine::counting::ledger::UndoneVersions;

/// One rollback.
#[derive(Debug, Clone, Copy)]
pub(super) struct Rollback {
    /// The version that it went back to.
    pub(super) restored: Version,
    /// The version that was the newest until then.
    pub(super) replaced: Version,
    /// Whether `replaced` was still rolling out.
    pub(super) ended_a_rollout: bool,
}

/// The versions that `rollbacks` undid, in order and without overlaps. Each belongs to the first that undid it.
pub(super) fn undone_by(rollbacks: impl DoubleEndedIterator<Item = Rollback>) -> Box<[UndoneVersions]> {
    let mut by_number = RangeMap::new();
    for rollback in rollbacks.rev() {
        let Some(by) = rollback.replaced.checked_add(1) else { continue };
        let replaced = rollback.replaced.get();
        by_number.insert(replaced.min(rollback.restored.get() + 1)..by.get(), (by, false));
        by_number.insert(replaced..by.get(), (by, rollback.ended_a_rollout));
    }
    let describe = |(numbers, (by, was_rolling_out)): (std::ops::Range<u64>, (Version, bool))| {
        Some(UndoneVersions {
            first: Version::new(numbers.start)?,
            last: Version::new(numbers.end - 1)?,
            by,
            was_rolling_out,
        })
    };
    by_number.into_iter().filter_map(describe).collect()
}
