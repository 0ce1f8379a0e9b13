//! Telling two machines that share an id from one machine that has reconnected.
//!
//! There are two signs. In an *overlap*, two relays have the edge for longer than a reconnect takes. In a
//! *takeover*, a stream pushes out another with the same id on one relay.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use deltafan_core::{ChannelName, EdgeId};

use crate::machine::counting::counts::{add_one, remove_one};
use crate::machine::running::time::earliest;

/// One takeover is a reconnect; this many in a row are two machines pushing each other out.
const TAKEOVERS_OF_A_DUPLICATE: u8 = 3;
/// Takeovers that are further apart than this do not count as in a row. A client that was pushed out returns
/// within two minutes, so this is a little longer. It must not be much longer, because a single machine whose
/// connection keeps breaking confirms nothing for this long.
const TAKEOVER_MEMORY: Duration = Duration::from_secs(150);

/// Names one entry.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EntryName {
    pub(crate) edge: EdgeId,
    pub(crate) channel: ChannelName,
}

#[derive(Debug, Clone, Copy)]
struct Takeovers {
    in_a_row: u8,
    forgotten_at: Instant,
}

#[derive(Debug, Default)]
struct Suspicion {
    /// While two relays have the edge: the moment from which that is too long for a reconnect.
    overlap_limit: Option<Instant>,
    takeovers: Option<Takeovers>,
    is_confirmed: bool,
    /// When to look at it again, because the mere passing of time may then change `is_confirmed`.
    review_at: Option<Instant>,
}

/// The ids that two machines seem to share, each with the number of channels that show it. A clone is a cheap
/// snapshot.
#[derive(Debug, Clone, Default)]
pub(crate) struct SharedIds(Arc<BTreeMap<EdgeId, usize>>);

impl SharedIds {
    pub(crate) fn contains(&self, edge: &EdgeId) -> bool {
        self.0.contains_key(edge)
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}

#[derive(Debug, Default)]
pub(crate) struct Duplicates {
    suspicions: BTreeMap<EntryName, Suspicion>,
    reviews: BTreeSet<(Instant, EntryName)>,
    confirmed: SharedIds,
    /// The entries that have become duplicates or have stopped being so, and whose standings do not show that
    /// yet.
    changed: BTreeSet<EntryName>,
}

impl Duplicates {
    pub(crate) fn confirmed(&self) -> &SharedIds {
        &self.confirmed
    }

    /// Notes whether two relays have the edge. If they do, `limit` is when that will have lasted too long.
    pub(crate) fn note_overlap(&mut self, name: EntryName, limit: Option<Instant>, now: Instant) {
        self.update(name, now, |suspicion| {
            // An overlap that goes on keeps its first limit.
            suspicion.overlap_limit = limit.map(|limit| suspicion.overlap_limit.unwrap_or(limit));
        });
    }

    pub(crate) fn note_takeover(&mut self, name: EntryName, now: Instant) {
        self.update(name, now, |suspicion| {
            let before = suspicion.takeovers.map_or(0, |takeovers| takeovers.in_a_row);
            suspicion.takeovers =
                Some(Takeovers { in_a_row: before.saturating_add(1), forgotten_at: now + TAKEOVER_MEMORY });
        });
    }

    pub(crate) fn clear(&mut self, name: EntryName, now: Instant) {
        self.update(name, now, |suspicion| {
            suspicion.overlap_limit = None;
            suspicion.takeovers = None;
        });
    }

    /// The next entry whose standing must be brought in line with [`Self::is_confirmed`].
    pub(crate) fn next_change(&mut self) -> Option<EntryName> {
        self.changed.pop_first()
    }

    pub(crate) fn is_confirmed(&self, name: &EntryName) -> bool {
        self.suspicions.get(name).is_some_and(|suspicion| suspicion.is_confirmed)
    }

    pub(crate) fn next_review(&self) -> Option<Instant> {
        self.reviews.first().map(|(at, _)| *at)
    }

    /// Reviews up to `slice` of the suspicions that are due.
    pub(crate) fn review(&mut self, slice: usize, now: Instant) {
        let due = self.reviews.iter().take(slice).take_while(|(at, _)| *at <= now);
        let names: Vec<_> = due.map(|(_, name)| name.clone()).collect();
        for name in names {
            self.update(name, now, |_| {});
        }
    }

    fn update(&mut self, name: EntryName, now: Instant, change: impl FnOnce(&mut Suspicion)) {
        let mut suspicion = self.suspicions.remove(&name).unwrap_or_default();
        if let Some(at) = suspicion.review_at {
            self.reviews.remove(&(at, name.clone()));
        }
        suspicion.takeovers.take_if(|takeovers| takeovers.forgotten_at <= now);
        change(&mut suspicion);

        let is_confirmed = suspicion.overlap_limit.is_some_and(|limit| limit <= now)
            || suspicion.takeovers.is_some_and(|takeovers| takeovers.in_a_row >= TAKEOVERS_OF_A_DUPLICATE);
        if suspicion.is_confirmed != is_confirmed {
            suspicion.is_confirmed = is_confirmed;
            let shared_ids = Arc::make_mut(&mut self.confirmed.0);
            if is_confirmed {
                add_one(shared_ids, &name.edge);
            } else {
                remove_one(shared_ids, &name.edge);
            }
            self.changed.insert(name.clone());
        }

        suspicion.review_at = earliest([
            suspicion.overlap_limit.filter(|limit| now < *limit),
            suspicion.takeovers.map(|takeovers| takeovers.forgotten_at),
        ]);
        if let Some(at) = suspicion.review_at {
            self.reviews.insert((at, name.clone()));
        }
        if suspicion.overlap_limit.is_some() || suspicion.takeovers.is_some() {
            self.suspicions.insert(name, suspicion);
        }
    }
}
