//! What goes wrong in the storm, and what is put right for the calm.

use deltafan_client::Fault;
use deltafan_core::protocol::code;

use super::relays::Condition;
use super::{MINUTE_MS, SECOND_MS, World};
use crate::client::facts::{Channel, Fact, Relay};

struct Kind {
    name: &'static str,
    /// How often this kind is drawn, compared with the others.
    weight: u32,
    cause: fn(&mut World),
}

const KINDS: [Kind; 21] = [
    Kind { name: "client: publish", weight: 2, cause: World::publish_and_spread },
    Kind { name: "client: update lost", weight: 2, cause: World::publish_and_lose },
    Kind { name: "client: relay dies", weight: 3, cause: |world| world.afflict(Condition::Down) },
    Kind { name: "client: relay stalls", weight: 2, cause: |world| world.afflict(Condition::Stalled) },
    Kind { name: "client: relay goes stale", weight: 3, cause: |world| world.afflict(Condition::Stale) },
    Kind { name: "client: relay flaps", weight: 1, cause: |world| world.afflict(Condition::Flapping) },
    Kind {
        name: "client: relay refuses tokens",
        weight: 1,
        cause: |world| world.afflict(Condition::RefusingTokens),
    },
    Kind {
        name: "client: relay lacks a channel",
        weight: 1,
        cause: |world| world.afflict(Condition::LackingChannel),
    },
    Kind { name: "client: relay forges", weight: 1, cause: World::forge_briefly },
    Kind { name: "client: center goes down", weight: 1, cause: World::lose_center },
    Kind { name: "client: transports blocked", weight: 3, cause: World::block_transports },
    Kind {
        name: "client: connection cut",
        weight: 1,
        cause: |world| world.break_connection(Fault::Network("cut".into())),
    },
    Kind {
        name: "client: connection silent",
        weight: 1,
        cause: |world| world.break_connection(Fault::Silent),
    },
    Kind { name: "client: superseded", weight: 1, cause: |world| world.turn_away(code::SUPERSEDED) },
    Kind { name: "client: labels changed", weight: 3, cause: World::change_labels },
    Kind { name: "client: source replaced", weight: 1, cause: World::replace_source },
    Kind {
        name: "client: labels and source changed together",
        weight: 1,
        cause: World::change_labels_and_source,
    },
    Kind { name: "client: crash", weight: 2, cause: |world| world.crash(10 * SECOND_MS) },
    Kind { name: "client: long outage", weight: 1, cause: |world| world.crash(12 * MINUTE_MS) },
    Kind {
        name: "client: crash planned for the next token",
        weight: 1,
        cause: World::plan_crash_at_next_token,
    },
    Kind { name: "client: disk full", weight: 1, cause: World::fill_disk },
];

#[cfg(test)]
pub(in crate::client) fn fault_names() -> impl Iterator<Item = &'static str> {
    KINDS.iter().map(|kind| kind.name)
}

impl World {
    pub(super) fn cause_fault(&mut self) {
        let mut draw = self.random.u32(..KINDS.iter().map(|kind| kind.weight).sum::<u32>());
        for kind in &KINDS {
            if draw < kind.weight {
                self.note(Fact::Fault(kind.name));
                return (kind.cause)(self);
            }
            draw -= kind.weight;
        }
    }

    /// One relay is made healthy. The others may stay dead, stalled or stale, and any may keep its blocked transports.
    pub(super) fn begin_calm(&mut self) {
        self.is_stormy = false;
        self.free_disk();
        let chosen = self.random.usize(..self.relays.len());
        for relay in 0..self.relays.len() {
            let may_stay = matches!(
                self.relays[relay].condition,
                Condition::Down | Condition::Stalled | Condition::Stale
            );
            if relay == chosen || !may_stay {
                self.set_condition(relay, Condition::Healthy);
            }
            if self.random.bool() {
                self.relays[relay].blocked.clear();
            }
        }
        let relay =
            self.relays.iter().position(|node| node.condition == Condition::Healthy).expect("one was chosen");
        let rank = self.relays[relay].blocked.len();
        self.note(Fact::Calm { relay, rank });
        self.publish_everywhere();
        self.start_process();
        // The operator lets an edge in that has been refused a channel, which it asks for ever more seldom.
        if !(0..self.center.channel_count()).all(|channel| self.center.allows(self.source, channel)) {
            self.change_labels();
        }
    }

    pub(super) fn publish_everywhere(&mut self) {
        for channel in 0..self.center.channel_count() {
            self.publish(channel);
        }
        self.spread_versions();
    }

    fn publish(&mut self, channel: Channel) {
        self.center.versions[channel] += 1;
        self.note(Fact::Published { channel, version: self.center.versions[channel] });
    }

    fn publish_somewhere(&mut self) -> Channel {
        let channel = self.random.usize(..self.center.channel_count());
        self.publish(channel);
        channel
    }

    fn publish_and_spread(&mut self) {
        self.publish_somewhere();
        self.spread_versions();
    }

    fn publish_and_lose(&mut self) {
        let channel = self.publish_somewhere();
        self.lose_update(channel);
        self.spread_versions();
    }

    /// Half of the faults hit the relay that the client uses.
    fn pick_relay(&mut self) -> Relay {
        match self.relay_in_use() {
            Some(relay) if self.random.bool() => relay,
            _ => self.random.usize(..self.relays.len()),
        }
    }

    fn afflict(&mut self, condition: Condition) {
        let relay = self.pick_relay();
        let duration_ms = self.random.u64(SECOND_MS..8 * MINUTE_MS);
        self.afflict_for(relay, condition, duration_ms);
    }

    /// The relay recovers after `duration_ms`, unless the calm has begun or another fault has hit it.
    fn afflict_for(&mut self, relay: Relay, condition: Condition, duration_ms: u64) {
        self.set_condition(relay, condition);
        self.at(self.now_ms + duration_ms, move |world| {
            if world.is_stormy && world.relays[relay].condition == condition {
                world.set_condition(relay, Condition::Healthy);
            }
        });
    }

    /// This is brief because the client checks a signature at each try, which would take most of a seed's time.
    fn forge_briefly(&mut self) {
        let relay = self.pick_relay();
        self.afflict_for(relay, Condition::Forging, SECOND_MS);
    }

    fn lose_center(&mut self) {
        let duration_ms = self.random.u64(SECOND_MS..8 * MINUTE_MS);
        for relay in 0..self.relays.len() {
            if self.relays[relay].condition == Condition::Healthy {
                self.afflict_for(relay, Condition::Stale, duration_ms);
            }
        }
    }

    /// Blocks some of the best transports of one relay, or none, in place of those before. The last always gets through.
    fn block_transports(&mut self) {
        let relay = self.pick_relay();
        let count = self.random.usize(..self.settings.transports.len());
        self.note(Fact::Remark(format!("the first {count} transports do not reach relay {relay}")));
        self.relays[relay].blocked = self.settings.transports[..count].to_vec();
        self.review_connection();
    }

    fn change_labels(&mut self) {
        self.center.change_labels(self.source.family);
        self.review_connection();
    }

    /// An enrolled machine keeps its own token whatever its image holds, so only the others get a new one.
    fn replace_source(&mut self) {
        if !self.source.is_for_enrolment {
            self.source = self.center.issue_new_family(self.now_ms);
        }
    }

    /// An operator tries one way to give the edge another token, and then another way, before the first has worked.
    fn change_labels_and_source(&mut self) {
        // The relay hears of the revocation late, so the connection goes on meanwhile.
        self.center.change_labels(self.source.family);
        self.after(0..MINUTE_MS, |world| {
            if world.is_stormy {
                world.replace_source();
            }
            world.review_connection();
        });
    }

    fn plan_crash_at_next_token(&mut self) {
        if let Some(process) = &mut self.process {
            process.crashes_at_next_token = true;
        }
    }

    fn fill_disk(&mut self) {
        self.disk.is_full = true;
        self.note(Fact::DiskFilled);
        self.after(SECOND_MS..5 * MINUTE_MS, Self::free_disk);
    }

    fn free_disk(&mut self) {
        if std::mem::take(&mut self.disk.is_full) {
            self.note(Fact::DiskFreed);
        }
    }
}
