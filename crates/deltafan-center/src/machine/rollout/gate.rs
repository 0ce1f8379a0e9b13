//! Judging the present wave: acks, then the bake, then acks again.

use std::time::{Duration, Instant};

use deltafan_api::{EdgeState, WaveState};

use super::{Rollout, Tally};
use crate::machine::Now;
use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::ledger::Presence;
use crate::machine::status::reaches;

/// How often edges that have not answered since the bake are probed again.
const REPROBE_EVERY: Duration = Duration::from_secs(5);
/// How often to look whether the relays are back, after the center has started.
const RETURN_CHECK_EVERY: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    Acking,
    Baking,
    /// Acks count if their report carries `mark` or a later one.
    Verifying {
        mark: u64,
    },
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Verdict {
    Pass,
    Fail(String),
}

#[derive(Debug)]
pub(crate) struct Gate {
    phase: Phase,
    /// The end of the bake, or else the phase's timeout.
    ends_at: Instant,
    /// When to probe or look again.
    wake_at: Option<Instant>,
    /// Stands until a commit has acted on it, or the edges say otherwise.
    pub(super) verdict: Option<Verdict>,
}

impl Gate {
    pub(super) fn new(rollout: &Rollout, now: Now) -> Self {
        Self { phase: Phase::Acking, ends_at: now.after(rollout.plan.timeout), wake_at: None, verdict: None }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.verdict.is_none().then(|| self.wake_at.map_or(self.ends_at, |wake| wake.min(self.ends_at)))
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

    /// Moves through the phases as far as `tally` and the time allow.
    fn step(&mut self, rollout: &Rollout, tally: Tally, context: &mut Context) -> Option<Verdict> {
        let (plan, now) = (&rollout.plan, context.now);
        if self.phase == Phase::Acking && reaches(tally.acked, tally.edges, plan.gate) {
            (self.phase, self.ends_at) = (Phase::Baking, now.after(plan.bake));
        }
        if self.phase == Phase::Baking && self.ends_at <= now.instant {
            (self.phase, self.ends_at) =
                (Phase::Verifying { mark: context.send_mark() }, now.after(plan.timeout));
            self.wake_at = Some(now.instant);
        }
        let (answered, when) = match self.phase {
            Phase::Baking => return None,
            Phase::Acking => (tally.acked, "acked"),
            Phase::Verifying { .. } if reaches(tally.verified, tally.edges, plan.gate) => {
                return Some(Verdict::Pass);
            }
            Phase::Verifying { .. } => (tally.verified, "acked again after the bake"),
        };
        (self.ends_at <= now.instant).then(|| {
            Verdict::Fail(format!(
                "wave {} timed out after {}: {answered} of its {} edges {when}, {} went offline, and the gate is {}%",
                plan.waves[rollout.wave()],
                humantime::format_duration(plan.timeout),
                tally.edges,
                tally.away,
                plan.gate,
            ))
        })
    }
}

impl Channel {
    pub(crate) fn has_wave_verdict(&self) -> bool {
        self.gate.as_ref().is_some_and(|gate| gate.verdict.is_some())
    }

    /// The wave that acks in a report with `mark` confirm, if any.
    pub(crate) fn wave_verified_by(&self, mark: u64) -> Option<u8> {
        let Phase::Verifying { mark: needed } = self.gate.as_ref()?.phase else { return None };
        self.head.record.live_rollout().filter(|_| mark >= needed).map(|rollout| rollout.wave() as u8)
    }

    /// One tally for each wave reached.
    pub(super) fn tally(&self, rollout: &Rollout) -> Vec<Tally> {
        if self.ledger_lags_pause(rollout) {
            return rollout.waves.iter().map(|wave| wave.tally).collect();
        }
        let (target, mut tallies) =
            (self.target(rollout.version), vec![Tally::default(); rollout.waves.len()]);
        for (standing, edges) in self.ledger.cohorts() {
            let Some(tally) = standing.wave.and_then(|wave| tallies.get_mut(usize::from(wave))) else {
                continue;
            };
            tally.edges += edges;
            match (standing.state(target), standing.presence) {
                (EdgeState::Failed, _) => tally.rejected += edges,
                (_, Presence::Offline { .. }) => tally.away += edges,
                (EdgeState::Acked, presence) => {
                    tally.acked += edges;
                    tally.verified += edges * u64::from(standing.verified && presence == Presence::Online);
                }
                _ => {}
            }
        }
        // The ledger is written behind, so a restart may lose edges that were admitted. They still count.
        for (tally, wave) in tallies.iter_mut().zip(&rollout.waves) {
            tally.edges = tally.edges.max(wave.tally.edges);
        }
        tallies
    }

    pub(crate) fn judge_wave(&mut self, context: &mut Context) {
        let Some(rollout) = self.head.record.live_rollout().filter(|_| self.gate.is_some()) else { return };
        let (tallies, now, present) = (self.tally(rollout), context.now, rollout.wave());
        let Some(gate) = self.gate.as_deref_mut() else { return };

        // A nack that comes after its wave has passed counts as much as a prompt one.
        let is_lost = |index: &usize| {
            let tally = tallies[*index];
            !rollout.waves[*index].promoted
                && !reaches(tally.edges - tally.rejected, tally.edges, rollout.plan.gate)
        };
        if let Some(index) = (0..=present).find(is_lost) {
            let (wave, Tally { rejected, edges, .. }) = (&rollout.plan.waves[index], tallies[index]);
            gate.verdict = Some(Verdict::Fail(format!(
                "{rejected} of the {edges} edges in wave {wave} failed, which puts its gate of {}% out of reach",
                rollout.plan.gate
            )));
            return;
        }
        if context.relays.returning_until(now.instant).is_some() {
            *gate = Gate { wake_at: Some(now.after(RETURN_CHECK_EVERY)), ..Gate::new(rollout, now) };
            gate.ends_at = gate.ends_at.max(now.after(2 * RETURN_CHECK_EVERY));
            return;
        }

        gate.verdict = gate.step(rollout, tallies[present], context);
        if !matches!(gate.phase, Phase::Verifying { .. }) {
            gate.wake_at = None;
        } else if gate.verdict.is_none() && now.has_reached(gate.wake_at) {
            gate.wake_at = Some(now.after(REPROBE_EVERY));
            let target = self.target(rollout.version);
            let is_unverified = |id| {
                self.ledger.member(id).is_some_and(|(_, standing)| {
                    standing.wave == Some(present as u8)
                        && !standing.verified
                        && standing.state(target) != EdgeState::Failed
                })
            };
            self.probe(is_unverified, context);
        }
    }
}
