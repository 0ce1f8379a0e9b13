//! Telling ephemeral edges that a version has killed from those that would have vanished anyway.

use std::time::{Duration, Instant};

use deltafan_core::Version;

use crate::machine::ledger::Entries;
use crate::machine::time::WallMs;

/// The share of a channel's ephemeral edges that has lately vanished in each second. This visits every entry.
///
/// The ledger keeps such edges for `memory`, so that is how far back it looks.
pub(super) fn vanishing_rate(entries: &Entries, stable: Version, memory: Duration, now: WallMs) -> f64 {
    let mut running = 0.0;
    let mut vanished = 0.0;
    let mut watched = Duration::ZERO;
    for entry in entries.matching(|standing| standing.is_ephemeral()) {
        let age = now.since(entry.seen_at());
        watched = watched.max(age.min(memory));
        // Those that an earlier, bad version has killed are no excuse for this one.
        let died_in_a_rollback = entry.standing.place.is_some_and(|place| place.version < stable);
        if !entry.standing.is_offline() {
            running += 1.0;
        } else if age <= memory && !died_in_a_rollback {
            vanished += 1.0;
        }
    }
    // In a fleet that is shrinking, those that vanished were running for half of that time on average.
    let edge_seconds = f64::max(running, vanished / 2.0) * watched.as_secs_f64();
    if edge_seconds > 0.0 { vanished / edge_seconds } else { 0.0 }
}

/// How many of one wave's ephemeral edges would have vanished by now at the channel's usual rate.
#[derive(Debug)]
pub(super) struct UsualLosses {
    rate: f64,
    expected: f64,
    /// When the wave's running ephemeral edges were last counted, and how many they were.
    counted: Option<(Instant, u64)>,
    /// How long the wave had been open at the start, which after a restart of the center is not zero.
    head_start: Duration,
}

impl UsualLosses {
    pub(super) fn new(rate: f64, open_for: Duration) -> Self {
        Self { rate, expected: 0.0, counted: None, head_start: open_for }
    }

    /// Takes the number of the wave's ephemeral edges that are running now.
    pub(super) fn note(&mut self, running: u64, now: Instant) {
        let (time, edges) = match self.counted.replace((now, running)) {
            Some((before, edges)) => (now.saturating_duration_since(before), edges),
            None => (self.head_start, running),
        };
        self.expected += self.rate * time.as_secs_f64() * edges as f64;
    }

    /// The most that chance explains. Losses come at random, and about one good wave in a hundred has more.
    pub(super) fn most(&self) -> u64 {
        (self.expected + 3.0 * self.expected.sqrt() + 0.7) as u64
    }
}
