//! How relays' reports become counts, and how those are saved, waited for and forgotten.

use deltafan_api::{
    EdgeSearchQuery, EdgeState, EdgesQuery, ErrorCode, ForgetRequest, PrefixQuery, RollbackRequest,
};
use deltafan_core::Profile;
use deltafan_link::{Acked, Announcement, Down, Withdrawn};

use super::bench::*;
use crate::machine::*;
use crate::store::Table;

fn edge(bench: &mut Bench, id: &str) -> deltafan_api::EdgeDetail {
    reply!(EdgeDetail, bench.ask(Request::edge(Scope::All, id.parse().unwrap())))
}

#[test]
fn a_steady_edge_is_expected_whether_it_left_before_the_publish_or_after() {
    let mut bench = Bench::with_fleet(5);
    bench.leave(RELAY, [0]);
    bench.put("a", "2");
    bench.leave(RELAY, [1]);
    bench.ack(RELAY, 2, [2]);
    bench.nack(RELAY, 2, "syntax", [3]);
    assert_eq!(
        bench.counts(),
        EdgeCounts { acked: 1, failed: 1, pending: 1, offline: 2, expected: 5, ..NO_EDGES }
    );
    let status = bench.status_of(2);
    assert_eq!(status.counts.ack_rate, Some(20.0));
    assert_eq!(status.regions[0].counts, status.counts);
    assert_eq!(bench.status_of(1).counts.acked, 5);
}

#[test]
fn a_nack_outweighs_an_ack_in_either_order_until_it_is_withdrawn() {
    let mut bench = Bench::with_fleet(2);
    bench.put("a", "2");
    bench.ack(RELAY, 2, [0]);
    bench.nack(RELAY, 2, "crashed", [0, 1]);
    bench.ack(RELAY, 2, [0, 1]);
    assert_eq!(bench.counts().failed, 2);
    assert_eq!(bench.status_of(1).counts.acked, 2);

    bench.report(RELAY, |report| report.withdrawn.push(Withdrawn { keep: v(1), slots: [1].into() }));
    bench.ack(RELAY, 2, [1]);
    let reasons = bench.status_of(2).reasons;
    assert_eq!(reasons[0].count, 1);
    assert_eq!(reasons[0].examples[0].as_str(), "e0");
    assert_eq!(bench.counts().acked, 1);
}

#[test]
fn answers_to_unknown_versions_and_from_unknown_slots_are_dropped() {
    let mut bench = Bench::with_fleet(1);
    bench.ack(RELAY, 2, [0]);
    bench.nack(RELAY, 3, "early", [0]);
    bench.put("a", "2");
    bench.ack(RELAY, 2, [1, u32::MAX]);
    let far = Announcement {
        has_subscribed: false,
        ..Announcement::new(u32::MAX, "far".parse().unwrap(), Profile::default())
    };
    bench.report(RELAY, |report| report.announced.push(far));
    assert_eq!(bench.counts(), EdgeCounts { pending: 1, expected: 1, ..NO_EDGES });
}

#[test]
fn a_profile_outlasts_an_answer_over_http_and_a_restart() {
    let mut bench = Bench::with_fleet(1);
    let other = bench.add_relay("us");
    let profile = Profile {
        labels: "site=a".parse().unwrap(),
        presence: deltafan_core::Presence::Intermittent,
        release: "my-app/1.4".parse().ok(),
        ..Profile::default()
    };
    let subscribed = Announcement::new(0, "e0".parse().unwrap(), profile.clone());
    let only_answered = Announcement {
        profile: Profile { presence: profile.presence, ..Profile::default() },
        has_subscribed: false,
        online: false,
        ..subscribed.clone()
    };
    let assert_is_shown = |bench: &mut Bench| {
        let shown = edge(bench, "e0");
        assert_eq!(shown.labels, profile.labels);
        assert_eq!(shown.presence, profile.presence);
        assert_eq!(shown.release, profile.release);
    };

    bench.report(RELAY, |report| report.announced.push(subscribed));
    bench.report(other, |report| {
        report.announced.push(only_answered);
        report.left.insert(0);
    });
    assert_is_shown(&mut bench);
    bench.restart();
    assert_is_shown(&mut bench);
}

#[test]
fn an_ack_over_http_counts_on_any_relay_and_brings_nobody_online() {
    let mut bench = Bench::with_fleet(1);
    let other = bench.add_relay("us");
    bench.put("a", "2");
    bench.report(other, |report| {
        report.announced.push(Announcement {
            has_subscribed: false,
            online: false,
            ..Announcement::new(0, "e0".parse().unwrap(), Profile::default())
        });
        report.acked.push(Acked { version: v(2), result: Some("purged".into()), slots: [0].into() });
        report.left.insert(0);
    });
    bench.ack(RELAY, 2, [0]);
    let detail = edge(&mut bench, "e0");
    assert!(detail.online);
    assert_eq!(detail.relay.as_str(), "relay-0");
    assert_eq!(detail.channels[0].state, EdgeState::Acked);
    assert_eq!(detail.channels[0].result.as_deref(), Some("purged"));
}

#[test]
fn an_edge_that_moves_is_counted_once_and_the_old_connections_end_changes_nothing() {
    let mut bench = Bench::with_fleet(1);
    let other = bench.add_relay("us");
    bench.join(other, "e", 1, "");
    bench.pass(seconds(60));
    bench.leave(RELAY, [0]);
    bench.pass(seconds(600));
    let detail = edge(&mut bench, "e0");
    let gauges = bench.center.gauges();
    assert!(detail.online);
    assert_eq!(detail.region.as_str(), "us");
    assert!(!detail.duplicate);
    assert_eq!(bench.counts(), EdgeCounts { acked: 1, expected: 1, ..NO_EDGES });
    assert_eq!(gauges.edges_online, 1);
    assert_eq!(bench.center.relays(bench.now).iter().map(|relay| relay.edges).collect::<Vec<_>>(), [0, 1]);
}

#[test]
fn lasting_overlaps_and_repeated_takeovers_show_a_duplicate_id() {
    let mut bench = Bench::with_fleet(3);
    let other = bench.add_relay("us");
    bench.join(other, "e", 1, "");
    bench.report(RELAY, |report| report.superseded = [2].into());
    for _ in 0..3 {
        bench.pass(seconds(40));
        bench.report(RELAY, |report| report.superseded = [1].into());
    }
    let query = EdgeSearchQuery { duplicate: true, ..EdgeSearchQuery::default() };
    let found = reply!(EdgeSearch, bench.ask(Request::search_edges(Scope::All, query)));
    assert_eq!(found.edges.iter().map(|it| it.edge.as_str()).collect::<Vec<_>>(), ["e0", "e1"]);
    bench.leave(other, [0]);
    bench.pass(seconds(600));
    assert_eq!(bench.center.gauges().duplicate_edges, 0);
}

#[test]
fn edges_behind_a_lost_relay_are_pending_until_it_returns_without_them() {
    let mut bench = Bench::with_fleet(2);
    bench.disconnect(RELAY);
    bench.put("a", "2");
    bench.pass(seconds(HOUR));
    assert_eq!(bench.counts(), EdgeCounts { pending: 2, expected: 2, ..NO_EDGES });
    let why = reply!(Why, bench.read(Read::why(Default::default())));
    assert_eq!(why.by_reason[0].name.as_str(), "the center has lost its relay");
    assert_eq!(why.by_relay[0].count, 2);

    bench.relays[RELAY].online.remove(&1);
    bench.connect(RELAY);
    assert_eq!(bench.counts(), EdgeCounts { pending: 1, offline: 1, expected: 2, ..NO_EDGES });
}

#[test]
fn a_report_is_settled_only_once_a_restart_would_remember_it() {
    let mut bench = Bench::with_fleet(3000);
    bench.put("a", "2");
    bench.ack(RELAY, 2, (0..2000).step_by(2));
    bench.nack(RELAY, 2, "syntax", [2999]);
    let settled = Down::Settled { shard: 0, sequence: bench.relays[RELAY].sequence };
    bench.store_is_down = true;
    bench.pass(seconds(5));
    assert!(!bench.relays[RELAY].heard.contains(&settled) && !bench.center.is_saved());

    bench.store_is_down = false;
    bench.pass(seconds(2));
    assert!(bench.relays[RELAY].heard.contains(&settled) && bench.center.is_saved());
    let before = bench.status_of(2);
    bench.restart();
    assert_eq!(bench.status_of(2), before.clone());
    assert_eq!(before.counts.acked, 1000);
    assert_eq!(bench.stored_rows(Table::Ledger), 6);
}

#[test]
fn a_wait_ends_when_it_is_reached_or_out_of_reach_or_out_of_time() {
    let mut bench = Bench::with_fleet(4);
    bench.put("a", "2");
    let [half, most, all] = [50.0, 75.0, 100.0].map(|percent| bench.wait(percent));
    bench.ack(RELAY, 2, [0]);
    assert!(bench.responses.is_empty());
    bench.ack(RELAY, 2, [1]);
    bench.nack(RELAY, 2, "syntax", [2]);
    assert_eq!([half, most, all].map(|wait| bench.reached(wait)), [Some(true), None, Some(false)]);
    bench.pass(seconds(600));
    assert_eq!(bench.reached(most), Some(false));
}

#[test]
fn an_empty_fleet_never_reaches_a_wait_and_a_cancelled_wait_gets_no_reply() {
    let mut bench = Bench::with_fleet(0);
    let [kept, cancelled] = [0.0; 2].map(|percent| bench.wait(percent));
    bench.center.cancel(cancelled);
    bench.pass(seconds(600));
    assert_eq!([kept, cancelled].map(|wait| bench.reached(wait)), [Some(false), None]);
}

#[test]
fn a_rolled_back_version_keeps_its_counts_and_ends_its_waits() {
    let mut bench = Bench::with_fleet(3);
    bench.put("a", "2");
    bench.nack(RELAY, 2, "syntax", [0]);
    let wait = bench.wait(50.0);
    bench.write(Write::roll_back(RollbackRequest::default())).unwrap();
    assert_eq!(bench.reached(wait), Some(false));
    bench.ack(RELAY, 3, 0..3);
    bench.restart();
    let status = bench.status_of(2);
    assert_eq!(status.counts.acked, 0);
    assert_eq!(status.counts.failed, 1);
    assert_eq!(status.reached, Some(false));
    assert_eq!(status.reasons[0].reason, "syntax");
}

#[test]
fn a_silent_edge_is_probed_with_backoff_and_then_fails_while_one_that_rejected_is_left_alone() {
    let mut bench = Bench::with_fleet(3);
    bench.pass(seconds(7));
    bench.put("a", "2");
    bench.ack(RELAY, 2, [0]);
    bench.nack(RELAY, 2, "syntax", [1]);
    for (wait, probes) in [30, 60, 120, 240, 480].into_iter().zip(1..) {
        bench.pass(seconds(wait - 1));
        assert_eq!(bench.relays[RELAY].probed().len(), probes - 1);
        bench.pass(seconds(1));
        assert_eq!(bench.relays[RELAY].probed(), vec![vec![2]; probes]);
    }
    bench.pass(seconds(960));
    assert_eq!(bench.counts().failed, 2);
    assert_eq!(bench.status_of(2).reasons.len(), 2);

    bench.put("a", "3");
    assert_eq!(bench.counts().pending, 3);
}

#[test]
fn an_edge_is_not_blamed_while_the_version_is_still_on_its_way() {
    let mut bench = Bench::with_fleet(1);
    bench.relays[RELAY].confirms = false;
    bench.put("a", "2");
    bench.pass(seconds(HOUR));
    assert!(bench.relays[RELAY].probed().is_empty());

    bench.relays[RELAY].confirms = true;
    bench.connect(RELAY);
    for _ in 0..100 {
        bench.pass(seconds(31));
        bench.report(RELAY, |report| report.receiving = [0].into());
    }
    assert!(bench.relays[RELAY].probed().len() > 5 && bench.counts().pending == 1);
}

#[test]
fn the_ack_rate_gauge_judges_an_old_version_also_when_the_channel_changes_every_second() {
    let mut bench = Bench::with_fleet(4);
    for n in 2..400 {
        bench.put("a", &n.to_string());
        bench.ack(RELAY, n - 1, 0..3);
        bench.pass(seconds(1));
        if n < 300 {
            assert_eq!(bench.center.gauges().worst_ack_rate_percent, 100.0);
        }
    }
    let gauges = bench.center.gauges();
    assert_eq!(gauges.worst_ack_rate_percent, 75.0);
    assert_eq!(gauges.channels_below_ack_rate, 1);
    bench.restart();
    assert_eq!(bench.center.gauges().worst_ack_rate_percent, 75.0);
}

#[test]
fn the_convergence_curve_follows_the_answers() {
    let mut bench = Bench::with_fleet(3);
    bench.put("a", "2");
    for slot in 0..3 {
        bench.pass(seconds(1));
        bench.ack(RELAY, 2, [slot]);
    }
    let curve = reply!(Convergence, bench.read(Read::convergence(None)));
    let points: Vec<_> = curve.points.iter().map(|point| (point.elapsed_ms, point.acked)).collect();
    assert_eq!(points, [(1000.0, 1), (2000.0, 2), (3000.0, 3)]);
}

#[test]
fn edges_are_listed_by_id_in_pages_and_by_state() {
    let mut bench = Bench::with_fleet(12);
    bench.put("a", "2");
    bench.ack(RELAY, 2, [3, 11, 5, 1, 10]);
    let mut query = EdgesQuery { state: Some(EdgeState::Acked), limit: Some(2), ..EdgesQuery::default() };
    let mut listed = Vec::new();
    for _ in 0..3 {
        let page = reply!(EdgeList, bench.read(Read::edges(query.clone())));
        listed.extend(page.edges.iter().map(|row| row.edge.to_string()));
        query.after = page.next;
    }
    assert_eq!(listed.join(" "), "e1 e10 e11 e3 e5".to_owned());
    assert_eq!(query.after, None);
}

#[test]
fn questions_across_channels_stay_within_the_callers_scope() {
    let mut bench = Bench::with_fleet(2);
    for name in ["wa", "wab", "x"] {
        bench
            .ask(Request::write(
                name.parse().unwrap(),
                Writer::default(),
                Write::publish(changes(&[("a", "1")])),
            ))
            .unwrap();
    }
    let query = PrefixQuery { prefix: Some("wa".into()), ..PrefixQuery::default() };
    let all = reply!(PrefixStatus, bench.ask(Request::prefix_status(Scope::All, query.clone())));
    assert_eq!(all.channels, 3);
    assert_eq!(all.converged, 1);
    assert_eq!(all.counts.acked, 2);
    assert_eq!(all.lagging.len(), 2);

    let narrow = Scope::Only(vec!["*b".parse().unwrap()]);
    assert_eq!(reply!(PrefixStatus, bench.ask(Request::prefix_status(narrow.clone(), query))).channels, 1);
    assert_eq!(code(bench.ask(Request::edge(narrow, "e0".parse().unwrap()))), ErrorCode::NotFound);
}

#[test]
fn only_what_is_away_can_be_forgotten() {
    let mut bench = Bench::with_fleet(3);
    let edges = |id: &str| {
        Request::forget(ForgetRequest { edges: vec![id.parse().unwrap()], relay: None, ..Default::default() })
    };
    let relay = || {
        Request::forget(ForgetRequest {
            edges: Vec::new(),
            relay: Some("relay-0".parse().unwrap()),
            ..Default::default()
        })
    };
    bench.leave(RELAY, [1]);
    let refused = [edges("e0"), relay()].map(|it| bench.start(it));
    bench.pass(seconds(4));
    assert_eq!(refused.map(|it| code(bench.response(it))), [ErrorCode::Conflict; 2]);
    assert_eq!(reply!(Forgotten, bench.ask(edges("e1"))).edges, 1);
    bench.restart();
    assert_eq!(reply!(Forgotten, bench.ask(relay())).edges, 2);
    assert_eq!([Table::Ledger, Table::Relays].map(|table| bench.stored_rows(table)), [2, 0]);
    assert_eq!(bench.info().counts.total, 0);
    assert_eq!(bench.info().counts.left, 3);
}

#[test]
fn what_has_been_away_for_thirty_days_is_forgotten_however_often_the_center_restarts() {
    let mut bench = Bench::with_fleet(2);
    bench.leave(RELAY, [0]);
    bench.pass(seconds(10 * DAY));
    for (days, total) in [(19, 2), (2, 1), (10, 0)] {
        bench.restart();
        bench.pass(seconds(days * DAY));
        assert_eq!(bench.info().counts.total, total);
    }
    assert!(bench.center.relays(bench.now).is_empty());
}
