//! The course of a run: a fleet, a storm, a calm, and then a publish and a rollout under observation.

use std::time::Duration;

use deltafan_api::StatusQuery;
use deltafan_center::machine::{Read, Settings};

use super::{
    MESSAGES, STATE, World,
    links::choose_addresses,
    network::Way,
    operator::{LONG_TTL, List},
    relay::RelayNode,
};
use crate::facts::{Channel, Fact, Presence};

const STORM_STEPS: usize = 40;
/// The calm outlasts a dead connection's minute and the redelivery that follows it.
const CALM_ROUNDS: usize = 4;
const CALM_ROUND_MS: u64 = 30_000;
const TRIAL_MS: u64 = 2500;
/// By then the trial's publish is the newest version.
const TRIAL_COMMIT_MS: u64 = 200;
/// By then those that were stuck in the trial have caught up.
const RECOVERY_MS: u64 = 10_000;
/// If its goodbye goes to another relay, an edge that pulls counts as online for up to this long.
const PULLING_EDGE_LINGERS_MS: u64 = 100_000;
/// Longer than a wave's timeouts and its bake together.
const SLEEP_MS: u64 = 25_000;

impl World {
    pub(super) fn play(&mut self) {
        self.start_fleet();
        self.storm();
        self.calm();
        self.trial();
        self.calm_rollout();
        self.settle();
    }

    fn start_fleet(&mut self) {
        self.operator.list = [None, None, Some(List::InMemory), Some(List::Blob)][self.random.usize(..4)];
        if self.one_in(3) {
            self.note(Fact::Happened("flat fleet"));
        } else {
            self.grow_tree();
        }
        let settings = &self.center.settings;
        self.note(Fact::Retention {
            history_versions: settings.history_versions,
            forget_after_ms: settings.forget_after.as_millis() as u64,
            forget_ephemeral_after_ms: settings.forget_ephemeral_after.as_millis() as u64,
        });
        self.start_center();
        (0..self.relays.len()).for_each(|relay| self.start_relay(relay));
        for (channel, edges) in [(STATE, 2..=5), (MESSAGES, 1..=2)] {
            for _ in 0..self.random.usize(edges) {
                let presence = self.some_presence();
                self.add_edge(channel, presence);
            }
        }
        self.add_observer(STATE);
        if self.one_in(4) {
            self.note(Fact::Happened("first versions in the storm"));
        } else {
            self.publish(None);
            self.send_message(LONG_TTL);
        }
        self.pass(1000);
        if self.one_in(3) {
            self.make_public();
        }
    }

    pub(super) fn some_presence(&mut self) -> Presence {
        match self.random.u8(..4) {
            0 => Presence::Ephemeral,
            1 => Presence::Intermittent,
            _ => Presence::Steady,
        }
    }

    fn grow_tree(&mut self) {
        let more = RelayNode::new(self.relays.len(), &mut self.random);
        self.relays.push(more);
        let count = self.relays.len();
        for (relay, node) in self.relays.iter_mut().enumerate() {
            node.addresses = choose_addresses(relay, count, &mut self.random);
        }
    }

    fn storm(&mut self) {
        self.stormy = true;
        if self.one_in(6) {
            self.note(Fact::Happened("churn"));
            self.churn();
        }
        let (actions, backup_step) = (self.choose_actions(), self.random.usize(..STORM_STEPS / 2));
        for step in 0..STORM_STEPS {
            if step == backup_step {
                self.center.backup = Some((self.center.rows.clone(), self.center.blobs.clone()));
                self.note(Fact::BackedUp);
            }
            self.let_one_happen(&actions);
            // Often within one round trip, so that things cross.
            let pause_ms = if self.random.bool() { self.random.u64(..60) } else { self.random.u64(..2500) };
            self.pass(pause_ms);
        }
        self.stormy = false;
        self.note(Fact::Remark("the storm is over".into()));
    }

    fn calm(&mut self) {
        for _ in 0..CALM_ROUNDS {
            self.pass(CALM_ROUND_MS);
            self.resolve_incidents();
        }
        // Every timer has fired by now, and the dead must still be missed.
        self.wait_for_recent_versions(STATE);
        self.wait_for_recent_versions(MESSAGES);
        self.pass(CALM_ROUND_MS / 2);
        self.clear_away_the_dead();
        self.pass(CALM_ROUND_MS / 2);
        self.resolve_incidents();
        self.settle();
        self.note(Fact::Calm { running: self.living() });
    }

    /// Notes where the center stands. A deleted channel has no status, and is judged after the trial.
    fn settle(&mut self) {
        self.pass(CALM_ROUND_MS);
        [STATE, MESSAGES].into_iter().for_each(|channel| self.audit(channel));
        self.pass(CALM_ROUND_MS);
        self.read_histories();
        self.read_all_results();
        for channel in [STATE, MESSAGES] {
            self.read_ledger(channel, move |world| {
                world.read_status(channel, StatusQuery::default(), None, move |world| {
                    world.note_settled(channel)
                });
            });
        }
        self.pass(1000);
    }

    fn note_settled(&mut self, channel: Channel) {
        self.read(channel, Read::info, move |world, info| {
            let mut running = world.living();
            running.retain(|edge| world.edges[*edge].channel == channel);
            let mut drifted = world.living_edges_of(channel);
            drifted.retain(|edge| world.edges[*edge].disk.drifted);
            let digest = info.digest.expect("only viewers get none").to_string();
            world.note(Fact::Settled { channel, version: info.version.get(), digest, running, drifted });
        });
    }

    fn trial(&mut self) {
        let until = self.now + Duration::from_millis(TRIAL_MS);
        let stuck_edge = self.living_edges_of(STATE)[0];
        let stuck_relay = self.random.usize(..self.relays.len());
        self.edges[stuck_edge].pipe.into_iter().for_each(|pipe| self.stall(pipe, Way::Down, until));
        self.link_of(stuck_relay).into_iter().for_each(|link| self.stall(link, Way::Down, until));
        self.center.next_commit_ms = Some(TRIAL_MS);
        self.send_message(LONG_TTL);

        let write = self.publish(None);
        let is_free = |edge: &usize| {
            *edge != stuck_edge
                && self.edges[*edge].channel == STATE
                && self.upwards(self.edges[*edge].relay).all(|relay| relay != stuck_relay)
        };
        let unaffected = self.living().into_iter().filter(is_free).collect();
        let shards = self.relays.iter().map(|relay| relay.shards()).sum();
        let depths: Vec<_> = (0..self.relays.len()).map(|relay| self.upwards(relay).count()).collect();
        let (relays, tiers) = (
            depths.iter().filter(|depth| **depth == 1).count(),
            depths.iter().max().map_or(1, |most| *most as u64),
        );
        self.note(Fact::TrialBegan { write, unaffected, relays, tiers, shards });
        self.pass(TRIAL_COMMIT_MS);
        // This wait cannot be reached before the stuck edge reads again.
        self.wait_for_all(STATE);
        self.pass(TRIAL_MS - TRIAL_COMMIT_MS - 1);
        self.note(Fact::TrialEnded);
    }

    /// The center knows every edge, so the size of each wave is known exactly. Some devices sleep through its start.
    fn calm_rollout(&mut self) {
        self.pass(RECOVERY_MS);
        let remembers_sleepers = self.center.settings.forget_after == Settings::default().forget_after;
        let mut sleepers = self.living_edges_of(STATE);
        sleepers.retain(|edge| {
            remembers_sleepers
                && self.edges[*edge].habits.presence == Presence::Intermittent
                && self.random.bool()
        });
        for edge in &sleepers {
            self.stop_edge(*edge);
        }
        if !sleepers.is_empty() {
            self.pass(PULLING_EDGE_LINGERS_MS);
        }
        let write = self.roll_out(None);
        self.note(Fact::GoodRollout { write });
        if !sleepers.is_empty() {
            self.note(Fact::Happened("rollout with devices asleep"));
            self.pass(SLEEP_MS);
        }
        for edge in sleepers {
            // If it woke in another region, the wave for its own could be left with nobody to confirm.
            let relay = self.edges[edge].relay;
            self.start_edge(edge);
            self.move_edge(edge, relay);
        }
    }
}
