//! A channel's past versions, and the differences between them.

use deltafan_core::{ChannelName, Digest, Key, Version};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{Counts, Reason, Timestamp, schema};

/// The query of `GET /v1/channels/{channel}/versions`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct HistoryQuery {
    /// Only versions below this: the `next` of the page before.
    #[param(value_type = Option<u64>)]
    pub before: Option<Version>,
    /// Rows in the page: 100 by default, at most 10,000.
    #[param(value_type = Option<u64>, maximum = 4294967295_u64)]
    pub limit: Option<u32>,
}

/// The response to `GET /v1/channels/{channel}/versions`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct History {
    /// The channel.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// One page, newest first.
    pub versions: Vec<VersionInfo>,
    /// The `before` of the next page, if there is one.
    #[schema(value_type = Option<u64>)]
    pub next: Option<Version>,
}

/// What made a version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A publish.
    Publish,
    /// A rollback, by hand or by a rollout that failed.
    Rollback,
    /// A message was sent.
    Message,
    /// Messages expired.
    Expiry,
    /// A message was cancelled.
    Cancellation,
    /// A recovery from divergence.
    Recovery,
    /// The channel was deleted.
    Deletion,
    /// Earlier versions were erased. The content did not change.
    Erasure,
}

/// One version in a channel's history.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct VersionInfo {
    /// Its number.
    #[schema(value_type = schema::Version)]
    pub version: Version,
    /// Its digest. Null for a viewer.
    #[schema(value_type = Option<schema::Digest>)]
    pub digest: Option<Digest>,
    /// When it was published.
    pub published_at: Timestamp,
    /// The name of the token that published it, or failing that its role and id.
    pub author: String,
    /// The publisher's note.
    pub message: Option<String>,
    /// What made it.
    pub cause: Cause,
    /// How many keys it set or removed.
    pub changes: u64,
    /// Whether it holds no key.
    #[serde(default)]
    pub empty: bool,
    /// The number of the message that it sent.
    pub number: Option<u64>,
    /// The version whose content it restored, if it is a rollback.
    #[schema(value_type = Option<u64>)]
    pub restored: Option<Version>,
    /// Whether a later version took it back.
    pub rolled_back: bool,
    /// Whether it went out past the channel's rollout policy: at once, or by a weaker plan.
    #[serde(default)]
    pub skipped_policy: bool,
    /// Always true, because history lists only the versions whose content it holds.
    pub retained: bool,
    /// How the edges stand with it, as its status gives it.
    pub counts: Counts,
    /// Why edges rejected it, commonest first.
    pub reasons: Vec<Reason>,
}

/// The query of `GET /v1/channels/{channel}/diff`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DiffQuery {
    /// The older side; by default the version before `to`. 0 is the empty channel.
    #[param(value_type = Option<u64>)]
    pub from: Option<Version>,
    /// The newer side; the newest by default.
    #[param(value_type = Option<u64>)]
    pub to: Option<Version>,
    /// The `next` of the page before.
    #[param(value_type = Option<String>)]
    pub after: Option<Key>,
    /// Rows in the page: 100 by default, at most 10,000.
    #[param(value_type = Option<u64>, maximum = 4294967295_u64)]
    pub limit: Option<u32>,
}

/// The response to `GET /v1/channels/{channel}/diff`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Diff {
    /// The channel.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// The older side.
    #[schema(value_type = schema::Version)]
    pub from: Version,
    /// The newer side.
    #[schema(value_type = schema::Version)]
    pub to: Version,
    /// Keys added, over all pages.
    pub added: u64,
    /// Keys changed, over all pages.
    pub changed: u64,
    /// Keys deleted, over all pages.
    pub deleted: u64,
    /// One page, by key. It ends early once it has compared 8 MiB of text.
    pub keys: Vec<KeyDiff>,
    /// The `after` of the next page, if there is one.
    #[schema(value_type = Option<String>)]
    pub next: Option<Key>,
}

/// What happened to a key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum KeyChange {
    /// Only the newer side has it.
    Added,
    /// Its value differs.
    Changed,
    /// Only the older side has it.
    Deleted,
}

/// How one key differs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct KeyDiff {
    /// The key.
    #[schema(value_type = schema::Key)]
    pub key: Key,
    /// What happened to it.
    pub change: KeyChange,
    /// The size of its value on the older side. Null for a viewer.
    pub old_bytes: Option<u64>,
    /// The size of its value on the newer side. Null for a viewer.
    pub new_bytes: Option<u64>,
    /// The hunks of a unified diff. Null for a viewer, and for values that are binary, large or hidden.
    pub text: Option<String>,
    /// Whether the text is left out because the channel is secret, or the value holds a private key.
    #[serde(default)]
    pub hidden: bool,
}

/// The body of `POST /v1/channels/{channel}/erase`, which responds with a [`Published`](crate::Published).
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EraseRequest {
    /// The oldest version to keep.
    #[schema(value_type = schema::Version)]
    pub before: Version,
}
