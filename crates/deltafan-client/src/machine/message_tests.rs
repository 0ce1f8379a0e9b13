use std::time::Instant;

use deltafan_core::cursor::{Due, LAST_KEY, cancelled_key, message_key};
use deltafan_core::replica::Received;
use deltafan_core::results::StartingPoint;
use deltafan_core::{Change, Content, Signature};
use fastrand::Rng;

use super::*;

/// An edge with a disk, which tells in short words what it was asked to do.
struct Edge {
    runner: MessageRunner,
    options: MessageOptions,
    batch: usize,
    durable: Option<Progress>,
    recent: Option<Progress>,
    syncs: usize,
    center: StartingPoint,
    now: Instant,
}

/// A version whose messages are `m` where live, `c` where cancelled, and `-` where expired.
fn version(version: u32, messages: &str) -> Received {
    let change = |(number, letter)| match letter {
        'm' => Some(Change::put(message_key(number), "body")),
        'c' => Some(Change::put(cancelled_key(number), "")),
        _ => None,
    };
    let last = Change::put(LAST_KEY.parse().unwrap(), messages.len().to_string());
    let content = Content::from_changes((1..).zip(messages.chars()).filter_map(change).chain([last]));
    Received { version: version.into(), content, sig: Signature::from_bytes([0; 64]), deleted: false }
}

impl Edge {
    fn with(options: MessageOptions, batch: usize, messages: &str) -> Self {
        let runner = MessageRunner::resume(
            "c".parse().unwrap(),
            options,
            None,
            &Checkpoint::default(),
            Rng::with_seed(1),
        );
        let (durable, recent, syncs, center) = Default::default();
        let mut edge = Self { runner, options, batch, durable, recent, syncs, center, now: Instant::now() };
        edge.runner.receive(version(1, messages));
        edge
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
        self.runner.receive(version(1, messages));
    }

    fn next(&mut self) -> String {
        loop {
            match self.runner.next(Batching { most: self.batch, may_share: |_| true }, self.now) {
                Next::Chore(Chore::Save { progress, durably }) => {
                    *if durably { &mut self.durable } else { &mut self.recent } = Some(progress);
                    self.syncs += usize::from(durably);
                    self.runner.saved();
                }
                Next::Chore(Chore::Report(..)) => {}
                Next::Chore(Chore::Nack(version, reason)) => return format!("nack {version} {reason}"),
                Next::Chore(Chore::Ack(update, _, results)) => {
                    self.runner.acked();
                    let spans = results.spans.iter().map(|it| {
                        format!(
                            ", {}-{} {}{}",
                            it.first,
                            it.last,
                            it.outcome,
                            it.output.as_deref().unwrap_or("")
                        )
                    });
                    return format!("ack {}{}", update.version, spans.collect::<String>());
                }
                Next::Locate => self.runner.start_from(Some(self.center)),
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
    assert_eq!(edge.next(), "run 1-1");
    edge.lose_power("mmm");
    edge.fails("run 2-2");
    edge.succeeds("run 3-3");
    assert_eq!(edge.next(), "ack 1, 1-1 unknown, 2-2 failed!");
}

#[test]
fn backlog_shares_its_syncs_and_a_reboot_within_it_still_runs_only_twice() {
    let messages = "m".repeat(200);
    let (mut edge, mut runs) = (Edge::new(&messages), vec![0; 201]);
    while let Some(number) =
        edge.next().strip_prefix("run ").map(|it| it.split('-').next().unwrap().parse::<usize>())
    {
        let number = number.unwrap();
        runs[number] += 1;
        if number == 195 {
            edge.lose_power(&messages)
        } else {
            edge.runner.done(None).unwrap()
        }
        assert!(number > 190 || edge.syncs < 10);
    }
    assert_eq!((runs[195], runs[1..].iter().min(), runs.iter().max()), (2, Some(&1), Some(&2)));
    assert_eq!(edge.runner.results().1.spans.iter().map(|it| it.first).collect::<Vec<_>>(), [195]);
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
