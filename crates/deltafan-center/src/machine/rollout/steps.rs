//! The steps of a rollout that are written down: passing a wave, pausing, and rolling back.

use std::sync::Arc;

use deltafan_api::{Cause, ErrorCode, OnFailure, Refusal, RolloutCommand, RolloutState, WaveState};
use deltafan_core::Version;

use super::gate::Verdict;
use super::{Gate, Rollout};
use crate::machine::channel::{Asker, CENTER_AS_AUTHOR, Channel, Pending, Record};
use crate::machine::context::Context;

impl Channel {
    pub(crate) fn act_on_wave_verdict(&mut self, context: &mut Context) -> Result<(), Refusal> {
        let verdict = self.gate.as_ref().and_then(|gate| gate.verdict.clone());
        let (Some(verdict), Some(mut rollout)) = (verdict, self.head.record.live_rollout().cloned()) else {
            return Ok(());
        };
        match (verdict, rollout.plan.on_failure) {
            (Verdict::Pass, _) => self.pass_wave(rollout, false, context),
            (Verdict::Fail(reason), OnFailure::Pause) => {
                rollout.end_wave(WaveState::Failed, false);
                let paused = self.with_figures(rollout);
                self.stage_rollout(Rollout { state: RolloutState::Paused, reason: Some(reason), ..paused });
            }
            (Verdict::Fail(reason), OnFailure::Rollback) => {
                return self.roll_back(rollout, None, CENTER_AS_AUTHOR.to_owned(), reason, context);
            }
        }
        Ok(())
    }

    pub(crate) fn promote(
        &mut self,
        asker: Asker,
        command: &RolloutCommand,
        context: &Context,
    ) -> Result<(), Refusal> {
        let mut rollout = self.commanded_rollout(command)?;
        // Waves are sized by the online edges, so every one of them would be skipped.
        let sees_nobody = !self.ledger.cohorts().any(|(standing, _)| standing.is_online());
        if context.relays.returning_until(context.now.instant).is_some()
            || (sees_nobody && self.is_out_of_touch())
        {
            let message = "the next wave cannot be sized until the relays are back; try again shortly";
            return Err(Refusal::new(ErrorCode::Unavailable, message));
        }
        // The person has seen the failures so far, so they must not stop the rollout again.
        if rollout.state == RolloutState::Paused {
            rollout.waves.iter_mut().for_each(|wave| wave.promoted = true);
        }
        self.pass_wave(rollout, true, context);
        self.stage_reply(Some(asker), Pending::Rollout);
        Ok(())
    }

    pub(crate) fn abort(
        &mut self,
        asker: Asker,
        author: String,
        command: &RolloutCommand,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let rollout = self.commanded_rollout(command)?;
        let reason = match &rollout.reason {
            Some(failure) => format!("aborted by {author} after {failure}"),
            None => format!("aborted by {author}"),
        };
        self.roll_back(rollout, Some(asker), author, reason, context)
    }

    /// The rollout's record after a recovery, which ends one that is live.
    pub(crate) fn rollout_overtaken_by(&self, recovery: Version, context: &Context) -> Option<Arc<Rollout>> {
        let Some(live) = self.head.record.live_rollout() else { return self.head.record.rollout.clone() };
        Some(Arc::new(self.taken_back(
            live.clone(),
            recovery,
            "the channel was recovered".to_owned(),
            context,
        )))
    }

    /// Brings the ledger and the gate in line with a rollout that has been committed or loaded.
    pub(crate) fn take_up_rollout(&mut self, before: Option<&Rollout>, context: &mut Context) {
        let live = self.head.record.live_rollout();
        let running = live.filter(|rollout| rollout.state == RolloutState::Running);
        self.gate = running.map(|rollout| Box::new(Gate::new(rollout, context.now)));

        if let Some(before) = before.filter(|before| live.is_none_or(|live| live.version != before.version)) {
            context.totals.rollouts_rolled_back += u64::from(self.history.is_rolled_back(before.version));
            let placed = self.ledger.members_where(|standing| standing.wave.is_some());
            self.ledger.restand(&placed, |standing| (standing.wave, standing.verified) = (None, false));
        }
        if self.head.record.live_rollout().is_some() {
            self.place_in_waves(&self.ledger.members_where(|standing| standing.wave.is_none()), context);
            self.redelivery.watch(context);
        }
    }

    fn commanded_rollout(&self, command: &RolloutCommand) -> Result<Rollout, Refusal> {
        let name = &self.name;
        let Some(rollout) = self.head.record.live_rollout() else {
            return Err(Refusal::new(
                ErrorCode::NoRollout,
                format!("{name} has no running or paused rollout"),
            ));
        };
        let (version, wave) = (rollout.version, rollout.wave());
        if command.version.is_some_and(|meant| meant != version)
            || command.wave.is_some_and(|meant| meant != wave)
        {
            let message =
                format!("the rollout of {name} has moved on: it is at wave {wave} of version {version}");
            return Err(Refusal::new(ErrorCode::Conflict, message));
        }
        Ok(rollout.clone())
    }

    fn pass_wave(&mut self, mut rollout: Rollout, promoted: bool, context: &Context) {
        rollout.end_wave(WaveState::Passed, promoted);
        (rollout.state, rollout.reason) = (RolloutState::Running, None);
        if !self.open_next_wave(&mut rollout, context) {
            rollout = self.ended(rollout, RolloutState::Done, context);
        }
        self.stage_rollout(rollout);
    }

    fn roll_back(
        &mut self,
        rollout: Rollout,
        asker: Option<Asker>,
        author: String,
        reason: String,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let mut proposal = self.propose(asker, author, Cause::Rollback)?;
        proposal.answers_with_rollout = true;
        proposal.restored = Some(rollout.stable.version);
        proposal.message = Some(reason.clone());
        proposal.record.rollout = Some(Arc::new(self.taken_back(rollout, proposal.version, reason, context)));
        let stable = self.head.stable().content.clone();
        self.draft(proposal, false, None, move |basis, _| Ok(basis.draft(stable)), context)
    }

    fn taken_back(&self, mut rollout: Rollout, by: Version, reason: String, context: &Context) -> Rollout {
        rollout.end_wave(WaveState::Failed, false);
        (rollout.reason, rollout.rollback_version) = (Some(reason), Some(by));
        self.ended(rollout, RolloutState::RolledBack, context)
    }

    fn ended(&self, rollout: Rollout, state: RolloutState, context: &Context) -> Rollout {
        Rollout { state, ended_at: Some(context.now.wall_ms()), ..self.with_figures(rollout) }
    }

    /// Freezes the rollout's figures.
    fn with_figures(&self, mut rollout: Rollout) -> Rollout {
        for (tally, wave) in self.tally(&rollout).into_iter().zip(&mut rollout.waves) {
            wave.tally = tally;
        }
        Rollout { reasons: self.reasons(rollout.version), ..rollout }
    }

    fn stage_rollout(&mut self, rollout: Rollout) {
        self.stage_record(Record { rollout: Some(Arc::new(rollout)), ..self.head.record.clone() });
    }
}
