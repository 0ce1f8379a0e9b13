//! Turns events into the rows of a commit: it numbers them, and folds floods into single events. It does no I/O.
//!
//! A cursor is the microsecond of its commit, or one more than the cursor before. So cursors still rise after a
//! restore, and a reader from before it misses nothing new.

use std::collections::HashMap;
use std::mem;
use std::time::{Instant, UNIX_EPOCH};

use deltafan_api::{Event, Timestamp};
use deltafan_core::{ChannelName, Version};
use serde::{Deserialize, Serialize};

use super::new_event::{Actor, NewEvent, Pace};
use crate::machine::{Now, rows};
use crate::store::{Batch, Row, Table};

/// The scope of the events' rows, whose keys are their cursors.
pub(super) const EVENTS: &str = "";
/// The scope of the one row that holds the [`Head`].
pub(super) const HEAD: &str = "head";
/// Every commit with an event rewrites the open folds, so there are few.
const MAX_FOLDS: usize = 32;
const MAX_WINDOWS: usize = 10_000;
/// Room for each of the most relays to leave and return while the store is down.
const MAX_WAITING: usize = 20_000;

/// What the store says of its events as a whole.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Head {
    newest: u64,
    /// The newest cursor that was dropped.
    dropped: u64,
    size_bytes: u64,
    folds: Vec<Fold>,
}

/// Events that came too fast. They are durable here, and become one event when their window ends.
#[derive(Debug, Clone, Serialize, Deserialize)]
struct Fold {
    last: Event,
    since: Timestamp,
    first_version: Option<Version>,
    /// `None` after a restart.
    #[serde(skip)]
    ends: Option<Instant>,
}

struct Window {
    pace: Pace,
    ends: Instant,
    seen: u32,
    /// A flood that goes on is folded from the start of its next window.
    follows_a_flood: bool,
}

/// The oldest events, which are to go.
#[derive(Debug, Clone, Copy)]
pub(super) struct Trim {
    pub(super) through: u64,
    pub(super) size_bytes: u64,
}

/// What a row takes of `--events-size`.
pub(super) fn size_of(row: &Row) -> u64 {
    row.value.len() as u64
}

#[derive(Default)]
pub(super) struct Journal {
    durable: Head,
    /// The head after the commit in flight, and the waiting events that it has taken.
    staged: Option<(Head, Vec<(NewEvent, Now)>)>,
    /// Events that have no commit of their own. The next one takes them.
    waiting: Vec<(NewEvent, Now)>,
    trim: Option<Trim>,
    windows: HashMap<(&'static str, Option<Actor>, Option<ChannelName>), Window>,
}

impl Journal {
    pub(super) fn new(durable: Head) -> Self {
        Self { durable, ..Self::default() }
    }

    pub(super) fn newest(&self) -> u64 {
        self.durable.newest
    }

    /// The newest cursor that a reader may find missing.
    pub(super) fn dropped(&self) -> u64 {
        self.trim.map_or(self.durable.dropped, |trim| trim.through)
    }

    /// `None` while a trim is under way.
    pub(super) fn size_bytes(&self) -> Option<u64> {
        self.trim.is_none().then_some(self.durable.size_bytes)
    }

    /// Has the next commit that succeeds take the event. Returns how many wait for that, or `None` if it is lost.
    pub(super) fn add(&mut self, event: NewEvent, now: Now) -> Option<usize> {
        if self.waiting.len() >= MAX_WAITING {
            tracing::warn!(event = event.kind, "an event is lost, because too many wait for the store");
            return None;
        }
        self.waiting.push((event, now));
        Some(self.waiting.len())
    }

    /// Has the next commit that succeeds drop these events.
    pub(super) fn trim(&mut self, trim: Trim) {
        self.trim = Some(trim);
    }

    /// Whether there is something to write even if no event comes.
    pub(super) fn wants_a_commit(&self, now: Instant) -> bool {
        !self.waiting.is_empty() || self.trim.is_some() || self.durable.folds.iter().any(|it| it.is_over(now))
    }

    pub(super) fn forget_old_windows(&mut self, now: Instant) {
        self.windows.retain(|_, it| now < it.ends || it.was_a_flood(now));
    }

    /// The writes to add to a commit that has these events. [`Self::settle`] must follow.
    pub(super) fn stage(&mut self, events: Vec<NewEvent>, now: Now) -> Batch {
        let mut batch = Batch::new();
        if events.is_empty() && !self.wants_a_commit(now.instant) {
            return batch;
        }
        let (mut head, waiting) = (self.durable.clone(), mem::take(&mut self.waiting));
        let mut due: Vec<_> =
            head.folds.extract_if(.., |it| it.is_over(now.instant)).map(Fold::end).collect();
        for (event, then) in waiting.iter().cloned().chain(events.into_iter().map(|event| (event, now))) {
            let window_end = self.folds_until(&event, now.instant);
            let event = event.happened(then.wall.into());
            match window_end {
                Some(ends) => due.extend(head.fold(event, ends)),
                None => {
                    // A channel's events stay in order.
                    let is_earlier =
                        |it: &mut Fold| event.channel.is_some() && it.last.channel == event.channel;
                    due.extend(head.folds.extract_if(.., is_earlier).map(Fold::end));
                    due.push(event);
                }
            }
        }
        let microsecond = now.wall.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
        for event in due {
            head.newest = head.newest.saturating_add(1).max(microsecond);
            let value = rows::encode(&Event { cursor: head.newest, ..event });
            head.size_bytes += value.len() as u64;
            batch.put(Table::Events, EVENTS, rows::number_key(head.newest), value);
        }
        if let Some(Trim { through, size_bytes }) = self.trim {
            let (from, until) = (rows::number_key(head.dropped), rows::number_key(through + 1));
            batch.delete_range(Table::Events, EVENTS, from, until);
            (head.dropped, head.size_bytes) = (through, head.size_bytes.saturating_sub(size_bytes));
        }
        batch.put(Table::Events, HEAD, [], rows::encode(&head));
        self.staged = Some((head, waiting));
        batch
    }

    /// Takes the outcome of the commit.
    pub(super) fn settle(&mut self, is_durable: bool) {
        match self.staged.take() {
            Some((head, _)) if is_durable => {
                self.trim.take_if(|trim| trim.through == head.dropped);
                self.durable = head;
            }
            Some((_, taken)) => drop(self.waiting.splice(..0, taken)),
            None => {}
        }
    }

    /// The end of the event's window, if it comes too fast to be kept singly.
    fn folds_until(&mut self, event: &NewEvent, now: Instant) -> Option<Instant> {
        let (pace, key) = (event.pace?, (event.kind, event.actor.clone(), event.channel.clone()));
        if self.windows.len() >= MAX_WINDOWS && !self.windows.contains_key(&key) {
            return None;
        }
        let fresh = Window { pace, ends: now + pace.window, seen: 0, follows_a_flood: false };
        let window = self.windows.entry(key).or_insert(Window { ..fresh });
        if window.ends <= now {
            *window = Window { follows_a_flood: window.was_a_flood(now), ..fresh };
        }
        window.seen = window.seen.saturating_add(1);
        (window.follows_a_flood || window.seen > pace.singly).then_some(window.ends)
    }
}

impl Window {
    fn was_a_flood(&self, now: Instant) -> bool {
        self.seen > self.pace.singly && now < self.ends + self.pace.window
    }
}

impl Head {
    /// Adds the event to its fold. Gives another fold's event, if that has to make room.
    fn fold(&mut self, event: Event, ends: Instant) -> Option<Event> {
        let is_alike = |Fold { last, .. }: &&mut Fold| {
            (&last.kind, &last.actor_id, &last.channel) == (&event.kind, &event.actor_id, &event.channel)
        };
        match self.folds.iter_mut().find(is_alike) {
            Some(fold) => fold.last = Event { count: fold.last.count + event.count, ..event },
            None => {
                let (since, first_version) = (event.at, event.version);
                self.folds.push(Fold { last: event, since, first_version, ends: Some(ends) });
            }
        }
        (self.folds.len() > MAX_FOLDS).then(|| self.folds.remove(0).end())
    }
}

impl Fold {
    fn is_over(&self, now: Instant) -> bool {
        self.ends.is_none_or(|ends| ends <= now)
    }

    fn end(self) -> Event {
        let Self { mut last, since, first_version, .. } = self;
        if last.count > 1 {
            last.text += &format!(" (the last of {} since {since})", last.count);
            last.details.insert("since".into(), since.to_string().into());
            last.details.extend(first_version.map(|first| ("first_version".into(), first.get().into())));
        }
        last
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::store::{MemoryRows, Scan};

    struct Bench {
        journal: Journal,
        rows: MemoryRows,
        now: Now,
    }

    impl Bench {
        fn new() -> Self {
            let now = Now { instant: Instant::now(), wall: UNIX_EPOCH + Duration::from_secs(1 << 30) };
            Self { journal: Journal::default(), rows: MemoryRows::default(), now }
        }

        fn commit(&mut self, after_ms: u64, events: impl IntoIterator<Item = NewEvent>) {
            let wait = Duration::from_millis(after_ms);
            self.now = Now { instant: self.now.instant + wait, wall: self.now.wall + wait };
            self.rows.apply(&self.journal.stage(events.into_iter().collect(), self.now));
            self.journal.settle(true);
        }

        fn restart(&mut self) {
            self.journal =
                Journal::new(rows::decode(&self.rows.get(Table::Events, HEAD, &[]).unwrap()).unwrap());
        }

        fn events(&self) -> Vec<Event> {
            let stored = self.rows.scan_all(Scan::scope(Table::Events, EVENTS));
            assert_eq!(self.journal.size_bytes(), Some(stored.iter().map(size_of).sum()));
            stored.iter().map(|row| rows::decode(&row.value).unwrap()).collect()
        }
    }

    fn on_purge(kind: &'static str) -> NewEvent {
        NewEvent::new(kind, "did it").on(&"purge".parse().unwrap())
    }

    fn message(version: u64) -> NewEvent {
        on_purge("message.sent").of_version(Version::new(version).unwrap()).paced(Pace::STREAM)
    }

    #[test]
    fn a_thousand_messages_a_second_come_to_one_event_in_ten_seconds_and_all_are_counted() {
        let mut bench = Bench::new();
        (0..6000).for_each(|step| bench.commit(10, (1..=10).map(|it| message(step * 10 + it))));
        bench.commit(10_000, []);
        let events = bench.events();
        assert_eq!(events.len(), 100 + 6);
        let mut next = 1;
        for event in events {
            assert_eq!(event.details.get("first_version").map_or(next, |it| it.as_u64().unwrap()), next);
            next += event.count;
            assert_eq!(event.version.unwrap().get(), next - 1);
        }
        assert_eq!(next, 60_001);

        bench.commit(10_000, [message(60_001)]);
        assert_eq!(bench.events().len(), 107, "a quiet channel's events are single again");
    }

    #[test]
    fn a_fold_outlasts_a_crash_and_comes_before_its_channels_next_event() {
        let mut bench = Bench::new();
        bench.commit(0, (1..=150).map(message).chain([on_purge("message.cancelled")]));
        bench.commit(0, (152..=160).map(message));
        bench.restart();
        bench.commit(0, []);
        let tail: Vec<_> = bench.events().into_iter().skip(100).map(|it| (it.kind, it.count)).collect();
        let expected = [("message.sent", 50), ("message.cancelled", 1), ("message.sent", 9)];
        assert_eq!(tail, expected.map(|(kind, count)| (kind.to_owned(), count)));
    }

    #[test]
    fn a_failed_commit_drops_its_own_events_and_keeps_those_that_waited() {
        let mut bench = Bench::new();
        bench.journal.add(NewEvent::new("relay.lost", "lost it"), bench.now);
        bench.journal.stage((1..=150).map(message).collect(), bench.now);
        bench.journal.settle(false);
        bench.commit(60_000, []);
        assert_eq!(bench.events().iter().map(|it| &*it.kind).collect::<Vec<_>>(), ["relay.lost"]);
    }

    #[test]
    fn cursors_rise_when_the_clock_goes_back() {
        let mut bench = Bench::new();
        bench.commit(0, [on_purge("first")]);
        bench.now.wall = UNIX_EPOCH;
        bench.restart();
        bench.commit(0, [on_purge("second")]);
        assert_eq!(bench.events().iter().map(|it| &*it.kind).collect::<Vec<_>>(), ["first", "second"]);
    }
}
