//! Counting the edges of each wave.

use deltafan_api::EdgeState;
use deltafan_core::{Presence, Version};
use serde::{Deserialize, Serialize};

use crate::machine::ledger::{Contact, Entries, Target};

/// How the edges of one wave stand. Each is in at most one of `acked`, `rejected`, `away` and `excused`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Tally {
    pub(super) edges: u64,
    pub(super) acked: u64,
    pub(super) rejected: u64,
    pub(super) away: u64,
    /// Those that have acked since the bake, and have not vanished.
    pub(super) verified: u64,
    /// Those that have not acked and are not waited for: they said goodbye, were forgotten, or have only just come.
    #[serde(default)]
    pub(super) excused: u64,
    /// Those that acked, and then slept or said goodbye before the bake was over.
    #[serde(default)]
    pub(super) resting: u64,
}

impl Tally {
    pub(super) fn failed(&self) -> u64 {
        self.rejected + self.away
    }
}

/// Whether `part` is at least `percent` of `whole`.
pub(crate) fn reaches(part: u64, whole: u64, percent: f64) -> bool {
    // Percentages such as 99.9 have no exact binary form, and must not cost an edge more.
    const SLACK: f64 = 1e-6;
    part as f64 * 100.0 + SLACK >= percent * whole as f64 && (part > 0 || whole == 0 || percent == 0.0)
}

/// Whether edges are behind lost relays, or a crash has taken them all from the ledger.
pub(crate) fn is_out_of_touch(entries: &Entries) -> bool {
    entries.is_empty() || entries.has_any(|it| it.contact == Contact::Lost)
}

/// What a gate asks of the edges.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Demands {
    /// An ack is verified if it came with this mark or a later one.
    pub(super) mark: Option<u64>,
    pub(super) newcomers_from: Option<u64>,
}

/// A tally for each of the first `waves`.
pub(super) fn tally(entries: &Entries, version: Version, waves: usize, demands: Demands) -> Vec<Tally> {
    let target =
        Target { version, rolling_out: true, newcomers_from: demands.newcomers_from, ..Target::default() };
    let mut tallies = vec![Tally::default(); waves];
    for (standing, edges) in entries.groups(version) {
        let Some(tally) = standing.wave_of(version).and_then(|wave| tallies.get_mut(usize::from(wave)))
        else {
            continue;
        };
        tally.edges += edges;
        let sleeps = standing.is_offline() && standing.presence == Presence::Intermittent;
        let judgement = standing.judge(target);
        match judgement.state {
            EdgeState::Failed => tally.rejected += edges,
            EdgeState::Acked if !standing.is_offline() || sleeps || standing.said_goodbye => {
                tally.acked += edges;
                let is_fresh = demands.mark.is_some_and(|mark| standing.ack_mark >= mark);
                let has_left = sleeps || standing.said_goodbye;
                tally.verified += edges * u64::from(is_fresh && (standing.is_online() || has_left));
                tally.resting += edges * u64::from(!is_fresh && has_left);
            }
            _ if standing.said_goodbye => tally.excused += edges,
            _ if standing.is_offline() => tally.away += edges,
            _ => tally.excused += edges * u64::from(!judgement.is_expected),
        }
    }
    tallies
}
