//! Judging the present wave: acks, then the bake, then acks again.

use std::time::{Duration, Instant};

use deltafan_api::{Plan, WaveState};

use super::tally::{Tally, reaches};
use crate::machine::time::Now;

/// However many edges are excused, this percentage of those that a wave opened with must ack.
const LEAST_STAYING: f64 = 50.0;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    Acking,
    Baking,
    /// Acks count if their report carries `mark` or a later one.
    Verifying {
        mark: u64,
    },
}

/// What is to become of a wave.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Decision {
    Pass,
    Fail(String),
}

#[derive(Debug)]
pub(super) struct Gate {
    phase: Phase,
    /// The end of the bake, or else the phase's timeout.
    ends_at: Instant,
}

/// Fails a wave in which so many edges have failed that its gate is out of reach.
pub(super) fn check_reach(
    plan: &Plan,
    wave: usize,
    Tally { rejected, edges, .. }: Tally,
) -> Option<Decision> {
    (!reaches(edges - rejected, edges, plan.gate)).then(|| {
        Decision::Fail(format!(
            "{rejected} of the {edges} edges in wave {} failed, which puts its gate of {}% out of reach",
            plan.waves[wave], plan.gate
        ))
    })
}

impl Gate {
    pub(super) fn new(plan: &Plan, now: Now) -> Self {
        Self { phase: Phase::Acking, ends_at: now.after(plan.timeout) }
    }

    pub(super) fn deadline(&self) -> Instant {
        self.ends_at
    }

    /// The mark that acks need, once the bake is over.
    pub(super) fn mark(&self) -> Option<u64> {
        if let Phase::Verifying { mark } = self.phase { Some(mark) } else { None }
    }

    pub(super) fn wave_state(&self) -> WaveState {
        match self.phase {
            Phase::Acking => WaveState::Running,
            Phase::Baking => WaveState::Baking,
            Phase::Verifying { .. } => WaveState::Verifying,
        }
    }

    pub(super) fn bake_left(&self, now: Now) -> Option<Duration> {
        (self.phase == Phase::Baking).then(|| self.ends_at.saturating_duration_since(now.instant))
    }

    /// Moves through the phases as far as the wave's tally and the time allow.
    /// `send_mark` tells the relays a new mark, and returns it.
    pub(super) fn step(
        &mut self,
        plan: &Plan,
        wave: usize,
        (tally, opened_with): (Tally, u64),
        send_mark: impl FnOnce() -> u64,
        now: Now,
    ) -> Option<Decision> {
        let is_met = |answered, excused| {
            reaches(answered, tally.edges - excused, plan.gate)
                && reaches(answered, opened_with, plan.gate.min(LEAST_STAYING))
        };
        if self.phase == Phase::Acking && is_met(tally.acked, tally.excused) {
            (self.phase, self.ends_at) = (Phase::Baking, now.after(plan.bake));
        }
        if self.phase == Phase::Baking && self.ends_at <= now.instant {
            (self.phase, self.ends_at) = (Phase::Verifying { mark: send_mark() }, now.after(plan.timeout));
        }
        let (answered, when) = match self.phase {
            Phase::Baking => return None,
            Phase::Acking => (tally.acked, "acked"),
            Phase::Verifying { .. } if is_met(tally.verified, tally.excused + tally.resting) => {
                return Some(Decision::Pass);
            }
            Phase::Verifying { .. } => (tally.verified, "acked again after the bake"),
        };
        (self.ends_at <= now.instant).then(|| {
            let lost_most = if reaches(answered, opened_with, LEAST_STAYING) || tally.excused + tally.resting == 0 {
                String::new()
            } else {
                format!("; others left on purpose, but half of the {opened_with} that it began with must stay")
            };
            Decision::Fail(format!(
                "wave {} timed out after {}: {answered} of its {} edges {when}, {} went offline, and the gate is {}%{lost_most}",
                plan.waves[wave],
                humantime::format_duration(plan.timeout),
                tally.edges,
                tally.away,
                plan.gate,
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use deltafan_api::Wave;

    use super::*;

    #[test]
    fn a_wave_passes_only_on_acks_then_a_whole_bake_then_fresh_acks() {
        let (plan, start) = (Plan::new(Wave::parse_list("10%,100%").unwrap()), Instant::now());
        let at =
            |seconds| Now { instant: start + Duration::from_secs(seconds), wall: SystemTime::UNIX_EPOCH };
        let mut gate = Gate::new(&plan, at(0));
        for (seconds, acked, verified, state, decision) in [
            (1, 94, 0, WaveState::Running, None),
            (2, 95, 95, WaveState::Baking, None),
            (31, 100, 100, WaveState::Baking, None),
            (32, 100, 94, WaveState::Verifying, None),
            (33, 100, 95, WaveState::Verifying, Some(Decision::Pass)),
        ] {
            let tally = Tally { edges: 100, acked, verified, ..Tally::default() };
            assert_eq!(
                (gate.step(&plan, 0, (tally, 100), || 7, at(seconds)), gate.wave_state()),
                (decision, state)
            );
        }
        assert_eq!(gate.mark(), Some(7));
        let silent = Tally { edges: 100, acked: 100, ..Tally::default() };
        assert!(matches!(gate.step(&plan, 0, (silent, 100), || 8, at(332)), Some(Decision::Fail(_))));
        assert_eq!(
            [5, 6].map(|rejected| check_reach(&plan, 0, Tally { rejected, ..silent }).is_some()),
            [false, true]
        );
    }
}
