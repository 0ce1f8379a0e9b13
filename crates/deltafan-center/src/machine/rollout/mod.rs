//! Releasing a version in waves.
//!
//! A rollout is part of its channel's record, so each step is durable before any relay hears of it.
//! Only the present wave's clocks are not stored: after a restart its bake starts again.

mod gate;
mod progress;
mod spread;
mod steps;
mod waves;

use deltafan_api::{Plan, Reason, RolloutState, WaveState};
use deltafan_core::{Admission, Position, Version};
use serde::{Deserialize, Serialize};

pub(crate) use self::gate::Gate;
use super::time::WallMs;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rollout {
    pub(crate) version: Version,
    /// What the edges outside the waves are served.
    pub(crate) stable: Position,
    pub(crate) state: RolloutState,
    plan: Plan,
    /// The waves reached so far, of which the last is the present one.
    waves: Vec<ReachedWave>,
    started_at: WallMs,
    ended_at: Option<WallMs>,
    /// Why it was paused or rolled back.
    reason: Option<String>,
    /// Why edges had failed, when it was paused or ended.
    reasons: Vec<Reason>,
    rollback_version: Option<Version>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct ReachedWave {
    /// Whom this wave and those before it admit.
    admission: Admission,
    opened_at: WallMs,
    /// `Running` stands also for baking and verifying.
    state: WaveState,
    /// Whether a person passed it, in which case its failures no longer count.
    promoted: bool,
    /// As of the last pause, or the end. Before either, only the `edges` that the wave added as it opened.
    tally: Tally,
}

/// How the edges of one wave stand. Each is in at most one of `acked`, `rejected` and `away`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
struct Tally {
    edges: u64,
    acked: u64,
    rejected: u64,
    away: u64,
    /// Those that are online and have acked since the bake.
    verified: u64,
}

impl Rollout {
    pub(crate) fn is_live(&self) -> bool {
        matches!(self.state, RolloutState::Running | RolloutState::Paused)
    }

    pub(crate) fn admission(&self) -> Admission {
        self.waves.last().map(|wave| wave.admission.clone()).unwrap_or_default()
    }

    pub(crate) fn opened_at(&self, wave: u8) -> Option<WallMs> {
        self.waves.get(usize::from(wave)).map(|wave| wave.opened_at)
    }

    /// The index of the present wave.
    fn wave(&self) -> usize {
        self.waves.len().saturating_sub(1)
    }

    fn end_wave(&mut self, state: WaveState, promoted: bool) {
        if let Some(wave) = self.waves.last_mut() {
            (wave.state, wave.promoted) = (state, promoted);
        }
    }
}
