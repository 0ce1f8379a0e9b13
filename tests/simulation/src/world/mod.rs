//! A fleet in virtual time: the product's state machines, with a simulated network, disk and clock.

mod application;
mod blobs;
mod center;
mod commits;
mod edge;
mod faults;
mod links;
mod messages;
mod network;
mod operator;
#[cfg(test)]
mod pair;
mod questions;
mod relay;
mod reports;
mod scenes;
mod script;
mod turnover;

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use deltafan_core::{ChannelName, SigningKey};
use deltafan_link::{Down, Up};
#[cfg(test)]
pub(crate) use faults::fault_names;

use crate::facts::{Channel, Entry, Fact, MESSAGES, STATE};

type Event = Box<dyn FnOnce(&mut World)>;

/// A fault that a test plants, to show that a check can fail.
#[derive(Clone, Copy)]
pub(crate) struct Bug {
    /// These change each message on a link.
    pub(crate) down: fn(&mut Down),
    pub(crate) up: fn(&mut Up),
    /// Whether a restore leaves its mark in the store.
    pub(crate) marks_restores: bool,
    /// How far the time that relays tell their edges is behind the center's.
    pub(crate) time_lag_ms: u64,
}

impl Bug {
    pub(crate) const NONE: Self = Self { down: |_| {}, up: |_| {}, marks_restores: true, time_lag_ms: 0 };
}

struct World {
    random: fastrand::Rng,
    began: Instant,
    now: Instant,
    /// By time, and then in the order of their making.
    events: BTreeMap<(Instant, u64), Event>,
    serial: u64,
    /// While true, anything may be slow or lost.
    stormy: bool,
    key: SigningKey,
    journal: Vec<Entry>,
    /// Kept only for tests that look at the link's messages.
    link_log: Option<Vec<relay::LinkMessage>>,
    bug: Bug,

    pipes: Vec<network::Pipe>,
    ends: links::Ends,
    center: center::CenterNode,
    relays: Vec<relay::RelayNode>,
    edges: Vec<edge::EdgeNode>,
    operator: operator::Operator,
}

/// Everything that happens under `seed`.
pub(crate) fn run(seed: u64) -> Vec<Entry> {
    run_with_bug(seed, Bug::NONE)
}

pub(crate) fn run_with_bug(seed: u64, bug: Bug) -> Vec<Entry> {
    let mut world = World { bug, ..World::new(seed) };
    world.play();
    world.journal
}

fn name_of(channel: Channel) -> ChannelName {
    channel.parse().expect("the simulation's channels have good names")
}

fn channel_of(name: &ChannelName) -> Channel {
    if name.as_str() == STATE { STATE } else { MESSAGES }
}

impl World {
    fn new(seed: u64) -> Self {
        let (mut random, now) = (fastrand::Rng::with_seed(seed), Instant::now());
        Self {
            center: center::CenterNode::new(&mut random),
            relays: (0..random.usize(2..=3))
                .map(|number| relay::RelayNode::new(number, &mut random))
                .collect(),
            edges: Vec::new(),
            operator: operator::Operator::default(),
            pipes: Vec::new(),
            ends: BTreeMap::new(),
            random,
            began: now,
            now,
            events: BTreeMap::new(),
            serial: 0,
            stormy: false,
            key: SigningKey::from_seed(&[7; 32]),
            journal: Vec::new(),
            link_log: None,
            bug: Bug::NONE,
        }
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn at(&mut self, time: Instant, event: impl FnOnce(&mut Self) + 'static) {
        let order = (time.max(self.now), self.next_serial());
        self.events.insert(order, Box::new(event));
    }

    fn moment_in(&mut self, delay_ms: Range<u64>) -> Instant {
        self.now + Duration::from_millis(self.random.u64(delay_ms))
    }

    fn after(&mut self, delay_ms: Range<u64>, event: impl FnOnce(&mut Self) + 'static) {
        let time = self.moment_in(delay_ms);
        self.at(time, event);
    }

    fn pass(&mut self, span_ms: u64) {
        let until = self.now + Duration::from_millis(span_ms);
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= until) {
            self.now = next.key().0;
            next.remove()(self);
        }
        self.now = until;
    }

    fn one_in(&mut self, tries: u32) -> bool {
        self.random.u32(..tries) == 0
    }

    /// How long a hop, a commit or a job takes.
    fn latency_ms(&mut self) -> Range<u64> {
        if self.stormy && self.one_in(12) { 200..2500 } else { 1..40 }
    }

    fn note(&mut self, fact: Fact) {
        self.journal.push(Entry { at_ms: (self.now - self.began).as_millis() as u64, fact });
    }
}

/// Keeps one wake-up pending for a machine's earliest deadline.
#[derive(Default)]
struct Alarm(Option<Instant>);

impl Alarm {
    /// The time for which a wake-up must be scheduled, if the pending one does not do.
    fn reset(&mut self, deadline: Option<Instant>, now: Instant) -> Option<Instant> {
        self.0.take_if(|pending| *pending <= now);
        let sooner = deadline.filter(|deadline| self.0.is_none_or(|pending| *deadline < pending))?;
        Some(*self.0.insert(sooner))
    }
}
