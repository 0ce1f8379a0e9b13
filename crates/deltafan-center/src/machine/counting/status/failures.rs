//! Putting the failures that history has stored for a version back into its counts, when the ledger no longer
//! shows them.
//!
//! Such an edge has left, or else the ledger has lost its nack and counts it in some other state. It is moved
//! from that count to `failed`, so that it does not count twice.

use deltafan_api::{Counts, RegionCounts};

/// The count in which the ledger may have an edge that has failed.
#[derive(Debug, Clone, Copy)]
enum Source {
    Left,
    Acked,
    Held,
    OfflineAndUnlisted,
    Offline,
    Pending,
    Nowhere,
}

impl Source {
    /// The likeliest first.
    const ALL: [Self; 7] = [
        Self::Left,
        Self::Acked,
        Self::Held,
        Self::OfflineAndUnlisted,
        Self::Offline,
        Self::Pending,
        Self::Nowhere,
    ];

    /// Moves up to `most` edges from this count to `failed`, and returns how many it moved.
    fn take(self, most: u64, counts: &mut Counts) -> u64 {
        let unlisted = counts.total.saturating_sub(counts.held + counts.expected).min(counts.offline);
        let edges = most.min(match self {
            Self::Left => counts.left,
            Self::Acked => counts.acked,
            Self::Held => counts.held,
            Self::OfflineAndUnlisted => unlisted,
            Self::Offline => counts.offline - unlisted,
            Self::Pending => counts.pending,
            Self::Nowhere => most,
        });
        match self {
            Self::Left => counts.left -= edges,
            Self::Acked => counts.acked -= edges,
            Self::Held => counts.held -= edges,
            Self::OfflineAndUnlisted | Self::Offline => counts.offline -= edges,
            Self::Pending => counts.pending -= edges,
            Self::Nowhere => {}
        }
        // The other sources are not on the version's list, and a failed edge is.
        if !matches!(self, Self::Acked | Self::Offline | Self::Pending) {
            counts.expected += edges;
        }
        counts.failed += edges;
        counts.received = counts.received.min(counts.acked);
        *counts = counts.summed();
        edges
    }
}

/// How many failures were put back from each of [`Source::ALL`].
pub(super) struct Restored([u64; Source::ALL.len()]);

/// Gives `counts` as many failures as history has stored.
pub(super) fn restore_failures(counts: &mut Counts, stored: &Counts) -> Restored {
    Restored(Source::ALL.map(|source| source.take(stored.failed.saturating_sub(counts.failed), counts)))
}

impl Restored {
    pub(super) fn edges(&self) -> u64 {
        self.0.iter().sum()
    }

    /// Makes the same changes in the regions, so that they still add up to the fleet's counts.
    ///
    /// The fleet's count decides how many failures to put back. A region may show fewer than it did only
    /// because a failed edge has moved to another region.
    pub(super) fn spread(mut self, regions: &mut Vec<RegionCounts>, stored: &[RegionCounts]) {
        if self.edges() == 0 {
            return;
        }
        for former in stored {
            if !regions.iter().any(|region| region.region == former.region) {
                regions.push(RegionCounts { region: former.region.clone(), counts: Counts::default() });
            }
        }
        for (source, edges) in Source::ALL.into_iter().zip(&mut self.0) {
            for region in regions.iter_mut() {
                // Regions that have lost failures go first. The next loop takes the rest from any region.
                let former = stored.iter().find(|former| former.region == region.region);
                let lost =
                    former.map_or(0, |former| former.counts.failed.saturating_sub(region.counts.failed));
                *edges -= source.take(lost.min(*edges), &mut region.counts);
            }
            for region in regions.iter_mut() {
                *edges -= source.take(*edges, &mut region.counts);
            }
        }
        regions.retain(|region| region.counts.total + region.counts.left > 0);
        regions.sort_by(|left, right| left.region.cmp(&right.region));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn region(name: &str, counts: Counts) -> RegionCounts {
        RegionCounts { region: name.parse().unwrap(), counts: counts.summed() }
    }

    #[test]
    fn a_failed_edge_that_has_moved_to_another_region_counts_once() {
        let one_failed = Counts { failed: 1, expected: 1, ..Counts::default() };
        let two_failed = Counts { failed: 2, expected: 2, ..Counts::default() };
        let stored = [region("eu", two_failed)];
        let mut regions = vec![region("us", Counts { left: 1, ..one_failed })];
        let mut fleet = regions[0].counts;

        restore_failures(&mut fleet, &stored[0].counts).spread(&mut regions, &stored);
        assert_eq!(fleet, two_failed.summed());
        assert_eq!(regions, [region("us", two_failed)]);
    }
}
