//! Finding drift on the edges, and recovering from a center that lost history.

use std::time::Duration;

use deltafan_core::{ChannelName, Digest, EdgeId, Version};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Published, Timestamp, schema};

/// How long an audit waits for reports when its request does not say.
pub const DEFAULT_AUDIT_TIMEOUT: Duration = Duration::from_secs(30);

/// The body of `POST /v1/channels/{channel}/audit`; it may be empty.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AuditRequest {
    /// How long to wait before calling an edge silent: 30s by default, cut to an hour.
    #[serde(default, with = "humantime_serde")]
    #[schema(value_type = Option<String>, example = "30s")]
    pub timeout: Option<Duration>,
}

/// The response to `POST /v1/channels/{channel}/audit`, once every edge has reported or the time is up.
/// `GET` gives the newest one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Audit {
    /// The channel.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// When the audit began.
    pub started_at: Timestamp,
    /// Edges that hold what their version says.
    pub matched: u64,
    /// Those among them that lack the newest version that everyone may have.
    pub behind: u64,
    /// Edges that held something else, and were sent a snapshot.
    pub drifted: u64,
    /// Edges that did not report.
    pub silent: u64,
    /// Edges that could not be asked, because they pull without `audits=true`.
    #[serde(default)]
    pub unchecked: u64,
    /// The drifted, then the silent; at most 10,000.
    pub edges: Vec<AuditedEdge>,
}

/// What was wrong with an audited edge.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    /// Its digest is not that of its version.
    Drifted,
    /// It did not report.
    Silent,
}

/// An edge that did not match.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct AuditedEdge {
    /// Its id.
    #[schema(value_type = schema::Name)]
    pub edge: EdgeId,
    /// What was wrong.
    pub state: Finding,
    /// The version that it reported.
    #[schema(value_type = Option<u64>)]
    pub version: Option<Version>,
    /// The digest that it reported. Null for a viewer.
    #[schema(value_type = Option<schema::Digest>)]
    pub digest: Option<Digest>,
}

/// What a recovery keeps.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Keep {
    /// What the relays hold.
    Fleet,
    /// What the center holds.
    Center,
    /// The settings that a locked channel had before its lock. It makes no version, and ends no divergence.
    Settings,
}

/// The body of `POST /v1/recover`: one `channel`, or `all`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RecoverRequest {
    /// The channel to recover.
    #[schema(value_type = Option<schema::Name>)]
    pub channel: Option<ChannelName>,
    /// Recovers every channel that has diverged, or with `settings` every one that is locked.
    #[serde(default)]
    pub all: bool,
    /// What to keep.
    pub keep: Keep,
}

/// The response to `POST /v1/recover`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Recovered {
    /// The version that each recovered channel jumped to.
    pub channels: Vec<Published>,
    /// With `all`, the channels that could not be recovered.
    pub refused: Vec<Unrecovered>,
}

/// A channel that is still diverged.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Unrecovered {
    /// The channel.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// Why, and what to do.
    pub message: String,
}
