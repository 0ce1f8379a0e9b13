//! Choosing where a share begins, so that even a small one spreads over the regions.
//!
//! The rule itself must not depend on the region, or an edge could enter a share by moving.

/// An edge that a share may take.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Candidate {
    pub(super) rank: u64,
    /// The number of its region.
    pub(super) region: usize,
    pub(super) is_online: bool,
}

/// The rank from which the next `wanted` edges, counting round, come closest to giving each of `regions` its
/// proportional part. It is that of an online edge if there is one, so that the share has somebody to ask.
pub(super) fn most_even_origin(mut ring: Vec<Candidate>, regions: usize, wanted: usize) -> u64 {
    ring.sort_unstable();

    // How far each region is above its part, multiplied by the number of edges so that it is a whole number.
    let mut surpluses = vec![0_i64; regions];
    let one_edge = ring.len() as i64;
    for (place, edge) in ring.iter().enumerate() {
        surpluses[edge.region] += i64::from(place < wanted) * one_edge - wanted as i64;
    }
    let mut unevenness: i64 = surpluses.iter().map(|surplus| surplus.abs()).sum();
    let mut best = None;
    for (place, leaving) in ring.iter().enumerate() {
        let choice = (!leaving.is_online, unevenness, leaving.rank);
        best = Some(best.map_or(choice, |best| choice.min(best)));
        let entering = ring[(place + wanted) % ring.len()];
        for (region, change) in [(leaving.region, -one_edge), (entering.region, one_edge)] {
            unevenness += (surpluses[region] + change).abs() - surpluses[region].abs();
            surpluses[region] += change;
        }
    }
    best.map_or(0, |(_, _, rank)| rank)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is an edge's region, and its place the edge's rank. A capital is offline.
    fn origin(ring: &str, wanted: usize) -> u64 {
        let candidate = |(rank, letter): (u64, u8)| Candidate {
            rank,
            region: usize::from(letter.to_ascii_lowercase() - b'a'),
            is_online: letter.is_ascii_lowercase(),
        };
        most_even_origin((0..).zip(ring.bytes()).map(candidate).collect(), 3, wanted)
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
