//! The course of a run: a fleet, a storm, a calm, and then a publish and a rollout under observation.

use std::time::Duration;

use deltafan_center::machine::{Read, Reply};

use super::{
    MESSAGES, STATE, World, edge::EdgeNode, links::choose_addresses, network::Way, operator::List,
    relay::RelayNode,
};
use crate::facts::{Channel, Fact};

const STORM_STEPS: usize = 40;
/// The calm outlasts a dead connection's minute and the redelivery that follows it.
const CALM_ROUNDS: usize = 5;
const CALM_ROUND_MS: u64 = 30_000;
const TRIAL_MS: u64 = 2500;
/// By then the trial's publish is the newest version.
const TRIAL_COMMIT_MS: u64 = 200;
/// By then those that were stuck in the trial have caught up.
const RECOVERY_MS: u64 = 10_000;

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
        self.start_center();
        (0..self.relays.len()).for_each(|relay| self.start_relay(relay));
        (0..self.random.usize(2..=5)).for_each(|_| self.add_edge(STATE, false));
        (0..self.random.usize(1..=2)).for_each(|_| self.add_edge(MESSAGES, false));
        self.add_edge(STATE, true);
        self.publish("", false);
        self.send_message(false);
        self.pass(1000);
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
        let (actions, backup_step) = (self.choose_actions(), self.random.usize(..STORM_STEPS / 2));
        for step in 0..STORM_STEPS {
            if step == backup_step {
                self.center.backup = Some((self.center.rows.clone(), self.center.blobs.clone()));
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
        self.settle();
        self.note(Fact::Calm);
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
                world.read_status(channel, None, None, move |world| world.note_settled(channel));
            });
        }
        self.pass(1000);
    }

    fn note_settled(&mut self, channel: Channel) {
        self.read(channel, Read::Info, move |world, reply| {
            let Reply::Channel(info) = reply else { return };
            let is_drifted =
                |node: &EdgeNode| node.channel == channel && node.id().is_some() && node.disk.drifted;
            let drifted = (0..world.edges.len()).filter(|edge| is_drifted(&world.edges[*edge])).collect();
            let (version, digest) =
                (info.version.get(), info.digest.expect("only viewers get none").to_string());
            world.note(Fact::Settled { channel, version, digest, drifted });
        });
    }

    fn trial(&mut self) {
        let until = self.now + Duration::from_millis(TRIAL_MS);
        let (stuck_edge, stuck_relay) = (0, self.random.usize(..self.relays.len()));
        self.edges[stuck_edge].pipe.into_iter().for_each(|pipe| self.stall(pipe, Way::Down, until));
        self.link_of(stuck_relay).into_iter().for_each(|link| self.stall(link, Way::Down, until));
        self.center.next_commit_ms = Some(TRIAL_MS);
        self.send_message(false);

        let write = self.publish("", false);
        let is_free = |edge: &usize| {
            self.edges[*edge].channel == STATE
                && self.upwards(self.edges[*edge].relay).all(|relay| relay != stuck_relay)
        };
        let unaffected = (stuck_edge + 1..self.edges.len()).filter(is_free).collect();
        let shards = self.relays.iter().map(|relay| relay.shards()).sum();
        let depths: Vec<_> = (0..self.relays.len()).map(|relay| self.upwards(relay).count()).collect();
        let (relays, tiers) = (
            depths.iter().filter(|depth| **depth == 1).count(),
            depths.iter().max().map_or(1, |most| *most as u64),
        );
        self.note(Fact::TrialBegan { write, unaffected, relays, tiers, shards });
        self.pass(TRIAL_COMMIT_MS);
        // This wait cannot be reached before the stuck edge reads again.
        self.read_status(STATE, None, Some(100), |_| {});
        self.pass(TRIAL_MS - TRIAL_COMMIT_MS - 1);
        self.note(Fact::TrialEnded);
    }

    /// With every edge online, the size of each wave is known exactly.
    fn calm_rollout(&mut self) {
        self.pass(RECOVERY_MS);
        self.publish("", true);
    }
}
