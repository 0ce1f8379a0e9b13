//! Folding a flood of events that are alike into one event.
//!
//! An open fold has a row of its own, so a crash loses none of what it has counted.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use deltafan_api::{Event, Timestamp};
use deltafan_core::{ChannelName, Version};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::new_event::{NewEvent, Pace, Subject};
use crate::rows;
use crate::store::{Batch, CommitResult, Table};

/// The scope of the rows that have yet to become events. A center that starts makes events of all that it finds.
pub(super) const OPEN: &str = "open";
/// With this many windows, events that would need another are stored singly. Each fold has a window, so this also
/// bounds the number of folds.
const MAX_WINDOWS: usize = 10_000;

/// What events must have in common to be folded together.
///
/// The order of the fields matters: it sorts a channel's folds next to each other, with those that have no subject first.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
struct Likeness {
    channel: Option<ChannelName>,
    subject: Option<Subject>,
    kind: &'static str,
    actor_id: Option<String>,
}

/// Events that came too fast. They become one event when their window ends.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Fold {
    last: Event,
    since: Timestamp,
    first_version: Option<Version>,
    /// When its window ends. A fold that was read from the store has no window.
    #[serde(skip)]
    ends: Option<Instant>,
}

/// Counts the events that are alike, for one stretch of time.
#[derive(Clone, Copy)]
struct Window {
    pace: Pace,
    ends: Instant,
    seen: u32,
    /// A flood that goes on is folded from the start of its next window.
    follows_a_flood: bool,
}

#[derive(Default)]
pub(super) struct Folds {
    windows: HashMap<Likeness, Window>,
    open: BTreeMap<Likeness, Fold>,
    /// No open fold ends before this.
    next_end: Option<Instant>,
    /// The folds that the commit in flight changes, as they were before it. `None` stands for a fold that is new.
    before_commit: BTreeMap<Likeness, Option<Fold>>,
}

impl Folds {
    pub(super) fn has_any_to_end(&self, now: Instant) -> bool {
        self.next_end.is_some_and(|end| end <= now)
    }

    pub(super) fn forget_old_windows(&mut self, now: Instant) {
        self.windows.retain(|_, window| now < window.ends || window.was_a_flood(now));
    }

    /// Gives the events of the folds whose windows have ended.
    pub(super) fn end_due(&mut self, now: Instant) -> Vec<Event> {
        if !self.has_any_to_end(now) {
            return Vec::new();
        }
        let due = self.open.iter().filter(|(_, fold)| fold.ends <= Some(now));
        let events = self.end(due.map(|(likeness, _)| likeness.clone()).collect());
        self.find_next_end();
        events
    }

    /// Takes a new event, and returns the events to store now. There are none if it was folded.
    pub(super) fn take(&mut self, event: NewEvent, at: Timestamp, now: Instant) -> Vec<Event> {
        let likeness = Likeness::of(&event);
        let window_end = event.pace.and_then(|pace| self.folds_until(&likeness, pace, now));
        let event = event.happened(at);
        if let Some(ends) = window_end {
            self.fold(likeness, event, ends);
            return Vec::new();
        }
        let mut events = self.end_before(&likeness);
        events.push(event);
        events
    }

    /// Adds the rows of the folds that have changed. [`Self::settle`] must follow.
    pub(super) fn write(&self, batch: &mut Batch) {
        for likeness in self.before_commit.keys() {
            let key = likeness.row_key();
            match self.open.get(likeness) {
                Some(fold) => batch.put(Table::Events, OPEN, key, rows::encode(fold)),
                None => batch.delete(Table::Events, OPEN, key),
            }
        }
    }

    /// Learns how the staged commit ended. After a failure, the folds go back to what the store has.
    pub(super) fn settle(&mut self, result: CommitResult) {
        let before_commit = std::mem::take(&mut self.before_commit);
        if result == CommitResult::Durable {
            return;
        }
        for (likeness, fold) in before_commit {
            match fold {
                Some(fold) => self.open.insert(likeness, fold),
                None => self.open.remove(&likeness),
            };
        }
        self.find_next_end();
    }

    /// Counts an event in its window. Returns the end of that window if the event comes too fast to be stored singly.
    fn folds_until(&mut self, likeness: &Likeness, pace: Pace, now: Instant) -> Option<Instant> {
        // One caller can make up any number of subjects, so events with a subject may take only half of the windows.
        let room = if likeness.subject.is_some() { MAX_WINDOWS / 2 } else { MAX_WINDOWS };
        if self.windows.len() >= room && !self.windows.contains_key(likeness) {
            return None;
        }
        let fresh = Window { pace, ends: now + pace.window, seen: 0, follows_a_flood: false };
        let window = self.windows.entry(likeness.clone()).or_insert(fresh);
        if window.ends <= now {
            *window = Window { follows_a_flood: window.was_a_flood(now), ..fresh };
        }
        window.seen = window.seen.saturating_add(1);
        (window.follows_a_flood || window.seen > pace.singly).then_some(window.ends)
    }

    fn fold(&mut self, likeness: Likeness, event: Event, ends: Instant) {
        let fold = match self.remove(&likeness) {
            Some(fold) => Fold { last: Event { count: fold.last.count + event.count, ..event }, ..fold },
            None => Fold { ends: Some(ends), ..Fold::of(event) },
        };
        self.next_end = self.next_end.into_iter().chain(fold.ends).min();
        self.open.insert(likeness, fold);
    }

    /// Ends the folds that must come before a single event, so that a channel's events stay in order. Subjects may be
    /// very many, so an event about one leaves the folds of the others open.
    fn end_before(&mut self, single: &Likeness) -> Vec<Event> {
        if single.channel.is_none() {
            return Vec::new();
        }
        let first = Likeness { channel: single.channel.clone(), ..Likeness::default() };
        let is_earlier = |other: &&Likeness| {
            other.channel == single.channel && (single.subject.is_none() || other.subject.is_none())
        };
        let earlier = self.open.range(first..).map(|(likeness, _)| likeness).take_while(is_earlier);
        self.end(earlier.cloned().collect())
    }

    fn end(&mut self, ending: Vec<Likeness>) -> Vec<Event> {
        events_of(ending.iter().filter_map(|likeness| self.remove(likeness)).collect())
    }

    fn remove(&mut self, likeness: &Likeness) -> Option<Fold> {
        let fold = self.open.remove(likeness);
        self.before_commit.entry(likeness.clone()).or_insert_with(|| fold.clone());
        fold
    }

    fn find_next_end(&mut self) {
        self.next_end = self.open.values().filter_map(|fold| fold.ends).min();
    }
}

/// One event for each fold, ordered by when the last event of each fold happened.
pub(super) fn events_of(mut folds: Vec<Fold>) -> Vec<Event> {
    folds.sort_by_key(|fold| (fold.last.at, fold.last.version));
    folds.into_iter().map(Fold::into_event).collect()
}

impl Likeness {
    fn row_key(&self) -> Vec<u8> {
        Sha256::digest(rows::encode(self)).to_vec()
    }

    fn of(event: &NewEvent) -> Self {
        Self {
            channel: event.channel.clone(),
            subject: event.subject,
            kind: event.kind,
            actor_id: event.actor.as_ref().and_then(|actor| actor.id.clone()),
        }
    }
}

impl Window {
    /// Whether the window had too many events, and is so recent that they may still be coming.
    fn was_a_flood(&self, now: Instant) -> bool {
        self.seen > self.pace.singly && now < self.ends + self.pace.window
    }
}

impl Fold {
    /// A fold of this one event.
    pub(super) fn of(event: Event) -> Self {
        Self { since: event.at, first_version: event.version, last: event, ends: None }
    }

    fn into_event(self) -> Event {
        let Self { mut last, since, first_version, .. } = self;
        if last.count > 1 {
            last.text += &format!(" (the last of {} since {since})", last.count);
            last.details.insert("since".into(), since.to_string().into());
            if let Some(first) = first_version {
                last.details.insert("first_version".into(), first.get().into());
            }
        }
        last
    }
}
