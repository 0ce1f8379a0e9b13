//! The gate that decides whether the present wave passes.
//!
//! It has three phases. First enough of the wave's edges must ack. Then the version *bakes*, which is to say
//! that it runs for a set time. Then the edges must ack again, to show that they are still well.

use std::time::{Duration, Instant};

use deltafan_api::{Plan, WaveState};

use super::churn::Allowance;
use super::tally::{Tally, reaches};
use crate::machine::running::time::Now;

/// This percentage of all the edges that a wave admits must confirm, even if few of them are awake and so on
/// its list.
const QUORUM: f64 = 50.0;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    Acking,
    Baking,
    /// An ack counts once it is repeated in a report that carries `mark` or a later one.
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

/// How far a wave is from having the confirmations that it needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Outlook {
    Met,
    /// Nothing speaks against the version. The wave lacks only the acks of edges that are asleep or have yet
    /// to come.
    LacksOnlyTheAbsent,
    Lacking,
}

#[derive(Debug)]
pub(super) struct Gate {
    phase: Phase,
    /// When the bake ends, or when another phase times out. There is no timeout while the wave lacks only
    /// absent edges.
    ends_at: Option<Instant>,
    /// The wave's tally as its newest bake began.
    before_bake: Tally,
    /// Once a bake has had to be repeated, when to stop repeating it.
    gives_up_baking_at: Option<Instant>,
}

/// Fails a wave in which so many edges have failed that it could not pass even if all the others woke and
/// acked.
pub(super) fn check_reach(plan: &Plan, wave: usize, tally: &Tally) -> Option<Decision> {
    let rejected = tally.rejected;
    // The wave counts as no smaller than it was. Otherwise, as pods that acked are replaced, the few that
    // failed would become a larger share.
    let edges = tally.admitted().max(tally.listed() + tally.absent);
    (!reaches(edges - rejected, edges, plan.gate)).then(|| {
        Decision::Fail(format!(
            "{rejected} of the {edges} edges in wave {} failed, which puts its gate of {}% out of reach",
            plan.waves[wave], plan.gate
        ))
    })
}

fn quorum(plan: &Plan) -> f64 {
    plan.gate.min(QUORUM)
}

fn outlook(plan: &Plan, wave: usize, tally: &Tally, allowance: Allowance) -> Outlook {
    let excused = tally.vanished.min(allowance.vanished);
    let meets_gate = |confirmed| reaches(confirmed, tally.listed() - excused, plan.gate);
    // A wave needs at least one confirmation. The exception is a later wave whose edges all went before any
    // was online: it passes as a skipped wave does.
    let needs_one = wave == 0 || tally.listed() + tally.left > 0;
    let admitted = tally.admitted().max(u64::from(needs_one));
    let has_quorum = |confirmed| reaches(confirmed, admitted, quorum(plan));

    let once_awake = tally.confirmed + tally.asleep;
    if meets_gate(tally.confirmed) && has_quorum(tally.confirmed) {
        Outlook::Met
    } else if meets_gate(once_awake) && has_quorum(once_awake + tally.absent + excused) {
        Outlook::LacksOnlyTheAbsent
    } else {
        Outlook::Lacking
    }
}

impl Gate {
    pub(super) fn new(plan: &Plan, now: Now) -> Self {
        let ends_at = Some(now.after(plan.timeout));
        Self { phase: Phase::Acking, ends_at, before_bake: Tally::default(), gives_up_baking_at: None }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.ends_at
    }

    pub(super) fn lacks_only_the_absent(&self) -> bool {
        self.ends_at.is_none()
    }

    /// The mark that acks need, once the bake is over.
    pub(super) fn mark(&self) -> Option<u64> {
        match self.phase {
            Phase::Verifying { mark } => Some(mark),
            Phase::Acking | Phase::Baking => None,
        }
    }

    pub(super) fn wave_state(&self) -> WaveState {
        match self.phase {
            Phase::Acking => WaveState::Running,
            Phase::Baking => WaveState::Baking,
            Phase::Verifying { .. } => WaveState::Verifying,
        }
    }

    pub(super) fn bake_left(&self, now: Now) -> Option<Duration> {
        let end = self.ends_at.filter(|_| self.phase == Phase::Baking)?;
        Some(end.saturating_duration_since(now.instant))
    }

    /// Moves through the phases as far as the wave's tally and the time allow.
    ///
    /// `tally` must have been counted with [`Gate::mark`]. `send_mark` tells the relays a new mark, and
    /// returns it.
    pub(super) fn step(
        &mut self,
        plan: &Plan,
        wave: usize,
        tally: &Tally,
        allowance: Allowance,
        send_mark: impl FnOnce() -> u64,
        now: Now,
    ) -> Option<Decision> {
        let outlook = outlook(plan, wave, tally, allowance);
        if outlook == Outlook::Met && self.phase == Phase::Acking {
            self.begin_bake(plan, tally, now);
        } else if outlook == Outlook::Met && self.must_bake_again(tally, allowance) {
            // A wave whose edges never last through a bake must fail in the end.
            if *self.gives_up_baking_at.get_or_insert(now.after(plan.timeout)) <= now.instant {
                let wave = &plan.waves[wave];
                return Some(Decision::Fail(format!(
                    "most edges of wave {wave} were replaced in each of its bakes"
                )));
            }
            self.begin_bake(plan, tally, now);
        }
        if self.phase == Phase::Baking {
            if now.has_reached(self.ends_at) {
                self.phase = Phase::Verifying { mark: send_mark() };
                self.ends_at = Some(now.after(plan.timeout));
            }
            return None;
        }
        match outlook {
            Outlook::Met => return Some(Decision::Pass),
            Outlook::LacksOnlyTheAbsent => {
                self.ends_at = None;
                self.gives_up_baking_at = None;
            }
            Outlook::Lacking => {
                self.ends_at.get_or_insert(now.after(plan.timeout));
            }
        }
        now.has_reached(self.ends_at).then(|| Decision::Fail(self.describe_timeout(plan, wave, tally)))
    }

    fn begin_bake(&mut self, plan: &Plan, tally: &Tally, now: Now) {
        self.phase = Phase::Baking;
        self.ends_at = Some(now.after(plan.bake));
        self.before_bake = *tally;
    }

    /// Whether the edges that confirm now came too late to have been through the bake. They then get one of
    /// their own.
    fn must_bake_again(&self, tally: &Tally, allowance: Allowance) -> bool {
        let is_verifying = self.mark().is_some();
        is_verifying
            && (self.began_with_nobody(tally) || (self.has_turned_over(tally) && !allowance.turnover))
    }

    /// Whether the wave was empty as its bake began, and is not now.
    fn began_with_nobody(&self, tally: &Tally) -> bool {
        self.before_bake.admitted() == 0 && tally.admitted() > 0
    }

    /// Whether the edges that have gone during the bake are more than half of the ephemeral ones that began
    /// it.
    fn has_turned_over(&self, tally: &Tally) -> bool {
        let before = &self.before_bake;
        before.ephemeral > 0 && 2 * tally.gone().saturating_sub(before.gone()) > before.ephemeral
    }

    fn describe_timeout(&self, plan: &Plan, wave: usize, tally: &Tally) -> String {
        let confirming = if self.phase == Phase::Acking { "acked" } else { "acked again after the bake" };
        let mut text = format!(
            "wave {} timed out after {}: {} of its {} edges {confirming}, {} went offline, and the gate is {}%",
            plan.waves[wave],
            humantime::format_duration(plan.timeout),
            tally.confirmed,
            tally.listed(),
            tally.away + tally.vanished + tally.asleep,
            plan.gate,
        );
        if tally.left > 0 {
            let admitted = tally.admitted().max(1);
            let quorum = quorum(plan);
            let left = tally.left;
            text +=
                &format!("; {left} more left, and {quorum}% of the {admitted} that it admits must confirm");
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use deltafan_api::Wave;

    use super::*;

    fn plan() -> Plan {
        Plan::new(Wave::parse_list("10%,100%").unwrap())
    }

    #[test]
    fn a_wave_passes_only_on_acks_then_a_whole_bake_then_fresh_acks() {
        let start = Instant::now();
        let at =
            |seconds| Now { instant: start + Duration::from_secs(seconds), wall: SystemTime::UNIX_EPOCH };
        let with = |confirmed| Tally { confirmed, silent: 100 - confirmed, ..Tally::default() };
        let mut gate = Gate::new(&plan(), at(0));
        for (seconds, confirmed, state, decision) in [
            (1, 94, WaveState::Running, None),
            (2, 95, WaveState::Baking, None),
            (31, 100, WaveState::Baking, None),
            (32, 100, WaveState::Verifying, None),
            (32, 94, WaveState::Verifying, None),
            (33, 95, WaveState::Verifying, Some(Decision::Pass)),
        ] {
            assert_eq!(
                gate.step(&plan(), 0, &with(confirmed), Allowance::default(), || 7, at(seconds)),
                decision
            );
            assert_eq!(gate.wave_state(), state);
        }
        assert_eq!(gate.mark(), Some(7));
        assert!(matches!(
            gate.step(&plan(), 0, &with(0), Allowance::default(), || 8, at(332)),
            Some(Decision::Fail(_))
        ));

        let rejecting = |rejected| Tally { rejected, silent: 100 - rejected, ..Tally::default() };
        assert_eq!(
            [5, 6].map(|rejected| check_reach(&plan(), 0, &rejecting(rejected)).is_some()),
            [false, true]
        );
    }

    #[test]
    fn an_edge_that_comes_into_an_empty_wave_gets_a_whole_bake() {
        let start = Instant::now();
        let mut gate = Gate::new(&plan(), Now { instant: start, wall: SystemTime::UNIX_EPOCH });
        let mut step = |seconds, confirmed| {
            let now = Now { instant: start + Duration::from_secs(seconds), wall: SystemTime::UNIX_EPOCH };
            gate.step(&plan(), 1, &Tally { confirmed, ..Tally::default() }, Allowance::default(), || 7, now)
        };
        assert_eq!([step(0, 0), step(30, 1), step(31, 1), step(60, 1), step(61, 1)], [const { None }; 5]);
        assert_eq!(step(62, 1), Some(Decision::Pass));
    }

    #[test]
    fn only_sleepers_and_the_usual_losses_stop_the_timeout() {
        let none = Tally::default();
        for (tally, usual_losses, expected) in [
            (Tally { confirmed: 2, absent: 2, ..none }, 0, Outlook::Met),
            (Tally { confirmed: 1, absent: 2, ..none }, 0, Outlook::LacksOnlyTheAbsent),
            (Tally { confirmed: 3, asleep: 1, ..none }, 0, Outlook::LacksOnlyTheAbsent),
            (Tally { confirmed: 3, away: 1, ..none }, 9, Outlook::Lacking),
            (Tally { silent: 1, absent: 9, ..none }, 0, Outlook::Lacking),
            (
                Tally { confirmed: 3, ephemeral: 3, vanished: 1, ephemeral_at_first: 4, ..none },
                0,
                Outlook::Lacking,
            ),
            (
                Tally { confirmed: 3, ephemeral: 3, vanished: 1, ephemeral_at_first: 4, ..none },
                1,
                Outlook::Met,
            ),
            (Tally { vanished: 1, ephemeral_at_first: 1, ..none }, 1, Outlook::LacksOnlyTheAbsent),
            (
                Tally { confirmed: 1, ephemeral: 1, left: 3, ephemeral_at_first: 4, ..none },
                9,
                Outlook::Lacking,
            ),
            (Tally { left: 4, ..none }, 0, Outlook::Lacking),
            (none, 0, Outlook::Lacking),
        ] {
            assert_eq!(
                outlook(&plan(), 0, &tally, Allowance { vanished: usual_losses, turnover: false }),
                expected,
                "{tally:?}"
            );
        }
    }
}
