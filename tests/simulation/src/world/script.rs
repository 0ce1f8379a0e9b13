//! The course of a run: a fleet, a storm, a calm, and one publish under observation.

use std::time::Duration;

use deltafan_center::machine::{Read, Reply};

use super::{MESSAGES, STATE, World, edge::Transport, network::Way};
use crate::facts::Fact;

const STORM_STEPS: usize = 40;
/// The calm outlasts a dead connection's minute and the redelivery that follows it.
const CALM_ROUNDS: usize = 5;
const CALM_ROUND_MS: u64 = 30_000;
const TRIAL_MS: u64 = 2500;

impl World {
    pub(super) fn play(&mut self) {
        self.start_fleet();
        self.storm();
        self.calm();
        self.trial();
        self.settle();
    }

    fn start_fleet(&mut self) {
        self.start_center();
        (0..self.relays.len()).for_each(|relay| self.start_relay(relay));
        (0..self.random.usize(2..=5)).for_each(|_| self.add_edge(STATE, false));
        (0..self.random.usize(1..=2)).for_each(|_| self.add_edge(MESSAGES, false));
        self.add_edge(STATE, true);
        self.publish("", false);
        self.send_message(false);
        self.pass(1000);
    }

    fn storm(&mut self) {
        self.stormy = true;
        let (happenings, backup_step) = (self.choose_happenings(), self.random.usize(..STORM_STEPS / 2));
        for step in 0..STORM_STEPS {
            if step == backup_step {
                self.center.backup = Some(self.center.rows.clone());
            }
            self.let_one_happen(&happenings);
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
            self.mend();
        }
        self.settle();
    }

    /// Notes where the center stands. A deleted channel has no status, and is judged after the trial.
    fn settle(&mut self) {
        self.pass(CALM_ROUND_MS);
        [STATE, MESSAGES].into_iter().for_each(|channel| self.audit(channel));
        self.pass(CALM_ROUND_MS);
        self.read_histories();
        for channel in [STATE, MESSAGES] {
            self.read_ledger(channel);
            self.read(channel, Read::Info, move |world, reply| {
                let Reply::Channel(info) = reply else { return };
                let audited = |node: &super::edge::EdgeNode| {
                    node.channel == channel && node.id().is_some() && node.transport != Transport::Pull
                };
                let drifted = (0..world.edges.len())
                    .filter(|edge| audited(&world.edges[*edge]) && world.edges[*edge].disk.drifted);
                let (version, digest) = (info.version.get(), info.digest.to_string());
                world.note(Fact::Settled { channel, version, digest, drifted: drifted.collect() });
            });
        }
        self.pass(1000);
    }

    fn trial(&mut self) {
        let until = self.now + Duration::from_millis(TRIAL_MS);
        let (stuck_edge, stuck_relay) = (0, self.random.usize(..self.relays.len()));
        self.edges[stuck_edge].pipe.into_iter().for_each(|pipe| self.stall(pipe, Way::Down, until));
        self.link_of(stuck_relay).into_iter().for_each(|link| self.stall(link, Way::Down, until));
        self.center.next_commit_ms = Some(TRIAL_MS);
        self.send_message(false);

        let write = self.publish("", false);
        let is_free =
            |edge: &usize| self.edges[*edge].channel == STATE && self.edges[*edge].relay != stuck_relay;
        let unaffected = (stuck_edge + 1..self.edges.len()).filter(is_free).collect();
        let shards = self.relays.iter().map(|relay| relay.shards()).sum();
        self.note(Fact::TrialBegan { write, unaffected, relays: self.relays.len(), shards });
        self.pass(TRIAL_MS - 1);
        self.note(Fact::TrialEnded);
    }
}
