//! What edges are asked to confirm: a version, or the messages that it sent.

use deltafan_api::Of;
use deltafan_core::Version;

/// A version to judge edges by.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Target {
    pub(crate) version: Version,
    /// Whether only the edges that a wave admits may have it.
    pub(crate) rolling_out: bool,
    /// Whether there is a later version, whose acks may hide what edges made of this one.
    pub(crate) is_superseded: bool,
    /// The first version that no longer has its change, if it was rolled back.
    pub(crate) undone_by: Option<Version>,
    /// On a message channel, edges are judged by these and not by the version.
    pub(crate) messages: Option<Messages>,
    /// Whether to expect all edges, or only those that have been online for the version.
    pub(crate) of: Of,
    /// Whether the caller has named the edges by id. Each of those is expected, whatever its presence.
    pub(crate) names_edges: bool,
}

impl Target {
    pub(crate) fn is_rolled_back(&self) -> bool {
        self.undone_by.is_some()
    }

    /// Whether `version` is this one, or a later one that still has its change.
    pub(crate) fn is_part_of(&self, version: Version) -> bool {
        version >= self.version && self.undone_by.is_none_or(|undone_by| version < undone_by)
    }
}

/// The messages that a version sent. For a version that sent none, it is the newest message that the version
/// has.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Messages {
    pub(crate) first: u64,
    pub(crate) last: u64,
    /// Whether the version sent them. If it did not, an edge needs the version as well as the message.
    pub(crate) are_its_own: bool,
    /// How the first of them ended that the channel no longer has. `None` while it has them all.
    pub(crate) ending: Option<Ending>,
}

/// Why a channel no longer has a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Ending {
    Expired,
    Cancelled,
    /// The channel was deleted, so no edge will say more of it.
    Deleted,
}
