//! Rollouts: how waves are sized, passed, paused and rolled back.

use deltafan_api::{
    ErrorCode, OnFailure, Plan, PublishRequest, Rollout, RolloutCommand, RolloutState, SettingsChange, Wave,
    WaveState,
};

use deltafan_link::{Acked, Announcement};

use super::bench::*;
use super::lists::announcement;
use crate::machine::*;

pub(super) fn plan(waves: &str) -> Plan {
    Plan::new(Wave::parse_list(waves).unwrap())
}

pub(super) fn with_plan(value: &str, plan: Plan) -> PublishRequest {
    PublishRequest { rollout: Some(plan), ..changes(&[("a", value)]) }
}

pub(super) fn rollout(bench: &mut Bench) -> Rollout {
    reply!(Rollout, bench.read(Read::rollout()))
}

pub(super) fn admitted(bench: &Bench) -> Vec<u32> {
    bench.relays[RELAY].admitted(&channel())
}

/// Rolls version 2 out to a fleet of `edges`, and returns the slots of the first wave.
fn started(edges: u32, plan: Plan) -> (Bench, Vec<u32>) {
    let mut bench = Bench::with_fleet(edges);
    assert!(reply!(Published, bench.publish(with_plan("2", plan))).rolling_out);
    let canaries = admitted(&bench);
    (bench, canaries)
}

/// Every admitted edge of the first relay acks version 2, and acks it again after the bake.
pub(super) fn pass_wave(bench: &mut Bench) {
    bench.ack(RELAY, 2, admitted(bench));
    bench.pass(seconds(30));
    bench.ack(RELAY, 2, admitted(bench));
}

fn assert_rolled_back(bench: &mut Bench, exposed: u64, because: &str) {
    let rollout = rollout(bench);
    assert_eq!(rollout.state, RolloutState::RolledBack);
    assert_eq!(rollout.exposed, exposed);
    assert!(rollout.reason.as_ref().unwrap().contains(because), "{:?}", rollout.reason);
    assert_eq!(bench.served(RELAY), Served { version: 3, content: content(&[("a", "1")]) });
    assert!(admitted(bench).is_empty());
}

#[test]
fn shares_are_exact_and_rounded_up_and_the_wait_is_reached_only_at_the_end() {
    let (mut bench, _) = started(250, plan("1%,10%,100%"));
    let wait = bench.wait(1.0);
    assert_eq!(bench.counts(), EdgeCounts { pending: 3, held: 247, expected: 3, ..NO_EDGES });
    for reached in [3, 25, 250] {
        assert_eq!(admitted(&bench).len(), reached);
        assert_eq!(bench.served(RELAY).version, 1);
        assert_eq!(bench.reached(wait), None);
        assert_eq!(code(bench.publish(changes(&[("b", "1")]))), ErrorCode::RolloutInProgress);
        pass_wave(&mut bench);
    }
    let done = rollout(&mut bench);
    assert_eq!(done.waves.iter().map(|wave| wave.acked).collect::<Vec<_>>(), [3, 22, 225]);
    assert_eq!(done.state, RolloutState::Done);
    assert_eq!(bench.served(RELAY).version, 2);
    assert_eq!(bench.reached(wait), Some(true));
}

#[test]
fn labels_and_regions_count_toward_a_share_and_a_wave_that_adds_nobody_is_skipped() {
    let mut bench = Bench::with_fleet(7);
    let canaries = bench.join(RELAY, "canary", 2, "env=canary");
    let us = bench.add_relay("us");
    bench.join(us, "us", 1, "");
    bench.relays[RELAY].presence = deltafan_core::Presence::Ephemeral;
    let away = bench.join(RELAY, "away", 1, "env=away");
    bench.leave(RELAY, away);
    bench.publish(with_plan("2", plan("env=canary,env=away,20%,region=us,100%"))).unwrap();
    assert_eq!(admitted(&bench), canaries);
    assert!(bench.relays[us].admitted(&channel()).is_empty());
    pass_wave(&mut bench);
    let states: Vec<_> = rollout(&mut bench).waves.iter().map(|wave| wave.state).collect();
    assert_eq!(
        states,
        [WaveState::Passed, WaveState::Skipped, WaveState::Skipped, WaveState::Running, WaveState::Waiting]
    );
    bench.join(RELAY, "late", 1, "env=away");
    assert_eq!(admitted(&bench).len(), 2);
    assert_eq!(bench.relays[us].admitted(&channel()), vec![0]);
}

#[test]
fn a_canary_whose_ack_comes_before_its_labels_does_not_count_for_a_later_wave() {
    let mut bench = Bench::with_fleet(2);
    bench.join(RELAY, "canary", 1, "env=canary");
    bench.publish(with_plan("2", plan("env=canary,100%"))).unwrap();
    pass_wave(&mut bench);
    let acked = |bench: &mut Bench| rollout(bench).waves[1].acked;

    bench.report(RELAY, |report| {
        let answered = Announcement { online: false, has_subscribed: false, ..announcement(9, "late", "") };
        report.announced.push(answered);
        report.acked.push(Acked { version: v(2), result: None, slots: [9].into_iter().collect() });
    });
    assert_eq!(acked(&mut bench), 1);
    bench.report(RELAY, |report| report.announced.push(announcement(9, "late", "env=canary")));
    assert_eq!(acked(&mut bench), 0);
}

#[test]
fn nacks_that_put_the_gate_out_of_reach_roll_back_at_once() {
    let (mut bench, canaries) = started(10_000, plan("1%,10%,100%"));
    let wait = bench.wait(50.0);
    bench.nack(RELAY, 2, "syntax", canaries[..5].to_vec());
    assert_eq!(rollout(&mut bench).state, RolloutState::Running);
    bench.nack(RELAY, 2, "syntax", [canaries[5]]);
    assert_rolled_back(&mut bench, 100, "out of reach");
    assert_eq!(rollout(&mut bench).reasons[0].count, 6);
    assert_eq!(bench.reached(wait), Some(false));
    assert_eq!(bench.status_of(2).counts.held, 9900);
    assert_eq!(bench.center.gauges().totals.rollouts_rolled_back, 1);
}

#[test]
fn canaries_that_crash_instead_of_answering_fail_the_wave() {
    let (mut bench, canaries) = started(100, plan("5%,100%"));
    bench.leave(RELAY, canaries);
    bench.pass(seconds(300));
    assert_rolled_back(&mut bench, 5, "5 went offline");
}

#[test]
fn canaries_that_ack_and_then_crash_or_hang_during_the_bake_fail_the_wave() {
    for is_noticed in [true, false] {
        let (mut bench, canaries) = started(100, plan("5%,100%"));
        bench.ack(RELAY, 2, canaries.clone());
        if is_noticed {
            bench.leave(RELAY, canaries);
        }
        bench.pass(seconds(330));
        assert_rolled_back(&mut bench, 5, "after the bake");
    }
}

#[test]
fn acks_heard_before_the_bake_ended_do_not_pass_the_wave() {
    let (mut bench, canaries) = started(100, plan("5%,100%"));
    bench.ack(RELAY, 2, canaries.clone());
    bench.pass(seconds(30));
    assert_eq!(bench.relays[RELAY].probed(), std::slice::from_ref(&canaries));
    let mark = std::mem::take(&mut bench.relays[RELAY].mark);
    bench.ack(RELAY, 2, canaries.clone());
    assert_eq!(rollout(&mut bench).waves[0].state, WaveState::Verifying);
    bench.relays[RELAY].mark = mark;
    bench.ack(RELAY, 2, canaries);
    assert_eq!(rollout(&mut bench).wave, 1);
}

#[test]
fn a_late_nack_from_a_wave_that_has_passed_still_rolls_back() {
    let (mut bench, canaries) = started(100, plan("1%,10%,100%"));
    pass_wave(&mut bench);
    bench.nack(RELAY, 2, "leaks", canaries);
    assert_rolled_back(&mut bench, 10, "wave 1%");
}

#[test]
fn a_paused_rollout_waits_for_a_promote_or_an_abort() {
    let (mut bench, canaries) = started(100, Plan { on_failure: OnFailure::Pause, ..plan("1%,10%,100%") });
    bench.nack(RELAY, 2, "syntax", canaries);
    bench.pass(seconds(HOUR));
    assert_eq!(rollout(&mut bench).state, RolloutState::Paused);
    assert_eq!(admitted(&bench).len(), 1);

    let seen = RolloutCommand { version: Some(v(2)), wave: Some(0), ..RolloutCommand::default() };
    let before_the_pause = RolloutCommand { state: Some(RolloutState::Running), ..seen.clone() };
    for stale in [before_the_pause, RolloutCommand { failed: Some(0), ..seen.clone() }] {
        assert_eq!(code(bench.write(Write::promote(stale))), ErrorCode::Conflict);
    }

    let promote =
        Write::promote(RolloutCommand { state: Some(RolloutState::Paused), failed: Some(1), ..seen });
    let promoted = reply!(Rollout, bench.write(promote.clone()));
    assert_eq!(promoted.state, RolloutState::Running);
    assert_eq!(promoted.waves[1].edges, 9);
    assert_eq!(code(bench.write(promote)), ErrorCode::Conflict);
    let aborted = reply!(Rollout, bench.write(Write::abort(RolloutCommand::default())));
    assert_eq!(aborted.rollback_version, Some(v(3)));
    assert_eq!(aborted.waves.iter().map(|wave| wave.aborted).collect::<Vec<_>>(), [false, true, false]);
    assert_rolled_back(&mut bench, 10, "aborted by ci");
    assert_eq!(code(bench.write(Write::abort(RolloutCommand::default()))), ErrorCode::NoRollout);
}

#[test]
fn after_a_crash_of_the_center_the_wave_bakes_again_and_can_still_roll_back() {
    let (mut bench, canaries) = started(100, plan("5%,50%,100%"));
    bench.ack(RELAY, 2, canaries.clone());
    bench.pass(seconds(29));
    bench.restart();
    bench.connect(RELAY);
    bench.pass(seconds(29));
    assert_eq!(rollout(&mut bench).waves[0].state, WaveState::Baking);
    assert_eq!(admitted(&bench), canaries.clone());
    bench.nack(RELAY, 2, "leaks", canaries);
    assert_rolled_back(&mut bench, 5, "out of reach");
}

#[test]
fn canaries_that_went_in_a_crash_of_the_center_still_count_against_the_gate() {
    let (mut bench, canaries) = started(100, plan("5%,100%"));
    bench.restart();
    bench.relays[RELAY].online.retain(|slot| !canaries[1..].contains(slot));
    bench.connect(RELAY);
    pass_wave(&mut bench);
    bench.pass(seconds(300));
    assert_rolled_back(&mut bench, 5, "1 of its 5");
}

#[test]
fn a_restarted_center_waits_for_its_relays_before_it_sizes_a_wave() {
    let mut bench = Bench::with_fleet(0);
    bench.join(RELAY, "canary", 1, "env=canary");
    let large = bench.add_relay("us");
    bench.join(large, "e", 99, "");
    bench.pass(bench.settings.ledger_delay);
    bench.publish(with_plan("2", Plan { bake: seconds(1), ..plan("env=canary,10%,100%") })).unwrap();
    bench.pass(seconds(1));
    bench.restart();
    bench.connect(RELAY);
    for second in 0..10 {
        if second == 5 {
            bench.connect(large);
        }
        bench.ack(RELAY, 2, [0]);
        bench.pass(seconds(1));
    }
    assert_eq!(bench.relays[large].admitted(&channel()).len(), 9);
}

#[test]
fn a_step_that_cannot_be_stored_reaches_no_relay_until_it_is() {
    let (mut bench, _) = started(100, plan("5%,100%"));
    bench.store_is_down = true;
    pass_wave(&mut bench);
    bench.pass(seconds(5));
    assert_eq!(admitted(&bench).len(), 5);
    bench.store_is_down = false;
    bench.pass(seconds(1));
    assert_eq!(admitted(&bench).len(), 100);
}

#[test]
fn a_plan_that_cannot_work_publishes_nothing() {
    let mut bench = Bench::with_fleet(10);
    for (waves, expected) in [
        ("10%,1%,100%", ErrorCode::BadPlan),
        ("10%,region=mars,100%", ErrorCode::RolloutImpossible),
        ("10%,env=canray,100%", ErrorCode::RolloutImpossible),
        ("env=canray,100%", ErrorCode::RolloutImpossible),
    ] {
        assert_eq!(code(bench.publish(with_plan("2", plan(waves)))), expected);
        assert_eq!(
            code(bench.read(Read::dry_run(with_plan("2", plan(waves)), deltafan_core::Role::Publisher))),
            expected
        );
    }
    assert_eq!(bench.info().version, v(1));
    bench.write(Write::delete()).unwrap();
    assert_eq!(code(bench.publish(with_plan("2", plan("10%,100%")))), ErrorCode::RolloutImpossible);
}

#[test]
fn a_policy_applies_unless_skipped_and_a_dry_run_names_the_edges_it_would_reach() {
    let mut bench = Bench::with_fleet(20);
    let policy = SettingsChange { rollout_policy: Some(Some(plan("10%,100%"))), ..SettingsChange::default() };
    bench.write(Write::settings(policy)).unwrap();
    assert!(
        !reply!(Published, bench.publish(PublishRequest { now: true, ..changes(&[("a", "2")]) })).rolling_out
    );

    let dry =
        reply!(DryRun, bench.read(Read::dry_run(changes(&[("a", "3")]), deltafan_core::Role::Publisher)));
    assert_eq!(dry.diff.changed, 1);
    assert_eq!(dry.online, 20);
    assert_eq!(bench.info().version, v(2));
    assert_eq!(reply!(Published, bench.publish(changes(&[("a", "3")]))).digest, dry.digest);
    let mut canaries: Vec<_> =
        admitted(&bench).iter().map(|slot| format!("e{slot}").parse().unwrap()).collect();
    canaries.sort();
    assert_eq!(canaries.len(), 2);
    assert_eq!(&dry.waves[0].examples, &canaries);
}
