//! Messages that keep a relay's copy of a channel equal to the center's.

use deltafan_core::{Admission, Change, ChannelName, Digest, Position, SignedPosition, Version};
use serde::{Deserialize, Serialize};

use super::is_default;

/// What a relay holds of a channel. The next transfer starts from here.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Follow {
    pub channel: ChannelName,
    /// True when this confirms a transfer; the center then sends another only if it has news.
    /// False when it starts following on this connection, which always gets an answer.
    pub confirms: bool,
    /// `None` while the relay holds nothing.
    pub stable: Option<SignedPosition>,
    pub candidate: Option<SignedPosition>,
    /// The last transfer did not come out, so the next must be a snapshot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub snapshot: bool,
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
    pub changes: Vec<Change>,
    /// The version that is rolling out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub candidate: Option<Candidate>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub public: bool,
    /// `stable` is the empty version that deleted the channel.
    #[serde(default, skip_serializing_if = "is_default")]
    pub deleted: bool,
    /// The version of the newest deletion, if any: the relay forgets everything older.
    #[serde(default, skip_serializing_if = "is_default")]
    pub erased_below: Version,
}

/// A version that only some edges may have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub position: SignedPosition,
    /// From the stable version. Ignored, so best left empty, if the relay holds this candidate.
    pub changes: Vec<Change>,
    pub admission: Admission,
}

/// A question about a version that an edge resumes from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recall {
    pub channel: ChannelName,
    pub version: Version,
    /// Present only if the edge gave the center's valid signature for it, which the relay has
    /// checked. Such a position that the center's history lacks means that the channel has diverged.
    pub signed_digest: Option<Digest>,
    /// The relay's stable version, which the answer's changes start from. If it is below `version`
    /// the edge is ahead, and only the verdict matters.
    pub base: Version,
}

/// The answer to a [`Recall`], which repeats the question.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recalled {
    pub question: Recall,
    pub outcome: Recollection,
}

/// What the center knows of a recalled version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Recollection {
    /// The version's position, and the changes that turn the content of `base` back into it.
    Found { position: Position, changes: Vec<Change> },
    /// Nothing is wrong, but there is no content to give: history no longer reaches, the edge is
    /// ahead of the relay, or a recovery has left that position behind.
    Gone,
    /// The signed position is from another history. The edge keeps it until an operator has chosen.
    Foreign,
}
