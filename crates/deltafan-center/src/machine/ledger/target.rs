//! What edges are judged by, and the judgement.

use deltafan_api::{Counts, EdgeState, Of};
use deltafan_core::Version;
use deltafan_core::results::MessageOutcome;

/// A version to judge edges by.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Target {
    pub(crate) version: Version,
    /// Whether only edges in a wave may have it.
    pub(crate) rolling_out: bool,
    /// Whether acks of a later version may hide what edges made of it.
    pub(crate) is_superseded: bool,
    /// Whether it was taken back. An ack of a later version then does not stand for it.
    pub(crate) is_rolled_back: bool,
    pub(crate) message: Option<Message>,
    pub(crate) of: Of,
    /// Whether the caller has named the edges by id. None of those is excused, whatever its presence.
    pub(crate) names_edges: bool,
    /// The arrival from which an edge is a newcomer, and is not expected until it answers.
    pub(crate) newcomers_from: Option<u64>,
}

/// The newest message that a version has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Message {
    pub(crate) number: u64,
    /// Whether that version sent it. An edge needs a later version as well as the message.
    pub(crate) is_own: bool,
    pub(crate) fate: Fate,
}

/// Whether the channel still has a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fate {
    Live,
    Expired,
    Cancelled,
    /// The channel was deleted, so no edge will say more of it.
    Deleted,
}

impl Fate {
    /// The outcome on an edge that does not run the message before it next hears of the channel.
    pub(super) fn outcome(self) -> MessageOutcome {
        match self {
            Self::Live => MessageOutcome::Pending,
            Self::Expired | Self::Deleted => MessageOutcome::Expired,
            Self::Cancelled => MessageOutcome::Cancelled,
        }
    }
}

/// How an edge stands with a target.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Judgement {
    pub(crate) state: EdgeState,
    pub(crate) is_expected: bool,
    /// `None` unless the target is a message, or if the edge is gone and in no count.
    pub(crate) outcome: Option<MessageOutcome>,
    /// Whether an ack of this edge says only that it has received the version.
    pub(crate) only_receives: bool,
}

impl Judgement {
    /// Adds `edges` to `counts`, whose sums are left for later.
    pub(crate) fn count(self, edges: u64, counts: &mut Counts) {
        *match self.state {
            EdgeState::Acked => &mut counts.acked,
            EdgeState::Failed => &mut counts.failed,
            EdgeState::Pending | EdgeState::Idle => &mut counts.pending,
            EdgeState::Offline => &mut counts.offline,
            EdgeState::Held => &mut counts.held,
        } += edges;
        if self.only_receives && self.state == EdgeState::Acked {
            counts.received += edges;
        }
        if self.is_expected {
            counts.expected += edges;
        }
    }
}
