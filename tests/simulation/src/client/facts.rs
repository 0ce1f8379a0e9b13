//! The journal of a client's run, in plain data. Nothing here may use a deltafan crate.

/// A relay's index in the client's list.
pub(super) type Relay = usize;
/// A transport's index in the client's list, in which the best comes first.
pub(super) type Rank = usize;
pub(super) type Channel = usize;

#[derive(Debug, PartialEq)]
pub(crate) struct Entry {
    pub(crate) at_ms: u64,
    pub(crate) fact: Fact,
}

/// One token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TokenId {
    /// Each token that an operator puts in the client's source begins a family. Its renewals and successors belong to it.
    pub(super) family: usize,
    /// Counts all the tokens of a run.
    pub(super) serial: usize,
    pub(super) is_for_enrolment: bool,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Fact {
    /// The first fact of every run.
    Configured {
        relays: usize,
        transports: usize,
        channels: usize,
    },
    /// The world has done something to the client, which the checks need no details of.
    Fault(&'static str),
    /// A detail for whoever reads a trace.
    Remark(String),
    Published {
        channel: Channel,
        version: u32,
    },
    /// Until the next such fact, the client can store nothing.
    DiskFilled,
    DiskFreed,
    /// The faults have stopped, and nothing changes from now on. `relay` is the first in the list that is healthy, and
    /// `rank` is the best transport that reaches it.
    Calm {
        relay: Relay,
        rank: Rank,
    },
    /// The last fact of every run.
    Ended,

    Started,
    Crashed,
    /// The client has read a token from its source that this process had not read before.
    ReadFromSource(TokenId),
    /// The client has begun an attempt to connect.
    Connecting {
        relay: Relay,
        rank: Rank,
        token: TokenId,
    },
    /// The client has heard the first sign of life on its connection.
    Connected,
    /// The client has given up its connection, or its attempt to make one.
    Disconnected,
    /// The client has been told that its token is not accepted.
    TokenRefused(Refusal),
    /// The client has been told that another machine has taken its edge id.
    Superseded,
    /// The client has made a request beside its connection.
    Requested {
        kind: Request,
        token: TokenId,
    },
    /// The client could not store its secret, and so could not begin a trade.
    SecretNotStored,
    /// The client has asked for a token in place of this one.
    Trading {
        token: TokenId,
        secret: String,
    },
    /// A trade has failed, although the center holds a successor for the token.
    SuccessorMissed,
    /// The client has been given the center's new token.
    TokenReceived {
        token: TokenId,
        in_place_of: TokenId,
        by: Exchange,
    },
    /// The client has given a version to its application, which acks at once.
    Applied {
        channel: Channel,
        version: u32,
    },
    /// A relay that has the center has heard the ack.
    AckCounted {
        channel: Channel,
        version: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Refusal {
    Expired,
    Revoked,
    /// The relay does not know the key that signed the token.
    Unauthorized,
    /// The trade showed another secret than the one that the center knows.
    WrongSecret,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Request {
    SafetyPull,
    TryTransports,
    FindFreshRelay,
    Renewal,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Exchange {
    Enrolment,
    Trade,
    Renewal,
}

impl Fact {
    /// The name under which this kind of fact is counted, to show that the seeds reach it.
    pub(crate) fn landmark(&self) -> Option<&'static str> {
        Some(match self {
            Self::Fault(name) => name,
            Self::TokenRefused(Refusal::Expired) => "client: token refused as expired",
            Self::TokenRefused(Refusal::Revoked) => "client: token refused as revoked",
            Self::TokenRefused(Refusal::Unauthorized) => "client: token refused as unauthorized",
            Self::TokenReceived { by: Exchange::Enrolment, .. } => "client: enrolled",
            Self::TokenReceived { by: Exchange::Trade, .. } => "client: traded",
            Self::TokenReceived { by: Exchange::Renewal, .. } => "client: renewed",
            Self::Requested { kind: Request::SafetyPull, .. } => "client: made a safety pull",
            Self::Requested { kind: Request::TryTransports, .. } => "client: tried a better transport",
            Self::Requested { kind: Request::FindFreshRelay, .. } => "client: looked for a fresh relay",
            _ => return None,
        })
    }
}
