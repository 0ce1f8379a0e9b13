//! Telling two machines that share an id from one that has reconnected.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use deltafan_core::{ChannelName, EdgeId};

use crate::machine::counting::counts::{add_one, remove_one};
use crate::machine::running::time::earliest;

/// One takeover is a reconnect; this many in a row are two machines pushing each other out.
const TAKEOVERS_OF_A_DUPLICATE: u8 = 3;
/// Takeovers further apart than this are not in a row. A client that was pushed out returns within two minutes.
/// It must be no longer than needed, since one machine whose link keeps breaking confirms nothing for this long.
const TAKEOVER_MEMORY: Duration = Duration::from_secs(150);

type Key = (EdgeId, ChannelName);

#[derive(Debug, Default)]
struct Suspicion {
    /// While two relays have the edge: the moment from which that is too long for a reconnect.
    overlap_limit: Option<Instant>,
    /// How many in a row, and when they are forgotten.
    takeovers: Option<(u8, Instant)>,
    is_confirmed: bool,
    /// When the time alone will change the answer.
    review_at: Option<Instant>,
}

/// The ids that two machines seem to share. A copy is cheap, and does not change.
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
    suspicions: BTreeMap<Key, Suspicion>,
    reviews: BTreeSet<(Instant, Key)>,
    confirmed: SharedIds,
    /// The entries that have become duplicates, or have stopped being so, and do not show it yet.
    changed: BTreeSet<Key>,
}

impl Duplicates {
    pub(crate) fn confirmed(&self) -> &SharedIds {
        &self.confirmed
    }

    /// `limit` is given while two relays have the edge, and is when that will have lasted too long.
    pub(crate) fn note_overlap(&mut self, key: Key, limit: Option<Instant>, now: Instant) {
        self.update(key, now, |it| it.overlap_limit = limit.map(|limit| it.overlap_limit.unwrap_or(limit)));
    }

    pub(crate) fn note_takeover(&mut self, key: Key, now: Instant) {
        self.update(key, now, |it| {
            let before = it.takeovers.map_or(0, |(count, _)| count);
            it.takeovers = Some((before.saturating_add(1), now + TAKEOVER_MEMORY));
        });
    }

    pub(crate) fn clear(&mut self, key: Key, now: Instant) {
        self.update(key, now, |it| (it.overlap_limit, it.takeovers) = (None, None));
    }

    /// The next entry that is to show a change, and whether it is a duplicate now.
    pub(crate) fn next_change(&mut self) -> Option<(Key, bool)> {
        let key = self.changed.pop_first()?;
        let is_confirmed = self.suspicions.get(&key).is_some_and(|it| it.is_confirmed);
        Some((key, is_confirmed))
    }

    pub(crate) fn next_review(&self) -> Option<Instant> {
        self.reviews.first().map(|(at, _)| *at)
    }

    /// Reviews up to `slice` of the suspicions that are due.
    pub(crate) fn review(&mut self, slice: usize, now: Instant) {
        let due = self.reviews.iter().take(slice).take_while(|(at, _)| *at <= now);
        for key in due.map(|(_, key)| key.clone()).collect::<Vec<_>>() {
            self.update(key, now, |_| {});
        }
    }

    fn update(&mut self, key: Key, now: Instant, change: impl FnOnce(&mut Suspicion)) {
        let mut it = self.suspicions.remove(&key).unwrap_or_default();
        if let Some(at) = it.review_at {
            self.reviews.remove(&(at, key.clone()));
        }
        it.takeovers.take_if(|(_, until)| *until <= now);
        change(&mut it);

        let is_confirmed = it.overlap_limit.is_some_and(|limit| limit <= now)
            || it.takeovers.is_some_and(|(count, _)| count >= TAKEOVERS_OF_A_DUPLICATE);
        if it.is_confirmed != is_confirmed {
            it.is_confirmed = is_confirmed;
            let count = if is_confirmed { add_one } else { remove_one };
            count(Arc::make_mut(&mut self.confirmed.0), &key.0);
            self.changed.insert(key.clone());
        }
        it.review_at = earliest([it.overlap_limit.filter(|limit| now < *limit), it.takeovers.map(|it| it.1)]);
        self.reviews.extend(it.review_at.map(|at| (at, key.clone())));
        if it.overlap_limit.is_some() || it.takeovers.is_some() {
            self.suspicions.insert(key, it);
        }
    }
}
