//! Telling ephemeral edges that a version has killed from those that would have gone anyway.

use std::time::{Duration, Instant};

use deltafan_core::Version;
use serde::{Deserialize, Serialize};

use crate::machine::counting::ledger::{Entries, Target};
use crate::machine::running::time::WallMs;

/// How a channel's ephemeral edges came and went before a rollout.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Churn {
    /// The share of them that vanished in each second.
    vanishing_rate: f64,
    /// Whether they were being replaced so fast that a bake could not count on half of them to stay.
    are_short_lived: bool,
}

impl Churn {
    /// Measures the churn before a rollout, which visits every entry. It looks back as far as `memory`,
    /// because the ledger keeps vanished edges for that long.
    pub(super) fn before(
        entries: &Entries,
        stable: Version,
        bake: Duration,
        memory: Duration,
        now: WallMs,
    ) -> Self {
        let mut running = 0.0;
        let mut younger_than_a_bake = 0.0;
        let mut vanished = 0.0;
        let mut watched = Duration::ZERO;
        for entry in entries.matching(|standing| standing.is_ephemeral()) {
            let age = now.since(entry.seen_at());
            watched = watched.max(age.min(memory));
            // Edges that an earlier, bad version has killed are not normal churn.
            let died_in_a_rollback = entry.standing.place.is_some_and(|place| place.version < stable);
            if !entry.standing.is_offline() {
                running += 1.0;
                younger_than_a_bake += f64::from(age < bake);
            } else if age <= memory && !died_in_a_rollback {
                vanished += 1.0;
            }
        }
        // The rate is per edge and second. In a fleet that is shrinking, the edges that vanished ran for half
        // of the watched time on average.
        let edge_seconds = f64::max(running, vanished / 2.0) * watched.as_secs_f64();
        // Young edges alone do not show a fast turnover. A fleet that has only just started is young too, but
        // has lost nobody.
        let left = |version| entries.counts(Target { version, ..Target::default() }).left;
        let has_lost_some = vanished > 0.0 || left(stable) + left(stable.previous()) > 0;
        Self {
            vanishing_rate: if edge_seconds > 0.0 { vanished / edge_seconds } else { 0.0 },
            are_short_lived: has_lost_some && younger_than_a_bake > running / 4.0,
        }
    }
}

/// What a wave's gate overlooks, because the channel's usual churn explains it.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Allowance {
    /// The most edges whose vanishing chance explains.
    pub(super) vanished: u64,
    /// Whether a bake counts although most of the edges that began it were replaced.
    pub(super) turnover: bool,
}

/// How many of a wave's ephemeral edges were running at one moment.
#[derive(Debug)]
struct RunningEdges {
    at: Instant,
    edges: u64,
}

/// How many of one wave's ephemeral edges would have vanished by now at the channel's usual rate.
#[derive(Debug)]
pub(super) struct UsualLosses {
    churn: Churn,
    expected: f64,
    /// `None` before the first count.
    last_count: Option<RunningEdges>,
    /// How long the wave had been open when this count began. That is not zero after a restart of the center.
    head_start: Duration,
}

impl UsualLosses {
    pub(super) fn new(churn: Churn, open_for: Duration) -> Self {
        Self { churn, expected: 0.0, last_count: None, head_start: open_for }
    }

    /// Takes the number of the wave's ephemeral edges that are running now.
    pub(super) fn note(&mut self, running: u64, now: Instant) {
        let before = self.last_count.replace(RunningEdges { at: now, edges: running });
        let time = before.as_ref().map_or(self.head_start, |before| now.saturating_duration_since(before.at));
        let edges = before.map_or(running, |before| before.edges);
        self.expected += self.churn.vanishing_rate * time.as_secs_f64() * edges as f64;
    }

    pub(super) fn allowance(&self) -> Allowance {
        // Losses come at random, so allow three standard deviations above the mean, and a little more for
        // small means. About one good wave in a hundred loses more than this.
        let vanished = (self.expected + 3.0 * self.expected.sqrt() + 0.7) as u64;
        Allowance { vanished, turnover: self.churn.are_short_lived }
    }
}
