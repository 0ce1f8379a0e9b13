//! A restarted center publishes at once, but counts edges only after it has read its ledger.

use deltafan_api::{ErrorCode, HistoryQuery};
use deltafan_link::Down;

use super::bench::*;
use super::rollouts::{plan, with_plan};
use crate::machine::*;
use crate::store::{Scan, Table};

#[test]
fn before_the_ledger_is_read_publishes_reach_the_relays_and_nothing_is_counted() {
    let mut bench = Bench::with_fleet(3);
    bench.pass(seconds(2));
    let ledger = bench.restart_without_ledger();
    bench.connect(RELAY);
    assert_eq!(bench.put("a", "2"), 2);
    assert_eq!(bench.served(RELAY).version, 2);
    let planned = bench.start_write(Write::publish(with_plan("3", plan("50%,100%"))));
    assert!(bench.responses.is_empty());

    let early = bench.wait(0.0);
    bench.pass(seconds(3));
    let late = bench.start(Request::status(channel(), Default::default()));
    bench.pass(seconds(2));
    assert_eq!([planned, early].map(|id| code(bench.response(id))), [ErrorCode::Unavailable; 2]);
    assert!(bench.responses.is_empty() && !bench.relays[RELAY].heard.contains(&Down::Announce));

    bench.load_ledger(ledger);
    assert_eq!(reply!(Status, bench.response(late)).counts.pending, 3);
    assert!(bench.relays[RELAY].heard.contains(&Down::Announce));
}

#[test]
fn a_version_that_is_superseded_before_the_ledger_is_read_keeps_its_failures() {
    for is_rollback in [false, true] {
        let write = if is_rollback {
            Write::roll_back(Default::default())
        } else {
            Write::publish(changes(&[("a", "3")]))
        };
        let mut bench = Bench::with_fleet(3);
        bench.put("a", "2");
        bench.nack(RELAY, 2, "syntax", [0, 1]);
        bench.pass(seconds(2));
        let ledger = bench.restart_without_ledger();
        bench.write(write).unwrap();
        bench.load_ledger(ledger);
        bench.connect(RELAY);
        bench.ack(RELAY, 3, 0..3);
        bench.restart();

        let failed = reply!(History, bench.read(Read::history(HistoryQuery::default()))).versions.remove(1);
        assert_eq!(failed.counts.failed, 2);
        assert_eq!(failed.counts.total, 3);
        assert_eq!(failed.rolled_back, is_rollback);
        assert_eq!(failed.reasons[0].reason, "syntax");
    }
}

#[test]
fn a_version_that_is_published_and_rolled_back_before_the_ledger_is_read_shows_whom_it_was_for() {
    let mut bench = Bench::with_fleet(3);
    bench.pass(seconds(2));
    let ledger = bench.restart_without_ledger();
    bench.put("a", "2");
    bench.write(Write::roll_back(Default::default())).unwrap();
    bench.load_ledger(ledger);
    let status = bench.status_of(2);
    assert!(status.rolled_back);
    assert_eq!(status.counts.pending, 3);
}

#[test]
fn a_version_rewrites_only_the_answers_and_a_restart_reads_them_back() {
    let mut bench = Bench::with_fleet(2500);
    bench.pass(seconds(2));
    let stored_before = bench.rows.scan_all(Scan::table(Table::Ledger));
    bench.put("a", "2");
    for third in 0..2 {
        bench.pass(std::time::Duration::from_millis(7));
        bench.ack(RELAY, 2, (third..2500).step_by(3));
    }
    bench.pass(seconds(2));
    let stored = bench.rows.scan_all(Scan::table(Table::Ledger));
    assert!(stored.len() == 9 && stored_before.iter().all(|row| stored.contains(row)));

    let answers = |bench: &mut Bench| {
        let query = deltafan_api::EdgesQuery { limit: Some(2500), ..Default::default() };
        let rows = reply!(EdgeList, bench.read(Read::edges(query))).edges;
        rows.into_iter().map(|row| (row.edge, row.state, row.acked_at)).collect::<Vec<_>>()
    };
    let before = answers(&mut bench);
    bench.restart();
    assert_eq!(answers(&mut bench), before);
    assert_eq!(bench.counts().acked, 1667);
}

#[test]
fn a_crash_between_two_batches_of_the_ledger_counts_no_edge_twice() {
    let mut bench = Bench::with(Settings { slice_edges: 4, ..Settings::default() }).and_fleet(1030);
    bench.leave(RELAY, [0, 1029]);
    bench.pass(seconds(2));
    bench.holds_commits = true;
    // The edge moves from the second page to the place that has just come free on the first.
    for edge in ["e1029", "e0"] {
        let request = deltafan_api::ForgetRequest {
            edges: vec![edge.parse().unwrap()],
            relay: None,
            ..Default::default()
        };
        bench.center.handle_request(
            RequestId(u64::MAX - edge.len() as u64),
            Request::forget(request),
            bench.now,
        );
    }
    bench.holds_jobs = false;
    bench.store_is_down = true;
    bench.run();
    bench.finish_commit();
    bench.rejoin(RELAY, [1029]);
    bench.store_is_down = false;
    bench.pass(seconds(2));
    bench.finish_commit();

    bench.holds_commits = false;
    bench.restart();
    assert_eq!(bench.info().counts.total, 1029);
    bench.connect(RELAY);
    assert_eq!(bench.info().counts.total, 1029);
    assert_eq!(bench.center.gauges().edges_online, 1029);
}
