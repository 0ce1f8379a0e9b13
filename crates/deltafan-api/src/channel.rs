//! Channels, their settings and their keys.
//!
//! `DELETE /v1/channels/{channel}` deletes one, and responds with its last, empty version as a
//! [`Published`](crate::Published).

use deltafan_core::{ChannelName, Digest, Key, Version};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Counts, Plan, RolloutState, Timestamp, schema};

/// What a channel carries, fixed by its first publish.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChannelKind {
    /// Keys and values, of which only the newest matter.
    State,
    /// Numbered messages, each of which is run.
    Messages,
}

/// The response to `GET /v1/channels/{channel}`, and a row of [`ChannelList`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ChannelInfo {
    /// The channel's name.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// The newest version.
    #[schema(value_type = schema::Version)]
    pub version: Version,
    /// The digest of the newest version. Null for a viewer.
    #[schema(value_type = Option<schema::Digest>)]
    pub digest: Option<Digest>,
    /// How many keys it holds.
    pub keys: u64,
    /// The size of its content. Null for a viewer.
    pub bytes: Option<u64>,
    /// What it carries.
    pub kind: ChannelKind,
    /// When the newest version was published.
    pub published_at: Timestamp,
    /// Whether relays serve its snapshot without a token.
    pub public: bool,
    /// Whether its values are shown only to those who ask for one.
    #[serde(default)]
    pub secret: bool,
    /// Whether publishes wait for a recovery.
    pub diverged: bool,
    /// Whether a restore has left its settings in doubt. It is then private and secret, and only admins may publish.
    #[serde(default)]
    pub locked: bool,
    /// The state of its newest rollout, if it ever had one.
    pub rollout: Option<RolloutState>,
    /// How the edges stand with the newest version.
    pub counts: Counts,
}

/// The query of `GET /v1/channels`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ChannelsQuery {
    /// Only names that start with this.
    pub prefix: Option<String>,
    /// Only names that contain this, in any case.
    pub search: Option<String>,
    /// Only channels whose rollout is running or paused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rolling_out: bool,
    /// The `next` of the page before.
    #[param(value_type = Option<String>)]
    pub after: Option<ChannelName>,
    /// Rows in the page: 100 by default, at most 10,000.
    #[param(value_type = Option<u64>, maximum = 4294967295_u64)]
    pub limit: Option<u32>,
}

/// The response to `GET /v1/channels`: those within the token's scope, by name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ChannelList {
    /// One page.
    pub channels: Vec<ChannelInfo>,
    /// The `after` of the next page, if there is one.
    #[schema(value_type = Option<String>)]
    pub next: Option<ChannelName>,
}

/// The response to `GET` and `PATCH /v1/channels/{channel}/settings`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Settings {
    /// Whether relays serve the channel's snapshot without a token.
    pub public: bool,
    /// A publish that multiplies the channel's bytes by more than this needs `allow_growth`.
    pub size_guard: Option<f64>,
    /// The plan for publishes that bring none.
    pub rollout_policy: Option<Plan>,
    /// Whether only an admin may skip, weaken or clear that plan.
    #[serde(default)]
    pub enforce_policy: bool,
    /// Whether the values of keys that end in `.json`, `.yaml`, `.yml` or `.toml` must parse.
    #[serde(default)]
    pub validate: bool,
    /// Whether its values stay out of diffs, and what its edges say is kept from viewers.
    #[serde(default)]
    pub secret: bool,
}

/// The body of `PATCH /v1/channels/{channel}/settings`. An absent field stays as it is; null clears it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SettingsChange {
    /// Whether relays serve the channel's snapshot without a token. Only an admin may set it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub public: Option<bool>,
    /// The factor of growth to refuse: 1 or more.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<f64>, minimum = 1)]
    pub size_guard: Option<Option<f64>>,
    /// The plan for publishes that bring none.
    #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Plan>)]
    pub rollout_policy: Option<Option<Plan>>,
    /// Whether only an admin may skip, weaken or clear that plan. Only an admin may turn it off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enforce_policy: Option<bool>,
    /// Whether JSON, YAML and TOML values must parse. Turning it on checks those that the channel has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub validate: Option<bool>,
    /// Whether the channel is secret. It may be set before the first publish, and only an admin may turn it off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<bool>,
}

/// Reads a null as `Some(None)`, so that it differs from an absent field. serde would read both as `None`.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// The query of `GET /v1/channels/{channel}/keys`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct KeysQuery {
    /// The version to list; the newest by default. Give the first page's, so that all pages agree.
    #[param(value_type = Option<u64>)]
    pub version: Option<Version>,
    /// Only keys that start with this.
    pub prefix: Option<String>,
    /// Only keys that contain this, in any case.
    pub search: Option<String>,
    /// The `next` of the page before.
    #[param(value_type = Option<String>)]
    pub after: Option<Key>,
    /// Rows in the page: 100 by default, at most 10,000.
    #[param(value_type = Option<u64>, maximum = 4294967295_u64)]
    pub limit: Option<u32>,
}

/// The response to `GET /v1/channels/{channel}/keys`. A hash can give a short value away, so viewers get none.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct KeyList {
    /// The channel listed.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// The version listed.
    #[schema(value_type = schema::Version)]
    pub version: Version,
    /// The digest of that version.
    #[schema(value_type = schema::Digest)]
    pub digest: Digest,
    /// One page, by key.
    pub keys: Vec<KeyInfo>,
    /// The `after` of the next page, if there is one.
    #[schema(value_type = Option<String>)]
    pub next: Option<Key>,
}

/// A key, without its value.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct KeyInfo {
    /// The key.
    #[schema(value_type = schema::Key)]
    pub key: Key,
    /// The size of its value.
    pub bytes: u64,
    /// The SHA-256 of its value, in lower-case hex.
    pub sha256: String,
}

/// A query that only picks a version: `GET /v1/channels/{channel}/keys/{key}` (the raw value)
/// and `…/convergence`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct VersionQuery {
    /// The newest by default.
    #[param(value_type = Option<u64>)]
    pub version: Option<Version>,
}
