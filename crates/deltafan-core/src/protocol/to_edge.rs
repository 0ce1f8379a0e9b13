//! The messages that a relay sends to an edge.

use serde::{Deserialize, Serialize, Serializer};

use super::Part;
use crate::is_default;
use crate::{Changes, ChannelName, Digest, Position, RolledBack, Signature, Version};

/// A message to an edge.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
#[expect(clippy::large_enum_variant, reason = "nearly every message is an update, and none is kept")]
pub enum ToEdge {
    /// An update or a part of one; an [`Assembler`](super::Assembler) makes it whole. A relay writes
    /// these with [`write_parts`](super::write_parts).
    #[serde(skip_serializing)]
    Update(Part),
    /// The subscription has nothing to catch up on.
    Current { channel: ChannelName, version: Version, digest: Digest },
    Error {
        /// `None` if it concerns the whole connection.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        channel: Option<ChannelName>,
        /// One of [`code`], or one from a later release.
        code: String,
        #[serde(default)]
        message: String,
    },
    /// Asks the edge to re-read and report what it has applied.
    Audit { channel: ChannelName, id: u64 },
    Pong {
        /// The [sum](Version::sum) of the versions that the relay takes the edge to hold, one for each subscription.
        versions: Version,
    },
    /// A type from a later release.
    #[serde(other)]
    Unknown,
}

impl ToEdge {
    /// Reads a message of any transport: JSON, which the raw bytes of a pack may follow.
    pub fn parse(message: &[u8]) -> serde_json::Result<Self> {
        let mut json = serde_json::Deserializer::from_slice(message).into_iter();
        let mut parsed = json.next().unwrap_or_else(|| serde_json::from_slice(message))?;
        if let Self::Update(part) = &mut parsed {
            part.set_tail(&message[json.byte_offset()..]);
        }
        Ok(parsed)
    }
}

/// The net difference between two versions, whole. It serializes as the response to a pull.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename = "update")]
pub struct Update {
    pub channel: ChannelName,
    /// Zero for a snapshot, which replaces all that the edge holds.
    pub from: Version,
    pub version: Version,
    pub digest: Digest,
    pub sig: Signature,
    /// This empty version deleted the channel.
    #[serde(skip_serializing_if = "is_default")]
    pub deleted: bool,
    /// The center's signature of `deleted`. Only a version without keys has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub empty_sig: Option<Signature>,
    /// What the rollbacks since `from` undid. Nobody signs this.
    #[serde(skip_serializing_if = "is_default")]
    pub rolled_back: RolledBack,
    #[serde(flatten, serialize_with = "serialize_changes")]
    pub changes: Changes,
}

/// A pack is no JSON, and is left out.
fn serialize_changes<S: Serializer>(changes: &Changes, serializer: S) -> Result<S::Ok, S::Error> {
    match changes {
        Changes::Listed(changes) => serializer.collect_map([("changes", changes)]),
        Changes::Packed(_) => serializer.serialize_unit(),
        Changes::InBlob(records) => serializer.collect_map([("pack_blob", records.blob())]),
    }
}

impl Update {
    /// Where the update leads.
    pub fn position(&self) -> Position {
        Position { version: self.version, digest: self.digest }
    }
}

/// The codes of [`ToEdge::Error`].
pub mod code {
    /// The relay has not reached the edge's version. The subscription stays open.
    pub const AHEAD: &str = "ahead";
    /// The relay has lost the center, and serves what it has.
    pub const STALE: &str = "stale";
    /// A newer stream has taken this edge id and channel.
    pub const SUPERSEDED: &str = "superseded";
    /// The channel is outside the token's scope.
    pub const FORBIDDEN: &str = "forbidden";
    /// The channel was deleted. The subscription stays open. Nobody signs this, so drop no content for it.
    pub const DELETED: &str = "deleted";
    /// The edge holds a position from another history, and keeps it until an operator chooses.
    pub const DIVERGED: &str = "diverged";
    /// The relay is stopping.
    pub const DRAINING: &str = "draining";
    /// The token has expired; the connection ends.
    pub const TOKEN_EXPIRED: &str = "token_expired";
    /// The token was revoked; the connection ends.
    pub const TOKEN_REVOKED: &str = "token_revoked";
    /// The token is missing or malformed, or its key is not an active one.
    pub const UNAUTHORIZED: &str = "unauthorized";
    /// Another machine has this edge id, so it cannot enrol.
    pub const ALREADY_ENROLLED: &str = "already_enrolled";
    /// The enrolment token has been used as often as it may.
    pub const TOKEN_USED_UP: &str = "token_used_up";
    /// The token is good, and the center holds no other in its place.
    pub const NO_SUCCESSOR: &str = "no_successor";
    /// The channel has no earlier version for an edge that has applied nothing.
    pub const NO_FALLBACK: &str = "no_fallback";
    /// The edge's message made no sense, and had no effect.
    pub const BAD_MESSAGE: &str = "bad_message";
    /// The connection is at its limit of subscriptions.
    pub const TOO_MANY_SUBSCRIPTIONS: &str = "too_many_subscriptions";
    /// The center tracks as many edges as it may, so the subscription has ended. A later try may succeed.
    pub const TOO_MANY_EDGES: &str = "too_many_edges";
    /// The ack's result is too long, and the ack was not recorded.
    pub const RESULT_TOO_LARGE: &str = "result_too_large";
    /// The relay cannot serve that blob, and the edge should subscribe again.
    pub const NO_BLOB: &str = "no_blob";
    /// The relay cannot serve this channel now.
    pub const UNAVAILABLE: &str = "unavailable";
}
