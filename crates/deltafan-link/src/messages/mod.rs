//! What a relay and the center say to each other.

mod replication;
mod report;
mod slots;

use std::collections::BTreeSet;

use deltafan_core::{Change, ChannelName, ChannelPattern, Region, RelayName, SignedPosition, UpdateKey};
pub use replication::{Candidate, Follow, Recall, Recalled, Recollection, Transfer};
pub use report::{Acked, Audited, ChannelReport, Joined, Rejected, Report, Withdrawn};
use serde::{Deserialize, Serialize};
pub use slots::Slots;

/// From a relay to the center.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Up {
    /// The first message of a connection.
    Hello(Hello),
    /// Starts following a channel, or confirms a transfer.
    Follow(Follow),
    /// No edge has asked for this channel in a long time, and the relay has dropped it.
    Unfollow(ChannelName),
    /// Asks about a position that an edge holds and the relay's history lacks.
    Recall(Recall),
    /// What one shard has heard from its edges.
    Report(Report),
    /// Answers [`Down::Fetch`] with the whole stable content.
    Fetched { channel: ChannelName, position: SignedPosition, changes: Vec<Change> },
    /// Asks for a fresh copy of an edge's token.
    Renew { request: u64, token: String },
}

/// From the center to a relay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Down {
    /// Accepts a [`Hello`]. The relay then sends a `Follow` for each channel that it holds or
    /// needs, and every shard's whole picture.
    Welcome(Trust),
    /// Replaces what `Welcome` said.
    Trust(Trust),
    /// A channel's newest record. Every `Follow` that starts following gets one, or `Diverged`.
    Transfer(Transfer),
    /// The relay holds a position from another history. It keeps and serves it, and gets the next
    /// transfer once an operator has chosen.
    Diverged(ChannelName),
    /// The public channels, once the relay's picture is whole. Their transfers follow unasked, and
    /// until those have come the relay cannot say that a channel is not public.
    Public(Vec<ChannelName>),
    /// Answers [`Up::Recall`].
    Recalled(Recalled),
    /// Asks for the relay's stable content, to recover from.
    Fetch(ChannelName),
    /// Makes these edges answer again, or fetch what they missed.
    Probe { channel: ChannelName, shard: u32, slots: Slots },
    /// Asks every online edge of the channel what it has really applied.
    Audit { channel: ChannelName, id: u64 },
    /// Sends these edges a snapshot, because they reported a wrong digest.
    Repair { channel: ChannelName, shard: u32, slots: Slots },
    /// A growing number, from 1, that the relay copies into the reports of whatever it hears from
    /// now on. An ack was heard after a moment if its report carries a mark sent after that moment.
    Mark(u64),
    /// The shard's reports up to `sequence` are durable, so the relay need not repeat them.
    Settled { shard: u32, sequence: u64 },
    /// Answers [`Up::Renew`].
    Renewed { request: u64, outcome: Renewal },
}

/// Who a relay is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// The join token.
    pub token: String,
    pub name: RelayName,
    pub region: Region,
    /// The relay's release, for operators.
    pub release: String,
    /// Shards are numbered from 0. The relay's picture is whole once each has sent a report with
    /// [`Report::completes_picture`].
    pub shards: u32,
    /// Channels to send whether or not an edge has asked.
    pub warm: Vec<ChannelPattern>,
}

/// What a relay needs to check tokens and updates.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trust {
    /// The active signing keys, oldest first.
    pub keys: Vec<UpdateKey>,
    /// The ids of revoked tokens.
    pub revoked: BTreeSet<String>,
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
    /// Whether this message may travel beside the ordered stream.
    pub fn may_overtake(&self) -> bool {
        matches!(self, Self::Fetched { .. })
    }
}

impl Down {
    /// Whether this message may travel beside the ordered stream.
    pub fn may_overtake(&self) -> bool {
        matches!(self, Self::Transfer(_) | Self::Recalled(_))
    }
}

/// For fields that are left out of the encoding while they say nothing.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
