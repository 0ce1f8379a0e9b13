//! What a relay's error means for the connection.

use deltafan_core::protocol::code;

/// What the edge does about an error. No error changes its content, since errors are not signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    /// End the connection now.
    Leave,
    /// End it at the next safety pull, so that the other channels are served meanwhile.
    LeaveLater,
    /// Pass the refusal to the channel's subscription.
    TellApplication,
    /// Stay, but look for a relay that has the center.
    SeekFreshRelay,
    /// Only log it.
    Stay,
}

impl Reaction {
    /// The reaction to `code` on a connection that carries `channels` channels.
    pub fn to_error(code: &str, names_a_channel: bool, channels: usize) -> Self {
        match code {
            code::UNAVAILABLE | code::TOO_MANY_EDGES if names_a_channel && channels > 1 => Self::LeaveLater,
            code::SUPERSEDED
            | code::DRAINING
            | code::UNAVAILABLE
            | code::TOO_MANY_EDGES
            | code::TOKEN_EXPIRED
            | code::TOKEN_REVOKED => Self::Leave,
            code::FORBIDDEN | code::TOO_MANY_SUBSCRIPTIONS if names_a_channel => Self::TellApplication,
            code::STALE => Self::SeekFreshRelay,
            _ => Self::Stay,
        }
    }
}
