//! Turns events into the rows of a commit: it numbers them, and folds floods into single events. It does no I/O.
//!
//! A cursor is the microsecond of its commit, or one more than the cursor before. So cursors still rise after a
//! restore, and a reader from before it misses nothing new.

use std::mem;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use deltafan_api::Event;

use super::folds::{self, Fold, Folds, OPEN};
use super::head::{Cleanup, Effect, Head};
use super::quotes::ERASED;
use crate::machine::Now;
use crate::new_event::NewEvent;
use crate::rows;
use crate::store::{Batch, CommitResult, Row, Table};

/// The scope of the events' rows, whose keys are their cursors.
pub(super) const EVENTS: &str = "";
/// The scope of the one row that holds the [`Head`].
pub(super) const HEAD: &str = "head";
/// This leaves room for every relay of the largest fleet to leave and return while the store is down.
const MAX_WAITING: usize = 20_000;

#[derive(Clone)]
struct TimedEvent {
    event: NewEvent,
    happened_at: SystemTime,
}

/// What the commit in flight has taken.
struct Staged {
    head: Head,
    waiting: Vec<TimedEvent>,
    has_cleanup: bool,
}

#[derive(Default)]
pub(super) struct Journal {
    durable: Head,
    staged: Option<Staged>,
    /// Events that have no commit of their own. The next one takes them.
    waiting: Vec<TimedEvent>,
    /// The rows that the center before this one left [`OPEN`]. The next commit makes events of them.
    left_open: Vec<Row>,
    cleanup: Option<Cleanup>,
    folds: Folds,
}

impl Journal {
    pub(super) fn new(mut durable: Head, left_open: Vec<Row>) -> Self {
        durable.uncounted_through.get_or_insert(durable.newest);
        Self { durable, left_open, ..Self::default() }
    }

    pub(super) fn newest(&self) -> u64 {
        self.durable.newest
    }

    /// The newest cursor that a reader of these families may find missing.
    pub(super) fn dropped_of(&self, families: &[&str]) -> u64 {
        let dropped = self.durable.dropped_of(families);
        match self.cleanup.as_ref().map(|cleanup| &cleanup.effect) {
            Some(Effect::Dropped { family, through })
                if family.as_deref().is_none_or(|family| families.contains(&family)) =>
            {
                dropped.max(*through)
            }
            _ => dropped,
        }
    }

    /// The head as the store has it, or `None` while a cleanup is about to change it.
    pub(super) fn settled_head(&self) -> Option<Head> {
        self.cleanup.is_none().then(|| self.durable.clone())
    }

    /// Keeps the event for the next commit that succeeds. Returns how many events now wait, or `None` if there is no
    /// room and the event is lost.
    pub(super) fn add(&mut self, event: NewEvent, now: Now) -> Option<usize> {
        if self.waiting.len() >= MAX_WAITING {
            tracing::warn!(event = event.kind, "an event is lost, because too many wait for the store");
            return None;
        }
        self.waiting.push(TimedEvent { event, happened_at: now.wall });
        Some(self.waiting.len())
    }

    /// Whether any event that was added is not yet durable.
    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty() || self.staged.as_ref().is_some_and(|staged| !staged.waiting.is_empty())
    }

    /// Keeps the cleanup for the next commit that succeeds, unless it has nothing to write.
    pub(super) fn clean(&mut self, cleanup: Cleanup) {
        self.cleanup = Some(cleanup).filter(|cleanup| !cleanup.batch.is_empty());
    }

    /// Whether there is something to write even if no event comes.
    pub(super) fn wants_a_commit(&self, now: Instant) -> bool {
        let has_leftovers = !self.left_open.is_empty() || !self.durable.folds.is_empty();
        has_leftovers || !self.waiting.is_empty() || self.cleanup.is_some() || self.folds.has_any_to_end(now)
    }

    pub(super) fn forget_old_windows(&mut self, now: Instant) {
        self.folds.forget_old_windows(now);
    }

    /// The writes to add to a commit that has these events. [`Self::settle`] must follow.
    pub(super) fn stage(&mut self, events: Vec<NewEvent>, now: Now) -> Batch {
        let mut batch = Batch::new();
        if events.is_empty() && !self.wants_a_commit(now.instant) {
            return batch;
        }
        let mut head = self.durable.clone();
        let waiting = mem::take(&mut self.waiting);
        if let Some(cleanup) = &self.cleanup {
            head.apply(cleanup);
            batch.append(cleanup.batch.clone());
        }

        let mut due = self.end_leftovers(&mut head, &mut batch);
        due.extend(self.folds.end_due(now.instant));
        let of_this_commit = events.into_iter().map(|event| TimedEvent { event, happened_at: now.wall });
        for TimedEvent { event, happened_at } in waiting.iter().cloned().chain(of_this_commit) {
            if let Some(key) = &event.replaces {
                batch.delete(Table::Events, OPEN, key.clone());
            }
            due.extend(self.folds.take(event, happened_at.into(), now.instant));
        }
        self.folds.write(&mut batch);

        for event in due {
            put_event(event, now.wall, &mut head, &mut batch);
        }
        batch.put(Table::Events, HEAD, [], rows::encode(&head));
        self.staged = Some(Staged { head, waiting, has_cleanup: self.cleanup.is_some() });
        batch
    }

    /// Turns the folds that the previous center left open into events, and removes them from the store.
    fn end_leftovers(&self, head: &mut Head, batch: &mut Batch) -> Vec<Event> {
        let mut leftovers = mem::take(&mut head.folds);
        for row in &self.left_open {
            leftovers.extend(rows::decode::<Fold>(&row.value).ok());
            batch.delete(Table::Events, OPEN, row.key.clone());
        }
        folds::events_of(leftovers)
    }

    /// Learns how the staged commit ended. After a failure, the events that waited for it go on waiting.
    pub(super) fn settle(&mut self, result: CommitResult) {
        let Some(staged) = self.staged.take() else { return };
        self.folds.settle(result);
        if result == CommitResult::Durable {
            self.durable = staged.head;
            self.left_open = Vec::new();
            if staged.has_cleanup {
                self.cleanup = None;
            }
        } else {
            self.waiting.splice(..0, staged.waiting);
        }
    }
}

/// Gives the event the next cursor, counts it in `head`, and adds its row to `batch`.
fn put_event(mut event: Event, now: SystemTime, head: &mut Head, batch: &mut Batch) {
    let microsecond = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64;
    head.newest = head.newest.saturating_add(1).max(microsecond);
    event.cursor = head.newest;
    if event.kind == ERASED {
        head.newest_erasure = event.cursor;
    }
    let value = rows::encode(&event);
    head.count(&event.kind, value.len() as u64);
    batch.put(Table::Events, EVENTS, rows::number_key(event.cursor), value);
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use deltafan_core::Version;

    use super::*;
    use crate::new_event::Pace;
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
            self.journal.settle(CommitResult::Durable);
        }

        fn restart(&mut self) {
            let head = rows::decode(&self.rows.get(Table::Events, HEAD, &[]).unwrap()).unwrap();
            self.journal = Journal::new(head, self.rows.scan_all(Scan::scope(Table::Events, OPEN)));
        }

        fn events(&self) -> Vec<Event> {
            let stored = self.rows.scan_all(Scan::scope(Table::Events, EVENTS));
            assert_eq!(
                self.journal.durable.size_bytes,
                stored.iter().map(|row| row.value.len() as u64).sum::<u64>()
            );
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
        for step in 0..6000 {
            bench.commit(10, (1..=10).map(|offset| message(step * 10 + offset)));
        }
        bench.commit(10_000, []);
        let events = bench.events();
        assert_eq!(events.len(), 100 + 6);
        let mut next = 1;
        for event in events {
            assert_eq!(
                event.details.get("first_version").map_or(next, |first| first.as_u64().unwrap()),
                next
            );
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
        let tail: Vec<_> =
            bench.events().into_iter().skip(100).map(|event| (event.kind, event.count)).collect();
        let expected = [("message.sent", 50), ("message.cancelled", 1), ("message.sent", 9)];
        assert_eq!(tail, expected.map(|(kind, count)| (kind.to_owned(), count)));
    }

    #[test]
    fn a_failed_commit_drops_its_own_events_and_keeps_those_that_waited() {
        let mut bench = Bench::new();
        bench.journal.add(NewEvent::new("relay.lost", "lost it"), bench.now);
        bench.journal.stage((1..=150).map(message).collect(), bench.now);
        bench.journal.settle(CommitResult::Failed);
        bench.commit(60_000, []);
        assert_eq!(bench.events().iter().map(|event| &*event.kind).collect::<Vec<_>>(), ["relay.lost"]);
    }

    #[test]
    fn a_failed_commit_leaves_a_fold_as_the_store_has_it() {
        let mut bench = Bench::new();
        bench.commit(0, (1..=150).map(message));
        bench.journal.stage(vec![message(151), on_purge("message.cancelled")], bench.now);
        bench.journal.settle(CommitResult::Failed);
        bench.commit(10_000, []);
        assert_eq!(bench.events().pop().unwrap().count, 50);
        assert_eq!(bench.rows.scan_all(Scan::scope(Table::Events, OPEN)), []);
    }

    #[test]
    fn a_loop_over_many_secrets_counts_each_of_them_exactly_in_few_events_even_across_a_crash() {
        let read = |key: u64| on_purge("secret.read").with("key", key).about(&key).paced(Pace::REPEATS);
        let mut bench = Bench::new();
        for _ in 0..130 {
            bench.commit(100, (0..150).map(read));
        }
        bench.restart();
        bench.commit(0, []);
        let events = bench.events();
        assert_eq!(events.len(), 150 * 101);
        let mut reads = [0; 150];
        for event in events {
            reads[event.details["key"].as_u64().unwrap() as usize] += event.count;
        }
        assert_eq!(reads, [130; 150]);
    }

    #[test]
    fn cursors_rise_when_the_clock_goes_back() {
        let mut bench = Bench::new();
        bench.commit(0, [on_purge("first")]);
        bench.now.wall = UNIX_EPOCH;
        bench.restart();
        bench.commit(0, [on_purge("second")]);
        assert_eq!(bench.events().iter().map(|event| &*event.kind).collect::<Vec<_>>(), ["first", "second"]);
    }
}
