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

/// How some versions were undone.
#[derive(Clone, PartialEq, Eq)]
struct Undoing {
    by: Version,
    was_rolling_out: bool,
}

/// The versions that `rollbacks` undid, in order and without overlaps. Each belongs to the first that undid it.
pub(super) fn undone_by(rollbacks: impl DoubleEndedIterator<Item = Rollback>) -> Box<[UndoneVersions]> {
    let mut by_number = RangeMap::new();
    // Newest first, so that an earlier rollback overwrites a later one.
    for rollback in rollbacks.rev() {
        let Some(by) = rollback.replaced.checked_add(1) else { continue };
        let replaced = rollback.replaced.get();
        let first = replaced.min(rollback.restored.get() + 1);
        by_number.insert(first..by.get(), Undoing { by, was_rolling_out: false });
        by_number.insert(replaced..by.get(), Undoing { by, was_rolling_out: rollback.ended_a_rollout });
    }
    let undone = by_number.into_iter().filter_map(|(numbers, undoing)| {
        Some(UndoneVersions {
            first: Version::new(numbers.start)?,
            last: Version::new(numbers.end - 1)?,
            by: undoing.by,
            was_rolling_out: undoing.was_rolling_out,
        })
    });
    undone.collect()
}
