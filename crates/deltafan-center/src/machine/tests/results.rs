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
    bench.join(RELAY, "e", edges, "");
    bench
}

fn outcomes(bench: &mut Bench, number: u64) -> Vec<MessageOutcome> {
    let results = reply!(MessageResults, bench.read(Read::results(number, ResultsQuery::default())));
    results.edges.iter().map(|it| it.outcome).collect()
}

/// Every message up to `cursor` ran, except where `spans` say otherwise.
fn results(cursor: u64, spans: impl IntoIterator<Item = Span>) -> Results {
    let mut results = Results { cursor, ..Results::default() };
    for span in spans {
        results.spans.set(span);
    }
    results
}

/// The edge in `slot` acks `version` with these results.
fn ack_with_results(bench: &mut Bench, slot: u32, version: u64, results: Results) {
    let line = GaveResults { version: v(version), results, left_out: 0, slots: [slot].into() };
    bench.report(RELAY, |report| report.gave_results.push(line));
    bench.ack(RELAY, version, [slot]);
}

#[test]
fn an_edge_that_returns_after_its_timer_can_still_confirm_a_live_message() {
    let mut bench = fleet(Settings { forget_after: seconds(HOUR), ..Settings::default() }, 2);
    send(&mut bench, seconds(24 * HOUR)).unwrap();
    bench.leave(RELAY, [1]);
    bench.pass(seconds(3 * HOUR));
    // The edge has been away for longer than `forget_after`, so message 2 does not expect it. Only message 1 can keep
    // its entry.
    send(&mut bench, seconds(24 * HOUR)).unwrap();
    bench.ack(RELAY, 2, [0]);
    bench.pass(seconds(3 * HOUR));

    bench.rejoin(RELAY, [1]);
    bench.ack(RELAY, 2, [1]);
    let counts = bench.status_of(1).counts;
    assert_eq!(counts.expected, 2);
    assert_eq!(counts.acked, 2);
}

#[test]
fn a_message_that_expired_unrun_never_reads_as_acked() {
    let mut bench = fleet(Settings::default(), 3);
    send(&mut bench, seconds(2)).unwrap();
    bench.leave(RELAY, [1, 2]);
    bench.ack(RELAY, 1, [0]);
    assert_eq!(outcomes(&mut bench, 1), [Ran, Pending, Pending]);
    // The center deletes the expired message, which makes version 2.
    bench.pass(seconds(2));
    bench.rejoin(RELAY, [1]);
    bench.ack(RELAY, 2, [0, 1]);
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
    bench.ack(RELAY, 1, [0]);
    let wait = bench.wait(100.0);
    bench.write(Write::delete()).unwrap();
    bench.ack(RELAY, 2, [0, 1]);
    assert_eq!(bench.reached(wait), Some(false));
}

#[test]
fn a_full_channel_drops_its_oldest_messages_which_expire_for_whoever_missed_them() {
    let mut bench = fleet(Settings { max_channel_messages: 2, ..Settings::default() }, 2);
    for number in 1..=5 {
        let sent = reply!(Published, send(&mut bench, seconds(600)));
        assert_eq!(sent.number, Some(number));
        bench.ack(RELAY, sent.version.get(), [0]);
    }
    assert!(bench.info().keys <= 5, "the key `last`, and a body and an expiry for each of two messages");
    let newest = bench.served(RELAY).version;
    bench.ack(RELAY, newest, [1]);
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
    bench.leave(RELAY, [1]);
    bench.ack(RELAY, 2, [0]);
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
    bench.join(RELAY, "late", 2, "");
    bench.write(Write::cancel(1)).unwrap();
    let passed = Span::new(1..=1, Cancelled);
    ack_with_results(&mut bench, 0, 2, results(1, [passed.clone()]));
    ack_with_results(&mut bench, 1, 2, results(1, [passed.with_output(Some("no such unit"))]));
    assert_eq!(bench.counts(), EdgeCounts { failed: 1, held: 1, expected: 1, ..NO_EDGES });
}

#[test]
fn messages_that_an_edge_skipped_ahead_of_its_relay_do_not_read_as_run() {
    let mut bench = fleet(Settings::default(), 1);
    for _ in 1..=4 {
        send(&mut bench, seconds(60)).unwrap();
    }
    let skipped = Span::new(1..=3, Expired);
    ack_with_results(&mut bench, 0, 1, results(3, [skipped.clone()]));
    ack_with_results(&mut bench, 0, 4, results(4, [skipped]).above(3));
    assert_eq!([1, 3, 4].map(|number| outcomes(&mut bench, number)[0]), [Expired, Expired, Ran]);
}

#[test]
fn results_that_a_relay_does_not_repeat_read_as_unknown_if_the_center_has_lost_them() {
    let mut bench = fleet(Settings::default(), 1);
    for _ in 1..=2 {
        send(&mut bench, seconds(60)).unwrap();
    }
    ack_with_results(&mut bench, 0, 2, results(2, [Span::new(1..=1, Failed)]).above(1));
    assert_eq!([1, 2].map(|number| outcomes(&mut bench, number)[0]), [Unknown, Ran]);
}

#[test]
fn a_missed_message_does_not_keep_the_ack_rate_alert_on() {
    let mut bench = fleet(Settings::default(), 1);
    send(&mut bench, seconds(2)).unwrap();
    bench.nack(RELAY, 1, "no such unit", [0]);
    bench.pass(seconds(2));
    ack_with_results(&mut bench, 0, 2, results(1, [Span::new(1..=1, Failed)]));
    bench.pass(2 * bench.settings.ack_rate_age);
    assert_eq!(bench.counts().failed, 1);
    assert_eq!(bench.center.gauges().worst_ack_rate_percent, 100.0);
}

#[test]
fn a_late_ack_does_not_count_a_cancelled_message_as_run_once_it_has_also_expired() {
    let mut bench = fleet(Settings::default(), 1);
    send(&mut bench, seconds(5)).unwrap();
    bench.write(Write::cancel(1)).unwrap();
    bench.pass(seconds(5));
    bench.ack(RELAY, 2, [0]);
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
    ack_with_results(&mut bench, 0, 1, results(5, []));
    ack_with_results(
        &mut bench,
        1,
        1,
        results(5, [Span::new(2..=2, Failed).with_output(Some("bad")), Span::new(4..=4, Failed)]),
    );
    bench.pass(seconds(1));
    assert_eq!(bench.reached(whole), Some(false));
    assert_eq!(single.map(|wait| bench.reached(wait)), [true, false, true].map(Some));
    let status = bench.status_of(1);
    assert_eq!(status.counts.failed, 1);
    assert_eq!(status.reasons[0].reason.as_str(), "bad");
    assert_eq!(bench.info().counts, status.counts);

    send_batch(&mut bench, 2);
    ack_with_results(&mut bench, 1, 2, results(7, []));
    let counts = bench.counts();
    assert_eq!(counts.acked, 1);
    assert_eq!(counts.failed, 0);
}

#[test]
fn a_wait_gives_up_only_when_its_own_message_can_no_longer_run() {
    for runs in [true, false] {
        let mut bench = fleet(Settings::default(), 1);
        send(&mut bench, seconds(60)).unwrap();
        send(&mut bench, seconds(20)).unwrap();
        let wait = bench.wait(100.0);
        bench.nack(RELAY, 2, "the first one fails", [0]);
        bench.pass(seconds(10));
        assert_eq!(bench.reached(wait), None);
        assert_eq!(outcomes(&mut bench, 2), vec![Pending]);
        if runs {
            ack_with_results(&mut bench, 0, 2, results(2, [Span::new(1..=1, Failed)]));
        }
        bench.pass(seconds(11));
        assert_eq!(bench.reached(wait), Some(runs));
    }
}

#[test]
fn an_ack_without_results_counts_as_run_only_for_a_client_that_others_wrote() {
    let mut bench = fleet(Settings::default(), 0);
    // The first is such a client. The second is deltafan's own, which sends results whenever it runs messages.
    // The third is a gateway's client, which only receives.
    for (slot, release, only_receives) in
        [(0, "my-app/1.4", false), (1, "rust/0.1.0", false), (2, "nacos", true)]
    {
        let profile = Profile { only_receives, release: release.parse().ok(), ..Profile::default() };
        let announcement = Announcement::new(slot, format!("e{slot}").parse().unwrap(), profile);
        bench.report(RELAY, |report| report.announced.push(announcement));
    }
    send(&mut bench, seconds(HOUR)).unwrap();
    bench.ack(RELAY, 1, 0..3);
    assert_eq!(outcomes(&mut bench, 1), vec![Ran, Pending, Pending]);
    assert_eq!(bench.counts().acked, 1);
    bench.pass(bench.settings.ack_rate_age);
    assert_eq!(bench.center.gauges().edges_behind, 2);
}

#[test]
fn a_message_that_failed_on_a_pod_still_counts_as_failed_once_the_pod_is_gone() {
    let mut bench = fleet(Settings::default(), 1);
    bench.relays[RELAY].presence = Presence::Ephemeral;
    bench.join(RELAY, "pod", 1, "");
    for _ in 1..=4 {
        send(&mut bench, seconds(DAY)).unwrap();
    }
    ack_with_results(&mut bench, 0, 4, results(4, []));
    ack_with_results(&mut bench, 1, 4, results(4, [Span::new(2..=2, Failed)]));
    bench.leave(RELAY, [1]);
    bench.pass(seconds(2 * HOUR));
    assert_eq!(outcomes(&mut bench, 2), [Ran], "the pod's entry is gone");
    let counts = reply!(MessageResults, bench.read(Read::results(2, ResultsQuery::default()))).counts;
    assert_eq!(counts.ran, 1);
    assert_eq!(counts.failed, 1);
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
    bench.report(RELAY, |report| report.gave_results.push(line));
    assert_eq!(outcomes(&mut bench, 1), [Pending]);
    assert!(bench.relays[RELAY].heard.iter().any(|it| matches!(it, deltafan_link::Down::Probe { .. })));

    ack_with_results(&mut bench, 0, 2, whole);
    assert_eq!(outcomes(&mut bench, 1), [Ran]);
}

#[test]
fn results_of_a_message_that_is_older_than_history_say_when_they_lack_edges_that_are_gone() {
    let mut bench = fleet(Settings { history_versions: 2, ..Settings::default() }, 2);
    for _ in 0..6 {
        send(&mut bench, seconds(600)).unwrap();
    }
    bench.ack(RELAY, 6, [0, 1]);
    bench.leave(RELAY, [1]);
    bench.pass(seconds(5));
    bench.restart();
    let results_of = |bench: &mut Bench, number| {
        reply!(MessageResults, bench.read(Read::results(number, ResultsQuery::default())))
    };
    let before_the_forget = results_of(&mut bench, 2);
    assert_eq!(before_the_forget.counts.ran, 2);
    assert_eq!(before_the_forget.left, 0);
    assert!(!before_the_forget.partial);

    super::presence::forget(&mut bench, &[1]);
    let old = results_of(&mut bench, 2);
    assert_eq!(old.counts.ran, 1);
    assert_eq!(old.left, 0);
    assert!(old.partial);
    let newest = results_of(&mut bench, 6);
    assert_eq!(newest.counts.ran, 1);
    assert_eq!(newest.left, 1);
    assert!(!newest.partial);
}

#[test]
fn ack_beside_results_of_an_unknown_version_does_not_show_that_a_message_ran() {
    let mut bench = fleet(Settings::default(), 1);
    send(&mut bench, seconds(600)).unwrap();
    let results = results(1, [Span::new(1..=1, Failed)]);
    bench.report(RELAY, |report| {
        report.gave_results.push(GaveResults { version: v(9), results, left_out: 0, slots: [0].into() });
        report.acked.push(deltafan_link::Acked { version: v(1), result: None, slots: [0].into() });
    });
    assert_eq!(outcomes(&mut bench, 1), [Pending]);
}
