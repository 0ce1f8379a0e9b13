//! Counting the edges of each wave.

use deltafan_api::EdgeState;
use deltafan_core::Version;
use serde::{Deserialize, Serialize};

use crate::machine::ledger::{Entries, Presence, Target};

/// How the edges of one wave stand. Each is in at most one of `acked`, `rejected` and `away`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Tally {
    pub(super) edges: u64,
    pub(super) acked: u64,
    pub(super) rejected: u64,
    pub(super) away: u64,
    /// Those that are online and have acked since the bake.
    pub(super) verified: u64,
}

/// Whether `part` is at least `percent` of `whole`.
pub(crate) fn reaches(part: u64, whole: u64, percent: f64) -> bool {
    // Percentages such as 99.9 have no exact binary form, and must not cost an edge more.
    const SLACK: f64 = 1e-6;
    part as f64 * 100.0 + SLACK >= percent * whole as f64 && (part > 0 || whole == 0 || percent == 0.0)
}

/// Whether edges are behind lost relays, or a crash has taken them all from the ledger.
pub(crate) fn is_out_of_touch(entries: &Entries) -> bool {
    entries.is_empty() || entries.count_by_presence(|_, presence| presence == Presence::Lost) > 0
}

/// A tally for each of the first `waves`. An ack is verified if it came with `mark` or a later one.
pub(super) fn tally(entries: &Entries, version: Version, waves: usize, mark: Option<u64>) -> Vec<Tally> {
    let (target, mut tallies) = (Target { version, rolling_out: true }, vec![Tally::default(); waves]);
    for (standing, edges) in entries.groups(version) {
        let Some(tally) = standing.wave_of(version).and_then(|wave| tallies.get_mut(usize::from(wave)))
        else {
            continue;
        };
        tally.edges += edges;
        match (standing.state(target), standing.presence) {
            (EdgeState::Failed, _) => tally.rejected += edges,
            (_, Presence::Offline { .. }) => tally.away += edges,
            (EdgeState::Acked, _) => {
                tally.acked += edges;
                let is_verified = standing.is_online() && mark.is_some_and(|mark| standing.ack_mark >= mark);
                tally.verified += edges * u64::from(is_verified);
            }
            _ => {}
        }
    }
    tallies
}
