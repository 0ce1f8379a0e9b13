//! What a relay's error means for the connection.

use deltafan_core::ChannelName;
use deltafan_core::protocol::code;

/// How much of a connection an error concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorScope {
    /// The error names no channel.
    Connection,
    /// It names the only channel that the connection carries.
    OnlyChannel,
    /// It names one of several channels.
    OneOfSeveralChannels,
}

impl ErrorScope {
    /// The scope of an error that names `channel`, on a connection that carries `channel_count` channels.
    pub fn of(channel: Option<&ChannelName>, channel_count: usize) -> Self {
        match channel {
            None => Self::Connection,
            Some(_) if channel_count > 1 => Self::OneOfSeveralChannels,
            Some(_) => Self::OnlyChannel,
        }
    }
}

/// What the edge does about an error. No error changes its content, since errors are not signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    /// End the connection now.
    Leave,
    /// End it at the next safety round, so that the other channels are served meanwhile.
    LeaveLater,
    /// Pass the refusal to the channel's subscription.
    TellApplication,
    /// Stay, but look for a relay that has the center.
    SeekFreshRelay,
    /// Only log it.
    Stay,
}

impl Reaction {
    /// The reaction to the error with this code.
    pub fn to_error(code: &str, scope: ErrorScope) -> Self {
        match code {
            code::UNAVAILABLE | code::TOO_MANY_EDGES if scope == ErrorScope::OneOfSeveralChannels => {
                Self::LeaveLater
            }
            code::SUPERSEDED
            | code::DRAINING
            | code::UNAVAILABLE
            | code::TOO_MANY_EDGES
            | code::TOKEN_EXPIRED
            | code::TOKEN_REVOKED => Self::Leave,
            code::FORBIDDEN | code::TOO_MANY_SUBSCRIPTIONS if scope != ErrorScope::Connection => {
                Self::TellApplication
            }
            code::STALE => Self::SeekFreshRelay,
            _ => Self::Stay,
        }
    }
}
