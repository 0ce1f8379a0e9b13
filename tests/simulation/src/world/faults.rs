//! All that can happen during the storm.

use std::time::Instant;

use super::{
    MESSAGES, STATE, World,
    application::{Disk, Flaw},
    network::Way,
};
use crate::facts::{Fact, Relay};

type Action = (&'static str, u32, fn(&mut World));

/// Each with its weight.
const WORK: [Action; 26] = [
    ("publish", 14, |world| _ = world.publish(None)),
    ("publish that some refuse", 3, |world| _ = world.publish(Some(Flaw::SomeRefuse))),
    ("rollout", 6, |world| _ = world.roll_out(None)),
    ("bad rollout", 5, |world| {
        let flaw = world.random.choice([Flaw::AllRefuse, Flaw::SomeRefuse]);
        world.roll_out(flaw);
    }),
    ("promote or abort", 2, |world| {
        let promote = world.random.bool();
        world.steer_rollout(promote);
    }),
    ("message", 8, |world| {
        let ttl = world.some_ttl();
        world.send_message(ttl);
    }),
    ("batch", 3, |world| {
        let ttl = world.some_ttl();
        world.send_batch(ttl);
        world.after(200..5000, |world| world.wait_for_all(MESSAGES));
    }),
    ("cancel", 2, World::cancel_message),
    ("results", 4, World::read_some_results),
    ("retry", 2, |world| [STATE, MESSAGES].into_iter().for_each(|channel| world.retry(channel))),
    ("list of edges for an earlier version", 3, World::read_ledger_of_recent_versions),
    ("rollback", 2, |world| world.roll_back(None)),
    ("rollback over several versions", 2, World::roll_back_several_versions),
    ("incidents resolved", 2, World::resolve_incidents),
    ("channel made public", 1, World::make_public),
    ("secret published", 2, World::publish_a_secret),
    ("new edge", 1, |world| {
        let channel = world.some_channel();
        let presence = world.some_presence();
        world.add_edge(channel, presence);
    }),
    ("pod replaced", 2, World::replace_a_pod),
    ("forget of any edge", 1, |world| world.with_some_edge(|world, edge| world.forget(edge, |_| {}))),
    ("enrolment under any id", 2, |world| world.with_some_edge(World::enrol)),
    ("deletion", 1, World::delete_channel),
    ("collection", 3, World::collect_blobs),
    ("audit", 2, |world| world.audit(STATE)),
    ("list of edges", 4, |world| {
        [STATE, MESSAGES].into_iter().for_each(|channel| world.read_ledger(channel, |_| {}))
    }),
    ("status", 4, |world| world.ask_about_something(None)),
    ("wait", 6, |world| {
        let percent = [1, 50, 100, 100][world.random.usize(..4)];
        world.ask_about_something(Some(percent));
    }),
];

const FAULTS: [Action; 25] = [
    ("center crash", 4, World::crash_center),
    ("center's disk full", 2, |world| world.center.disk_full_until = Some(world.moment_in(500..4000))),
    ("clock jump", 2, |world| {
        let by_ms = world.random.i64(-7_200_000..7_200_000);
        world.center.clock_ahead_ms += by_ms;
        world.note(Fact::ClockJumped { by_ms });
    }),
    ("restore from backup", 2, World::restore_center),
    ("relay crash", 3, |world| world.crash_relay(false)),
    ("relay crash without disk", 2, |world| world.crash_relay(true)),
    ("partition", 4, |world| {
        let relay = world.random.usize(..world.relays.len());
        let until = world.moment_in(0..10_000);
        world.cut_off(relay, until);
    }),
    ("relay move", 3, |world| {
        let (relay, index) = (world.random.usize(..world.relays.len()), world.random.usize(..2));
        world.dial(relay, index);
    }),
    ("slow link", 3, |world| {
        let (relay, until) = (world.random.usize(..world.relays.len()), world.moment_in(1000..8000));
        let way = if world.random.bool() { Way::Up } else { Way::Down };
        world.link_of(relay).into_iter().for_each(|link| world.stall(link, way, until));
    }),
    ("edge crash", 4, |world| world.crash_edge(false)),
    ("edge crash without disk", 2, |world| world.crash_edge(true)),
    ("edge stop", 3, |world| {
        let edge = world.random.usize(..world.edges.len());
        world.stop_edge(edge);
        world.after(0..20_000, move |world| world.start_edge(edge));
    }),
    ("wait without an edge", 2, |world| world.with_some_edge(World::wait_without)),
    ("reboot with no return", 1, |world| world.with_some_edge(World::retire_edge)),
    ("stop and forget", 2, |world| world.with_some_edge(World::stop_and_forget)),
    ("deadly publish", 1, World::wait_for_a_deadly_version),
    ("deadly rollout", 2, |world| {
        let flaw = world.random.choice([Flaw::Kills, Flaw::Bricks]);
        world.roll_out(flaw);
    }),
    ("expiry behind a partition", 1, World::let_a_message_expire_behind_a_partition),
    ("center crash after a listing", 1, World::crash_after_listing_a_new_edge),
    ("edge asleep", 2, |world| {
        let edge = world.random.usize(..world.edges.len());
        world.kill_edge(edge);
        world.after(10_000..30_000, move |world| world.start_edge(edge));
    }),
    ("edge move", 5, |world| {
        let edge = world.random.usize(..world.edges.len());
        let relay = world.random.usize(..world.relays.len());
        world.move_edge(edge, relay);
    }),
    ("broken connection", 4, |world| {
        let edge = world.random.usize(..world.edges.len());
        world.edges[edge]
            .pipe
            .into_iter()
            .for_each(|pipe| world.break_connection(edge, pipe, world.edges[edge].relay));
    }),
    ("slow edge", 3, |world| {
        let (edge, until) = (world.random.usize(..world.edges.len()), world.moment_in(1000..10_000));
        world.edges[edge].pipe.into_iter().for_each(|pipe| world.stall(pipe, Way::Down, until));
    }),
    ("late nack", 2, |world| {
        let edge = world.random.usize(..world.edges.len());
        world.take_ack_back(edge);
    }),
    ("drift", 1, |world| {
        let edge = world.random.usize(..world.edges.len());
        world.edges[edge].disk.drifted = true;
    }),
];

/// Lets a test see that its seeds reach each.
#[cfg(test)]
pub(crate) fn fault_names() -> [&'static str; FAULTS.len()] {
    FAULTS.map(|(name, ..)| name)
}

impl World {
    /// What may happen under this seed. Leaving out some faults lets the rest go deep.
    pub(super) fn choose_actions(&mut self) -> Vec<Action> {
        WORK.into_iter().chain(FAULTS.into_iter().filter(|_| self.random.u8(..3) > 0)).collect()
    }

    pub(super) fn let_one_happen(&mut self, actions: &[Action]) {
        let mut draw = self.random.u32(..actions.iter().map(|(_, weight, _)| weight).sum::<u32>());
        for (name, weight, happen) in actions {
            if draw < *weight {
                self.note(Fact::Happened(name));
                return happen(self);
            }
            draw -= weight;
        }
    }

    pub(super) fn cut_off(&mut self, relay: Relay, until: Instant) {
        self.relays[relay].cut_off_until = Some(until);
        if let Some(link) = self.link_of(relay) {
            self.break_link(link);
        }
    }

    pub(super) fn crash_center(&mut self) {
        self.kill_center();
        self.after(0..4000, Self::start_center);
    }

    fn restore_center(&mut self) {
        let Some(backup) = self.center.backup.clone() else { return };
        self.crash_center();
        (self.center.rows, self.center.blobs) = backup;
        if self.bug.marks_restores {
            let now = self.center_now().wall;
            deltafan_center::machine::mark_restored(&mut self.center.rows, now);
        }
        self.center.stored_rollout = None;
        self.note(Fact::Restored);
    }

    fn crash_relay(&mut self, loses_disk: bool) {
        let relay = self.random.usize(..self.relays.len());
        self.kill_relay(relay);
        if loses_disk {
            (self.relays[relay].disk, self.relays[relay].blobs) = Default::default();
        }
        self.after(0..6000, move |world| world.start_relay(relay));
    }

    fn crash_edge(&mut self, loses_disk: bool) {
        let edge = self.random.usize(..self.edges.len());
        self.kill_edge(edge);
        if self.random.bool() {
            self.edges[edge].disk.saved.recent = None;
        }
        if loses_disk {
            self.edges[edge].disk = Disk::default();
            self.note(Fact::LostDisk { edge });
        }
        self.after(0..12_000, move |world| world.start_edge(edge));
    }
}
