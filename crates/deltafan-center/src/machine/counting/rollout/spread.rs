//! Choosing where a share begins, so that even a small one spreads over the regions.
//!
//! The rule itself must not depend on the region, or an edge could enter a share by moving.

/// An edge that a share may take.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RankedEdge {
    pub(super) rank: u64,
    /// The number of its region.
    pub(super) region: usize,
    pub(super) is_online: bool,
}

/// A place at which the share could begin. The least is the best, and the fields are compared in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Start {
    is_offline: bool,
    unevenness: i64,
    rank: u64,
}

/// Finds where in the ring of ranks a share of `wanted` edges should begin, so that each region gets as
/// nearly as possible its proportional part. `regions` is the number of regions.
///
/// The share begins at an online edge if there is one, so that somebody in it can answer.
pub(super) fn most_even_origin(mut ring: Vec<RankedEdge>, regions: usize, wanted: usize) -> u64 {
    ring.sort_unstable();

    // How far each region is above its part, multiplied by the number of edges so that it is a whole number.
    let mut surpluses = vec![0_i64; regions];
    let one_edge = ring.len() as i64;
    for (place, edge) in ring.iter().enumerate() {
        surpluses[edge.region] += i64::from(place < wanted) * one_edge - wanted as i64;
    }
    let mut unevenness: i64 = surpluses.iter().map(|surplus| surplus.abs()).sum();
    // Slide the share once around the ring. At each step its first edge leaves it, and the next one enters.
    let mut best: Option<Start> = None;
    for (place, leaving) in ring.iter().enumerate() {
        let start = Start { is_offline: !leaving.is_online, unevenness, rank: leaving.rank };
        best = Some(best.map_or(start, |best| best.min(start)));
        let entering = ring[(place + wanted) % ring.len()];
        for (region, change) in [(leaving.region, -one_edge), (entering.region, one_edge)] {
            unevenness += (surpluses[region] + change).abs() - surpluses[region].abs();
            surpluses[region] += change;
        }
    }
    best.map_or(0, |best| best.rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is an edge's region, and its place the edge's rank. A capital is offline.
    fn origin(ring: &str, wanted: usize) -> u64 {
        let edge = |(rank, letter): (u64, u8)| RankedEdge {
            rank,
            region: usize::from(letter.to_ascii_lowercase() - b'a'),
            is_online: letter.is_ascii_lowercase(),
        };
        most_even_origin((0..).zip(ring.bytes()).map(edge).collect(), 3, wanted)
    }

    #[test]
    fn share_begins_where_the_regions_get_their_parts() {
        assert_eq!(origin("aabbacbcc", 3), 3);
        assert_eq!(origin("aaaaaabb", 4), 3);
        assert_eq!(origin("bccbbaa", 3), 6, "it counts round the end");
        assert_eq!(origin("AAaA", 1), 2, "it starts at an edge that is online");
        assert_eq!([origin("aaaa", 2), origin("aab", 3), origin("", 1)], [0; 3]);
    }
}
