//! A live rollout at work: finding each edge's wave, running the gate, and probing after the bake.

use std::time::{Duration, Instant};

use deltafan_api::RolloutState;

use super::churn::UsualLosses;
use super::gate::{Decision, Gate, check_reach};
use super::record::Rollout;
use super::tally::{GateState, WaveStanding, wave_standing};
use crate::machine::counting::ledger::{Entries, EntryId, Pass};
use crate::machine::delivering::relays::RETURN_CHECK_EVERY;
use crate::machine::running::time::{Now, earliest};

/// Edges that have not answered since the bake are probed again after a pause, which doubles up to the
/// longest. The first is short because an answer over HTTP does not count if it reaches a relay before the
/// mark does.
const FIRST_REPROBE_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_REPROBE_PAUSE: Duration = Duration::from_secs(5);

/// The part of a live rollout that is not stored. It is replaced when the rollout's next step is committed.
#[derive(Debug)]
pub(crate) struct Waves {
    /// `None` while the rollout is paused.
    gate: Option<Gate>,
    /// The gate's decision. It stays until a commit has acted on it, or until newer answers change it.
    decision: Option<Decision>,
    usual_losses: UsualLosses,
    /// The pass over the ledger that notes each edge's wave.
    placing: Pass,
    /// The pass that probes the edges that have not confirmed since the bake.
    probing: Pass,
    reprobe_pause: Duration,
    /// When to probe next, or to check again whether the relays are back.
    wake_at: Option<Instant>,
}

impl Waves {
    pub(crate) fn new(rollout: &Rollout, now: Now) -> Self {
        let opened_at = rollout.opened_at(rollout.wave() as u8).unwrap_or(rollout.started_at);
        Self {
            gate: (rollout.state == RolloutState::Running).then(|| Gate::new(&rollout.plan, now)),
            decision: None,
            usual_losses: UsualLosses::new(rollout.churn, now.wall_ms().since(opened_at)),
            placing: Pass::start(),
            probing: Pass::default(),
            reprobe_pause: FIRST_REPROBE_PAUSE,
            wake_at: None,
        }
    }

    pub(crate) fn decision(&self) -> Option<&Decision> {
        self.decision.as_ref()
    }

    pub(super) fn gate(&self) -> Option<&Gate> {
        self.gate.as_ref()
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.placing.is_running() || self.probing.is_running()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let gate = self.gate.as_ref().filter(|_| self.decision.is_none())?;
        earliest([gate.deadline(), self.wake_at])
    }

    /// One slice of the edges whose wave is not known yet.
    pub(crate) fn next_to_place(
        &mut self,
        rollout: &Rollout,
        entries: &Entries,
        slice: usize,
    ) -> Vec<EntryId> {
        entries
            .step(&mut self.placing, slice, |it| it.is_in_fleet() && it.place_in(rollout.version).is_none())
    }

    /// Runs the gate. While relays are returning after a restart, a wave can fail on its nacks but cannot
    /// pass.
    pub(crate) fn judge(
        &mut self,
        rollout: &Rollout,
        entries: &Entries,
        relays_are_returning: bool,
        send_mark: impl FnOnce() -> u64,
        now: Now,
    ) {
        let Some(gate) = &mut self.gate else { return };
        let plan = &rollout.plan;
        let tallies = rollout.tallies(entries, gate.mark());
        // A nack that comes after its wave has passed counts as much as a prompt one.
        let mut gated = (0..tallies.len()).filter(|wave| !rollout.waves[*wave].promoted);
        self.decision = gated.find_map(|wave| check_reach(plan, wave, &tallies[wave]));
        if self.decision.is_some() || self.placing.is_running() {
            return;
        }
        if relays_are_returning {
            *gate = Gate::new(plan, now);
            self.wake_at = Some(now.after(RETURN_CHECK_EVERY));
            return;
        }

        let wave = rollout.wave();
        let was_verifying = gate.mark().is_some();
        self.usual_losses.note(tallies[wave].ephemeral, now.instant);
        self.decision = gate.step(plan, wave, &tallies[wave], self.usual_losses.allowance(), send_mark, now);
        if gate.mark().is_none() {
            self.wake_at = None;
            self.reprobe_pause = FIRST_REPROBE_PAUSE;
        } else if gate.lacks_only_the_absent() && tallies[wave].silent == 0 {
            // The wave waits only for sleepers, which may last for days, so no timer runs. Whoever wakes next
            // is probed at once, because it may not stay for long.
            self.wake_at = None;
            self.reprobe_pause = FIRST_REPROBE_PAUSE;
        } else if self.decision.is_none()
            && (!was_verifying || self.wake_at.is_none_or(|at| at <= now.instant))
        {
            self.wake_at = Some(now.after(self.reprobe_pause));
            self.reprobe_pause = LONGEST_REPROBE_PAUSE.min(self.reprobe_pause * 2);
            if !self.probing.is_running() {
                self.probing = Pass::start();
            }
        }
    }

    /// One slice of the present wave's edges that have not confirmed since the bake.
    pub(crate) fn next_to_probe(
        &mut self,
        rollout: &Rollout,
        entries: &Entries,
        slice: usize,
    ) -> Vec<EntryId> {
        let mark = self.gate.as_ref().and_then(Gate::mark);
        let silent_in_this_wave = Some(WaveStanding { wave: rollout.wave(), state: GateState::Silent });
        entries.step(&mut self.probing, slice, |standing| {
            mark.is_some() && wave_standing(standing, rollout.version, mark) == silent_in_this_wave
        })
    }
}
