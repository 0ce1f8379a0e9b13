//! Messages that keep a relay's copy of a channel equal to the center's.

use bytes::Bytes;
use deltafan_core::pack::block::BlockName;
use deltafan_core::{
    Admission, Changes, ChannelName, Position, RolledBack, SignedPosition, TokenId, Version, is_default,
};
use serde::{Deserialize, Serialize};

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
    /// The token of the edge that asked first. While no channel has this name, the name counts against that token's
    /// quota.
    #[serde(default, skip_serializing_if = "is_default")]
    pub token: Option<TokenId>,
    /// The [safeguards](Transfer::safeguards) of the last transfer that the relay took. A confirmation leaves them out.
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
    /// The changes from the version `from` to `stable`.
    pub changes: Changes,
    /// The version that is rolling out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub candidate: Option<Candidate>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub public: bool,
    /// When the channel's settings last changed, in Unix milliseconds. By this a relay that has moved to another parent
    /// can tell that the parent's settings are older than its own. On a public channel, 0 means that the sender is of
    /// release 0.2.0, which does not give the time.
    #[serde(default, skip_serializing_if = "is_default")]
    pub settings_at: u64,
    /// Whether `stable` is the empty version that deleted the channel.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deleted: bool,
    /// The version of the newest deletion or erasure, if there was one. The relay forgets every older version.
    #[serde(default, skip_serializing_if = "is_default")]
    pub erased_below: Version,
    /// What the newest rollbacks undid. The relay passes it on, so that no edge goes back to such a version.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rolled_back: RolledBack,
    /// The center's signed record of what protects the channel. The relay does not read it. It keeps it and
    /// gives it back, so that a center which was restored from a backup learns what it has lost.
    #[serde(default, skip_serializing_if = "is_default")]
    pub safeguards: Option<Bytes>,
}

/// A version that only some edges may have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub position: SignedPosition,
    /// The changes from the stable version. A relay that holds this candidate ignores them, so they are left empty.
    pub changes: Changes,
    pub admission: Admission,
}

/// Asks for a block of one of a channel's blobs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockRequest {
    pub channel: ChannelName,
    pub name: BlockName,
    /// The relay that asks has the blob, and lacks only the base that an edge holds. So it wants the block only if that
    /// is a patch, which takes most of its bytes from the base.
    #[serde(default, skip_serializing_if = "is_default")]
    pub only_a_patch: bool,
    /// The route to the relay that has the blob, when the center fetches it from below a parent in a recovery.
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
    /// The version's position, and the changes that turn the content of `base` back into it. The relay needs that
    /// content only as a base, so a value from which no patch could be made is named and not sent.
    Found { position: Position, changes: Changes },
    /// Nothing is wrong, but there is no content to give: history no longer reaches, the edge is
    /// ahead of the relay, or a recovery has left that position behind.
    Gone,
    /// The signed position is from another history. The edge keeps it until an operator has chosen.
    Foreign,
}
