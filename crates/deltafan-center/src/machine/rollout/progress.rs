//! A rollout as callers see it.

use deltafan_api::{self as api, ErrorCode, Refusal, Wave, WaveProgress, WaveState};

use super::Tally;
use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::{Answer, Reply};

impl Channel {
    pub(crate) fn rollout_reply(&self, context: &Context) -> Answer {
        let Some(rollout) = &self.head.record.rollout else {
            return Err(Refusal::new(ErrorCode::NotFound, format!("{} has never had a rollout", self.name)));
        };
        let (tallies, reasons): (Vec<Tally>, _) = if rollout.is_live() {
            (self.tally(rollout), self.ledger.reasons(self.target(rollout.version)))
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
