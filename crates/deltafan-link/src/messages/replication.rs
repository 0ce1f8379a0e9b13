//! Messages that keep a relay's copy of a channel equal to the center's.

use bytes::Bytes;
use deltafan_core::pack::block::BlockName;
use deltafan_core::{Admission, Changes, ChannelName, Position, SignedPosition, TokenId, Version};
use serde::{Deserialize, Serialize};

use deltafan_core::is_default;

use super::Route;

/// What a relay holds of a channel. The next transfer starts from here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Follow {
    pub channel: ChannelName,
    /// True when this confirms a transfer; the center then sends another only after a change.
    /// False when it starts following on this connection, which always gets a reply.
    pub confirms: bool,
    /// `None` while the relay holds nothing.
    pub stable: Option<SignedPosition>,
    pub candidate: Option<SignedPosition>,
    /// The last transfer failed its checks, so the next must be a snapshot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub snapshot: bool,
    /// The token of the edge that asked first, against which the name counts while it is no channel.
    #[serde(default, skip_serializing_if = "is_default")]
    pub token: Option<TokenId>,
    /// Those of the last [`Transfer`] that the relay took. A confirmation leaves them out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub safeguards: Option<Bytes>,
}

/// A channel's whole record, as a difference from what the relay holds. It is taken wholly or not
/// at all, so a candidate never arrives without the rule that guards it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transfer {
    pub channel: ChannelName,
    /// The relay's stable or candidate version that `changes` apply to, or 0 for a snapshot.
    pub from: Version,
    /// What everyone may have. `None` where nothing is published yet.
    pub stable: Option<SignedPosition>,
    /// From `from` to `stable`.
    pub changes: Changes,
    /// The version that is rolling out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub candidate: Option<Candidate>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub public: bool,
    /// When the channel's settings last changed, in Unix milliseconds. It tells a relay that the parent which it has
    /// moved to is behind. On a public channel, 0 means that the sender's release does not say.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings_at: u64,
    /// `stable` is the empty version that deleted the channel.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deleted: bool,
    /// The version of the newest deletion, if any: the relay forgets everything older.
    #[serde(default, skip_serializing_if = "is_default")]
    pub erased_below: Version,
    /// The center's signed record of what protects the channel. The relay does not read it. It keeps it and
    /// gives it back, so that a center which was restored from a backup learns what it has lost.
    #[serde(default, skip_serializing_if = "is_default")]
    pub safeguards: Option<Bytes>,
}

/// A version that only some edges may have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub position: SignedPosition,
    /// From the stable version. Ignored, so best left empty, if the relay holds this candidate.
    pub changes: Changes,
    pub admission: Admission,
}

/// Asks for a block of one of a channel's blobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockRequest {
    pub channel: ChannelName,
    pub name: BlockName,
    /// The asker has the blob, and lacks only the base. So it wants no block unless that is mostly from the base.
    #[serde(default, skip_serializing_if = "is_default")]
    pub only_a_patch: bool,
    /// In a recovery, the relay below that has the blob.
    #[serde(default, skip_serializing_if = "is_default")]
    pub route: Route,
}

/// A relay's question about a version that an edge resumes from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lookup {
    pub channel: ChannelName,
    pub version: Version,
    /// The edge's position at `version`, if the edge gave a signature for it. A signed position that the
    /// center's history lacks means that the channel has diverged, so the center verifies it itself.
    pub signed: Option<SignedPosition>,
    /// The relay's stable version, which the reply's changes start from. If it is below `version`, the edge
    /// is ahead of the relay, and the reply has no content.
    pub base: Version,
}

/// What the center knows of a version that was looked up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LookupOutcome {
    /// The version's position, and the changes that turn the content of `base` back into it. They only name
    /// the values that no patch could be made from.
    Found { position: Position, changes: Changes },
    /// Nothing is wrong, but there is no content to give: history no longer reaches, the edge is
    /// ahead of the relay, or a recovery has left that position behind.
    Gone,
    /// The signed position is from another history. The edge keeps it until an operator has chosen.
    Foreign,
}
