//! Who is counted, in statuses, waits and gates.

use deltafan_api::{
    EdgeState, EdgesQuery, ForgetRequest, HistoryQuery, List, Of, RetryQuery, RolloutState, StatusQuery,
};
use deltafan_core::Presence;
use deltafan_link::{ChannelReport, Down, Report, Up};

use super::bench::*;
use super::rollouts::{admitted, pass_wave, plan, rollout, with_plan};
use crate::machine::*;

/// One relay with edges of one presence, all of which have acked version 1.
pub(super) fn fleet_of(presence: Presence, edges: u32) -> Bench {
    let mut bench = Bench::with_fleet(0);
    bench.relays[RELAY].presence = presence;
    let slots = bench.join(RELAY, "e", edges, "");
    bench.ack(RELAY, 1, slots);
    bench
}

/// A fleet of 100 such edges with version 2 in the first of `waves`. Also returns the slots of that wave.
fn rolling(presence: Presence, waves: &str) -> (Bench, Vec<u32>) {
    let mut bench = fleet_of(presence, 100);
    bench.publish(with_plan("2", plan(waves))).unwrap();
    let canaries = admitted(&bench);
    (bench, canaries)
}

fn rows(bench: &mut Bench, query: EdgesQuery) -> Vec<deltafan_api::EdgeRow> {
    reply!(EdgeList, bench.read(Read::edges(query))).edges
}

pub(super) fn start_wait(bench: &mut Bench, query: StatusQuery) -> RequestId {
    let query = StatusQuery { wait: Some(100.0), timeout: Some(60.0), ..query };
    bench.start(Request::status(channel(), query))
}

pub(super) fn forget(bench: &mut Bench, slots: &[u32]) {
    let edges = slots.iter().map(|slot| format!("e{slot}").parse().unwrap()).collect();
    bench.ask(Request::forget(ForgetRequest { edges, ..ForgetRequest::default() })).unwrap();
}

#[test]
fn dead_servers_count_against_a_wait_and_the_ack_rate_until_they_are_forgotten() {
    let mut bench = Bench::with_fleet(15);
    bench.leave(RELAY, 0..7);
    bench.say_goodbye(RELAY, [7]);
    bench.put("a", "2");
    let [of_all, of_online] =
        [None, Some(Of::Online)].map(|of| start_wait(&mut bench, StatusQuery { of, ..Default::default() }));
    bench.ack(RELAY, 2, 8..15);
    assert_eq!(bench.reached(of_online), Some(true));
    bench.pass(bench.settings.ack_rate_age.max(seconds(60)));
    let refused = reply!(Status, bench.response(of_all));
    assert_eq!(refused.reached, Some(false));
    assert_eq!(refused.absent.len(), 8);
    let gauges = bench.center.gauges();
    assert_eq!(gauges.worst_ack_rate_percent, 46.67);
    assert_eq!(gauges.edges_offline, 8);
    assert_eq!(gauges.edges_behind, 8);

    let wait = bench.wait(100.0);
    forget(&mut bench, &[0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(bench.reached(wait), Some(true));
    assert_eq!(bench.center.gauges().edges_behind, 0);
}

#[test]
fn a_device_is_expected_only_if_it_has_been_online_since_the_publish() {
    let mut bench = fleet_of(Presence::Intermittent, 4);
    bench.leave(RELAY, [0, 1]);
    bench.put("a", "2");
    bench.ack(RELAY, 2, [2]);
    bench.leave(RELAY, [2, 3]);
    assert_eq!(bench.counts(), EdgeCounts { acked: 1, offline: 3, expected: 2, ..NO_EDGES });
    bench.rejoin(RELAY, [1]);
    bench.leave(RELAY, [1]);
    assert_eq!(bench.counts(), EdgeCounts { acked: 1, offline: 3, expected: 3, ..NO_EDGES });
}

#[test]
fn pods_that_acked_and_left_do_not_outvote_those_that_reject() {
    let mut bench = fleet_of(Presence::Ephemeral, 303);
    bench.put("a", "2");
    bench.ack(RELAY, 2, 0..300);
    bench.say_goodbye(RELAY, 0..200);
    bench.leave(RELAY, 200..300);
    bench.nack(RELAY, 2, "syntax", 300..303);
    let wait = bench.wait(99.0);
    assert_eq!(bench.counts(), EdgeCounts { acked: 100, failed: 3, expected: 103, ..NO_EDGES });
    assert_eq!(bench.reached(wait), Some(false));
    bench.pass(seconds(110));
    assert_eq!(bench.counts().acked, 100);
    assert_eq!(bench.status_of(2).counts.left, 200);
    bench.pass(seconds(20));
    assert_eq!(bench.counts(), EdgeCounts { failed: 3, expected: 3, ..NO_EDGES });
    assert_eq!(bench.status_of(2).counts.left, 300);
}

#[test]
fn an_edge_that_comes_during_a_wait_must_confirm_too() {
    for rejects in [false, true] {
        let mut bench = fleet_of(Presence::Ephemeral, 3);
        bench.put("a", "2");
        let wait = bench.wait(100.0);
        bench.say_goodbye(RELAY, [0]);
        let newcomer = bench.join(RELAY, "new", 1, "");
        bench.ack(RELAY, 2, [1, 2]);
        assert_eq!(bench.reached(wait), None);
        if rejects {
            bench.nack(RELAY, 2, "syntax", newcomer);
        } else {
            bench.ack(RELAY, 2, newcomer);
        }
        assert_eq!(bench.reached(wait), Some(!rejects));
    }
}

#[test]
fn a_goodbye_that_arrives_after_the_next_process_has_come_does_not_stand() {
    let mut bench = fleet_of(Presence::Ephemeral, 1);
    let other = bench.add_relay("us");
    bench.relays[other].presence = Presence::Ephemeral;
    bench.join(other, "e", 1, "");
    bench.say_goodbye(RELAY, [0]);
    assert_eq!(bench.counts().expected, 1);
    assert_eq!(bench.relays[other].probed(), vec![vec![0]]);
    bench.ack(other, 1, [0]);
    bench.leave(other, [0]);
    assert_eq!(bench.counts(), EdgeCounts { acked: 1, expected: 1, ..NO_EDGES });
}

#[test]
fn a_good_version_passes_when_pods_stop_or_canaries_are_forgotten_in_the_bake() {
    type Departure = fn(&mut Bench, &[u32]);
    let stop: Departure = |bench, slots| bench.say_goodbye(RELAY, slots.to_vec());
    let be_forgotten: Departure = |bench, slots| {
        bench.leave(RELAY, slots.to_vec());
        forget(bench, slots);
    };
    for (presence, depart) in [(Presence::Ephemeral, stop), (Presence::Steady, be_forgotten)] {
        let (mut bench, canaries) = rolling(presence, "10%,100%");
        bench.ack(RELAY, 2, canaries.clone());
        bench.pass(seconds(10));
        depart(&mut bench, &canaries[..3]);
        pass_wave(&mut bench);
        pass_wave(&mut bench);
        assert_eq!(rollout(&mut bench).state, RolloutState::Done, "{presence:?}");
    }
}

#[test]
fn a_version_that_kills_or_stops_its_edges_ends_in_its_first_wave() {
    for presence in [Presence::Steady, Presence::Intermittent, Presence::Ephemeral] {
        for (acks_first, says_goodbye) in [(false, false), (true, false), (false, true), (true, true)] {
            let (mut bench, canaries) = rolling(presence, "10%,100%");
            if acks_first {
                bench.ack(RELAY, 2, canaries.clone());
            }
            let lost = canaries[1..].to_vec();
            if says_goodbye {
                bench.say_goodbye(RELAY, lost)
            } else {
                bench.leave(RELAY, lost)
            }
            for _ in 0..20 {
                bench.ack(RELAY, 2, [canaries[0]]);
                bench.pass(seconds(20));
            }
            let ended = rollout(&mut bench);
            // A device that is dead looks like one that sleeps, so its wave waits.
            let state = if presence == Presence::Intermittent {
                RolloutState::Running
            } else {
                RolloutState::RolledBack
            };
            assert_eq!(ended.state, state, "{presence:?} {acks_first} {says_goodbye}");
            assert_eq!(ended.wave, 0, "{presence:?} {acks_first} {says_goodbye}");
            assert!(ended.exposed <= 10, "{ended:?}");
        }
    }
}

#[test]
fn the_edges_of_a_relay_that_is_lost_as_a_wave_passes_still_go_wave_by_wave() {
    let mut bench = Bench::with_fleet(10);
    let far = bench.add_relay("us");
    let slots = bench.join(far, "far", 90, "");
    bench.ack(far, 1, slots);
    bench.publish(with_plan("2", plan("region=eu,20%,100%"))).unwrap();
    bench.ack(RELAY, 2, 0..10);
    bench.pass(seconds(30));
    bench.disconnect(far);
    bench.ack(RELAY, 2, 0..10);
    bench.pass(seconds(60));
    bench.connect(far);
    assert_eq!(bench.relays[far].admitted(&channel()).len(), 10);
    assert_eq!(bench.served(far).version, 1);
}

#[test]
fn a_version_that_everyone_rejected_reads_so_everywhere_after_a_later_one_and_a_restart() {
    let mut bench = Bench::with_fleet(3);
    bench.put("a", "2");
    bench.nack(RELAY, 2, "syntax", 0..3);
    bench.put("a", "3");
    bench.ack(RELAY, 3, 0..3);
    for _ in 0..2 {
        let status = bench.status_of(2);
        assert_eq!(status.counts.acked, 0);
        assert_eq!(status.counts.failed, 3);
        assert_eq!(&*status.reasons[0].reason, "syntax");
        let history = reply!(History, bench.read(Read::history(HistoryQuery::default()))).versions;
        assert_eq!(history.iter().find(|it| it.version == v(2)).unwrap().counts, status.counts);
        let query = EdgesQuery { version: Some(v(2)), state: Some(EdgeState::Failed), ..Default::default() };
        let reasons: Vec<_> = rows(&mut bench, query).into_iter().map(|row| row.reason).collect();
        assert_eq!(reasons, vec![Some("syntax".to_owned()); 3]);
        bench.pass(seconds(60));
        bench.restart();
    }
}

#[test]
fn a_pending_edge_shows_no_older_answer_and_one_with_nothing_to_apply_is_idle() {
    let mut bench = Bench::new();
    bench.add_relay("eu");
    bench.join(RELAY, "e", 1, "");
    let detail = reply!(EdgeDetail, bench.ask(Request::edge(Scope::All, "e0".parse().unwrap())));
    assert_eq!(detail.channels[0].state, EdgeState::Idle);

    bench.put("a", "1");
    let acked = deltafan_link::Acked { version: v(1), result: Some("reloaded".into()), slots: [0].into() };
    bench.report(RELAY, |report| report.acked.push(acked));
    bench.put("a", "2");
    let row = rows(&mut bench, EdgesQuery::default()).remove(0);
    assert_eq!(row.state, EdgeState::Pending);
    assert_eq!(row.reason, None);
    assert_eq!(row.result, None);
}

#[test]
fn a_restart_invents_no_contact_with_a_relay_that_died_meanwhile() {
    let mut bench = Bench::with_fleet(1);
    bench.pass(seconds(60));
    let died_at = bench.now.wall;
    bench.now = Now { instant: bench.now.instant + seconds(HOUR), wall: died_at + seconds(HOUR) };
    bench.restart();
    bench.pass(seconds(60));
    let relay = bench.center.relays(bench.now).remove(0);
    assert!(!relay.connected && relay.last_contact <= died_at.into(), "{relay:?}");
}

#[test]
fn a_wait_can_be_narrowed_to_labels_or_ids_and_an_unknown_id_never_passes() {
    let mut bench = Bench::with_fleet(3);
    let ams = bench.join(RELAY, "ams", 2, "pop=ams");
    bench.put("a", "2");
    let named = |ids: &[&str]| StatusQuery {
        edge: List(ids.iter().map(|id| id.parse().unwrap()).collect()),
        ..StatusQuery::default()
    };
    let labelled = |labels: &str| StatusQuery { label: List(vec![labels.parse().unwrap()]), ..named(&[]) };
    let queries = [labelled("pop=ams"), named(&["ams0"]), named(&["ams0", "typo"]), labelled("pop=nowhere")];
    let waits = queries.map(|query| start_wait(&mut bench, query));
    bench.ack(RELAY, 2, ams);
    bench.pass(seconds(60));
    assert_eq!(waits.map(|wait| bench.reached(wait)), [true, true, false, false].map(Some));
}

#[test]
fn a_retry_makes_the_chosen_edges_pending_and_tells_their_relay() {
    let mut bench = Bench::with_fleet(4);
    bench.put("a", "2");
    bench.nack(RELAY, 2, "disk full", 0..3);
    bench.leave(RELAY, [2]);
    let edge = List(["e1", "e2", "e3"].map(|id| id.parse().unwrap()).into());
    let retried =
        reply!(Retried, bench.ask(Request::retry(channel(), RetryQuery { edge, ..RetryQuery::default() })));
    let told = Down::Retry { channel: channel(), shard: 0, slots: [1].into(), keep: v(1) };
    assert_eq!(bench.relays[RELAY].heard.last(), Some(&told));
    assert_eq!(retried.retried, 1);
    assert_eq!(retried.unreachable, 1);
    assert_eq!(bench.counts(), EdgeCounts { failed: 2, pending: 2, expected: 4, ..NO_EDGES });
}

#[test]
fn an_edge_that_a_wait_names_is_expected_though_it_sleeps_or_has_only_just_come() {
    let mut bench = fleet_of(Presence::Intermittent, 2);
    bench.leave(RELAY, [1]);
    bench.put("a", "2");
    let waits = ["e1", "new0"].map(|other| {
        let edge = List(["e0", other].map(|id| id.parse().unwrap()).into());
        start_wait(&mut bench, StatusQuery { edge, ..StatusQuery::default() })
    });
    bench.ack(RELAY, 2, [0]);
    let newcomer = bench.join(RELAY, "new", 1, "");
    bench.pass(seconds(1));
    assert_eq!(waits.map(|wait| bench.reached(wait)), [None, None]);
    bench.ack(RELAY, 2, newcomer);
    bench.pass(seconds(1));
    assert_eq!(waits.map(|wait| bench.reached(wait)), [None, Some(true)]);
}

#[test]
fn pods_that_a_stopping_relay_sends_away_are_still_waited_for_and_their_wave_is_not_skipped() {
    let mut bench = fleet_of(Presence::Ephemeral, 2);
    let canaries = bench.join(RELAY, "canary", 1, "env=canary");
    let far = bench.add_relay("us");
    bench.relays[far].presence = Presence::Ephemeral;
    let stage = bench.join(far, "stage", 2, "env=stage");
    bench.publish(with_plan("2", plan("env=canary,env=stage,100%"))).unwrap();
    let part = ChannelReport { left: stage.into_iter().collect(), ..ChannelReport::new(channel()) };
    let report = Report { sequence: 99, draining: true, channels: vec![part], ..Report::default() };
    bench.say(far, Up::Report(report));
    bench.disconnect(far);
    pass_wave(&mut bench);
    assert_eq!(admitted(&bench), canaries);
    assert_eq!(bench.counts(), EdgeCounts { acked: 1, pending: 2, held: 2, expected: 3, ..NO_EDGES });
}

#[test]
fn a_share_of_one_pod_passes_although_no_pod_outlives_the_bake() {
    let mut bench = fleet_of(Presence::Ephemeral, 10);
    // Pods are replaced before the publish too. Turnover that began with it would speak against the version.
    bench.say_goodbye(RELAY, [0]);
    bench.join(RELAY, "pod0-", 1, "");
    bench.publish(with_plan("2", plan("10%,100%"))).unwrap();
    for oldest in 1..2400 {
        if rollout(&mut bench).state != RolloutState::Running {
            break;
        }
        bench.ack(RELAY, 2, admitted(&bench));
        bench.say_goodbye(RELAY, [oldest]);
        bench.join(RELAY, &format!("pod{oldest}-"), 1, "");
        bench.pass(seconds(1) / 4);
    }
    assert_eq!(rollout(&mut bench).state, RolloutState::Done);
}

#[test]
fn a_rollback_skips_content_that_was_rejected_late_or_by_the_few_that_are_alive() {
    for is_late in [true, false] {
        let mut bench = Bench::with_fleet(3);
        bench.leave(RELAY, [1, 2]);
        bench.put("a", "bad");
        if !is_late {
            bench.nack(RELAY, 2, "syntax", [0]);
        }
        bench.put("b", "1");
        bench.nack(RELAY, 2, "syntax", [0]);
        bench.nack(RELAY, 3, "syntax", [0]);
        bench.write(Write::roll_back(Default::default())).unwrap();
        assert_eq!(bench.served(RELAY), Served { version: 4, content: content(&[("a", "1")]) });
    }
}

#[test]
fn a_rollback_keeps_content_that_edges_only_skipped_for_a_bad_version() {
    let mut bench = Bench::with_fleet(3);
    bench.put("a", "2");
    bench.put("b", "bad");
    bench.nack(RELAY, 3, "syntax", 0..3);
    bench.write(Write::roll_back(Default::default())).unwrap();
    assert_eq!(bench.served(RELAY), Served { version: 4, content: content(&[("a", "2")]) });
}

#[test]
fn a_share_that_was_sized_while_most_devices_slept_admits_no_more_of_them_as_they_wake() {
    let mut bench = fleet_of(Presence::Intermittent, 1000);
    bench.leave(RELAY, 2..1000);
    bench.publish(with_plan("2", plan("1%,100%"))).unwrap();
    bench.rejoin(RELAY, 2..1000);
    assert_eq!(admitted(&bench).len(), 10);
}
