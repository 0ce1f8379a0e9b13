//! The [`MessageRunner`] on an edge whose disk, center and clock the tests control.

use std::time::{Duration, Instant};

use deltafan_core::cursor::{Due, LAST_KEY, cancelled_key, message_key, set_expiries};
use deltafan_core::replica::Received;
use deltafan_core::results::StartingPoint;
use deltafan_core::{Change, Content, Signature};
use fastrand::Rng;

use super::*;

/// An edge with a disk, which tells in short words what it was asked to do.
struct Edge {
    runner: MessageRunner,
    options: MessageOptions,
    /// The most messages that run together.
    batch: usize,
    /// What was last saved with a sync.
    durable: Option<Progress>,
    /// What was last saved without one.
    recent: Option<Progress>,
    syncs: usize,
    /// What the center replies when it is asked where to start.
    center: StartingPoint,
    now: Instant,
    /// When the center's clock read 0.
    began: Instant,
    /// What the relay replies in place of the time.
    relay_fault: Option<TimeReply>,
    time_questions: usize,
}

/// A version whose messages are `m` where live, `c` where cancelled, and `-` where deleted. A digit is a message that
/// expires after so many minutes.
fn version(version: u32, messages: &str) -> Received {
    let mut changes = vec![Change::put(LAST_KEY.parse().unwrap(), messages.len().to_string())];
    for (number, letter) in (1..).zip(messages.chars()) {
        match letter {
            '-' => {}
            'c' => changes.push(Change::put(cancelled_key(number), "")),
            _ => changes.push(Change::put(message_key(number), "body")),
        }
        if let Some(minutes) = letter.to_digit(10) {
            let so_far = Content::from_changes(changes.clone());
            changes.extend(set_expiries(&so_far, number..=number, u64::from(minutes) * 60_000));
        }
    }
    let content = Content::from_changes(changes);
    Received { version: version.into(), content, sig: Signature::from_bytes([0; 64]), deleted: false }
}

impl Edge {
    fn with(options: MessageOptions, batch: usize, messages: &str) -> Self {
        let mut edge = Self::unconnected(options, batch);
        edge.hear(messages);
        edge
    }

    fn unconnected(options: MessageOptions, batch: usize) -> Self {
        let runner = MessageRunner::resume(
            "c".parse().unwrap(),
            options,
            None,
            &Checkpoint::default(),
            Rng::with_seed(1),
        );
        let now = Instant::now();
        Self {
            runner,
            options,
            batch,
            durable: None,
            recent: None,
            syncs: 0,
            center: StartingPoint::default(),
            now,
            began: now,
            relay_fault: None,
            time_questions: 0,
        }
    }

    /// Connects to a relay whose version has `messages`.
    fn hear(&mut self, messages: &str) {
        self.runner.connected();
        self.runner.first_offered(1.into());
        self.runner.receive(version(1, messages));
    }

    fn pass_minutes(&mut self, minutes: u64) {
        self.now += Duration::from_secs(60 * minutes);
    }

    fn new(messages: &str) -> Self {
        Self::with(MessageOptions::default(), 1, messages)
    }

    /// Loses what was not synced, and starts again with `messages`.
    fn lose_power(&mut self, messages: &str) {
        self.recent = None;
        self.restart(messages);
    }

    fn restart(&mut self, messages: &str) {
        let stored = self.durable.clone().map(|durable| durable.or_later(self.recent.clone()));
        self.runner = MessageRunner::resume(
            "c".parse().unwrap(),
            self.options,
            stored,
            &Checkpoint::default(),
            Rng::with_seed(1),
        );
        self.hear(messages);
    }

    /// Does what the runner asks, up to the next step that a test looks at, and describes that step.
    fn next(&mut self) -> String {
        loop {
            match self.runner.next(Batching { most: self.batch, may_share: |_| true }, self.now) {
                Next::Task(Task::Save { progress, durability: Durability::Synced }) => {
                    self.durable = Some(progress);
                    self.syncs += 1;
                    self.runner.saved();
                }
                Next::Task(Task::Save { progress, durability: Durability::Unsynced }) => {
                    self.recent = Some(progress);
                    self.runner.saved();
                }
                Next::Task(Task::Report(_)) => {}
                Next::Task(Task::Nack { version, reason }) => return format!("nack {version} {reason}"),
                Next::Task(Task::Ack { update, results, .. }) => {
                    self.runner.acked();
                    let mut step = format!("ack {}", update.version);
                    for span in results.spans.iter() {
                        let output = span.output.as_deref().unwrap_or("");
                        step += &format!(", {}-{} {}{output}", span.first, span.last, span.outcome);
                    }
                    return step;
                }
                Next::Locate => self.runner.start_from(Some(self.center)),
                Next::AskTime => {
                    let told = TimeReply::Told { center_ms: (self.now - self.began).as_millis() as u64 };
                    self.time_questions += 1;
                    self.runner.take_time(self.now, self.relay_fault.unwrap_or(told), self.now);
                }
                Next::Run(batch) => {
                    let verb = if matches!(batch[0], Due::Missed { .. }) { "miss" } else { "run" };
                    return format!(
                        "{verb} {}-{}",
                        batch[0].numbers().start(),
                        batch[batch.len() - 1].numbers().end()
                    );
                }
                Next::Wait(until) => {
                    self.now = until.unwrap_or(self.now);
                    return "wait".into();
                }
            }
        }
    }

    #[track_caller]
    fn succeeds(&mut self, step: &str) {
        assert_eq!(self.next(), step);
        self.runner.done(None).unwrap();
    }

    #[track_caller]
    fn fails(&mut self, step: &str) {
        assert_eq!(self.next(), step);
        self.runner.failed("!", self.now);
    }
}

#[test]
fn version_is_acked_before_a_newer_one_is_begun() {
    let mut edge = Edge::new("m");
    assert_eq!(edge.next(), "run 1-1");
    edge.runner.receive(version(2, "mm"));
    edge.runner.done(Some(":ok")).unwrap();
    assert_eq!([edge.next(), edge.next()], ["ack 1, 1-1 ran:ok", "run 2-2"]);
}

#[test]
fn newer_version_is_nacked_too_and_only_the_same_one_hastens_the_retry() {
    let mut edge = Edge::new("m");
    edge.fails("run 1-1");
    edge.runner.receive(version(2, "mm"));
    assert_eq!([edge.next(), edge.next(), edge.next()], ["nack 1 !", "nack 2 !", "wait"]);
    edge.fails("run 1-1");
    edge.runner.receive(version(2, "mm"));
    assert_eq!([edge.next(), edge.next()], ["nack 2 !", "run 1-1"]);
}

#[test]
fn message_that_never_ends_runs_twice_or_once_and_failures_do_not_count_toward_that() {
    let mut edge = Edge::new("mm");
    for _ in 0..3 {
        edge.fails("run 1-1");
        assert_eq!(edge.next(), "nack 1 !");
        edge.restart("mm");
    }
    for _ in 0..2 {
        assert_eq!(edge.next(), "run 1-1");
        edge.lose_power("mm");
    }
    edge.succeeds("run 2-2");
    assert_eq!(edge.next(), "ack 1, 1-1 unknown");

    let mut edge = Edge::with(MessageOptions { at_most_once: true, ..Default::default() }, 1, "mmm");
    edge.center.joined = 3;
    assert_eq!(edge.next(), "run 1-1");
    edge.lose_power("mmm");
    edge.fails("run 2-2");
    edge.succeeds("run 3-3");
    assert_eq!(edge.next(), "ack 1, 1-1 unknown, 2-2 failed!");
}

#[test]
fn backlog_shares_its_syncs_and_a_reboot_within_it_still_runs_only_twice() {
    let messages = "m".repeat(200);
    let mut edge = Edge::new(&messages);
    let mut runs = vec![0; 201];
    while let Some(numbers) = edge.next().strip_prefix("run ") {
        let (first, _) = numbers.split_once('-').unwrap();
        let number: usize = first.parse().unwrap();
        runs[number] += 1;
        if number == 195 {
            edge.lose_power(&messages)
        } else {
            edge.runner.done(None).unwrap()
        }
        assert!(number > 190 || edge.syncs < 10);
    }
    assert_eq!(runs[195], 2);
    assert_eq!(runs[1..].iter().min(), Some(&1));
    assert_eq!(runs.iter().max(), Some(&2));
    let results = edge.runner.results().results;
    assert_eq!(results.spans.iter().map(|span| span.first).collect::<Vec<_>>(), [195]);
}

#[test]
fn attempts_are_counted_across_restarts_and_a_bad_message_takes_no_other_with_it() {
    let mut edge =
        Edge::with(MessageOptions { max_attempts: 3.try_into().ok(), ..Default::default() }, 10, "mmm");
    edge.fails("run 1-3");
    edge.succeeds("run 1-1");
    edge.fails("run 2-2");
    assert_eq!(edge.next(), "nack 1 !");
    edge.restart("mmm");
    edge.fails("run 2-2");
    edge.succeeds("run 3-3");
    assert_eq!(edge.next(), "ack 1, 2-2 failed!");

    let mut edge = Edge::with(MessageOptions::default(), 8, "mmmmmmmm");
    edge.fails("run 1-8");
    edge.succeeds("run 1-4");
    edge.fails("run 5-6");
    edge.fails("run 5-5");
    assert_eq!(edge.next(), "nack 1 !");
}

#[test]
fn cancelled_messages_are_passed_in_silence_and_one_that_failed_until_it_expired_keeps_its_reason() {
    let mut edge = Edge::with(MessageOptions::default(), 10, "m-c-mmm");
    edge.fails("run 1-1");
    edge.runner.receive(version(2, "--c-mmm"));
    assert_eq!(edge.next(), "nack 1 !");
    edge.succeeds("miss 1-2");
    edge.succeeds("miss 4-4");
    edge.runner.receive(version(3, "--c-mcm"));
    edge.fails("run 5-5");
    edge.runner.receive(version(4, "--c-ccm"));
    assert_eq!(edge.next(), "nack 2 !");
    edge.succeeds("run 7-7");
    assert_eq!(
        edge.next(),
        "ack 4, 1-1 failed!, 2-2 expired, 3-3 cancelled, 4-4 expired, 5-5 cancelled!, 6-6 cancelled"
    );
}

#[test]
fn edge_without_a_cursor_goes_on_from_the_centers_even_behind_a_relay_that_lags() {
    let mut edge = Edge::new("mm");
    edge.center = StartingPoint { cursor: 4, joined: 0 };
    assert_eq!(edge.next(), "ack 1, 1-4 unknown");
    edge.runner.receive(version(2, "mmm"));
    assert_eq!(edge.next(), "ack 2, 1-4 unknown");
    edge.runner.receive(version(3, "mmmmm"));
    assert_eq!(edge.next(), "run 5-5");

    for (start_at, first) in [(StartAt::Oldest, "run 1-1"), (StartAt::Now, "run 3-3")] {
        let mut edge = Edge::with(MessageOptions { start_at, ..Default::default() }, 1, "mmm");
        edge.center.joined = 2;
        assert_eq!(edge.next(), first);
    }
}

#[test]
fn messages_that_expire_in_a_backlog_make_one_gap_and_stay_out_of_batches_though_no_relay_answers() {
    let mut edge = Edge::with(MessageOptions::default(), 2, "9991-1c19");
    edge.succeeds("run 1-2");
    assert_eq!(edge.time_questions, 1);
    edge.relay_fault = Some(TimeReply::Failed);
    edge.pass_minutes(2);
    edge.succeeds("run 3-3");
    edge.succeeds("miss 4-6");
    edge.succeeds("miss 8-8");
    edge.succeeds("run 9-9");
    assert_eq!(edge.next(), "ack 1, 4-6 expired, 7-7 cancelled, 8-8 expired");
}

#[test]
fn message_is_not_tried_again_after_its_time() {
    let mut edge = Edge::new("19");
    edge.fails("run 1-1");
    assert_eq!(edge.next(), "nack 1 !");
    edge.pass_minutes(1);
    edge.succeeds("miss 1-1");
    edge.succeeds("run 2-2");
    assert_eq!(edge.next(), "ack 1, 1-1 failed!");
}

#[test]
fn restarted_edge_begins_nothing_until_it_knows_the_time() {
    let mut edge = Edge::new("19");
    assert_eq!(edge.next(), "run 1-1");
    edge.pass_minutes(2);
    edge.relay_fault = Some(TimeReply::Failed);
    edge.lose_power("19");
    for _ in 0..5 {
        assert_eq!(edge.next(), "wait");
    }
    edge.relay_fault = None;
    edge.succeeds("miss 1-1");
    edge.succeeds("run 2-2");
    assert_eq!(edge.next(), "ack 1, 1-1 unknown");
}

#[test]
fn new_connection_shows_a_pause_that_the_edges_clock_did_not() {
    let mut edge = Edge::new("11");
    edge.succeeds("run 1-1");
    edge.began -= Duration::from_secs(60);
    edge.runner.connected();
    edge.succeeds("miss 2-2");
}

#[test]
fn message_is_not_given_up_on_an_old_reading_of_a_clock_that_was_set_back() {
    let mut edge = Edge::new("1");
    edge.succeeds("run 1-1");
    assert_eq!(edge.next(), "ack 1");
    edge.pass_minutes(5);
    edge.began = edge.now;
    edge.runner.receive(version(2, "11"));
    edge.succeeds("run 2-2");
}

#[test]
fn time_that_was_read_after_a_suspension_settles_nothing_in_between() {
    let mut edge = Edge::new("1");
    let asked_at = edge.now;
    assert!(matches!(edge.runner.next(Batching::NONE, asked_at), Next::AskTime));
    edge.pass_minutes(2);
    edge.runner.take_time(asked_at, TimeReply::Told { center_ms: 0 }, edge.now);
    assert_eq!(edge.next(), "wait");
    edge.succeeds("miss 1-1");
}

#[test]
fn late_reply_that_shows_a_later_time_makes_the_edge_ask_again() {
    for (minutes_really_passed, step) in [(2, "miss 1-1"), (0, "run 1-1")] {
        let mut edge = Edge::new("1");
        let first_asked_at = edge.now;
        assert!(matches!(edge.runner.next(Batching::NONE, first_asked_at), Next::AskTime));
        edge.now += Duration::from_millis(10);
        edge.runner.connected();
        assert!(matches!(edge.runner.next(Batching::NONE, edge.now), Next::AskTime));

        edge.runner.take_time(edge.now, TimeReply::Told { center_ms: 0 }, edge.now);
        edge.runner.take_time(first_asked_at, TimeReply::Told { center_ms: 2 * 60_000 }, edge.now);
        edge.began -= Duration::from_secs(60 * minutes_really_passed);
        edge.succeeds(step);
    }
}

#[test]
fn relay_that_tells_no_time_carries_messages_while_it_has_the_center() {
    let mut edge = Edge::new("11");
    edge.relay_fault = Some(TimeReply::NotOffered);
    edge.succeeds("run 1-1");
    edge.relay_fault = Some(TimeReply::Failed);
    edge.runner.connected();
    assert_eq!(edge.next(), "wait");
}

#[test]
fn relay_that_tells_no_time_is_asked_again_whether_it_still_has_the_center() {
    let mut edge = Edge::new("11");
    edge.relay_fault = Some(TimeReply::NotOffered);
    edge.succeeds("run 1-1");
    edge.relay_fault = Some(TimeReply::Failed);
    edge.pass_minutes(1);
    assert_eq!(edge.next(), "wait");
}

#[test]
fn edge_that_saw_the_name_unpublished_runs_what_was_sent_while_it_slept_though_the_center_forgot_it() {
    let options = MessageOptions { start_at: StartAt::Now, at_most_once: true, ..Default::default() };
    for (center, first) in [
        (StartingPoint { cursor: 0, joined: 2 }, "run 1-1"),
        (StartingPoint { cursor: 0, joined: 0 }, "run 1-1"),
        (StartingPoint { cursor: 1, joined: 0 }, "run 2-2"),
    ] {
        let mut edge = Edge::unconnected(options, 1);
        edge.runner.first_offered(0.into());
        assert_eq!(edge.next(), "wait");
        edge.center = center;
        edge.lose_power("mm");
        assert_eq!(edge.next(), first);
    }
}

#[test]
fn at_most_once_edge_without_its_disk_repeats_nothing_that_it_may_have_begun() {
    let options = MessageOptions { at_most_once: true, ..Default::default() };
    for center in [StartingPoint { cursor: 1, joined: 0 }, StartingPoint { cursor: 0, joined: 2 }] {
        let mut edge = Edge::with(options, 1, "mmm");
        edge.center = center;
        assert!(edge.next().contains("-3 unknownthe edge has lost its cursor"));
        edge.runner.receive(version(2, "mmmm"));
        edge.succeeds("run 4-4");
    }
    let mut new_edge = Edge::with(options, 1, "mmm");
    new_edge.center.joined = 3;
    new_edge.succeeds("run 1-1");
}
