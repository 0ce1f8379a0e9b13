//! How far a version has got.

use deltafan_core::{ChannelName, EdgeId, Labels, Region, Version};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{EdgeState, List, MessageCounts, Of, Timestamp, schema};

/// How many edges are in each state, for one version.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    /// The sum of the five states.
    pub total: u64,
    /// Edges that have applied the version or a later one, and did not reject it. For a message, those that ran it.
    pub acked: u64,
    /// Edges that rejected it, on which redelivery gave up, or that passed over the message.
    pub failed: u64,
    /// Online edges yet to answer.
    pub pending: u64,
    /// Edges that are away.
    pub offline: u64,
    /// Edges that it was not meant for, as when a rollout has not admitted them.
    pub held: u64,
    /// The edges on the version's list, which must confirm it. The others in `total` are held, or were away all along.
    pub expected: u64,
    /// Edges that were on the list and have left it, as by a goodbye or by being forgotten. They are not in `total`.
    #[serde(default)]
    pub left: u64,
    /// `100 × acked / expected`; null when none is expected.
    pub ack_rate: Option<f64>,
    /// Of `acked`, the Nacos and Apollo clients, which show only that they have received it. Absent if there is none.
    #[serde(default, skip_serializing_if = "deltafan_core::is_default")]
    pub received: u64,
}

impl Counts {
    /// Fills in `total` and `ack_rate` from the other fields.
    #[must_use]
    pub fn summed(self) -> Self {
        Self {
            total: self.acked + self.failed + self.pending + self.offline + self.held,
            ack_rate: (self.expected > 0).then(|| 100.0 * self.acked as f64 / self.expected as f64),
            ..self
        }
    }
}

/// How long a wait is held when its query does not say.
pub const DEFAULT_WAIT_SECONDS: f64 = 30.0;

/// The query of `GET /v1/channels/{channel}/status`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StatusQuery {
    /// The newest by default.
    #[param(value_type = Option<u64>)]
    pub version: Option<Version>,
    /// In place of `version`: counts the one message with this number.
    #[param(minimum = 1)]
    pub number: Option<u64>,
    /// Holds the response until this percentage of the expected edges has acked, or cannot.
    #[param(minimum = 0, maximum = 100)]
    pub wait: Option<f64>,
    /// The longest to hold it, in seconds: 30 by default, cut to an hour.
    #[param(minimum = 0)]
    pub timeout: Option<f64>,
    /// Which of the edges that are away are expected; `all` by default.
    #[param(inline)]
    pub of: Option<Of>,
    /// Only edges that have all these labels: `NAME=VALUE`, joined by commas.
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub label: List<Labels>,
    /// Only these edge ids, joined by commas.
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub edge: List<EdgeId>,
}

/// The query of `GET /v1/channels/{channel}/why`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct WhyQuery {
    /// The newest by default.
    #[param(value_type = Option<u64>)]
    pub version: Option<Version>,
    /// Only edges that have all these labels: `NAME=VALUE`, joined by commas.
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub label: List<Labels>,
    /// Only these edge ids, joined by commas.
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub edge: List<EdgeId>,
}

/// The query of `POST /v1/channels/{channel}/retry`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RetryQuery {
    /// Only edges that have all these labels: `NAME=VALUE`, joined by commas.
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub label: List<Labels>,
    /// Only these edge ids, joined by commas.
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub edge: List<EdgeId>,
}

/// The response to `POST /v1/channels/{channel}/retry`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Retried {
    /// The channel.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// Its newest version.
    #[schema(value_type = schema::Version)]
    pub version: Version,
    /// The edges that had failed it, and are now `pending`.
    pub retried: u64,
    /// Those that had failed it and are not online. They stay `failed`.
    pub unreachable: u64,
}

/// The response to `GET /v1/channels/{channel}/status`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Status {
    /// The channel.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// The version counted.
    #[schema(value_type = schema::Version)]
    pub version: Version,
    /// The whole fleet.
    #[serde(flatten)]
    pub counts: Counts,
    /// The same by region.
    pub regions: Vec<RegionCounts>,
    /// Why edges failed, commonest first.
    pub reasons: Vec<Reason>,
    /// Whether the version was taken back. Only the edges that had applied this very version then count as acked.
    pub rolled_back: bool,
    /// On a message channel, the last of the messages that are judged: all that the version sent, or else its newest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub number: Option<u64>,
    /// What became of those messages. Each edge counts once, by the first of them that it has not run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outcomes: Option<MessageCounts>,
    /// After a wait that was not reached, the first 20 expected edges that are offline or unknown.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(value_type = Vec<schema::Name>)]
    pub absent: Vec<EdgeId>,
    /// Whether the wait was reached; absent without `wait`, unless the version was rolled back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reached: Option<bool>,
}

/// The edges of one region.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RegionCounts {
    /// The region of their relays.
    #[schema(value_type = String)]
    pub region: Region,
    /// How they stand.
    #[serde(flatten)]
    pub counts: Counts,
}

/// The edges that failed with the same words, times and process ids aside.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Reason {
    /// What one of them said. If there are over 20 reasons, the 20th is `(N other reasons)`, and counts all the rest.
    pub reason: String,
    /// How many said it.
    pub count: u64,
    /// The first few of them.
    #[schema(value_type = Vec<schema::Name>)]
    pub examples: Vec<EdgeId>,
}

/// The response to `GET /v1/channels/{channel}/why`: the edges that have not acked, grouped three ways.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Why {
    /// The channel.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// The version that they lack.
    #[schema(value_type = schema::Version)]
    pub version: Version,
    /// How many lack it.
    pub lagging: u64,
    /// Edges that were on its list and have left it. They are not in `lagging`.
    #[serde(default)]
    pub left: u64,
    /// Grouped by the relay that last had them, largest first.
    pub by_relay: Vec<LagGroup>,
    /// Grouped by each `key=value` label, largest first.
    pub by_label: Vec<LagGroup>,
    /// Grouped by their nack's reason, or by the center's account of their silence, largest first.
    pub by_reason: Vec<LagGroup>,
}

/// Lagging edges in one state that have something in common.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LagGroup {
    /// The relay, label or reason that they share.
    pub name: String,
    /// Their state.
    pub state: EdgeState,
    /// How many they are.
    pub count: u64,
    /// The first few of them.
    #[schema(value_type = Vec<schema::Name>)]
    pub examples: Vec<EdgeId>,
}

/// The response to `GET /v1/channels/{channel}/convergence`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Convergence {
    /// The channel.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// The version followed.
    #[schema(value_type = schema::Version)]
    pub version: Version,
    /// When it was published.
    pub published_at: Timestamp,
    /// The edges expected to ack it.
    pub expected: u64,
    /// Oldest first. Empty if the center no longer has this version's curve.
    pub points: Vec<ConvergencePoint>,
}

/// The answers counted by some moment after a publish.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ConvergencePoint {
    /// The time since the publish.
    pub elapsed_ms: f64,
    /// Edges that had acked.
    pub acked: u64,
    /// Edges that had failed.
    pub failed: u64,
}

/// The query of `GET /v1/status`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct PrefixQuery {
    /// Only channels whose names start with this.
    pub prefix: Option<String>,
    /// Only names that contain this, in any case.
    pub search: Option<String>,
    /// The `next` of the page before.
    #[param(value_type = Option<String>)]
    pub after: Option<ChannelName>,
    /// Lists only lagging channels that have an edge, so that unused ones do not hide them.
    #[serde(default)]
    pub with_edges: bool,
    /// Lists those with the most failed edges first, and then those with the lowest ack rate. It takes no `after`:
    /// while the response has a `next`, raise `limit` to see more.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub worst_first: bool,
    /// Lagging channels to list: 100 by default, at most 10,000.
    #[param(value_type = Option<u64>, maximum = 4294967295_u64)]
    pub limit: Option<u32>,
}

/// The response to `GET /v1/status`: many channels at once, each at its newest version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PrefixStatus {
    /// The prefix asked for.
    pub prefix: String,
    /// The channels that have it, within the token's scope.
    pub channels: u64,
    /// Those among them that expect some edge, have every expected ack, and are not rolling out.
    pub converged: u64,
    /// The sum of their counts.
    #[serde(flatten)]
    pub counts: Counts,
    /// One page of the others, by name or worst first.
    pub lagging: Vec<ChannelCounts>,
    /// The `after` of the next page, if there is one.
    #[schema(value_type = Option<String>)]
    pub next: Option<ChannelName>,
}

/// How the edges stand with one channel's newest version.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ChannelCounts {
    /// The channel.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// Its newest version.
    #[schema(value_type = schema::Version)]
    pub version: Version,
    /// How its edges stand.
    #[serde(flatten)]
    pub counts: Counts,
}
