//! The edges that were lately forgotten, so that a report which was on its way cannot bring them back.
//!
//! Relays are sent a mark when edges are forgotten, and copy it into later reports. Only a subscription in
//! such a report shows that an edge has really returned.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use deltafan_core::{ChannelName, EdgeId};

/// A relay that was cut off may report this late.
const KEPT_FOR: Duration = Duration::from_secs(60 * 60);
/// An edge that seems to be online, and does not leave within this time, is really there.
const TIME_TO_LEAVE: Duration = Duration::from_secs(5);
/// Past this many, those that would end soonest make room.
const MAX_KEPT: usize = 200_000;

/// An edge on one channel, or on all.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Whom {
    pub(crate) edge: EdgeId,
    pub(crate) channel: Option<ChannelName>,
}

#[derive(Debug, Clone, Copy)]
struct Note {
    mark: u64,
    ends_at: Instant,
}

#[derive(Debug, Default)]
pub(super) struct Forgotten {
    notes: BTreeMap<Whom, Note>,
    by_end: BTreeSet<(Instant, Whom)>,
}

impl Forgotten {
    pub(super) fn add(&mut self, whom: Whom, mark: u64, now: Instant) {
        self.set(whom, Some(Note { mark, ends_at: now + KEPT_FOR }));
        self.drop_ended(now);
    }

    /// Whether the edge is to have no entry on `channel` while it is away.
    pub(super) fn has(&self, edge: &EdgeId, channel: &ChannelName, now: Instant) -> bool {
        self.notes_on(edge, channel).any(|(_, note)| now < note.ends_at)
    }

    /// Takes word that the edge is online, from a report that carried `mark`.
    pub(super) fn note_online(&mut self, edge: &EdgeId, channel: &ChannelName, mark: u64, now: Instant) {
        for (whom, note) in self.notes_on(edge, channel).collect::<Vec<_>>() {
            let is_late = mark < note.mark;
            let shortened = Note { ends_at: note.ends_at.min(now + TIME_TO_LEAVE), ..note };
            self.set(whom, is_late.then_some(shortened));
        }
    }

    pub(super) fn drop_ended(&mut self, now: Instant) {
        while let Some((ends_at, whom)) = self.by_end.first()
            && (*ends_at <= now || self.notes.len() > MAX_KEPT)
        {
            self.set(whom.clone(), None);
        }
    }

    fn notes_on(&self, edge: &EdgeId, channel: &ChannelName) -> impl Iterator<Item = (Whom, Note)> {
        // Nearly always there are none, and every announcement asks.
        let channels = (!self.notes.is_empty()).then(|| [None, Some(channel.clone())]);
        channels.into_iter().flatten().filter_map(|channel| {
            let whom = Whom { edge: edge.clone(), channel };
            let note = *self.notes.get(&whom)?;
            Some((whom, note))
        })
    }

    fn set(&mut self, whom: Whom, note: Option<Note>) {
        if let Some(old) = self.notes.remove(&whom) {
            self.by_end.remove(&(old.ends_at, whom.clone()));
        }
        if let Some(note) = note {
            self.by_end.insert((note.ends_at, whom.clone()));
            self.notes.insert(whom, note);
        }
    }
}
