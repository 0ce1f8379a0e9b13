//! What became of each message on each edge.

use deltafan_api::{ErrorCode, ResultsQuery, StatusQuery};
use deltafan_core::results::MessageOutcome::{self, *};
use deltafan_core::results::{Results, Span};
use deltafan_core::{Presence, Profile};
use deltafan_link::{Announcement, GaveResults};

use super::bench::*;
use super::messages::send;
use super::presence::start_wait;
use crate::machine::*;

fn fleet(settings: Settings, edges: u32) -> Bench {
    let mut bench = Bench::with(settings);
    bench.add_relay("eu");
    bench.join(0, "e", edges, "");
    bench
}

fn outcomes(bench: &mut Bench, number: u64) -> Vec<MessageOutcome> {
    let results = reply!(MessageResults, bench.read(Read::results(number, ResultsQuery::default())));
    results.edges.iter().map(|it| it.outcome).collect()
}

fn results(cursor: u64, spans: impl IntoIterator<Item = Span>) -> Results {
    let mut results = Results { cursor, ..Results::default() };
    spans.into_iter().for_each(|span| results.spans.set(span));
    results
}

/// The edge in `slot` acks `version` with these results.
fn account(bench: &mut Bench, slot: u32, version: u64, results: Results) {
    let line = GaveResults { version: v(version), results, left_out: 0, slots: [slot].into() };
    bench.report(0, |report| report.gave_results.push(line));
    bench.ack(0, version, [slot]);
}

#[test]
fn an_edge_that_returns_after_its_timer_can_still_confirm_a_live_message() {
    const HOUR: u64 = 60 * 60;
    let mut bench = fleet(Settings { forget_after: seconds(HOUR), ..Settings::default() }, 2);
    send(&mut bench, seconds(24 * HOUR)).unwrap();
    bench.leave(0, [1]);
    bench.pass(seconds(3 * HOUR));
    // The edge is retired and is not expected for this one, so only the first message can keep its entry.
    send(&mut bench, seconds(24 * HOUR)).unwrap();
    bench.ack(0, 2, [0]);
    bench.pass(seconds(3 * HOUR));

    bench.rejoin(0, [1]);
    bench.ack(0, 2, [1]);
    let counts = bench.status_of(1).counts;
    assert_eq!((counts.expected, counts.acked), (2, 2));
}

#[test]
fn a_message_that_expired_unrun_never_reads_as_acked() {
    let mut bench = fleet(Settings::default(), 3);
    send(&mut bench, seconds(2)).unwrap();
    bench.leave(0, [1, 2]);
    bench.ack(0, 1, [0]);
    assert_eq!(outcomes(&mut bench, 1), [Ran, Pending, Pending]);
    bench.pass(seconds(2));
    bench.rejoin(0, [1]);
    bench.ack(0, 2, [0, 1]);
    for _ in 0..2 {
        assert_eq!(outcomes(&mut bench, 1), [Ran, Expired, Expired]);
        assert_eq!([1, 2].map(|version| bench.status_of(version).counts.acked), [1, 1]);
        bench.pass(seconds(60));
        bench.restart();
    }
}

#[test]
fn the_deletion_of_its_channel_does_not_run_a_message() {
    let mut bench = fleet(Settings::default(), 2);
    send(&mut bench, seconds(60)).unwrap();
    bench.ack(0, 1, [0]);
    let wait = bench.wait(100.0);
    bench.write(Write::delete()).unwrap();
    bench.ack(0, 2, [0, 1]);
    assert_eq!(bench.reached(wait), Some(false));
}

#[test]
fn a_full_channel_drops_its_oldest_messages_which_expire_for_whoever_missed_them() {
    let mut bench = fleet(Settings { max_channel_messages: 2, ..Settings::default() }, 2);
    for number in 1..=5 {
        let sent = reply!(Published, send(&mut bench, seconds(600)));
        assert_eq!(sent.number, Some(number));
        bench.ack(0, sent.version.get(), [0]);
    }
    assert!(bench.info().keys <= 5, "`last`, and two keys for each of two messages");
    let newest = bench.served(0).0;
    bench.ack(0, newest, [1]);
    assert_eq!(
        [1, 3, 5].map(|number| outcomes(&mut bench, number)),
        [[Ran, Expired], [Ran, Expired], [Ran, Ran]]
    );
}

#[test]
fn only_a_live_message_can_be_cancelled_and_what_has_run_stays_run() {
    let mut bench = fleet(Settings::default(), 2);
    for ttl in [1, 60] {
        send(&mut bench, seconds(ttl)).unwrap();
    }
    bench.leave(0, [1]);
    bench.ack(0, 2, [0]);
    bench.pass(seconds(1));
    assert_eq!(
        [1, 3].map(|it| code(bench.write(Write::cancel(it)))),
        [ErrorCode::Conflict, ErrorCode::NotFound]
    );
    bench.write(Write::cancel(2)).unwrap();
    assert_eq!(outcomes(&mut bench, 2), [Ran, Cancelled]);
}

#[test]
fn an_edge_that_came_after_the_send_is_excused_unless_it_tried() {
    let mut bench = fleet(Settings::default(), 0);
    send(&mut bench, seconds(60)).unwrap();
    bench.join(0, "late", 2, "");
    bench.write(Write::cancel(1)).unwrap();
    let passed = Span::new(1..=1, Cancelled);
    account(&mut bench, 0, 2, results(1, [passed.clone()]));
    account(&mut bench, 1, 2, results(1, [passed.with_output(Some("no such unit"))]));
    assert_eq!(bench.counts(), [0, 1, 0, 0, 1, 1]);
}

#[test]
fn messages_that_an_edge_skipped_ahead_of_its_relay_do_not_read_as_run() {
    let mut bench = fleet(Settings::default(), 1);
    for _ in 1..=4 {
        send(&mut bench, seconds(60)).unwrap();
    }
    let skipped = Span::new(1..=3, Expired);
    account(&mut bench, 0, 1, results(3, [skipped.clone()]));
    account(&mut bench, 0, 4, results(4, [skipped]).above(3));
    assert_eq!([1, 3, 4].map(|number| outcomes(&mut bench, number)[0]), [Expired, Expired, Ran]);
}

#[test]
fn what_a_relay_has_said_before_is_unknown_to_a_center_that_has_lost_it() {
    let mut bench = fleet(Settings::default(), 1);
    for _ in 1..=2 {
        send(&mut bench, seconds(60)).unwrap();
    }
    account(&mut bench, 0, 2, results(2, [Span::new(1..=1, Failed)]).above(1));
    assert_eq!([1, 2].map(|number| outcomes(&mut bench, number)[0]), [Unknown, Ran]);
}

#[test]
fn a_missed_message_does_not_keep_the_ack_rate_alert_on() {
    let mut bench = fleet(Settings::default(), 1);
    send(&mut bench, seconds(2)).unwrap();
    bench.nack(0, 1, "no such unit", [0]);
    bench.pass(seconds(2));
    account(&mut bench, 0, 2, results(1, [Span::new(1..=1, Failed)]));
    bench.pass(2 * bench.settings.ack_rate_age);
    assert_eq!((bench.counts()[1], bench.center.gauges().worst_ack_rate_percent), (1, 100.0));
}

#[test]
fn the_end_of_a_cancellation_does_not_bring_its_message_back_for_a_late_ack() {
    let mut bench = fleet(Settings::default(), 1);
    send(&mut bench, seconds(5)).unwrap();
    bench.write(Write::cancel(1)).unwrap();
    bench.pass(seconds(5));
    bench.ack(0, 2, [0]);
    assert_ne!(outcomes(&mut bench, 1), [Ran]);
}

fn send_batch(bench: &mut Bench, count: usize) {
    let bodies = vec!["purge".into(); count];
    bench.write(Write::messages(bodies, None, None, Vec::new())).unwrap();
}

fn wait_for_message(bench: &mut Bench, number: u64) -> RequestId {
    start_wait(bench, StatusQuery { number: Some(number), ..StatusQuery::default() })
}

#[test]
fn a_wait_for_a_batch_is_for_all_of_its_messages_and_one_for_a_message_is_for_that_alone() {
    let mut bench = fleet(Settings::default(), 2);
    send_batch(&mut bench, 5);
    let whole = bench.wait(100.0);
    let single = [1, 2, 3].map(|number| wait_for_message(&mut bench, number));
    account(&mut bench, 0, 1, results(5, []));
    account(
        &mut bench,
        1,
        1,
        results(5, [Span::new(2..=2, Failed).with_output(Some("bad")), Span::new(4..=4, Failed)]),
    );
    bench.pass(seconds(1));
    assert_eq!(bench.reached(whole), Some(false));
    assert_eq!(single.map(|wait| bench.reached(wait)), [true, false, true].map(Some));
    let status = bench.status_of(1);
    assert_eq!((status.counts.failed, status.reasons[0].reason.as_str()), (1, "bad"));
    assert_eq!(bench.info().counts, status.counts);

    send_batch(&mut bench, 2);
    account(&mut bench, 1, 2, results(7, []));
    assert_eq!(bench.counts()[..2], [1, 0]);
}

#[test]
fn a_wait_gives_up_only_when_its_own_message_can_no_longer_run() {
    for runs in [true, false] {
        let mut bench = fleet(Settings::default(), 1);
        send(&mut bench, seconds(60)).unwrap();
        send(&mut bench, seconds(20)).unwrap();
        let wait = bench.wait(100.0);
        bench.nack(0, 2, "the first one fails", [0]);
        bench.pass(seconds(10));
        assert_eq!((bench.reached(wait), outcomes(&mut bench, 2)), (None, vec![Pending]));
        if runs {
            account(&mut bench, 0, 2, results(2, [Span::new(1..=1, Failed)]));
        }
        bench.pass(seconds(11));
        assert_eq!(bench.reached(wait), Some(runs));
    }
}

#[test]
fn a_plain_ack_runs_messages_only_on_a_stock_client() {
    let mut bench = fleet(Settings::default(), 0);
    for (slot, release, only_receives) in
        [(0, "my-app/1.4", false), (1, "rust/0.1.0", false), (2, "nacos", true)]
    {
        let profile = Profile { only_receives, release: release.parse().ok(), ..Profile::default() };
        let announcement = Announcement::new(slot, format!("e{slot}").parse().unwrap(), profile);
        bench.report(0, |report| report.announced.push(announcement));
    }
    send(&mut bench, seconds(3600)).unwrap();
    bench.ack(0, 1, 0..3);
    assert_eq!((outcomes(&mut bench, 1), bench.counts()[0]), (vec![Ran, Pending, Pending], 1));
    bench.pass(bench.settings.ack_rate_age);
    assert_eq!(bench.center.gauges().edges_behind, 2);
}

#[test]
fn a_message_that_failed_on_a_pod_does_not_pass_once_the_pod_is_gone() {
    let mut bench = fleet(Settings::default(), 1);
    bench.relays[0].presence = Presence::Ephemeral;
    bench.join(0, "pod", 1, "");
    for _ in 1..=4 {
        send(&mut bench, seconds(24 * 60 * 60)).unwrap();
    }
    account(&mut bench, 0, 4, results(4, []));
    account(&mut bench, 1, 4, results(4, [Span::new(2..=2, Failed)]));
    bench.leave(0, [1]);
    bench.pass(seconds(2 * 60 * 60));
    assert_eq!(outcomes(&mut bench, 2), [Ran], "the pod's entry is gone");
    let counts = reply!(MessageResults, bench.read(Read::results(2, ResultsQuery::default()))).counts;
    assert_eq!((counts.ran, counts.failed), (1, 1));
    let waits = [1, 2, 3].map(|number| wait_for_message(&mut bench, number));
    assert_eq!(waits.map(|wait| bench.reached(wait)), [true, false, true].map(Some));
}

#[test]
fn results_that_leave_out_what_the_center_never_took_are_asked_for_again() {
    let mut bench = fleet(Settings::default(), 1);
    for _ in 0..2 {
        send(&mut bench, seconds(600)).unwrap();
    }
    let whole = results(2, []);
    let line = GaveResults { version: v(2), results: whole.above(1), left_out: 1, slots: [0].into() };
    bench.report(0, |report| report.gave_results.push(line));
    assert_eq!(outcomes(&mut bench, 1), [Pending]);
    assert!(bench.relays[0].heard.iter().any(|it| matches!(it, deltafan_link::Down::Probe { .. })));

    account(&mut bench, 0, 2, whole);
    assert_eq!(outcomes(&mut bench, 1), [Ran]);
}

#[test]
fn results_of_a_message_that_is_older_than_history_say_when_they_lack_edges_that_are_gone() {
    let mut bench = fleet(Settings { history_versions: 2, ..Settings::default() }, 2);
    for _ in 0..6 {
        send(&mut bench, seconds(600)).unwrap();
    }
    bench.ack(0, 6, [0, 1]);
    bench.leave(0, [1]);
    bench.pass(seconds(5));
    bench.restart();
    let figures = |bench: &mut Bench, number| {
        let results = reply!(MessageResults, bench.read(Read::results(number, ResultsQuery::default())));
        (results.counts.ran, results.left, results.partial)
    };
    assert_eq!(figures(&mut bench, 2), (2, 0, false));

    super::presence::forget(&mut bench, &[1]);
    assert_eq!(figures(&mut bench, 2), (1, 0, true));
    assert_eq!(figures(&mut bench, 6), (1, 1, false));
}

#[test]
fn ack_beside_results_of_an_unknown_version_does_not_show_that_a_message_ran() {
    let mut bench = fleet(Settings::default(), 1);
    send(&mut bench, seconds(600)).unwrap();
    let results = results(1, [Span::new(1..=1, Failed)]);
    bench.report(0, |report| {
        report.gave_results.push(GaveResults { version: v(9), results, left_out: 0, slots: [0].into() });
        report.acked.push(deltafan_link::Acked { version: v(1), result: None, slots: [0].into() });
    });
    assert_eq!(outcomes(&mut bench, 1), [Pending]);
}
