//! What a subscriber is told besides updates.

use std::sync::Arc;

use deltafan_core::{
    ChannelName, Position, Version,
    protocol::{ToEdge, code},
};
use deltafan_server::quota::Full;

/// A message to a subscriber that is not an update.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    /// The subscription has nothing to catch up on.
    Current(ChannelName, Position),
    /// Asks the edge what it has applied, for the audit with this id.
    Audit(ChannelName, u64),
    /// The reply to a ping. It carries the sum of the versions that the subscriber holds, which the shard
    /// fills in when it is delivered.
    Pong(Version),
    /// Without a channel, the error concerns the whole connection.
    Error(Option<ChannelName>, EdgeError),
}

impl Notice {
    pub(super) fn error(channel: &ChannelName, error: EdgeError) -> Self {
        Self::Error(Some(channel.clone()), error)
    }

    /// The notice in the edge protocol.
    pub fn to_message(&self) -> ToEdge {
        match self.clone() {
            Self::Current(channel, Position { version, digest }) => {
                ToEdge::Current { channel, version, digest }
            }
            Self::Audit(channel, id) => ToEdge::Audit { channel, id },
            Self::Pong(versions) => ToEdge::Pong { versions },
            Self::Error(channel, error) => {
                ToEdge::Error { channel, code: error.code().to_owned(), message: error.to_string() }
            }
        }
    }
}

/// What is wrong with a subscription or with an edge's message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EdgeError {
    #[error("this relay is at version {served}, below your {own}; keep what you have")]
    Ahead { served: Version, own: Version },
    #[error(
        "your version {0} is not in the center's history; keep it until an operator has run `deltafan recover`"
    )]
    Diverged(Version),
    #[error("the channel was deleted")]
    Deleted,
    #[error("this relay has lost the center, and serves what it last heard")]
    Stale,
    #[error("a newer stream has taken this edge id; if that was not you, two machines share the id")]
    Superseded,
    #[error("this relay has lost the center and does not hold the channel; try another relay")]
    ChannelNotHeld,
    #[error(
        "this relay cannot reach the center's ledger and does not know that version; send the answer again later"
    )]
    CannotKeepAnswer,
    #[error("a connection may hold {0} subscriptions (--max-subscriptions); unsubscribe or open another")]
    TooManySubscriptions(usize),
    #[error(
        "you follow, or have just left, {0} names under which nothing is known to be published; check the names, \
         and try again later"
    )]
    TooManyUnpublished(usize),
    #[error("this relay is at its limit of {limit} ({flag}); try later, or another relay")]
    RelayIsFull { limit: usize, flag: &'static str },
    /// The center will not track the edge, and gave this reason.
    #[error("{0}")]
    TooManyEdges(Arc<str>),
    /// The center will not let the relay follow the name, and gave this reason.
    #[error("{0}")]
    Declined(Arc<str>),
    #[error("{0}")]
    BadMessage(String),
    #[error("{0}")]
    Forbidden(String),
    #[error(
        "the result has {size_bytes} bytes and the limit is {limit_bytes} (--max-result); the ack was not recorded"
    )]
    ResultTooLarge { size_bytes: usize, limit_bytes: usize },
}

impl EdgeError {
    pub(super) fn too_many_channels(full: Full) -> Self {
        match full {
            Full::Overall(limit) => Self::RelayIsFull { limit, flag: "--max-channels" },
            Full::Token(limit) => Self::RelayIsFull { limit, flag: "--max-channels-per-token" },
        }
    }

    pub(super) fn too_many_slots(full: Full) -> Self {
        match full {
            Full::Overall(limit) => Self::RelayIsFull { limit, flag: "--max-slots" },
            Full::Token(limit) => Self::RelayIsFull { limit, flag: "--max-slots-per-token" },
        }
    }

    /// Its code in the edge protocol.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Ahead { .. } => code::AHEAD,
            Self::Diverged(_) => code::DIVERGED,
            Self::Deleted => code::DELETED,
            Self::Stale => code::STALE,
            Self::Superseded => code::SUPERSEDED,
            Self::ChannelNotHeld
            | Self::CannotKeepAnswer
            | Self::TooManyUnpublished(_)
            | Self::RelayIsFull { .. }
            | Self::Declined(_) => code::UNAVAILABLE,
            Self::TooManySubscriptions(_) => code::TOO_MANY_SUBSCRIPTIONS,
            Self::TooManyEdges(_) => code::TOO_MANY_EDGES,
            Self::BadMessage(_) => code::BAD_MESSAGE,
            Self::Forbidden(_) => code::FORBIDDEN,
            Self::ResultTooLarge { .. } => code::RESULT_TOO_LARGE,
        }
    }
}
