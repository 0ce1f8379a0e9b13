//! The progress of a rollout.
//!
//! A channel's default plan is the `rollout_policy` of its [`Settings`](crate::Settings).

use std::fmt;

use deltafan_core::{ChannelName, EdgeId, Version};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Plan, Reason, Timestamp, Wave, schema};

/// Where a rollout stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RolloutState {
    /// A wave is waiting for acks or baking.
    Running,
    /// A wave failed, and the plan leaves the choice to a person.
    Paused,
    /// Every edge is admitted.
    Done,
    /// The earlier content was published again.
    RolledBack,
}

/// Where one wave stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum WaveState {
    /// Its turn has not come.
    Waiting,
    /// Its edges are admitted, and the gate is not met yet.
    Running,
    /// The gate was met, and the bake time is passing.
    Baking,
    /// The bake is over, and its edges are being asked again.
    Verifying,
    /// It passed, or was promoted.
    Passed,
    /// It added nobody.
    Skipped,
    /// It failed, or was aborted.
    Failed,
}

impl fmt::Display for RolloutState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl fmt::Display for WaveState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The response to `GET /v1/channels/{channel}/rollout`, and to `POST …/rollout/promote` and `…/rollout/abort`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Rollout {
    /// The channel.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// The version being rolled out.
    #[schema(value_type = schema::Version)]
    pub version: Version,
    /// Where it stands.
    pub state: RolloutState,
    /// The index in `waves`, from 0, of the wave that it has reached.
    pub wave: usize,
    /// Every wave of the plan.
    pub waves: Vec<WaveProgress>,
    /// The edges that it has been sent to: the sum of its waves' `edges`.
    #[serde(default)]
    pub exposed: u64,
    /// What passing the present wave would do. Null once the rollout has ended.
    #[serde(default)]
    pub next_wave: Option<NextWave>,
    /// Why it was paused or rolled back.
    pub reason: Option<String>,
    /// Why edges failed, commonest first.
    pub reasons: Vec<Reason>,
    /// The plan that it follows.
    pub plan: Plan,
    /// When it began.
    pub started_at: Timestamp,
    /// When it was done or rolled back.
    pub ended_at: Option<Timestamp>,
    /// The version that restored the earlier content, once rolled back.
    #[schema(value_type = Option<u64>)]
    pub rollback_version: Option<Version>,
}

/// What follows the present wave, if the fleet stays as it is.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NextWave {
    /// The index in `waves` of the next one that adds an edge. Null if none does, so that the rollout ends.
    pub wave: Option<usize>,
    /// The edges that would be admitted, awake or not.
    pub edges: u64,
    /// Whether every edge may have the version then.
    pub admits_everyone: bool,
}

/// One wave of a rollout.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WaveProgress {
    /// The wave, as the plan writes it.
    pub wave: Wave,
    /// Where it stands.
    pub state: WaveState,
    /// Whether its state is `failed` only because a person ended the rollout.
    #[serde(default)]
    pub aborted: bool,
    /// The edges that it added, and that have been online for it.
    pub edges: u64,
    /// Those that have acked.
    pub acked: u64,
    /// Those that rejected the version or went away.
    pub failed: u64,
    /// Those that have left its list, by a goodbye or by being forgotten.
    #[serde(default)]
    pub left: u64,
    /// The edges that it admits, and that cannot confirm until they wake or return. Some may not be in `edges` yet.
    #[serde(default)]
    pub asleep: u64,
    /// While it lacks only those edges, the first 20 of them. It then neither passes nor times out.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<schema::Name>)]
    pub waiting_for: Vec<EdgeId>,
    /// True while it lacks only successors for ephemeral edges that vanished at the channel's usual rate.
    #[serde(default)]
    pub waits_for_new_edges: bool,
    /// The bake time left, while it bakes.
    pub bake_left_seconds: Option<f64>,
}

/// The body of `POST /v1/channels/{channel}/rollout/promote` and `…/abort`; it may be empty.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RolloutCommand {
    /// Acts only if this is the version rolling out.
    #[schema(value_type = Option<schema::Version>)]
    pub version: Option<Version>,
    /// Acts only if this is the wave reached, so that a repeated promote does not pass two.
    pub wave: Option<usize>,
    /// Acts only if the rollout is in this state, so that a promote does not undo a pause that came meanwhile.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<RolloutState>,
    /// Acts only if the `failed` of all waves add up to no more than this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed: Option<u64>,
}
