//! Choosing where a share begins, so that even a small one spreads over the regions.
//!
//! The rule itself must not depend on the region, or an edge could enter a share by moving.

/// The rank from which the next `wanted` edges, counting round, come closest to giving each region
/// its proportional part. `ring` has each edge's rank, and the number of its region among `regions`.
pub(super) fn most_even_origin(mut ring: Vec<(u64, usize)>, regions: usize, wanted: usize) -> u64 {
    ring.sort_unstable();

    // How far each region is above its part, multiplied by the number of edges so that it is a whole number.
    let (mut surpluses, one_edge) = (vec![0_i64; regions], ring.len() as i64);
    for (place, (_, region)) in ring.iter().enumerate() {
        surpluses[*region] += i64::from(place < wanted) * one_edge - wanted as i64;
    }
    let mut unevenness: i64 = surpluses.iter().map(|surplus| surplus.abs()).sum();
    let mut best = (i64::MAX, 0);
    for (place, (rank, leaving)) in ring.iter().enumerate() {
        best = best.min((unevenness, *rank));
        let (_, entering) = ring[(place + wanted) % ring.len()];
        for (region, change) in [(*leaving, -one_edge), (entering, one_edge)] {
            unevenness += (surpluses[region] + change).abs() - surpluses[region].abs();
            surpluses[region] += change;
        }
    }
    best.1
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is an edge's region, and its place the edge's rank.
    fn origin(ring: &str, wanted: usize) -> u64 {
        most_even_origin(
            (0..).zip(ring.bytes().map(|letter| usize::from(letter - b'a'))).collect(),
            3,
            wanted,
        )
    }

    #[test]
    fn share_begins_where_the_regions_get_their_parts() {
        assert_eq!(origin("aabbacbcc", 3), 3);
        assert_eq!(origin("aaaaaabb", 4), 3);
        assert_eq!(origin("bccbbaa", 3), 6, "it counts round the end");
        assert_eq!([origin("aaaa", 2), origin("aab", 3), origin("", 1)], [0; 3]);
    }
}
