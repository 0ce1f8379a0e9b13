//! A note of each edge that was lately forgotten, so that a report which was already on its way cannot bring
//! it back.
//!
//! Relays are sent a mark when edges are forgotten, and copy it into later reports. Only a subscription in
//! such a report shows that an edge has really returned. The notes are stored, because a late report may come
//! after the center has restarted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use deltafan_core::{ChannelName, EdgeId};
use serde::{Deserialize, Serialize};

use crate::rows::{self, BadRow};
use crate::store::{Batch, Row, Table};

/// The scope of the notes in the ledger's table. No channel can have this name.
pub(crate) const SCOPE: &str = "/forgotten";
/// The mark of a note that was loaded from the store. Every mark that a center sends is above it, so any
/// report with a mark is newer than such a note.
const MARK_OF_THE_STORED: u64 = 1;

/// How long a note is kept. A relay that was cut off may report this late.
const KEPT_FOR: Duration = Duration::from_secs(60 * 60);
/// An edge that seems to be online, and does not leave within this time, is really there.
/// It is longer than a relay keeps a dead stream (60 s) or a pulling edge (90 s).
pub(crate) const TIME_TO_LEAVE: Duration = Duration::from_secs(100);
/// Beyond this many notes, those that would end soonest are dropped.
const MAX_KEPT: usize = 200_000;

/// An edge on one channel, or on all.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct ForgottenEdge {
    pub(crate) edge: EdgeId,
    pub(crate) channel: Option<ChannelName>,
}

#[derive(Debug, Clone, Copy)]
struct Note {
    mark: u64,
    ends_at: Instant,
}

#[derive(Debug, Default)]
pub(crate) struct Forgotten {
    notes: BTreeMap<ForgottenEdge, Note>,
    by_end: BTreeSet<(Instant, ForgottenEdge)>,
    /// The notes that were added or dropped since the ledger was last written.
    unsaved: BTreeSet<ForgottenEdge>,
}

impl Forgotten {
    pub(crate) fn add(&mut self, whom: ForgottenEdge, mark: u64, now: Instant) {
        self.set(whom, Some(Note { mark, ends_at: now + KEPT_FOR }));
        self.drop_ended(now);
    }

    /// Whether the edge is to have no entry on `channel` while it is away.
    pub(crate) fn has(&self, edge: &EdgeId, channel: &ChannelName, now: Instant) -> bool {
        self.notes_on(edge, channel).any(|(_, note)| now < note.ends_at)
    }

    /// Notes that a report with `mark` says the edge is online. That ends the notes which are not newer than
    /// the mark, and shortens the others. Returns whether any ended.
    pub(crate) fn note_online(
        &mut self,
        edge: &EdgeId,
        channel: &ChannelName,
        mark: u64,
        now: Instant,
    ) -> bool {
        let notes_before = self.notes.len();
        for (whom, note) in self.notes_on(edge, channel).collect::<Vec<_>>() {
            let is_late = mark < note.mark;
            let shortened = Note { ends_at: note.ends_at.min(now + TIME_TO_LEAVE), ..note };
            self.set(whom, is_late.then_some(shortened));
        }
        self.notes.len() < notes_before
    }

    /// Keeps the note only until `ends_at`, by when an edge that is online will have left if it is going to.
    pub(crate) fn shorten(&mut self, whom: &ForgottenEdge, ends_at: Instant) {
        if let Some(note) = self.notes.get(whom).copied() {
            self.set(whom.clone(), Some(Note { ends_at: note.ends_at.min(ends_at), ..note }));
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.notes.is_empty()
    }

    /// The writes that bring the store up to date. A note is stored as a row's key, with an empty value.
    pub(crate) fn take_unsaved(&mut self) -> Batch {
        let mut batch = Batch::new();
        for whom in std::mem::take(&mut self.unsaved) {
            let key = rows::encode(&whom).to_vec();
            if self.notes.contains_key(&whom) {
                batch.put(Table::Ledger, SCOPE, key, rows::encode(&()));
            } else {
                batch.delete(Table::Ledger, SCOPE, key);
            }
        }
        batch
    }

    pub(crate) fn load(&mut self, row: &Row, now: Instant) -> Result<(), BadRow> {
        let whom: ForgottenEdge = rows::decode(&row.key)?;
        self.set(whom.clone(), Some(Note { mark: MARK_OF_THE_STORED, ends_at: now + KEPT_FOR }));
        self.unsaved.remove(&whom);
        Ok(())
    }

    pub(crate) fn next_end(&self) -> Option<Instant> {
        self.by_end.first().map(|(ends_at, _)| *ends_at)
    }

    pub(crate) fn drop_ended(&mut self, now: Instant) {
        while let Some((ends_at, whom)) = self.by_end.first()
            && (*ends_at <= now || self.notes.len() > MAX_KEPT)
        {
            self.set(whom.clone(), None);
        }
    }

    fn notes_on(&self, edge: &EdgeId, channel: &ChannelName) -> impl Iterator<Item = (ForgottenEdge, Note)> {
        // Every announcement asks, and nearly always there are no notes, so that case clones nothing.
        let channels = (!self.notes.is_empty()).then(|| [None, Some(channel.clone())]);
        channels.into_iter().flatten().filter_map(|channel| {
            let whom = ForgottenEdge { edge: edge.clone(), channel };
            let note = *self.notes.get(&whom)?;
            Some((whom, note))
        })
    }

    fn set(&mut self, whom: ForgottenEdge, note: Option<Note>) {
        if self.notes.contains_key(&whom) != note.is_some() {
            self.unsaved.insert(whom.clone());
        }
        if let Some(old) = self.notes.remove(&whom) {
            self.by_end.remove(&(old.ends_at, whom.clone()));
        }
        if let Some(note) = note {
            self.by_end.insert((note.ends_at, whom.clone()));
            self.notes.insert(whom, note);
        }
    }
}
