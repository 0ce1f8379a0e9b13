//! How far a version has got.

mod curves;
mod edges;
mod ripening;
mod waits;
mod why;

use std::collections::BTreeMap;

use deltafan_api::{Counts, RegionCounts, Status};
use deltafan_core::{Region, Version};

pub(crate) use self::curves::Curves;
pub(crate) use self::ripening::Ripening;
pub(crate) use self::waits::Waits;
use super::channel::{Channel, Outcome};
use super::context::Context;
use super::ledger::Target;

/// Whether `part` is at least `percent` of `whole`.
pub(crate) fn reaches(part: u64, whole: u64, percent: f64) -> bool {
    // Percentages such as 99.9 have no exact binary form, and must not cost an edge more.
    const SLACK: f64 = 1e-6;
    part as f64 * 100.0 + SLACK >= percent * whole as f64 && (part > 0 || whole == 0 || percent == 0.0)
}

impl Channel {
    pub(crate) fn target(&self, version: Version) -> Target {
        let rollout = self.head.record.live_rollout();
        Target { version, rolling_out: rollout.is_some_and(|rollout| version >= rollout.version) }
    }

    /// Before the first publish, edges are judged by the version that they wait for.
    fn newest_target(&self) -> Target {
        self.target(self.head.version().max(Version::from(1)))
    }

    pub(crate) fn newest_counts(&self) -> Counts {
        self.ledger.counts(self.newest_target())
    }

    /// How the edges stand with `version` now.
    pub(crate) fn outcome(&self, version: Version, rolled_back: bool, context: &Context) -> Outcome {
        let target = self.target(version);
        let mut regions: BTreeMap<&Region, Counts> = BTreeMap::new();
        for (standing, edges) in self.ledger.cohorts() {
            standing.count(target, edges, regions.entry(&context.relays[standing.relay].region).or_default());
        }
        let describe = |(region, counts): (&Region, Counts)| RegionCounts {
            region: region.clone(),
            counts: counts.summed(),
        };
        Outcome {
            counts: self.ledger.counts(target),
            regions: regions.into_iter().map(describe).collect(),
            reasons: self.reasons(version),
            rolled_back,
        }
    }

    fn status(&self, version: Version, reached: Option<bool>, context: &Context) -> Status {
        let frozen = self.history.outcome(version).filter(|outcome| outcome.rolled_back).cloned();
        let Outcome { counts, regions, reasons, rolled_back } =
            frozen.unwrap_or_else(|| self.outcome(version, false, context));
        let reached = if rolled_back { Some(false) } else { reached };
        Status { channel: self.name.clone(), version, counts, regions, reasons, rolled_back, reached }
    }
}
