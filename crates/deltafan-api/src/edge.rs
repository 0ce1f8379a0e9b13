//! The ledger, edge by edge.

use std::fmt;

use deltafan_core::{
    ChannelName, Digest, EdgeId, Labels, Presence, Profile, ProfileExtras, Region, RelayName, Release,
    Version,
};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{List, Timestamp, schema};

/// Where an edge stands with one version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EdgeState {
    /// It has applied the version or a later one.
    Acked,
    /// It rejected the version or a later one, or redelivery gave up.
    Failed,
    /// It is online, or behind a lost relay, and has not answered.
    Pending,
    /// It is away.
    Offline,
    /// The version was not meant for it, as when a rollout has not admitted it.
    Held,
    /// Nothing is published on its channel.
    Idle,
}

impl fmt::Display for EdgeState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The query of `GET /v1/channels/{channel}/edges`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EdgesQuery {
    /// Only edges in this state.
    #[param(inline)]
    pub state: Option<EdgeState>,
    /// Only edges in this region.
    #[param(value_type = Option<String>)]
    pub region: Option<Region>,
    /// Only edges that have all these labels: `NAME=VALUE`, joined by commas.
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub label: List<Labels>,
    /// Only these edge ids, joined by commas.
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub edge: List<EdgeId>,
    /// The version that states refer to; the newest by default.
    #[param(value_type = Option<u64>)]
    pub version: Option<Version>,
    /// Rows in the page: 100 by default, at most 10,000.
    #[param(value_type = Option<u64>, maximum = 4294967295_u64)]
    pub limit: Option<u32>,
    /// The `next` of the page before.
    #[param(value_type = Option<String>)]
    pub after: Option<EdgeId>,
}

/// The response to `GET /v1/channels/{channel}/edges`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EdgeList {
    /// One page, by id.
    pub edges: Vec<EdgeRow>,
    /// The `after` of the next page, if there is one.
    #[schema(value_type = Option<String>)]
    pub next: Option<EdgeId>,
}

/// One edge of a channel.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EdgeRow {
    /// Its id.
    #[schema(value_type = schema::Name)]
    pub edge: EdgeId,
    /// The region of its relay.
    #[schema(value_type = String)]
    pub region: Region,
    /// The relay that has it, or last had it.
    #[schema(value_type = String)]
    pub relay: RelayName,
    /// What it runs, such as `rust/0.2.0`, if it has said.
    #[schema(value_type = Option<String>)]
    pub release: Option<Release>,
    /// Its labels.
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Labels,
    /// How it counts while it is away.
    #[serde(default)]
    #[schema(value_type = schema::Presence)]
    pub presence: Presence,
    /// Whether it is a Nacos or Apollo client, whose ack says that it has received a version
    /// and not that it has applied it.
    #[serde(default)]
    pub only_receives: bool,
    /// Where it stands.
    pub state: EdgeState,
    /// The newest version that it has acked; 0 if none.
    #[schema(value_type = schema::Version)]
    pub applied_version: Version,
    /// Why it failed.
    pub reason: Option<String>,
    /// What it said with its ack, once it has acked.
    pub result: Option<String>,
    /// When the version was sent its way.
    pub dispatched_at: Option<Timestamp>,
    /// When its last ack was heard.
    pub acked_at: Option<Timestamp>,
    /// Whether two machines seem to share its id.
    pub duplicate: bool,
}

impl EdgeRow {
    /// A row that shows `profile`, for an edge that has answered nothing yet.
    pub fn new(edge: EdgeId, region: Region, relay: RelayName, profile: Profile, state: EdgeState) -> Self {
        let Profile { labels, presence, only_receives, release, extras: ProfileExtras {} } = profile;
        Self {
            edge,
            region,
            relay,
            release,
            labels,
            presence,
            only_receives,
            state,
            applied_version: Version::ZERO,
            reason: None,
            result: None,
            dispatched_at: None,
            acked_at: None,
            duplicate: false,
        }
    }
}

/// The query of `GET /v1/edges`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EdgeSearchQuery {
    /// Only ids that contain this, in any case.
    pub search: Option<String>,
    /// Only edges that some relay has now, or with `false` those that none has.
    pub online: Option<bool>,
    /// Only edges that are in this state on some channel.
    #[param(inline)]
    pub state: Option<EdgeState>,
    /// Only edges that this relay has, or last had.
    #[param(value_type = Option<String>)]
    pub relay: Option<RelayName>,
    /// Only edges that have all these labels: `NAME=VALUE`, joined by commas.
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub label: List<Labels>,
    /// Only these edge ids, joined by commas.
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub edge: List<EdgeId>,
    /// Only edges whose id two machines seem to share.
    #[serde(default)]
    pub duplicate: bool,
    /// Only edges that relays are turning away.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub refused: bool,
    /// Rows in the page: 100 by default, at most 10,000.
    #[param(value_type = Option<u64>, maximum = 4294967295_u64)]
    pub limit: Option<u32>,
    /// The `next` of the page before.
    #[param(value_type = Option<String>)]
    pub after: Option<EdgeId>,
}

/// The response to `GET /v1/edges`: those that follow a channel within the token's scope.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EdgeSearch {
    /// One page, by id.
    pub edges: Vec<EdgeDetail>,
    /// The `after` of the next page, if there is one.
    #[schema(value_type = Option<String>)]
    pub next: Option<EdgeId>,
}

/// The response to `GET /v1/edges/{edge}`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EdgeDetail {
    /// Its id.
    #[schema(value_type = schema::Name)]
    pub edge: EdgeId,
    /// The region of its relay.
    #[schema(value_type = String)]
    pub region: Region,
    /// The relay that has it, or last had it.
    #[schema(value_type = String)]
    pub relay: RelayName,
    /// What it runs, such as `rust/0.2.0`, if it has said.
    #[schema(value_type = Option<String>)]
    pub release: Option<Release>,
    /// Its labels.
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Labels,
    /// How it counts while it is away.
    #[serde(default)]
    #[schema(value_type = schema::Presence)]
    pub presence: Presence,
    /// Whether it is a Nacos or Apollo client, whose ack says that it has received a version
    /// and not that it has applied it.
    #[serde(default)]
    pub only_receives: bool,
    /// Whether some relay has it now.
    pub online: bool,
    /// When it was last known to be there.
    pub last_contact: Timestamp,
    /// Whether two machines seem to share its id.
    pub duplicate: bool,
    /// Why a relay has turned it away, if one has within two hours and it has not got in since.
    pub refusal: Option<EdgeRefusal>,
    /// Its channels within the token's scope, by name.
    pub channels: Vec<EdgeChannel>,
}

impl EdgeDetail {
    /// A description that shows `profile`, for an edge that is offline and has no channel yet.
    pub fn new(
        edge: EdgeId,
        region: Region,
        relay: RelayName,
        profile: Profile,
        last_contact: Timestamp,
    ) -> Self {
        let Profile { labels, presence, only_receives, release, extras: ProfileExtras {} } = profile;
        Self {
            edge,
            region,
            relay,
            release,
            labels,
            presence,
            only_receives,
            online: false,
            last_contact,
            duplicate: false,
            refusal: None,
            channels: Vec::new(),
        }
    }
}

/// Why an edge was turned away.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EdgeRefusal {
    /// `token_expired`, `token_revoked`, `forbidden`, `already_enrolled` or `token_used_up`.
    pub code: String,
    /// The cause and the way out, in words.
    pub reason: String,
    /// The id of the token that it showed.
    pub token: String,
    /// The channel that is outside that token's scope.
    #[schema(value_type = Option<schema::Name>)]
    pub channel: Option<ChannelName>,
    /// When it last tried.
    pub at: Timestamp,
}

/// Where an edge stands with one of its channels.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct EdgeChannel {
    /// The channel.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// The channel's newest version.
    #[schema(value_type = schema::Version)]
    pub version: Version,
    /// Where the edge stands with it.
    pub state: EdgeState,
    /// The labels that it has on this channel. Two programs with one id may give different ones.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Labels,
    /// The newest version that the edge has acked; 0 if none.
    #[schema(value_type = schema::Version)]
    pub applied_version: Version,
    /// The digest of that version. Null for a viewer.
    #[schema(value_type = Option<schema::Digest>)]
    pub applied_digest: Option<Digest>,
    /// Why it failed.
    pub reason: Option<String>,
    /// What it said with its ack, once it has acked.
    pub result: Option<String>,
    /// When its last ack was heard.
    pub acked_at: Option<Timestamp>,
}

/// The body of `POST /v1/forget`: edges, or one relay with the edges last seen behind it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ForgetRequest {
    /// Edges that are gone for good.
    #[serde(default)]
    #[schema(value_type = Vec<schema::Name>)]
    pub edges: Vec<EdgeId>,
    /// Forgets the edges only on this channel, which they no longer follow.
    #[schema(value_type = Option<schema::Name>)]
    pub channel: Option<ChannelName>,
    /// A relay that is gone for good.
    #[schema(value_type = Option<String>)]
    pub relay: Option<RelayName>,
}

/// The response to `POST /v1/forget`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Forgotten {
    /// How many edges left the ledger.
    pub edges: u64,
}
