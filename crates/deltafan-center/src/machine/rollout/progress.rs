//! A rollout as callers see it.

use std::sync::Arc;

use deltafan_api::{self as api, Wave, WaveProgress, WaveState};
use deltafan_core::ChannelName;

use super::record::Rollout;
use super::waves::Waves;
use crate::machine::ledger::Snapshot;
use crate::machine::time::Now;
use crate::machine::work::Work;

pub(crate) fn describe(
    channel: ChannelName,
    rollout: Arc<Rollout>,
    waves: Option<&Waves>,
    edges: Snapshot,
    now: Now,
) -> Work<api::Rollout> {
    let tallies = rollout.tallies(edges.entries(), Default::default());
    let describe_wave = |(index, wave): (usize, &Wave)| {
        let gate = waves.and_then(Waves::gate).filter(|_| index == rollout.wave());
        let stored = rollout.waves.get(index).map_or(WaveState::Waiting, |reached| reached.state);
        let tally = tallies.get(index).copied().unwrap_or_default();
        WaveProgress {
            wave: wave.clone(),
            state: gate.map_or(stored, |gate| gate.wave_state()),
            aborted: rollout.waves.get(index).is_some_and(|reached| reached.aborted),
            edges: tally.edges,
            acked: tally.acked,
            failed: tally.failed(),
            left: 0,
            asleep: 0,
            waiting_for: Vec::new(),
            bake_left_seconds: gate.and_then(|gate| gate.bake_left(now)).map(|left| left.as_secs_f64()),
        }
    };
    let waves = rollout.plan.waves.iter().enumerate().map(describe_wave).collect();
    let is_light = !rollout.is_live() || edges.has_light_outcome(rollout.target());
    let work = Work::new(move || api::Rollout {
        channel,
        version: rollout.version,
        state: rollout.state,
        wave: rollout.wave(),
        waves,
        exposed: tallies.iter().map(|tally| tally.edges).sum(),
        next_wave: None,
        reason: rollout.reason.clone(),
        reasons: rollout.reasons(&edges),
        plan: rollout.plan.clone(),
        started_at: rollout.started_at.into(),
        ended_at: rollout.ended_at.map(Into::into),
        rollback_version: rollout.rollback_version,
    });
    work.light_if(is_light)
}
