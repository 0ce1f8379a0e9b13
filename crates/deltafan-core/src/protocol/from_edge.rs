//! The messages that an edge sends to a relay.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, de::Error};

use crate::is_default;
use crate::{ChannelName, Digest, Invalid, Signature, Version, results::Results};

/// A message from an edge. Over HTTP, the answers and reports go to the channel's `acks` path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum FromEdge {
    Subscribe(Subscribe),
    Unsubscribe {
        channel: ChannelName,
    },
    Ack {
        channel: ChannelName,
        version: Version,
        /// The digest that came with the version. An ack with another history's does not count.
        #[serde(default, deserialize_with = "empty_as_none", skip_serializing_if = "Option::is_none")]
        digest: Option<Digest>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        result: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        results: Option<Box<Results>>,
    },
    /// Says what became of messages, before their version can be acked.
    Results {
        channel: ChannelName,
        version: Version,
        results: Box<Results>,
    },
    Nack {
        channel: ChannelName,
        version: Version,
        #[serde(default, deserialize_with = "null_as_default")]
        reason: String,
    },
    /// Replies to an audit with what the edge has really applied.
    Report {
        channel: ChannelName,
        id: u64,
        version: Version,
        digest: Digest,
    },
    /// Replies to a probe while the edge is still fetching blobs.
    Receiving {
        channel: ChannelName,
    },
    /// The edge is stopping on purpose. Without a channel, this concerns all of the connection's.
    Goodbye {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        channel: Option<ChannelName>,
    },
    /// Asks for a `pong`, for clients that cannot see WebSocket pings.
    Ping,
    /// A type from a later release.
    #[serde(other)]
    Unknown,
}

/// Where an edge stands in a channel that it wants to follow.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscribe {
    pub channel: ChannelName,
    #[serde(default)]
    pub version: Version,
    #[serde(default, deserialize_with = "empty_as_none", skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
    #[serde(default, deserialize_with = "empty_as_none", skip_serializing_if = "Option::is_none")]
    pub sig: Option<Signature>,
    #[serde(default, deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    pub snapshot: bool,
    /// Takes back the answers to `version`, as subscribing below it would, but keeps the position.
    #[serde(default, deserialize_with = "null_as_default", skip_serializing_if = "is_default")]
    pub withdraw: bool,
}

impl Subscribe {
    /// A patch reveals something of its base, which may be a version that this subscriber was never allowed to see.
    /// So a subscriber that takes packs must give the digest, which shows that it holds that version.
    pub fn check_for_packs(&self) -> Result<(), &'static str> {
        let is_shown = self.version.is_zero() || self.digest.is_some();
        if is_shown { Ok(()) } else { Err("with packs, a version needs its digest") }
    }
}

/// What an edge has made of a version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    Ack { version: Version, digest: Option<Digest>, result: Option<String>, results: Option<Box<Results>> },
    Nack { version: Version, reason: String },
    Results { version: Version, results: Box<Results> },
}

impl Answer {
    /// An ack that says no more.
    pub fn ack(version: Version) -> Self {
        Self::Ack { version, digest: None, result: None, results: None }
    }

    /// The version that is answered.
    pub fn version(&self) -> Version {
        let (Self::Ack { version, .. } | Self::Nack { version, .. } | Self::Results { version, .. }) = self;
        *version
    }

    /// What it says of messages.
    pub fn results_mut(&mut self) -> Option<&mut Results> {
        match self {
            Self::Ack { results, .. } => results.as_deref_mut(),
            Self::Results { results, .. } => Some(results),
            Self::Nack { .. } => None,
        }
    }

    /// The message that says this about `channel`.
    pub fn into_message(self, channel: ChannelName) -> FromEdge {
        match self {
            Self::Ack { version, digest, result, results } => {
                FromEdge::Ack { channel, version, digest, result, results }
            }
            Self::Nack { version, reason } => FromEdge::Nack { channel, version, reason },
            Self::Results { version, results } => FromEdge::Results { channel, version, results },
        }
    }
}

impl FromEdge {
    /// The answer that this carries, with its channel. Any other message comes back.
    pub fn into_answer(self) -> Result<(ChannelName, Answer), Box<Self>> {
        Ok(match self {
            Self::Ack { channel, version, digest, result, results } => {
                (channel, Answer::Ack { version, digest, result, results })
            }
            Self::Nack { channel, version, reason } => (channel, Answer::Nack { version, reason }),
            Self::Results { channel, version, results } => (channel, Answer::Results { version, results }),
            other => return Err(Box::new(other)),
        })
    }

    /// The message as JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("an edge's message is plain JSON")
    }
}

/// Many languages write `null` for a field that was left unset.
fn null_as_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    field: D,
) -> Result<T, D::Error> {
    Option::deserialize(field).map(Option::unwrap_or_default)
}

/// Some languages write `""` for a field that was left unset, as a query does.
fn empty_as_none<'de, D: Deserializer<'de>, T: FromStr<Err = Invalid>>(
    field: D,
) -> Result<Option<T>, D::Error> {
    let text: String = null_as_default(field)?;
    (!text.is_empty()).then(|| text.parse().map_err(D::Error::custom)).transpose()
}
