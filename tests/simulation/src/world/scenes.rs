//! Runs of several steps that chance alone would seldom put together. The storm goes on around them.

use std::time::Duration;

use super::{MESSAGES, STATE, World, application::Flaw};
use crate::facts::Edge;

impl World {
    pub(super) fn wait_without(&mut self, edge: Edge) {
        self.kill_edge(edge);
        self.after(500..1000, |world| world.read_ledger(STATE, |_| {}));
        self.after(1500..2000, |world| _ = world.publish(None));
        self.after(2500..3000, |world| world.wait_for_all(STATE));
        self.after(5000..15_000, move |world| world.start_edge(edge));
    }

    /// The second round of waits comes after the short timers have fired.
    pub(super) fn wait_for_a_deadly_version(&mut self) {
        self.publish(Some(Flaw::Kills));
        self.after(100..1000, |world| world.wait_for_all(STATE));
        self.after(5000..25_000, |world| world.wait_for_recent_versions(STATE));
    }

    pub(super) fn roll_back_several_versions(&mut self) {
        let target = self.recent_versions(STATE).pop();
        self.roll_back(target);
        self.after(1000..15_000, |world| world.wait_for_recent_versions(STATE));
    }

    /// The relays hold a message when they lose the center, and its edge comes back too late for it.
    pub(super) fn let_a_message_expire_behind_a_partition(&mut self) {
        let edges = self.living_edges_of(MESSAGES);
        let Some(edge) = self.random.choice(edges) else { return };
        self.stop_edge(edge);
        self.send_message(Duration::from_secs(3));
        self.after(200..1500, |world| {
            let until = world.moment_in(6000..12_000);
            for relay in 0..world.relays.len() {
                world.cut_off(relay, until);
            }
        });
        self.after(2500..7000, move |world| world.start_edge(edge));
    }

    pub(super) fn publish_a_secret(&mut self) {
        self.make_private();
        self.after(100..500, |world| _ = world.publish(None));
    }

    /// The center dies before it would have written its ledger unasked.
    pub(super) fn crash_after_listing_a_new_edge(&mut self) {
        let edge = self.edges.len();
        let presence = self.some_presence();
        self.add_edge(STATE, presence);
        self.after(700..1000, move |world| {
            world.read_ledger(STATE, move |world| {
                world.after(0..1, move |world| {
                    world.kill_edge(edge);
                    world.crash_center();
                    world.after(4000..5000, |world| _ = world.publish(None));
                    world.after(5000..6000, |world| world.wait_for_all(STATE));
                    world.after(8000..20_000, move |world| world.start_edge(edge));
                });
            });
        });
    }
}
