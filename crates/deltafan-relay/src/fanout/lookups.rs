//! Lookups of versions that edges resume from. Edges that need the same one share it.

use std::time::{Duration, Instant};

use deltafan_core::{Digest, Version};
use deltafan_link::Lookup;

use crate::replication::LookupResult;

/// The most lookups of one channel that are open or remembered.
const MAX_LOOKUPS: usize = 32;
/// After this long without a reply, the edge gets what it would with the center away.
pub(super) const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LookupKey {
    pub(super) version: Version,
    pub(super) signed_digest: Option<Digest>,
    /// The reply for an edge that is ahead has no content, so it cannot be reused once the relay has caught up.
    pub(super) ahead: bool,
}

impl From<&Lookup> for LookupKey {
    fn from(lookup: &Lookup) -> Self {
        Self {
            version: lookup.version,
            signed_digest: lookup.signed.as_ref().map(|signed| signed.position.digest),
            ahead: lookup.version > lookup.base,
        }
    }
}

#[derive(Clone, Debug)]
pub(super) enum LookupState {
    Pending,
    Unreachable,
    Done(LookupResult),
}

/// One channel's lookups, each with the time at which it expires.
#[derive(Debug, Default)]
pub(super) struct Lookups(Vec<(LookupKey, LookupState, Instant)>);

impl Lookups {
    pub(super) fn state_of(&self, key: LookupKey) -> Option<&LookupState> {
        self.0.iter().find_map(|(asked, reply, _)| (*asked == key).then_some(reply))
    }

    /// Notes that the lookup is being sent. Returns false if it must wait for room.
    pub(super) fn open(&mut self, key: LookupKey, now: Instant) -> bool {
        if self.0.len() >= MAX_LOOKUPS {
            self.0.retain(|(_, reply, _)| matches!(reply, LookupState::Pending));
        }
        let has_room = self.0.len() < MAX_LOOKUPS;
        if has_room {
            self.0.push((key, LookupState::Pending, now + PATIENCE));
        }
        has_room
    }

    pub(super) fn finish(&mut self, key: LookupKey, result: &LookupResult) {
        if let Some((_, reply, _)) = self.0.iter_mut().find(|(asked, ..)| *asked == key) {
            *reply = LookupState::Done(result.clone());
        }
    }

    /// Forgets old replies, and gives up on lookups that got none. Returns whether it gave up on any.
    pub(super) fn expire(&mut self, now: Instant) -> bool {
        self.0.retain(|(_, reply, expires)| *expires > now || matches!(reply, LookupState::Pending));
        let mut gave_up = false;
        for (_, reply, expires) in self.0.iter_mut().filter(|(.., expires)| *expires <= now) {
            (*reply, *expires, gave_up) = (LookupState::Unreachable, now + PATIENCE, true);
        }
        self.0.shrink_to_fit();
        gave_up
    }

    /// A recovery shows as a new version, and ends every divergence.
    pub(super) fn forget_foreign(&mut self) {
        self.0.retain(|(_, reply, _)| !matches!(reply, LookupState::Done(LookupResult::Foreign)));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
