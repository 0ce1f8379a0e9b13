//! Which of a channel's versions were rolled back, as relays and edges are told it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Version;

/// Only this many of the newest ranges are kept, so that they always fit in the header of an update.
const MOST_RANGES: usize = 16;

/// Versions in a row that were rolled back. The version after `last` is a rollback.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionRange {
    pub first: Version,
    pub last: Version,
}

/// The versions that a channel's newest rollbacks undid. A clone is cheap, and an empty one takes no memory of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<VersionRange>", into = "Vec<VersionRange>")]
pub struct RolledBack(Option<Arc<Vec<VersionRange>>>);

impl RolledBack {
    /// Whether `version` is among them.
    pub fn contains(&self, version: Version) -> bool {
        self.ranges().any(|range| (range.first..=range.last).contains(&version))
    }

    /// Whether any of them is later than `version`.
    pub fn has_any_after(&self, version: Version) -> bool {
        self.ranges().any(|range| range.last > version)
    }

    /// Those whose rollbacks an edge passes on its way from the version `from` to the version `to`.
    #[must_use]
    pub fn between(&self, from: Version, to: Version) -> Self {
        self.ranges().filter(|range| from <= range.last && range.last < to).collect()
    }

    /// Adds the versions of `other`.
    pub fn add(&mut self, other: &Self) {
        if other.0.is_some() {
            *self = self.ranges().chain(other.ranges()).collect();
        }
    }

    /// Oldest first. No two overlap or touch.
    fn ranges(&self) -> impl Iterator<Item = VersionRange> {
        self.0.iter().flat_map(|ranges| ranges.iter().copied())
    }
}

impl FromIterator<VersionRange> for RolledBack {
    fn from_iter<Ranges: IntoIterator<Item = VersionRange>>(ranges: Ranges) -> Self {
        let is_valid = |range: &VersionRange| !range.first.is_zero() && range.first <= range.last;
        let mut sorted: Vec<_> = ranges.into_iter().filter(is_valid).collect();
        sorted.sort_unstable_by_key(|range| range.first);
        let mut joined = Vec::<VersionRange>::new();
        for range in sorted {
            match joined.last_mut() {
                Some(before) if range.first.previous() <= before.last => {
                    before.last = before.last.max(range.last);
                }
                _ => joined.push(range),
            }
        }
        let newest = &joined[joined.len().saturating_sub(MOST_RANGES)..];
        Self((!newest.is_empty()).then(|| Arc::new(newest.to_vec())))
    }
}

impl From<Vec<VersionRange>> for RolledBack {
    fn from(ranges: Vec<VersionRange>) -> Self {
        ranges.into_iter().collect()
    }
}

impl From<RolledBack> for Vec<VersionRange> {
    fn from(rolled_back: RolledBack) -> Self {
        rolled_back.ranges().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(ranges: impl IntoIterator<Item = (u32, u32)>) -> RolledBack {
        ranges
            .into_iter()
            .map(|(first, last)| VersionRange { first: first.into(), last: last.into() })
            .collect()
    }

    #[test]
    fn ranges_are_joined_and_those_that_make_no_sense_are_dropped() {
        let mut rolled_back = of([(9, 9), (0, 30), (2, 3), (20, 12)]);
        rolled_back.add(&of([(4, 5), (3, 3)]));
        let json = serde_json::to_string(&rolled_back).unwrap();
        assert_eq!(json, r#"[{"first":2,"last":5},{"first":9,"last":9}]"#);
        assert_eq!(serde_json::from_str::<RolledBack>(&json).unwrap(), rolled_back);
    }

    #[test]
    fn an_edge_is_told_only_of_the_rollbacks_that_it_passes() {
        let rolled_back = of([(2, 3), (6, 6)]);
        assert_eq!(rolled_back.between(0.into(), 7.into()), rolled_back);
        assert_eq!(rolled_back.between(3.into(), 6.into()), of([(2, 3)]));
        assert_eq!(rolled_back.between(4.into(), 9.into()), of([(6, 6)]));
        assert_eq!(rolled_back.between(7.into(), 8.into()), RolledBack::default());
    }

    #[test]
    fn only_the_newest_ranges_are_kept() {
        let rolled_back = of((1..=100).map(|step| (2 * step, 2 * step)));
        assert_eq!(rolled_back, of((85..=100).map(|step| (2 * step, 2 * step))));
        assert!(rolled_back.contains(170.into()) && !rolled_back.contains(168.into()));
    }
}
