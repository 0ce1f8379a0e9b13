//! What a follower holds, and which part of that its next transfer builds on.

use deltafan_core::{Position, Version};

use crate::messages::Follow;

/// The newest positions in one copy of a channel. The default is a copy that holds nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Heads {
    pub stable: Option<Position>,
    /// The version that is rolling out, if there is one.
    pub candidate: Option<Position>,
}

impl Heads {
    /// What a follower says that it holds.
    pub fn of(follow: &Follow) -> Self {
        Self {
            stable: follow.stable.as_ref().map(|signed| signed.position),
            candidate: follow.candidate.as_ref().map(|signed| signed.position),
        }
    }

    /// The stable position and then the candidate, where they exist.
    pub fn positions(self) -> impl Iterator<Item = Position> {
        self.stable.into_iter().chain(self.candidate)
    }

    /// The candidate, or else the stable position.
    pub fn newest(self) -> Option<Position> {
        self.candidate.or(self.stable)
    }

    /// The version of [`Self::newest`], or zero if nothing is held.
    pub fn newest_version(self) -> Version {
        self.newest().map_or(Version::ZERO, |newest| newest.version)
    }
}

/// Where a transfer starts. Followers with equal starts need the same transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Start {
    /// The content that the transfer's changes apply to. Without one, the transfer is a snapshot.
    pub base: Option<Position>,
    /// The candidate that the follower holds. If that one is still rolling out, its content is not sent again.
    pub candidate: Option<Position>,
}

impl Start {
    /// The start of a transfer that relies on nothing that the follower holds.
    pub const SNAPSHOT: Self = Self { base: None, candidate: None };

    /// The start that takes a follower from `held` to `offered`.
    pub fn between(held: Heads, offered: Heads) -> Self {
        let is_promoted = held.candidate.is_some() && held.candidate == offered.stable;
        if is_promoted {
            // The follower has the new stable content already, so the transfer needs no changes for it.
            Self { base: held.candidate, candidate: None }
        } else {
            Self { base: held.stable, candidate: held.candidate }
        }
    }

    /// This start, or a snapshot if its base is older than `erased_below`.
    ///
    /// A follower keeps nothing from before a deletion or an erasure, not even as a base. A difference would also name
    /// every key that was removed, which repeats erased names and is longer than an empty snapshot.
    pub fn unless_erased(self, erased_below: Version) -> Self {
        match self.base {
            Some(base) if base.version >= erased_below => self,
            _ => Self::SNAPSHOT,
        }
    }

    /// The value of [`Transfer::from`](crate::Transfer::from).
    pub fn base_version(self) -> Version {
        self.base.map_or(Version::ZERO, |base| base.version)
    }

    /// Whether the transfer must carry the content of this candidate.
    pub fn lacks_candidate(self, offered: Position) -> bool {
        self.candidate != Some(offered)
    }
}
