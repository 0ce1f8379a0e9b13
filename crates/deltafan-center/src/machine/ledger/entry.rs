//! An entry: what the ledger knows of one edge on one channel.

use std::sync::Arc;
use std::time::Instant;

use deltafan_core::{EdgeId, Labels, TokenId};

use super::failures::{Failure, Text};
use super::progress::Progress;
use super::standing::{Standing, Target};
use crate::machine::time::WallMs;

/// An entry's number within its channel. It is reused once the edge is forgotten.
pub(crate) type EntryId = u32;

/// What many entries have in common, and so share.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Profile {
    /// Kept for each channel, since relays judge an edge by the labels of each connection.
    pub(super) labels: Labels,
    /// The token whose limit the entry counts against. `None` if that is bound to the edge.
    pub(super) token: Option<TokenId>,
}

/// The part of an entry that seldom changes.
#[derive(Debug, Clone)]
pub(super) struct Details {
    pub(super) edge: EdgeId,
    pub(super) profile: Arc<Profile>,
    /// When it last came online or stopped being so.
    pub(super) seen_at: WallMs,
    pub(super) reason: Text,
}

/// One entry, for reading.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub(crate) id: EntryId,
    pub(crate) standing: &'a Standing,
    pub(super) details: &'a Details,
    pub(super) progress: &'a Progress,
}

impl<'a> Entry<'a> {
    pub(crate) fn edge(&self) -> &'a EdgeId {
        &self.details.edge
    }

    pub(crate) fn labels(&self) -> &'a Labels {
        &self.details.profile.labels
    }

    pub(crate) fn seen_at(&self) -> WallMs {
        self.details.seen_at
    }

    pub(crate) fn acked_at(&self) -> Option<WallMs> {
        Some(self.progress.acked_at).filter(|at| *at != WallMs::default())
    }

    /// When an edge that is not online was last known to be there.
    pub(crate) fn last_contact(&self) -> WallMs {
        self.details.seen_at.max(self.progress.acked_at)
    }

    /// The probes that it has ignored, and since when it has been quiet.
    pub(crate) fn silence(&self) -> (u8, Instant) {
        (self.progress.tries, self.progress.quiet_since)
    }

    pub(crate) fn result(&self) -> Option<&'a str> {
        self.progress.result.as_deref().map(String::as_str)
    }

    /// Why it is in the state `failed`, if it is.
    pub(crate) fn reason(&self, target: Target) -> Option<&'a str> {
        Failure::of(self.standing)?.reason(target.version, &self.details.reason)
    }
}
