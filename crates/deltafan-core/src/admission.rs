//! The rule that says which edges may have a version that is rolling out.

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::{ChannelName, EdgeId, Labels, Region, Version};

/// The waves admitted so far. An edge is admitted if any part of the rule takes it; the default
/// admits nobody. The center and every relay come to the same result without a list of edges.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Admission {
    /// Edges that carry all the labels of one of these sets.
    pub labels: Vec<Labels>,
    /// Edges behind a relay in one of these regions.
    pub regions: Vec<Region>,
    /// Edges whose [`Admission::rank`], minus `origin` and wrapping around, is at most this. `u64::MAX`
    /// admits every edge.
    pub max_rank: Option<u64>,
    /// The rank at which shares begin.
    pub origin: u64,
}

impl Admission {
    /// An edge's place in the order of one rollout: the same on every relay, and new each version.
    pub fn rank(channel: &ChannelName, version: Version, edge: &EdgeId) -> u64 {
        let hash = Sha256::new()
            .chain_update(version.get().to_be_bytes())
            .chain_update(channel.as_str())
            .chain_update("\n")
            .chain_update(edge.as_str())
            .finalize();
        hash.iter().take(8).fold(0, |rank, byte| rank << 8 | u64::from(*byte))
    }

    /// Whether `edge` may have the candidate `version` of `channel`.
    pub fn admits(
        &self,
        channel: &ChannelName,
        version: Version,
        edge: &EdgeId,
        labels: &Labels,
        region: &Region,
    ) -> bool {
        self.regions.contains(region)
            || self.labels.iter().any(|wanted| labels.includes(wanted))
            || self.max_rank.is_some_and(|max| {
                max == u64::MAX || Self::rank(channel, version, edge).wrapping_sub(self.origin) <= max
            })
    }
}
