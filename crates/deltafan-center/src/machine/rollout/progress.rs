//! A rollout as callers see it.

use deltafan_api::{self as api, ErrorCode, Reason, Refusal, RolloutState, Wave, WaveProgress, WaveState};
use deltafan_core::Version;

use super::{Rollout, Tally};
use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::ledger::Presence;
use crate::machine::{Answer, Reply};

impl Channel {
    /// Why edges have failed `version`.
    pub(crate) fn reasons(&self, version: Version) -> Vec<Reason> {
        match self.head.record.live_rollout() {
            Some(rollout) if rollout.version == version && self.ledger_lags_pause(rollout) => {
                rollout.reasons.clone()
            }
            _ => self.ledger.reasons(self.target(version)),
        }
    }

    /// The ledger is written behind, so after a crash it may lack the nacks that paused a rollout,
    /// until their relays are back.
    pub(super) fn ledger_lags_pause(&self, rollout: &Rollout) -> bool {
        let rejected = || rollout.waves.iter().map(|wave| wave.tally.rejected).sum::<u64>();
        rollout.state == RolloutState::Paused
            && self.is_out_of_touch()
            && self.ledger.counts(self.target(rollout.version)).failed < rejected()
    }

    /// Whether edges are behind lost relays, or a crash has taken them all from the ledger.
    pub(super) fn is_out_of_touch(&self) -> bool {
        self.ledger.is_empty()
            || self.ledger.cohorts().any(|(standing, _)| standing.presence == Presence::Lost)
    }

    pub(crate) fn rollout_reply(&self, context: &Context) -> Answer {
        let Some(rollout) = &self.head.record.rollout else {
            return Err(Refusal::new(ErrorCode::NotFound, format!("{} has never had a rollout", self.name)));
        };
        let (tallies, reasons): (Vec<Tally>, _) = if rollout.is_live() {
            (self.tally(rollout), self.reasons(rollout.version))
        } else {
            (rollout.waves.iter().map(|wave| wave.tally).collect(), rollout.reasons.clone())
        };
        let describe = |(index, wave): (usize, &Wave)| {
            let gate = self.gate.as_ref().filter(|_| index == rollout.wave());
            let stored = rollout.waves.get(index).map_or(WaveState::Waiting, |reached| reached.state);
            let tally = tallies.get(index).copied().unwrap_or_default();
            WaveProgress {
                wave: wave.clone(),
                state: gate.map_or(stored, |gate| gate.wave_state()),
                edges: tally.edges,
                acked: tally.acked,
                failed: tally.rejected + tally.away,
                bake_left_seconds: gate
                    .and_then(|gate| gate.bake_left(context.now))
                    .map(|left| left.as_secs_f64()),
            }
        };
        Ok(Reply::Rollout(Box::new(api::Rollout {
            channel: self.name.clone(),
            version: rollout.version,
            state: rollout.state,
            wave: rollout.wave(),
            waves: rollout.plan.waves.iter().enumerate().map(describe).collect(),
            exposed: tallies.iter().map(|tally| tally.edges).sum(),
            reason: rollout.reason.clone(),
            reasons,
            plan: rollout.plan.clone(),
            started_at: rollout.started_at.into(),
            ended_at: rollout.ended_at.map(Into::into),
            rollback_version: rollout.rollback_version,
        })))
    }
}
