//! Stand-ins that describe `deltafan-core`'s types in OpenAPI, since that crate knows nothing of OpenAPI.

use serde::Serialize;
use utoipa::ToSchema;

/// A channel name or an edge id.
#[derive(Debug, ToSchema)]
#[schema(pattern = "^[A-Za-z0-9][A-Za-z0-9._:-]{0,199}$", example = "waf")]
pub struct Name(pub String);

/// A version of a channel; 0 means nothing.
#[derive(Debug, ToSchema)]
#[schema(maximum = 9007199254740991_u64)]
pub struct Version(pub u64);

/// The hash of a channel's whole content.
#[derive(Debug, ToSchema)]
#[schema(pattern = "^[0-9a-f]{64}$")]
pub struct Digest(pub String);

/// A key: UTF-8 without control characters.
#[derive(Debug, ToSchema)]
#[schema(min_length = 1, pattern = r"^[^\x00-\x1f\x7f-\x9f]+$", example = "rules/main.conf")]
pub struct Key(pub String);

/// What a token may do.
#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Everything on the center's API.
    Admin,
    /// Reads and writes its channels.
    Publisher,
    /// Sees status and history, but no values.
    Viewer,
    /// Joins the center as a relay.
    Relay,
    /// Subscribes at a relay.
    Edge,
    /// Is traded at a relay for an edge's own token, and reads nothing.
    Enroll,
}

/// How an edge counts while it is away.
#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    /// It is expected until it returns or is forgotten.
    Steady,
    /// It is expected only if it has been online since the publish.
    Intermittent,
    /// It is forgotten at its goodbye, or two minutes after its last contact.
    Ephemeral,
}

/// What became of a message on an edge.
#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum MessageOutcome {
    /// It ran.
    Ran,
    /// It failed, for good or so far.
    Failed,
    /// It was gone before its turn came.
    Expired,
    /// It was cancelled before it had run.
    Cancelled,
    /// It was begun, and its end never seen.
    Unknown,
    /// It has yet to run.
    Pending,
}

/// A change to one key.
#[derive(Debug, Serialize, ToSchema)]
#[serde(untagged)]
pub enum Change {
    /// Sets the key to text.
    Text {
        /// The key to set.
        key: String,
        /// Its new value.
        value: String,
    },
    /// Sets the key to any bytes.
    Bytes {
        /// The key to set.
        key: String,
        /// Its new value, in padded standard base64.
        base64: String,
    },
    /// Removes the key.
    Deleted {
        /// The key to remove.
        key: String,
        /// Always true.
        deleted: bool,
    },
}
