//! Messages about single edges: their tokens, their refusals, and their first content.

use deltafan_core::{Change, ChannelName, EdgeId, Labels, SignedPosition, TokenId, Value};
use serde::{Deserialize, Serialize};

/// What an edge says of itself when it trades its token for another: at enrolment, or for a successor.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trade {
    pub edge: EdgeId,
    /// Its own labels, of which an enrolment token may let it choose some.
    pub labels: Labels,
    /// A secret by which the center tells this machine from another that has a copy of the token.
    pub secret: String,
}

/// An edge with a genuine token that the relay has turned away.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TurnedAway {
    pub edge: EdgeId,
    pub token: TokenId,
    /// The edge protocol's error code.
    pub code: String,
    /// The channel that is outside the token's scope, if that is the cause.
    pub channel: Option<ChannelName>,
}

/// An earlier version, for an edge that has applied nothing and has rejected the newest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fallback {
    /// The changes start from the `base` of the request. Their blobs are named and not sent.
    Found { position: SignedPosition, changes: Vec<Change<Value>> },
    /// The fleet has accepted the rejected version, or history has nothing better.
    None,
    /// The center cannot tell now.
    Unavailable,
}
