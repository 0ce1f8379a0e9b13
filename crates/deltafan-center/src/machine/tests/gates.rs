//! Gates, with canaries that reboot, devices that sleep and pods that vanish.

use std::collections::BTreeMap;
use std::time::Duration;

use deltafan_api::{NextWave, RolloutCommand, RolloutState, WaveState};
use deltafan_core::Presence;

use super::bench::*;
use super::presence::{fleet_of, forget};
use super::rollouts::{admitted, pass_wave, plan, rollout, with_plan};
use crate::machine::*;

fn waiting_for(bench: &mut Bench) -> usize {
    let rollout = rollout(bench);
    rollout.waves[rollout.wave].waiting_for.len()
}

#[test]
fn canaries_that_ack_and_never_return_from_their_reboot_stop_the_version() {
    for (presence, state) in
        [(Presence::Steady, RolloutState::RolledBack), (Presence::Intermittent, RolloutState::Running)]
    {
        let mut bench = fleet_of(presence, 40);
        let canaries = bench.join(RELAY, "canary", 4, "env=canary");
        bench.publish(with_plan("2", plan("env=canary,100%"))).unwrap();
        bench.ack(RELAY, 2, canaries.clone());
        bench.say_goodbye(RELAY, canaries[..2].to_vec());
        for _ in 0..100 {
            bench.pass(seconds(10));
            bench.ack(RELAY, 2, canaries[2..].to_vec());
        }
        let rollout = rollout(&mut bench);
        assert_eq!(rollout.state, state, "{presence}");
        assert_eq!(rollout.wave, 0, "{presence}");
        assert_eq!(rollout.exposed, 4, "{presence}");
    }
}

#[test]
fn canaries_that_return_from_their_reboot_pass_it() {
    for presence in [Presence::Steady, Presence::Intermittent] {
        let mut bench = fleet_of(presence, 40);
        bench.publish(with_plan("2", plan("10%,100%"))).unwrap();
        let canaries = admitted(&bench);
        bench.ack(RELAY, 2, canaries.clone());
        bench.say_goodbye(RELAY, canaries.clone());
        bench.pass(seconds(120));
        bench.rejoin(RELAY, canaries.clone());
        bench.ack(RELAY, 2, canaries);
        assert_eq!(rollout(&mut bench).wave, 1, "{presence}");
    }
}

#[test]
fn an_edge_that_comes_after_the_bake_must_confirm_twice_too() {
    let mut bench = Bench::with_fleet(10);
    let first = bench.join(RELAY, "canary", 1, "env=canary");
    bench.publish(with_plan("2", plan("env=canary,100%"))).unwrap();
    bench.ack(RELAY, 2, first.clone());
    bench.pass(seconds(30));
    let late = bench.join(RELAY, "late", 1, "env=canary");
    bench.ack(RELAY, 2, [first, late.clone()].concat());
    assert_eq!(rollout(&mut bench).waves[0].state, WaveState::Verifying);
    bench.pass(seconds(1));
    assert_eq!(bench.relays[RELAY].probed().last(), Some(&late));
    bench.ack(RELAY, 2, late);
    assert_eq!(rollout(&mut bench).wave, 1);
}

#[test]
fn a_wave_of_sleeping_devices_waits_for_them_and_is_not_skipped() {
    let mut bench = fleet_of(Presence::Intermittent, 5);
    bench.join(RELAY, "canary", 1, "env=canary");
    bench.leave(RELAY, 0..5);
    bench.publish(with_plan("2", plan("env=canary,10%,50%,100%"))).unwrap();
    pass_wave(&mut bench);
    for _ in 0..2 {
        bench.pass(seconds(DAY));
        let waiting = rollout(&mut bench);
        assert_eq!(waiting.state, RolloutState::Running);
        assert_eq!(waiting.wave, 2);
        assert_eq!(waiting.exposed, 1);
        assert_eq!(waiting.waves[2].asleep, 2);
        assert_eq!(waiting.waves[2].waiting_for.len(), 2);
        bench.restart();
        bench.connect(RELAY);
    }

    bench.rejoin(RELAY, 0..5);
    assert_eq!(admitted(&bench).len(), 3);
    assert_eq!(waiting_for(&mut bench), 0);
    pass_wave(&mut bench);
    pass_wave(&mut bench);
    assert_eq!(rollout(&mut bench).state, RolloutState::Done);
}

#[test]
fn a_wave_passes_without_its_sleepers_once_half_of_it_has_confirmed() {
    let mut bench = fleet_of(Presence::Intermittent, 10);
    let canaries = bench.join(RELAY, "canary", 4, "env=canary");
    bench.leave(RELAY, canaries[1..].to_vec());
    bench.publish(with_plan("2", plan("env=canary,100%"))).unwrap();
    pass_wave(&mut bench);
    bench.pass(seconds(HOUR));
    assert_eq!(waiting_for(&mut bench), 3);

    // The timeout starts when it wakes, and not when the wave opened.
    bench.rejoin(RELAY, [canaries[1]]);
    bench.pass(seconds(200));
    pass_wave(&mut bench);
    assert_eq!(rollout(&mut bench).wave, 1);
}

#[test]
fn a_wave_whose_servers_were_all_down_already_waits_until_they_are_forgotten() {
    let mut bench = Bench::with_fleet(1);
    bench.join(RELAY, "canary", 1, "env=canary");
    bench.leave(RELAY, [0]);
    bench.publish(with_plan("2", plan("env=canary,100%"))).unwrap();
    pass_wave(&mut bench);
    bench.pass(seconds(HOUR));
    assert_eq!(waiting_for(&mut bench), 1);
    forget(&mut bench, &[0]);
    bench.pass(seconds(31));
    assert_eq!(rollout(&mut bench).state, RolloutState::Done);
}

#[test]
fn a_pod_that_vanishes_while_it_is_held_is_never_on_the_versions_list() {
    let mut bench = fleet_of(Presence::Ephemeral, 10);
    bench.join(RELAY, "canary", 1, "env=canary");
    bench.publish(with_plan("2", plan("env=canary,100%"))).unwrap();
    let wait = bench.wait(100.0);
    bench.leave(RELAY, [0]);
    pass_wave(&mut bench);
    pass_wave(&mut bench);
    assert_eq!(bench.reached(wait), Some(true));
}

#[test]
fn the_next_wave_says_how_many_edges_a_promote_really_admits() {
    for (waves, index, edges) in
        [("env=canary,10%,100%", 2, 90), ("env=canary,50%", 1, 90), ("env=canary,50%,100%", 1, 40)]
    {
        let mut bench = Bench::with_fleet(90);
        bench.join(RELAY, "canary", 10, "env=canary");
        bench.publish(with_plan("2", plan(waves))).unwrap();
        let next = NextWave { wave: Some(index), edges, admits_everyone: edges == 90 };
        assert_eq!(rollout(&mut bench).next_wave, Some(next));
        let promoted = reply!(Rollout, bench.write(Write::promote(RolloutCommand::default())));
        assert_eq!(promoted.wave, index);
        assert_eq!(promoted.waves[index].edges, edges);
    }
}

#[test]
fn a_rollout_that_the_first_nack_ended_shows_the_later_ones_too() {
    let mut bench = Bench::with_fleet(10);
    let canaries = bench.join(RELAY, "canary", 3, "env=canary");
    bench.publish(with_plan("2", plan("env=canary,100%"))).unwrap();
    bench.nack(RELAY, 2, "syntax", [canaries[0]]);
    bench.nack(RELAY, 2, "no such file", canaries[1..].to_vec());
    bench.ack(RELAY, 3, 0..13);
    let ended = rollout(&mut bench);
    let reasons: Vec<_> = ended.reasons.iter().map(|it| (it.reason.as_str(), it.count)).collect();
    assert_eq!(ended.waves[0].failed, 3);
    assert_eq!(reasons, vec![("no such file", 2), ("syntax", 1)]);
}

#[test]
fn pods_that_are_replaced_in_the_bake_get_another_and_fail_if_none_outlives_one() {
    for (replacements, state, wave) in [(1, RolloutState::Running, 1), (100, RolloutState::RolledBack, 0)] {
        let mut bench = fleet_of(Presence::Ephemeral, 10);
        let mut canaries = bench.join(RELAY, "canary", 4, "env=canary");
        bench.publish(with_plan("2", plan("env=canary,100%"))).unwrap();
        for round in 0..30 {
            if round <= 2 {
                assert_eq!(rollout(&mut bench).wave, 0, "no pod has lived through a bake yet");
            }
            if rollout(&mut bench).wave == 1 {
                break;
            }
            bench.ack(RELAY, 2, canaries.clone());
            bench.pass(seconds(20));
            if round < replacements {
                bench.say_goodbye(RELAY, canaries);
                canaries = bench.join(RELAY, &format!("pod{round}-"), 4, "env=canary");
                bench.ack(RELAY, 2, canaries.clone());
            }
        }
        let ended = rollout(&mut bench);
        assert_eq!(ended.state, state, "{ended:?}");
        assert_eq!(ended.wave, wave, "{ended:?}");
    }
}

#[test]
fn a_first_wave_does_not_pass_because_its_sleepers_are_forgotten() {
    let mut bench = fleet_of(Presence::Intermittent, 3);
    let canary = bench.join(RELAY, "canary", 1, "env=canary");
    bench.leave(RELAY, canary);
    bench.publish(with_plan("2", plan("env=canary,100%"))).unwrap();
    bench.pass(seconds(31 * DAY));
    let ended = rollout(&mut bench);
    assert_eq!(ended.state, RolloutState::RolledBack);
    assert_eq!(ended.exposed, 0);
}

#[test]
fn pods_that_stop_after_their_wave_has_passed_do_not_fail_it() {
    let mut bench = fleet_of(Presence::Ephemeral, 10);
    let canaries = bench.join(RELAY, "canary", 20, "env=canary");
    bench.publish(with_plan("2", plan("env=canary,100%"))).unwrap();
    bench.nack(RELAY, 2, "disk full", [canaries[0]]);
    pass_wave(&mut bench);
    bench.say_goodbye(RELAY, canaries[1..5].to_vec());
    let going_on = rollout(&mut bench);
    assert_eq!(going_on.state, RolloutState::Running);
    assert_eq!(going_on.wave, 1);
}

#[test]
fn a_canary_that_goes_while_its_wave_is_being_stored_is_not_waited_for() {
    let mut bench = fleet_of(Presence::Ephemeral, 10);
    let canaries = bench.join(RELAY, "canary", 4, "env=canary");
    bench.holds_commits = true;
    bench.start_write(Write::publish(with_plan("2", plan("env=canary,100%"))));
    bench.say_goodbye(RELAY, [canaries[0]]);
    bench.holds_commits = false;
    bench.run();
    pass_wave(&mut bench);
    assert_eq!(rollout(&mut bench).wave, 1);
}

/// A hundred pods that live 300 s each, and never say goodbye. Each that goes is replaced at once.
struct Pods {
    bench: Bench,
    /// The second at which each slot's pod vanishes.
    ends: BTreeMap<u32, u64>,
    second: u64,
    /// Numbers the batches of new pods, to give each pod its own id.
    started: u32,
}

impl Pods {
    fn churning(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let ends = (0..100).map(|slot| (slot, random.u64(1..=300))).collect();
        let mut pods = Self { bench: fleet_of(Presence::Ephemeral, 100), ends, second: 0, started: 0 };
        for _ in 0..random.u64(130..430) {
            pods.pass_a_second(None);
        }
        pods
    }

    /// With `kills_after`, a pod vanishes that many seconds after it gets version 2.
    fn pass_a_second(&mut self, kills_after: Option<u64>) {
        self.second += 1;
        let exposed = admitted(&self.bench);
        for slot in &exposed {
            let end = self.ends.get_mut(slot).unwrap();
            if let Some(after) = kills_after {
                *end = (self.second + after).min(*end);
            }
        }
        let gone: Vec<_> =
            self.ends.extract_if(.., |_, end| *end <= self.second).map(|(slot, _)| slot).collect();
        self.bench.leave(RELAY, gone.clone());
        self.bench.ack(RELAY, 2, exposed);
        self.started += 1;
        let new = self.bench.join(RELAY, &format!("pod{}-", self.started), gone.len() as u32, "");
        self.ends.extend(new.iter().map(|slot| (*slot, self.second + 300)));
        self.bench.ack(RELAY, 1, new);
        self.bench.pass(Duration::from_secs(1));
    }

    fn roll_out(mut self, waves: &str, kills_after: Option<u64>) -> deltafan_api::Rollout {
        self.bench.publish(with_plan("2", plan(waves))).unwrap();
        for _ in 0..3600 {
            if rollout(&mut self.bench).state != RolloutState::Running {
                break;
            }
            self.pass_a_second(kills_after);
        }
        rollout(&mut self.bench)
    }
}

#[test]
fn a_good_version_passes_through_pods_that_vanish_at_their_usual_rate() {
    for seed in 0..10 {
        for waves in ["10%,100%", "1%,10%,100%"] {
            let ended = Pods::churning(seed).roll_out(waves, None);
            assert_eq!(ended.state, RolloutState::Done, "seed {seed}: {ended:?}");
        }
    }
}

#[test]
fn a_version_that_kills_those_pods_is_still_stopped_in_its_first_wave() {
    for seed in 0..5 {
        for (waves, kills_after) in [("10%,100%", 0), ("10%,100%", 5), ("10%,100%", 20), ("1%,100%", 20)] {
            let ended = Pods::churning(seed).roll_out(waves, Some(kills_after));
            assert_eq!(ended.state, RolloutState::RolledBack, "seed {seed}, after {kills_after}");
            assert_eq!(ended.wave, 0, "seed {seed}, after {kills_after}");
        }
    }
}
