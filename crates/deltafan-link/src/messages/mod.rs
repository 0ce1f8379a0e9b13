//! What a relay and the center say to each other.

mod announcement;
mod devices;
mod features;
mod link_kind;
mod memory;
mod replication;
mod report;
mod slots;
mod tiers;
mod via;

use std::{collections::BTreeSet, sync::Arc};

pub use announcement::Announcement;
use deltafan_core::{
    Change, ChannelName, ChannelPattern, EdgeId, Labels, Region, RelayName, Signature, SignedPosition,
    UpdateKey, Value, Version, is_default, results::StartingPoint,
};
pub use devices::{Fallback, Trade, TurnedAway};
pub use features::Features;
pub use link_kind::LinkKind;
pub use replication::{BlockRequest, Candidate, Follow, Lookup, LookupOutcome, Transfer};
pub use report::{
    Acked, Audited, ChannelReport, GaveResults, Rejected, Report, Unaudited, Unchecked, Withdrawn,
};
use serde::{Deserialize, Serialize};
pub use slots::{MAX_SLOTS_PER_SHARD, Slots};
pub use tiers::{ChannelLimit, Joining, MAX_TIERS, Place, check_tier};
pub use via::{ChildId, Route, Via};

/// From a relay to the center.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Up {
    /// The first message of a connection.
    Hello(Hello),
    /// A message that a parent passes up from a relay below it. The center treats each such relay as a link of its
    /// own, which begins with that relay's `Hello`.
    Via(Via<Up>),
    /// Sent only inside a `Via`. It says that the link between that relay and its parent has ended.
    Left,
    /// Starts following a channel, or confirms a transfer. A parent replies to it, and also passes it up.
    Follow(Follow),
    /// No edge has asked for this channel in a long time, and the relay has dropped it.
    Unfollow(ChannelName),
    /// Asks about a position that an edge holds and the relay's history lacks.
    Lookup(Lookup),
    /// What one shard has heard from its edges.
    Report(Report),
    /// Replies to [`Down::Fetch`] with the whole stable content. The center asks for the blobs that it lacks.
    Fetched { channel: ChannelName, position: SignedPosition, changes: Vec<Change<Value>> },
    /// Asks for a fresh copy of an edge's token. With `trade`, it asks for another token in its place.
    Renew {
        request: u64,
        token: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        trade: Option<Trade>,
    },
    /// Gives back revocations that the relay knows and its `Welcome` lacked, as happens after a restore. The center
    /// takes back those whose proofs it can verify.
    Revoked(Vec<String>),
    /// Asks where an edge that has no cursor is to start.
    Locate { request: u64, channel: ChannelName, edge: EdgeId },
    /// Asks for the newest version that an edge may have.
    Newest { request: u64, channel: ChannelName, edge: EdgeId, labels: Labels },
    /// Asks for an earlier version, for an edge that has applied nothing and has rejected `rejected`. `base` is the
    /// relay's stable version.
    FallBack { request: u64, channel: ChannelName, rejected: Version, base: Version },
    /// Says that the relay has turned an edge away, so that operators can see why it is missing. It gets no reply.
    Refused(TurnedAway),
}

/// From the center to a relay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "most messages are transfers, and none is kept for long")]
pub enum Down {
    /// Accepts a [`Hello`]. The relay then sends a `Follow` for each channel that it holds or needs.
    Welcome {
        trust: Trust,
        features: Features,
        #[serde(default, skip_serializing_if = "is_default")]
        place: Place,
    },
    /// A message for a parent to pass down. A trust in it has no revoked ids, because the last parent on the route
    /// adds its own copy of them.
    Via(Via<Down>),
    /// Sent only inside a `Via`. It tells the parent to end that relay's link, with this reason.
    Dismiss(String),
    /// Asks a relay below a parent to follow a public or warm channel. A relay that is linked directly to the center
    /// is simply sent such a channel.
    Suggest(ChannelName),
    /// Takes the place of `Trust` below a parent.
    SealedTrust { trust: Trust, seal: Signature },
    /// The center is ready for reports. The relay sends none on this link until then, and now has every shard
    /// announce all its slots. A restarted center sends this once it has read its ledger.
    Announce,
    /// Replaces the trust of `Welcome`, when the keys change.
    Trust(Trust),
    /// Adds these ids to [`Trust::revoked`].
    Revoked(Vec<String>),
    /// The revocations of an [`Up::Revoked`] that the center did not take back, because they are unproven or no
    /// longer needed.
    NotRevoked(Vec<String>),
    /// A channel's newest record. Every `Follow` that starts following gets this reply, a `Diverged` or a `Decline`.
    Transfer(Transfer),
    /// The relay holds a position from another history. It keeps and serves it, and gets the next
    /// transfer once an operator has chosen.
    Diverged(ChannelName),
    /// The relay may not follow this name, for example because no channel has it and the center is at its limit of
    /// such names. The relay ends the subscriptions and passes `reason` on.
    Decline { channel: ChannelName, reason: String },
    /// The public channels, once every shard has announced its slots. Their transfers follow unasked, and
    /// until those have come the relay cannot say that a channel is not public.
    Public(Arc<BTreeSet<ChannelName>>),
    /// Replies to [`Up::Lookup`], and repeats the question.
    LookedUp { lookup: Lookup, outcome: LookupOutcome },
    /// Asks for the relay's stable content, to recover from.
    Fetch(ChannelName),
    /// Makes these edges answer again, or fetch what they missed.
    Probe {
        channel: ChannelName,
        shard: u32,
        #[serde(with = "slots")]
        slots: Slots,
    },
    /// Asks every online edge of the channel what it has really applied.
    Audit { channel: ChannelName, id: u64 },
    /// Sends these edges a snapshot, because they reported a wrong digest.
    Repair {
        channel: ChannelName,
        shard: u32,
        #[serde(with = "slots")]
        slots: Slots,
    },
    /// Withdraws these edges' answers above `keep`, and sends them a snapshot so that they try again.
    Retry {
        channel: ChannelName,
        shard: u32,
        #[serde(with = "slots")]
        slots: Slots,
        keep: Version,
    },
    /// The center will not track these edges, because it is at one of its limits. The relay ends their
    /// subscriptions and passes `reason` on. Send it before the `Settled` of the report that announced
    /// them, since a slot's number may be used again after that.
    Refuse {
        channel: ChannelName,
        shard: u32,
        #[serde(with = "slots")]
        slots: Slots,
        reason: String,
    },
    /// A growing number, from 1, that the relay copies into the reports of whatever it hears from
    /// now on. An ack was heard after a moment if its report carries a mark sent after that moment.
    Mark(u64),
    /// The center's clock in Unix milliseconds, by which the relay judges tokens. It follows each `Welcome` at
    /// once, and is repeated.
    Time(u64),
    /// The shard's reports up to `sequence` are durable, so the relay need not repeat them.
    Settled { shard: u32, sequence: u64 },
    /// Replies to [`Up::Renew`].
    Renewed { request: u64, outcome: Renewal },
    /// Replies to [`Up::Locate`]. `point` is `None` while the center is still reading its ledger.
    Located { request: u64, point: Option<StartingPoint> },
    /// Replies to [`Up::Newest`]. `version` is 0 if nothing is published.
    Newest { request: u64, version: Version },
    /// Replies to [`Up::FallBack`].
    FellBack { request: u64, fallback: Fallback },
}

/// Who a relay is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// The join token. A parent is given it without its signature.
    pub token: String,
    pub name: RelayName,
    pub region: Region,
    /// The relay's release, for operators.
    pub release: String,
    /// Shards are numbered from 0. The center knows all the relay's edges once each shard has sent a
    /// report with [`Report::announced_all`].
    pub shards: u32,
    /// Channels to send whether or not an edge has asked.
    pub warm: Vec<ChannelPattern>,
    pub features: Features,
    #[serde(default, skip_serializing_if = "is_default")]
    pub joining: Joining,
}

/// What a relay needs to check tokens and updates.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trust {
    /// The active signing keys, oldest first.
    pub keys: Vec<UpdateKey>,
    /// One text for each revoked token: its id, a space, and a proof that only the center can make or read.
    pub revoked: Arc<BTreeSet<String>>,
}

impl Trust {
    /// Once the keys have been rotated, [`Trust::revoked`] also holds the center's own list of them, under this id.
    /// So a relay keeps that list and gives it back to a restored center, just as it does a revocation.
    pub const KEY_LIST: &str = "signing-keys";
}

/// How a renewal ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Renewal {
    Token(String),
    /// The token may not be renewed; `code` is the API's error code.
    Refused {
        code: String,
        message: String,
    },
    /// The center cannot tell now.
    Unavailable,
}

impl Up {
    /// Whether this message, if it is large, may take a stream of its own and so arrive out of order.
    pub fn may_overtake(&self) -> bool {
        match self {
            Self::Via(via) => via.message().is_some_and(Self::may_overtake),
            _ => matches!(self, Self::Fetched { .. }),
        }
    }

    /// The channel that the sender must be allowed to hold. A report names several, and each is checked by itself.
    pub fn channel(&self) -> Option<&ChannelName> {
        match self {
            Self::Follow(Follow { channel, .. })
            | Self::Unfollow(channel)
            | Self::Lookup(Lookup { channel, .. })
            | Self::Fetched { channel, .. }
            | Self::Newest { channel, .. }
            | Self::FallBack { channel, .. }
            | Self::Locate { channel, .. } => Some(channel),
            // A refusal names a channel that the edge may not have, so the relay need not be allowed to hold it.
            Self::Refused(_) => None,
            Self::Hello(_)
            | Self::Via(_)
            | Self::Left
            | Self::Report(_)
            | Self::Renew { .. }
            | Self::Revoked(_) => None,
        }
    }
}

impl Down {
    /// Whether this message, if it is large, may take a stream of its own and so arrive out of order.
    pub fn may_overtake(&self) -> bool {
        match self {
            Self::Via(via) => via.message().is_some_and(Self::may_overtake),
            _ => matches!(self, Self::Transfer(_) | Self::LookedUp { .. } | Self::FellBack { .. }),
        }
    }
}
