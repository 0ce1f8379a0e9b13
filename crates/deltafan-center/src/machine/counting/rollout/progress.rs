//! A rollout as callers see it.

use std::sync::Arc;

use deltafan_api::{self as api, RolloutState, WaveProgress, WaveState};
use deltafan_core::{ChannelName, EdgeId};

use super::gate::Gate;
use super::record::Rollout;
use super::sizing::next_wave;
use super::tally::{GateState, WaveStanding, wave_standing};
use super::waves::Waves;
use crate::machine::asking::paging::smallest;
use crate::machine::counting::ledger::{Entry, Snapshot, VersionCounts};
use crate::machine::running::time::Now;
use crate::machine::running::work::Work;

/// The most edges that a wave says it waits for.
const MAX_NAMED: usize = 20;

/// `counted` is that of the rollout's version, as its status gives it.
pub(crate) fn describe(
    channel: ChannelName,
    rollout: Arc<Rollout>,
    waves: Option<&Waves>,
    edges: Snapshot,
    counted: Work<VersionCounts>,
    now: Now,
) -> Work<api::Rollout> {
    let gate = waves.and_then(Waves::gate);
    let mark = gate.and_then(Gate::mark);
    let is_waiting = gate.is_some_and(Gate::lacks_only_the_absent);
    let mut waves = describe_waves(&rollout, gate, &edges, now);

    let is_light = rollout.state == RolloutState::Done || edges.is_small();
    let work = Work::new(move || {
        let mut reasons = rollout.reasons(&edges);
        if let Some(present) = waves.get_mut(rollout.wave()) {
            if is_waiting {
                present.waiting_for = sleepers(&rollout, mark, &edges);
                present.waits_for_new_edges = present.waiting_for.is_empty();
            }
            if rollout.state == RolloutState::RolledBack {
                // The first few nacks end a rollout and freeze its figures, while those of the other canaries
                // are still on their way. Add the ones that have come since.
                let VersionCounts { counts, reasons: all, .. } = counted.run_here();
                let late = counts.failed.saturating_sub(rollout.rejected());
                if late > 0 {
                    present.failed = present.edges.min(present.failed + late);
                    present.acked = present.acked.min(present.edges - present.failed);
                    reasons = all;
                }
            }
        }
        api::Rollout {
            channel,
            version: rollout.version,
            state: rollout.state,
            wave: rollout.wave(),
            exposed: waves.iter().map(|wave| wave.edges + wave.left).sum(),
            waves,
            next_wave: rollout.is_live().then(|| next_wave(&rollout, &edges)),
            reason: rollout.reason.clone(),
            reasons,
            plan: rollout.plan.clone(),
            started_at: rollout.started_at.into(),
            ended_at: rollout.ended_at.map(Into::into),
            rollback_version: rollout.rollback_version,
        }
    });
    work.light_if(is_light)
}

fn describe_waves(rollout: &Rollout, gate: Option<&Gate>, edges: &Snapshot, now: Now) -> Vec<WaveProgress> {
    let figures = rollout.figures(edges.entries(), gate.and_then(Gate::mark));
    let describe = |(index, wave): (usize, &api::Wave)| {
        let gate = gate.filter(|_| index == rollout.wave());
        let reached = rollout.waves.get(index);
        let figures = figures.get(index).copied().unwrap_or_default();
        WaveProgress {
            wave: wave.clone(),
            state: gate.map(Gate::wave_state).or(reached.map(|it| it.state)).unwrap_or(WaveState::Waiting),
            aborted: reached.is_some_and(|reached| reached.aborted),
            edges: figures.edges,
            acked: figures.acked,
            failed: figures.failed(),
            left: figures.left,
            asleep: figures.asleep,
            waiting_for: Vec::new(),
            waits_for_new_edges: false,
            bake_left_seconds: gate.and_then(|gate| gate.bake_left(now)).map(|left| left.as_secs_f64()),
        }
    };
    rollout.plan.waves.iter().enumerate().map(describe).collect()
}

/// The first few edges of the present wave that are asleep, or have not been online since it opened.
fn sleepers(rollout: &Rollout, mark: Option<u64>, edges: &Snapshot) -> Vec<EdgeId> {
    let sleeping = edges.entries().matching(|standing| {
        let in_wave = wave_standing(standing, rollout.version, mark);
        in_wave.is_some_and(|WaveStanding { wave, state }| {
            wave == rollout.wave() && matches!(state, GateState::Absent | GateState::Asleep)
        })
    });
    smallest(sleeping.map(|entry: Entry| entry.edge()), MAX_NAMED, Ord::cmp).into_iter().cloned().collect()
}
