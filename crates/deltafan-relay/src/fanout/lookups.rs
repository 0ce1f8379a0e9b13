//! Asking the center about a version that an edge resumes from, and that the relay does not hold. Edges that
//! need the same lookup share it.

use std::time::{Duration, Instant};

use deltafan_core::{Digest, Version};
use deltafan_link::Lookup;

use crate::replication::LookupResult;

/// The most lookups of one channel that are open or remembered.
const MAX_LOOKUPS: usize = 32;
/// After this long without a reply, the edge is treated as if the center were unreachable.
pub(super) const PATIENCE: Duration = Duration::from_secs(20);

/// Lookups with equal keys have the same reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LookupKey {
    pub(super) version: Version,
    pub(super) signed_digest: Option<Digest>,
    /// Whether the edge is ahead of the relay. The reply then has no content, so it cannot be used again once
    /// the relay has caught up.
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

#[derive(Debug)]
struct KnownLookup {
    key: LookupKey,
    state: LookupState,
    expires_at: Instant,
}

impl KnownLookup {
    fn is_pending(&self) -> bool {
        matches!(self.state, LookupState::Pending)
    }
}

/// One channel's open lookups, and its recent replies.
#[derive(Debug, Default)]
pub(super) struct Lookups(Vec<KnownLookup>);

impl Lookups {
    pub(super) fn state_of(&self, key: LookupKey) -> Option<&LookupState> {
        self.0.iter().find(|lookup| lookup.key == key).map(|lookup| &lookup.state)
    }

    /// Notes that the lookup is being sent. Returns false if it must wait for room.
    pub(super) fn open(&mut self, key: LookupKey, now: Instant) -> bool {
        if self.0.len() >= MAX_LOOKUPS {
            self.0.retain(KnownLookup::is_pending);
        }
        let has_room = self.0.len() < MAX_LOOKUPS;
        if has_room {
            self.0.push(KnownLookup { key, state: LookupState::Pending, expires_at: now + PATIENCE });
        }
        has_room
    }

    pub(super) fn finish(&mut self, key: LookupKey, result: &LookupResult) {
        if let Some(lookup) = self.0.iter_mut().find(|lookup| lookup.key == key) {
            lookup.state = LookupState::Done(result.clone());
        }
    }

    /// Forgets old replies, and gives up on lookups that got none. Returns whether it gave up on any.
    pub(super) fn expire(&mut self, now: Instant) -> bool {
        self.0.retain(|lookup| lookup.expires_at > now || lookup.is_pending());
        let mut gave_up = false;
        for lookup in self.0.iter_mut().filter(|lookup| lookup.expires_at <= now) {
            lookup.state = LookupState::Unreachable;
            lookup.expires_at = now + PATIENCE;
            gave_up = true;
        }
        self.0.shrink_to_fit();
        gave_up
    }

    /// Forgets the replies that said "from another history". Call it for each new view, because that may be
    /// the recovery that ends the divergence.
    pub(super) fn forget_foreign(&mut self) {
        self.0.retain(|lookup| !matches!(lookup.state, LookupState::Done(LookupResult::Foreign)));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
