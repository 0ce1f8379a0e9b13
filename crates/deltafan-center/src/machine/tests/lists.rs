//! Who is on a version's list, and what can and cannot take an edge off it.

use deltafan_api::{
    EdgeSearchQuery, ErrorCode, ForgetRequest, HistoryQuery, List, PublishRequest, RollbackRequest, Status,
    StatusQuery,
};
use deltafan_core::{Presence, Profile};
use deltafan_link::{Acked, Announcement, ChannelReport, Down, Report, Up};

use super::bench::*;
use super::presence::{fleet_of, forget, start_wait};
use crate::machine::*;

fn wait_for(bench: &mut Bench, version: u64) -> Status {
    let wait = start_wait(bench, StatusQuery { version: Some(v(version)), ..StatusQuery::default() });
    bench.pass(seconds(60));
    reply!(Status, bench.response(wait))
}

fn absent(status: &Status) -> Vec<&str> {
    status.absent.iter().map(|edge| edge.as_str()).collect()
}

fn roll_back_to(bench: &mut Bench, version: u64) {
    bench
        .write(Write::roll_back(RollbackRequest { to: Some(v(version)), ..RollbackRequest::default() }))
        .unwrap();
}

fn is_counted(bench: &mut Bench, edge: &str) -> bool {
    bench.ask(Request::is_counted(edge.parse().unwrap())).and_then(Reply::into_body).unwrap()
}

pub(super) fn announcement(slot: u32, edge: &str, labels: &str) -> Announcement {
    let profile = Profile { labels: labels.parse().unwrap(), ..Profile::default() };
    Announcement::new(slot, edge.parse().unwrap(), profile)
}

fn announce_on(bench: &mut Bench, channel: &str, announcement: Announcement) {
    let part =
        ChannelReport { announced: vec![announcement], ..ChannelReport::new(channel.parse().unwrap()) };
    bench.say(RELAY, Up::Report(Report { channels: vec![part], ..Report::default() }));
}

#[test]
fn pods_that_a_version_killed_stay_on_its_list_until_they_are_forgotten() {
    let mut bench = fleet_of(Presence::Ephemeral, 4);
    bench.put("a", "2");
    bench.ack(RELAY, 2, [0]);
    bench.leave(RELAY, 1..4);
    for time in [seconds(180), seconds(40 * DAY)] {
        bench.pass(time);
        bench.restart();
        bench.connect(RELAY);
        let status = wait_for(&mut bench, 2);
        assert_eq!(status.reached, Some(false));
        assert_eq!(absent(&status), vec!["e1", "e2", "e3"]);
    }
    assert!(!is_counted(&mut bench, "e1"), "a pod that replaces it may enrol");

    forget(&mut bench, &[1, 2, 3]);
    let status = wait_for(&mut bench, 2);
    assert_eq!(status.reached, Some(true));
    assert_eq!(status.counts.expected, 1);
    assert_eq!(status.counts.left, 3);
}

#[test]
fn pods_behind_a_frozen_relay_are_on_every_list_until_it_returns() {
    let mut bench = fleet_of(Presence::Ephemeral, 1);
    let far = bench.add_relay("us");
    bench.relays[far].presence = Presence::Ephemeral;
    let slots = bench.join(far, "far", 3, "");
    bench.disconnect(far);
    bench.pass(seconds(600));
    bench.put("a", "2");
    bench.ack(RELAY, 2, [0]);
    let status = wait_for(&mut bench, 2);
    assert_eq!(status.reached, Some(false));
    assert_eq!(absent(&status), vec!["far0", "far1", "far2"]);

    bench.connect(far);
    bench.ack(far, 2, slots);
    let status = wait_for(&mut bench, 2);
    assert_eq!(status.reached, Some(true));
    assert_eq!(status.counts.expected, 4);
}

#[test]
fn pods_that_a_relay_sent_away_as_it_stopped_are_on_no_new_list_after_their_timer() {
    let mut bench = fleet_of(Presence::Ephemeral, 2);
    let part = ChannelReport { left: [0, 1].into(), ..ChannelReport::new(channel()) };
    bench.say(RELAY, Up::Report(Report { draining: true, channels: vec![part], ..Report::default() }));
    bench.disconnect(RELAY);
    bench.put("a", "2");
    bench.pass(seconds(180));
    bench.put("a", "3");
    assert_eq!([2, 3].map(|version| bench.status_of(version).counts.expected), [2, 0]);
}

#[test]
fn what_a_dropped_edge_never_confirmed_stays_in_that_versions_counts() {
    #[derive(Debug, PartialEq)]
    struct Figures {
        expected: u64,
        acked: u64,
        failed: u64,
        offline: u64,
        left: u64,
    }

    for presence in [Presence::Steady, Presence::Intermittent, Presence::Ephemeral] {
        let mut bench = fleet_of(presence, 1);
        bench.join(RELAY, "ams", 1, "pop=ams");
        bench.put("a", "2");
        bench.nack(RELAY, 2, "syntax", [1]);
        bench.put("a", "3");
        bench.ack(RELAY, 3, [0, 1]);
        bench.put("a", "4");
        bench.ack(RELAY, 4, [0]);
        bench.leave(RELAY, [1]);
        bench.pass(seconds(31 * DAY));
        bench.put("a", "5");
        bench.ack(RELAY, 5, [0]);
        bench.pass(seconds(DAY));
        bench.restart();
        bench.connect(RELAY);

        assert_eq!(code(bench.ask(Request::edge(Scope::All, "ams0".parse().unwrap()))), ErrorCode::NotFound);
        let counts = [2, 3, 4, 5].map(|version| bench.status_of(version).counts);
        let [rejected, acked, unconfirmed, later] = counts.map(|it| Figures {
            expected: it.expected,
            acked: it.acked,
            failed: it.failed,
            offline: it.offline,
            left: it.left,
        });
        assert_eq!(rejected, Figures { expected: 2, acked: 1, failed: 1, offline: 0, left: 0 }, "{presence}");
        assert_eq!(acked, Figures { expected: 1, acked: 1, failed: 0, offline: 0, left: 1 }, "{presence}");
        assert_eq!(
            unconfirmed,
            Figures { expected: 2, acked: 1, failed: 0, offline: 1, left: 0 },
            "{presence}"
        );
        assert_eq!(later, Figures { expected: 1, acked: 1, failed: 0, offline: 0, left: 0 }, "{presence}");
        assert_eq!(wait_for(&mut bench, 4).reached, Some(false));
        let label = List(vec!["pop=ams".parse().unwrap()]);
        let query = StatusQuery { version: Some(v(4)), label, ..StatusQuery::default() };
        assert_eq!(reply!(Status, bench.ask(Request::status(channel(), query))).counts.expected, 1);
        let history = reply!(History, bench.read(Read::history(HistoryQuery::default()))).versions;
        assert_eq!(history[1].counts, counts[2]);
    }
}

#[test]
fn a_list_that_has_had_to_make_room_is_refused_and_never_passes() {
    let mut bench = fleet_of(Presence::Ephemeral, 1);
    for pod in 0..1100 {
        let slots = bench.join(RELAY, &format!("pod{pod}-"), 1, "");
        bench.put("a", &format!("pod {pod}"));
        bench.leave(RELAY, slots);
    }
    let newest = bench.put("a", "good");
    bench.ack(RELAY, newest, [0]);
    bench.pass(seconds(3700));
    let query = StatusQuery { version: Some(v(2)), wait: Some(100.0), ..StatusQuery::default() };
    assert_eq!(code(bench.ask(Request::status(channel(), query))), ErrorCode::VersionGone);
    assert_eq!([newest - 1, newest].map(|it| wait_for(&mut bench, it).reached), [Some(false), Some(true)]);
}

#[test]
fn a_goodbye_takes_only_an_ephemeral_edge_off_the_list_and_shows_as_left() {
    for (presence, expected, left) in
        [(Presence::Steady, 2, 0), (Presence::Intermittent, 2, 0), (Presence::Ephemeral, 1, 1)]
    {
        let mut bench = fleet_of(presence, 2);
        bench.put("a", "2");
        bench.ack(RELAY, 2, [0]);
        bench.say_goodbye(RELAY, [1]);
        let status = wait_for(&mut bench, 2);
        assert_eq!(status.counts.expected, expected);
        assert_eq!(status.counts.left, left);
        assert_eq!(status.reached, Some(left == 1));
        assert_eq!(status.regions[0].counts, status.counts);
        assert_eq!(bench.info().counts, status.counts);
        bench.put("a", "3");
        assert_eq!(bench.status_of(3).counts.left, 0);
    }
}

#[test]
fn the_first_version_lists_the_steady_edges_that_followed_the_name_before_it() {
    let mut bench = Bench::new();
    bench.add_relay("eu");
    bench.join(RELAY, "e", 4, "");
    bench.leave(RELAY, 1..4);
    bench.pass(seconds(10));
    bench.restart();
    bench.connect(RELAY);
    bench.put("a", "1");
    bench.ack(RELAY, 1, [0]);
    let status = wait_for(&mut bench, 1);
    assert_eq!(status.reached, Some(false));
    assert_eq!(absent(&status), vec!["e1", "e2", "e3"]);
}

#[test]
fn an_edge_that_a_call_has_shown_outlives_a_crash_at_once_after_it() {
    let mut bench = Bench::with_fleet(4);
    assert_eq!(bench.counts().expected, 4);
    bench.restart();
    bench.relays[RELAY].online.retain(|slot| *slot == 0);
    bench.connect(RELAY);
    bench.ack(RELAY, 1, [0]);
    bench.put("a", "2");
    bench.ack(RELAY, 2, [0]);
    assert_eq!(absent(&wait_for(&mut bench, 2)), ["e1", "e2", "e3"]);
}

#[test]
fn after_a_restart_no_wait_passes_before_the_relays_have_had_their_turn() {
    for returns in [true, false] {
        let mut bench = Bench::with_fleet(1);
        let far = bench.add_relay("us");
        bench.pass(seconds(10));
        bench.join(far, "far", 1, "");
        bench.restart();
        bench.connect(RELAY);
        let wait = bench.wait(100.0);
        bench.pass(seconds(10));
        assert_eq!(bench.reached(wait), None);
        if returns {
            bench.connect(far);
        }
        bench.pass(seconds(10));
        assert_eq!(bench.reached(wait), (!returns).then_some(true));
    }
}

#[test]
fn a_new_edge_that_has_not_answered_is_on_no_list_from_before_it_came() {
    let mut bench = Bench::with_fleet(1);
    bench.put("a", "2");
    bench.join(RELAY, "new", 1, "");
    assert_eq!([1, 2].map(|version| bench.status_of(version).counts.expected), [1, 2]);
}

#[test]
fn every_version_that_a_rollback_undid_reads_as_rolled_back_and_counts_who_had_it() {
    let mut bench = Bench::with(Settings { history_versions: 8, ..Settings::default() }).and_fleet(3);
    bench.leave(RELAY, [2]);
    bench.put("b", "2");
    bench.ack(RELAY, 2, [0]);
    bench.put("c", "3");
    bench.ack(RELAY, 3, [1]);
    roll_back_to(&mut bench, 1);
    bench.rejoin(RELAY, [2]);
    bench.ack(RELAY, 4, 0..3);
    for round in 0..2 {
        for (version, acked) in [(2, 2), (3, 1)] {
            let status = wait_for(&mut bench, version);
            assert!(status.rolled_back);
            assert_eq!(status.reached, Some(false));
            assert_eq!(status.counts.acked, acked);
            assert_eq!(status.counts.expected, 3);
        }
        assert_eq!(wait_for(&mut bench, 1).reached, Some(true));
        // The second round shows that this still holds once history has dropped these versions.
        for number in 0..20 {
            bench.put("d", &format!("{round} {number}"));
        }
        bench.restart();
        bench.connect(RELAY);
    }
}

#[test]
fn the_ack_of_a_deletion_confirms_none_of_the_versions_that_it_deleted() {
    let mut bench = Bench::with_fleet(1);
    bench.put("b", "2");
    let wait = bench.wait(100.0);
    bench.write(Write::delete()).unwrap();
    bench.ack(RELAY, 3, [0]);
    assert_eq!(bench.reached(wait), Some(false));
    let query = StatusQuery { version: Some(v(2)), ..StatusQuery::default() };
    assert_eq!(code(bench.ask(Request::status(channel(), query))), ErrorCode::VersionGone);
}

#[test]
fn reports_that_were_on_their_way_do_not_undo_a_forget() {
    for is_known in [true, false] {
        let mut bench = Bench::with_fleet(1);
        if is_known {
            let slots = bench.join(RELAY, "till", 1, "");
            bench.leave(RELAY, slots);
        }
        let edges = vec!["till0".parse().unwrap()];
        let response = bench.ask(Request::forget(ForgetRequest { edges, ..ForgetRequest::default() }));
        assert_eq!(response.is_ok(), is_known);

        let mark = std::mem::take(&mut bench.relays[RELAY].mark);
        bench.report(RELAY, |report| report.announced.push(announcement(1, "till0", "")));
        bench.leave(RELAY, [1]);
        bench.relays[RELAY].mark = mark;
        bench.report(RELAY, |report| {
            report.announced.push(Announcement { online: false, ..announcement(1, "till0", "") })
        });
        assert!(!is_counted(&mut bench, "till0"));

        bench.report(RELAY, |report| report.announced.push(announcement(1, "till0", "")));
        bench.leave(RELAY, [1]);
        assert!(is_counted(&mut bench, "till0"), "it has really come back");
    }
}

#[test]
fn an_edge_that_returns_just_after_its_forget_is_heard_through_any_relay() {
    let mut bench = Bench::with_fleet(1);
    let second = bench.add_relay("us");
    bench.leave(RELAY, [0]);
    let mark_before = bench.relays[RELAY].mark;
    let edges = vec!["e0".parse().unwrap()];
    bench.ask(Request::forget(ForgetRequest { edges, ..ForgetRequest::default() })).unwrap();
    bench.relays[RELAY].mark = mark_before;
    bench.rejoin(RELAY, [0]);

    bench.put("a", "2");
    bench.report(second, |report| {
        report.announced.push(Announcement { online: false, ..announcement(0, "e0", "") });
        report.acked.push(Acked { version: v(2), result: None, slots: [0].into_iter().collect() });
    });
    assert_eq!(bench.status_of(2).counts.acked, 1);
}

#[test]
fn an_id_stays_taken_if_its_pod_returns_while_the_center_looks() {
    let mut bench = Bench::with(Settings { slice_edges: 1, ..Settings::default() }).and_fleet(0);
    bench.relays[RELAY].presence = Presence::Ephemeral;
    bench.join(RELAY, "e", 1, "");
    bench.leave(RELAY, [0]);
    bench.pass(seconds(180));
    assert!(!is_counted(&mut bench, "e0"));

    bench.holds_sweeps = true;
    let question = bench.start(Request::is_counted("e0".parse().unwrap()));
    bench.holds_sweeps = false;
    bench.rejoin(RELAY, [0]);
    assert!(bench.response(question).and_then(Reply::into_body::<bool>).unwrap());
}

/// A center whose one pod is on both `RELAY` and the relay that this returns.
fn with_a_pod_on_two_relays() -> (Bench, usize) {
    let mut bench = fleet_of(Presence::Ephemeral, 1);
    let second = bench.add_relay("us");
    bench.relays[second].presence = Presence::Ephemeral;
    bench.join(second, "e", 1, "");
    (bench, second)
}

fn restarted_with_a_pod_on_two_relays() -> (Bench, usize) {
    let (mut bench, second) = with_a_pod_on_two_relays();
    bench.pass(seconds(3));
    bench.restart();
    (bench, second)
}

#[test]
fn a_pod_that_leaves_one_relay_is_expected_until_its_lost_relay_is_back_without_it() {
    let (mut bench, second) = with_a_pod_on_two_relays();
    bench.disconnect(second);
    bench.leave(RELAY, [0]);
    bench.pass(seconds(180));
    bench.put("a", "2");
    assert_eq!(bench.status_of(2).counts.expected, 1);

    bench.relays[second].online.clear();
    bench.connect(second);
    bench.put("a", "3");
    assert_eq!(bench.status_of(3).counts.expected, 0);
}

#[test]
fn a_pod_has_left_its_lost_relay_only_if_it_answers_on_another_after_the_loss() {
    for (is_late_report, expected) in [(false, 0), (true, 1)] {
        let (mut bench, second) = with_a_pod_on_two_relays();
        let mark_before = bench.relays[RELAY].mark;
        bench.disconnect(second);
        assert_eq!(bench.relays[RELAY].probed(), [[0]]);
        if is_late_report {
            bench.relays[RELAY].mark = mark_before;
        }
        bench.ack(RELAY, 1, [0]);
        bench.leave(RELAY, [0]);
        bench.put("a", "2");
        assert_eq!(bench.status_of(2).counts.expected, expected);
    }
}

#[test]
fn a_relay_that_came_back_without_a_pod_does_not_keep_it_when_it_is_lost_again() {
    let (mut bench, second) = with_a_pod_on_two_relays();
    bench.disconnect(second);
    bench.relays[second].online.clear();
    bench.connect(second);
    bench.disconnect(second);
    bench.leave(RELAY, [0]);
    bench.put("a", "2");
    assert_eq!(bench.status_of(2).counts.expected, 0);
}

#[test]
fn forgetting_one_of_a_pods_two_relays_leaves_it_behind_the_other() {
    let (mut bench, second) = restarted_with_a_pod_on_two_relays();
    let relay = Some(format!("relay-{second}").parse().unwrap());
    bench.ask(Request::forget(ForgetRequest { relay, ..ForgetRequest::default() })).unwrap();
    bench.put("a", "2");
    assert_eq!(bench.status_of(2).counts.expected, 1);
}

#[test]
fn after_a_restart_a_pod_that_was_on_two_relays_is_expected_until_both_are_back() {
    let (mut bench, second) = restarted_with_a_pod_on_two_relays();
    bench.relays[second].online.clear();
    bench.connect(second);
    bench.put("a", "2");
    assert_eq!(bench.status_of(2).counts.expected, 1, "the first relay may have it still");
    let behind: Vec<_> = bench.center.relays(bench.now).iter().map(|relay| relay.edges).collect();
    assert_eq!(behind, [1, 0]);

    bench.relays[RELAY].online.clear();
    bench.connect(RELAY);
    bench.put("a", "3");
    assert_eq!(bench.status_of(3).counts.expected, 0);
}

#[test]
fn a_forget_waits_a_moment_for_the_report_that_the_edge_has_stopped() {
    let mut bench = Bench::with_fleet(1);
    let edges = vec!["e0".parse().unwrap()];
    let forget = bench.start(Request::forget(ForgetRequest { edges, ..ForgetRequest::default() }));
    bench.pass(seconds(1) / 2);
    bench.leave(RELAY, [0]);
    bench.pass(seconds(1) / 10);
    assert_eq!(reply!(Forgotten, bench.response(forget)).edges, 1);
    bench.restart();
    assert!(!is_counted(&mut bench, "e0"));
}

#[test]
fn a_dismissed_edge_goes_when_its_relay_lets_it_go_and_stays_if_that_does_not() {
    for (stays_for, is_still_counted) in [(seconds(1), false), (seconds(60), true)] {
        let mut bench = Bench::with_fleet(1);
        bench.ask(Request::dismiss("e0".parse().unwrap(), vec![channel()])).unwrap();
        bench.pass(stays_for);
        bench.leave(RELAY, [0]);
        assert_eq!(is_counted(&mut bench, "e0"), is_still_counted);
    }
}

#[test]
fn an_id_that_two_machines_use_confirms_nothing() {
    let mut bench = Bench::with_fleet(1);
    let other = bench.add_relay("us");
    bench.join(other, "e", 1, "");
    bench.pass(bench.settings.duplicate_after);
    bench.put("a", "2");
    bench.ack(RELAY, 2, [0]);
    assert_eq!(wait_for(&mut bench, 2).reached, Some(false));
    let why = reply!(Why, bench.read(Read::why(Default::default())));
    assert!(why.by_reason[0].name.starts_with("two machines"), "{why:?}");
    bench.leave(other, [0]);
    assert_eq!(wait_for(&mut bench, 2).reached, Some(true));
}

#[test]
fn an_edge_is_found_by_the_labels_that_it_has_on_any_of_its_channels() {
    let mut bench = Bench::with_fleet(0);
    announce_on(&mut bench, "waf", announcement(0, "web", "env=canary"));
    bench.pass(seconds(1));
    announce_on(&mut bench, "zones", announcement(0, "web", "env=prod,rack=7"));
    for (labels, found) in [("env=canary", 1), ("env=prod", 1), ("rack=7", 1), ("env=stage", 0)] {
        let labels = labels.parse().unwrap();
        let query =
            EdgeSearchQuery { label: List(vec![Clone::clone(&labels)]), ..EdgeSearchQuery::default() };
        let edges = reply!(EdgeSearch, bench.ask(Request::search_edges(Scope::All, query))).edges;
        assert_eq!(edges.len(), found);
        assert!(edges.iter().all(|edge| edge.labels.includes(&labels) && edge.channels.len() == 2));
    }
    let edge = reply!(EdgeDetail, bench.ask(Request::edge(Scope::All, "web".parse().unwrap())));
    let labels: Vec<_> = edge.channels.iter().map(|it| it.labels.as_str()).collect();
    assert_eq!(labels, ["env=canary", "env=prod,rack=7"]);
}

#[test]
fn one_edge_has_entries_on_a_few_hundred_names_that_are_no_channel_at_most() {
    let mut bench = Bench::with_fleet(0);
    let refusals = |bench: &Bench| {
        bench.relays[RELAY].heard.iter().filter(|it| matches!(it, Down::Refuse { .. })).count()
    };
    for number in 0..300 {
        announce_on(&mut bench, &format!("name{number}"), announcement(0, "web", ""));
    }
    assert_eq!(refusals(&bench), 300 - 256);

    let publish: PublishRequest = changes(&[("a", "1")]);
    bench
        .ask(Request::write("name100".parse().unwrap(), Writer::default(), Write::publish(publish)))
        .unwrap();
    for name in ["waf", "one-more", "too-many"] {
        announce_on(&mut bench, name, announcement(0, "web", ""));
    }
    assert_eq!(refusals(&bench), 300 - 256 + 1);
}

#[test]
fn the_timer_puts_a_device_on_no_list_that_it_slept_through() {
    let mut bench = fleet_of(Presence::Intermittent, 2);
    bench.leave(RELAY, [1]);
    bench.put("a", "2");
    bench.ack(RELAY, 2, [0]);
    bench.pass(seconds(31 * DAY));
    let status = wait_for(&mut bench, 2);
    assert_eq!(status.reached, Some(true));
    assert_eq!(status.counts.total, 1);
}

#[test]
fn an_id_that_seems_to_be_shared_is_probed_until_it_answers_and_no_longer() {
    let mut bench = Bench::with_fleet(1);
    for _ in 0..3 {
        bench.report(RELAY, |report| report.superseded = [0].into());
    }
    let probes = |bench: &Bench| {
        bench.relays[RELAY].heard.iter().filter(|it| matches!(it, Down::Probe { .. })).count()
    };
    bench.put("a", "2");
    bench.pass(bench.settings.redeliver_after + seconds(1));
    assert_eq!(probes(&bench), 1);

    bench.ack(RELAY, 2, [0]);
    bench.pass(seconds(600));
    assert_eq!(probes(&bench), 1);
    assert_eq!(bench.status_of(2).counts.acked, 1);
}

#[test]
fn a_store_that_hangs_holds_no_response_for_ever() {
    let mut bench = Bench::with_fleet(1);
    bench.holds_commits = true;
    bench.join(RELAY, "new", 1, "");
    let status = bench.start(Request::status(channel(), StatusQuery::default()));
    bench.pass(seconds(29));
    assert!(!bench.responses.contains_key(&status));
    bench.pass(seconds(2));
    assert_eq!(reply!(Status, bench.response(status)).counts.expected, 2);
    assert_eq!(bench.status_of(1).counts.expected, 2);
}

#[test]
fn why_counts_the_edges_that_have_left_and_those_that_the_timer_has_dropped() {
    let mut bench = fleet_of(Presence::Ephemeral, 3);
    bench.put("a", "2");
    bench.ack(RELAY, 2, [0]);
    bench.say_goodbye(RELAY, [1]);
    bench.leave(RELAY, [2]);
    bench.pass(seconds(180));
    bench.put("a", "3");
    bench.pass(seconds(DAY));
    let query = deltafan_api::WhyQuery { version: Some(v(2)), ..Default::default() };
    let why = reply!(Why, bench.read(Read::why(query)));
    assert_eq!(why.lagging, 1);
    assert_eq!(why.left, 1);
    assert!(why.by_reason[0].name.contains("dropped its name"), "{why:?}");
}

#[test]
fn an_edge_whose_ack_and_nack_crossed_between_relays_is_asked_again() {
    for is_healthy in [true, false] {
        let mut bench = Bench::with_fleet(1);
        let former = bench.add_relay("us");
        bench.join(former, "e", 1, "");
        bench.nack(former, 1, "it leaks", [0]);
        bench.leave(former, [0]);
        assert_eq!(bench.status_of(1).counts.failed, 1);

        bench.pass(bench.settings.redeliver_after);
        assert!(bench.relays[RELAY].heard.iter().any(|it| matches!(it, Down::Probe { .. })));
        if is_healthy {
            bench.ack(RELAY, 1, [0])
        } else {
            bench.nack(RELAY, 1, "it leaks", [0])
        }
        bench.pass(seconds(600));
        let counts = bench.status_of(1).counts;
        assert_eq!(counts.acked, u64::from(is_healthy));
        assert_eq!(counts.failed, u64::from(!is_healthy));
    }
}

#[test]
fn acks_that_keep_coming_after_a_nack_do_not_put_the_asking_off() {
    let mut bench = Bench::with_fleet(1);
    bench.nack(RELAY, 1, "it leaks", [0]);
    for _ in 0..4 {
        bench.ack(RELAY, 1, [0]);
        bench.pass(bench.settings.redeliver_after / 3);
    }
    bench.ack(RELAY, 1, [0]);
    assert_eq!(bench.status_of(1).counts.acked, 1);
}

#[test]
fn the_nack_of_one_of_two_machines_with_one_id_is_never_withdrawn() {
    let mut bench = Bench::with_fleet(1);
    let other = bench.add_relay("us");
    bench.join(other, "e", 1, "");
    bench.nack(other, 1, "it leaks", [0]);
    for _ in 0..10 {
        bench.pass(bench.settings.redeliver_after);
        bench.ack(RELAY, 1, [0]);
        assert_eq!(bench.status_of(1).counts.failed, 1);
    }
}

#[test]
fn an_edge_whose_answers_crossed_is_asked_again_once_it_no_longer_looks_like_two_machines() {
    let mut bench = Bench::with_fleet(1);
    let former = bench.add_relay("us");
    bench.join(former, "e", 1, "");
    bench.nack(former, 1, "it leaks", [0]);
    bench.pass(seconds(600));
    bench.leave(former, [0]);

    bench.pass(bench.settings.redeliver_after * 2);
    bench.ack(RELAY, 1, [0]);
    assert_eq!(bench.status_of(1).counts.acked, 1);
}

#[test]
fn an_edge_that_has_acked_is_asked_again_when_its_relay_returns_with_a_nack() {
    let mut bench = Bench::with_fleet(1);
    bench.disconnect(RELAY);
    bench.begin_to_connect(RELAY, &[]);
    bench.nack(RELAY, 1, "it leaked", [0]);
    bench.say(RELAY, Up::Report(Report { announced_all: true, ..Report::default() }));
    assert_eq!(bench.status_of(1).counts.failed, 1);

    bench.pass(bench.settings.redeliver_after);
    bench.ack(RELAY, 1, [0]);
    assert_eq!(bench.status_of(1).counts.acked, 1);
}

#[test]
fn a_nack_that_follows_an_ack_through_the_same_relay_stands() {
    let mut bench = Bench::with_fleet(1);
    bench.nack(RELAY, 1, "it leaks", [0]);
    bench.pass(seconds(600));
    assert_eq!(bench.status_of(1).counts.failed, 1);
    assert!(!bench.relays[RELAY].heard.iter().any(|it| matches!(it, Down::Probe { .. })));
}
