//! Calls that make a version. Each takes an `Idempotency-Key` header.

use std::fmt;
use std::num::NonZeroU64;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use deltafan_core::{Blob, Change, ChannelName, Digest, EdgeId, Key, Value, ValueHash, Version};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::{BookmarkMove, Diff, Plan, Timestamp, Wave, schema};

/// The body of `POST /v1/channels/{channel}/versions` and of `POST /v1/channels/{channel}/dry-run`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PublishRequest {
    /// Applied together or not at all. A key may appear once.
    #[schema(value_type = Vec<schema::Change>)]
    #[serde(serialize_with = "Change::serialize_briefly")]
    pub changes: Vec<Change>,
    /// More keys to set, each to a blob that has been uploaded. A dry run needs no upload.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub blobs: Vec<BlobChange>,
    /// Removes every key that `changes` and `blobs` do not set.
    #[serde(default)]
    pub replace: bool,
    /// Lets `replace` remove over half the keys.
    #[serde(default)]
    pub allow_mass_delete: bool,
    /// Applies the guard of `replace` to listed deletions too, for clients that send only a difference.
    #[serde(default)]
    pub refuse_mass_delete: bool,
    /// Lets the channel grow past its size guard.
    #[serde(default)]
    pub allow_growth: bool,
    /// Publishes only if this is the newest version; 0 if the channel must be new.
    #[schema(value_type = Option<schema::Version>)]
    pub if_version: Option<Version>,
    /// A note for the history.
    pub message: Option<String>,
    /// Releases the version in waves, in place of the channel's policy.
    pub rollout: Option<Plan>,
    /// Skips the channel's rollout policy.
    #[serde(default)]
    pub now: bool,
    /// Moved in the same commit, also if no key changes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bookmarks: Vec<BookmarkMove>,
}

/// Sets a key to a blob.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BlobChange {
    /// The key to set.
    #[schema(value_type = String)]
    pub key: Key,
    /// The SHA-256 of its value.
    #[schema(value_type = schema::Digest)]
    pub sha256: ValueHash,
    /// The size of its value.
    #[schema(value_type = u64, minimum = 1)]
    pub bytes: NonZeroU64,
}

impl BlobChange {
    /// Sets `key` to `blob`.
    pub fn new(key: Key, blob: Blob) -> Self {
        Self { key, sha256: blob.sha256, bytes: NonZeroU64::new(blob.bytes).unwrap_or(NonZeroU64::MIN) }
    }

    /// The blob that it names.
    pub fn blob(&self) -> Blob {
        Blob { sha256: self.sha256, bytes: self.bytes.get() }
    }
}

impl From<BlobChange> for Change<Value> {
    fn from(change: BlobChange) -> Self {
        Self { value: Some(change.blob().into()), key: change.key }
    }
}

/// The response to `POST /v1/channels/{channel}/blobs`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Uploaded {
    /// The SHA-256 of the blob.
    #[schema(value_type = schema::Digest)]
    pub sha256: ValueHash,
    /// Its size.
    pub bytes: u64,
}

/// The query of `PUT` and `DELETE /v1/channels/{channel}/keys/{key}`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct KeyWriteQuery {
    /// Publishes only if this is the newest version.
    #[param(value_type = Option<u64>)]
    pub if_version: Option<Version>,
    /// A note for the history.
    pub message: Option<String>,
    /// Lets the channel grow past its size guard.
    #[serde(default)]
    pub allow_growth: bool,
    /// Skips the channel's rollout policy.
    #[serde(default)]
    pub now: bool,
}

/// The body of `POST /v1/channels/{channel}/rollback`; it may be empty.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RollbackRequest {
    /// The version whose content to publish again. By default, the newest earlier content that differs and
    /// was neither rolled back nor rejected by most edges. It must be named to undo several authors' changes.
    #[schema(value_type = Option<schema::Version>)]
    pub to: Option<Version>,
    /// Rolls back only if this is the newest version.
    #[schema(value_type = Option<schema::Version>)]
    pub if_version: Option<Version>,
    /// A note for the history.
    pub message: Option<String>,
}

/// How long a message lives when its query does not say.
pub const DEFAULT_MESSAGE_TTL: Duration = Duration::from_secs(24 * 60 * 60);

/// The query of `POST /v1/channels/{channel}/messages`, whose body is the raw message.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct MessageQuery {
    /// How long the message waits for edges that are away; 24h by default.
    #[serde(default, with = "humantime_serde")]
    #[param(value_type = Option<String>, example = "24h")]
    pub ttl: Option<Duration>,
}

/// The most messages in one [`MessageBatch`].
pub const MAX_BATCH_MESSAGES: usize = 1000;

/// The body of `POST /v1/channels/{channel}/messages/batch`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MessageBatch {
    /// Up to 1,000, which are numbered in this order and sent as one version.
    pub messages: Vec<MessageBody>,
    /// How long they wait for edges that are away; 24h by default.
    #[serde(default, with = "humantime_serde")]
    #[schema(value_type = Option<String>, example = "24h")]
    pub ttl: Option<Duration>,
    /// When their source wrote them, if the `ttl` is to count from then. If it has run out, they take their numbers
    /// and have expired, so edges run none of them and learn of the gap.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub written_at: Option<Timestamp>,
    /// Moved in the same commit, also if there is no message.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bookmarks: Vec<BookmarkMove>,
}

/// One message of a batch.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MessageBody {
    /// Text.
    Text(String),
    /// Any bytes, in padded standard base64.
    Base64(String),
}

impl MessageBody {
    /// The message's bytes, or `None` if its base64 is malformed.
    pub fn into_bytes(self) -> Option<Bytes> {
        match self {
            Self::Text(text) => Some(text.into()),
            Self::Base64(text) => STANDARD.decode(text).ok().map(Into::into),
        }
    }
}

impl From<Bytes> for MessageBody {
    fn from(body: Bytes) -> Self {
        Self::Base64(STANDARD.encode(body))
    }
}

/// The response to every call that makes a version: 201 once it is durable, or 200 if nothing changed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Published {
    /// The channel written to.
    #[schema(value_type = schema::Name)]
    pub channel: ChannelName,
    /// The new version, or the current one if nothing changed.
    #[schema(value_type = schema::Version)]
    pub version: Version,
    /// The digest of that version.
    #[schema(value_type = schema::Digest)]
    pub digest: Digest,
    /// Whether a version was made.
    pub created: bool,
    /// Whether the version goes out in waves, by the request's plan or the channel's policy.
    #[serde(default)]
    pub rolling_out: bool,
    /// The number of the message, on a message channel.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub number: Option<u64>,
    /// The version whose content was restored, after a rollback.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<schema::Version>)]
    pub restored: Option<Version>,
    /// The versions that were undone, after a rollback.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undone: Option<Box<Undone>>,
}

/// The most versions that an [`Undone`] lists.
pub const MAX_UNDONE_LISTED: usize = 20;

/// What a rollback undoes: every version after the one that it restores.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Undone {
    /// How many versions that is.
    pub count: u64,
    /// Up to 20 of them, newest first.
    pub versions: Vec<UndoneVersion>,
}

/// One version that a rollback undoes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct UndoneVersion {
    /// Its number.
    #[schema(value_type = schema::Version)]
    pub version: Version,
    /// Who published it, as history names them.
    pub author: String,
}

/// Prints as in `version 4 by carol, version 3 by alice`.
impl fmt::Display for Undone {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let listed: Vec<String> = self
            .versions
            .iter()
            .map(|undone| format!("version {} by {}", undone.version, undone.author))
            .collect();
        formatter.write_str(&listed.join(", "))?;
        match self.count.saturating_sub(listed.len() as u64) {
            0 => Ok(()),
            unlisted => write!(formatter, ", and {unlisted} more"),
        }
    }
}

/// The response to `POST /v1/channels/{channel}/dry-run`. A publish that would be refused is refused here too.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DryRun {
    /// The digest that the channel would have.
    #[schema(value_type = schema::Digest)]
    pub digest: Digest,
    /// What would change, cut to one page. `to` equals `from` if nothing would.
    pub diff: Diff,
    /// The edges that would get the version without reconnecting.
    pub online: u64,
    /// The edges that would get it on their return.
    pub offline: u64,
    /// The waves of the plan that would apply; empty if everyone gets it at once.
    pub waves: Vec<WaveForecast>,
}

/// Whom a wave would admit, were the fleet to stay as it is.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WaveForecast {
    /// The wave, as the plan writes it.
    pub wave: Wave,
    /// The online edges that it would add.
    pub edges: u64,
    /// The first few of them.
    #[schema(value_type = Vec<schema::Name>)]
    pub examples: Vec<EdgeId>,
}
