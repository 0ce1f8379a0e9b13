//! A generator's edges as a group: when each connects, and how many are still behind.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap, VecDeque};
use std::mem;
use std::time::Duration;

use anyhow::{Result, anyhow};
use deltafan_core::{Position, Version};
use mio::{Registry, Token};

use super::dialer::Dialer;
use super::edge::{Edge, Line, Shared};
use super::orders::{Assignment, Churn, Dialect, Mode, Observations, OnPoison, Progress};
use super::turnover::Turnover;
use super::verifier::Verifier;
use crate::clock::Moment;
use crate::wire::socket::Peer;

/// More at once would overflow listen queues, and measure the kernel's one-second SYN retry.
const MAX_HANDSHAKES: usize = 256;
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(20);
const RECONNECT_DELAY_MS: std::ops::Range<u64> = 50..500;
/// Long enough for the ack to be counted, and well within the bake.
const LATE_CRASH_DELAY: Duration = Duration::from_millis(500);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Reconnect,
    Crash,
}

pub(super) struct Swarm {
    edges: Vec<Edge>,
    shared: Shared,
    goal: Version,
    behind: u64,
    reached_at: Option<Moment>,
    to_connect: VecDeque<usize>,
    /// When each connection that is not yet subscribed must be.
    handshakes: HashMap<usize, Moment>,
    timers: BinaryHeap<Reverse<(Moment, usize, Timer)>>,
    pub(super) turnover: Turnover,
}

impl Swarm {
    pub(super) fn new(assignment: Assignment, registry: Registry) -> Result<Self> {
        let Assignment { edges: numbers, names, update_key, .. } = &assignment;
        let edges: Vec<_> = (0..numbers.len()).map(|index| Edge::new(index, &assignment)).collect();
        let channels = numbers.clone().take(names.channels as usize).map(|number| number % names.channels);
        let blobs = || assignment.takes_packs.then(|| super::blobs::BlobSource::new(&assignment)).transpose();
        let verifiers =
            channels.map(|channel| Ok(Verifier::new(names.channel(channel), *update_key, blobs()?)));
        let verifiers = verifiers.collect::<Result<_>>()?;
        let dialer = Dialer::new(registry, &assignment)?;
        let (journal, read, write) = Default::default();
        Ok(Self {
            shared: Shared { assignment, dialer, verifiers, journal, read, write },
            goal: Version::ZERO,
            behind: edges.len() as u64,
            reached_at: None,
            to_connect: (0..edges.len()).collect(),
            handshakes: HashMap::new(),
            timers: BinaryHeap::new(),
            turnover: Turnover::default(),
            edges,
        })
    }

    pub(super) fn aim_at(&mut self, goal: Version) {
        if goal != self.goal {
            self.goal = goal;
            self.behind = self.edges.iter().filter(|edge| edge.is_behind(goal)).count() as u64;
        }
    }

    pub(super) fn has_arrived(&self) -> bool {
        self.behind == 0
    }

    pub(super) fn has_timers(&self) -> bool {
        !(self.timers.is_empty() && self.handshakes.is_empty() && self.to_connect.is_empty())
            || self.turnover.is_busy()
    }

    pub(super) fn serve(&mut self, token: Token, hint: Peer) {
        let (index, line) = Line::of(token);
        if self.edges[index].mode == Mode::Active {
            self.drive(index, |edge, shared| edge.serve(line, hint, shared));
        }
    }

    pub(super) fn set_tenth(&mut self, mode: Mode) {
        for index in 0..self.edges.len() {
            if self.edges[index].is_in_tenth(&self.shared.assignment) {
                self.set_mode(index, mode);
            }
        }
    }

    pub(super) fn revive(&mut self) {
        self.timers.retain(|Reverse((.., timer))| *timer != Timer::Crash);
        (0..self.edges.len()).for_each(|index| self.set_mode(index, Mode::Active));
    }

    pub(super) fn set_fault(&mut self, fault: OnPoison) {
        (self.shared.assignment.on_poison, self.shared.journal.exposed) = (fault, 0);
        self.edges.iter_mut().for_each(|edge| edge.exposed = false);
    }

    fn replace_one(&mut self, churn: Churn, now: Moment) {
        // An edge that is still connecting could not say goodbye, and one that has crashed says none.
        let (first, count) = (fastrand::usize(..self.edges.len()), self.edges.len());
        let may_leave = |index: &usize| !self.edges[*index].is_behind(Version::ZERO);
        let Some(index) = (first..count).chain(0..first).find(may_leave) else { return };
        let edge = &mut self.edges[index];
        let said_goodbye = edge.follower.subscribed
            && fastrand::u8(..100) >= churn.vanish_percent
            && edge.say_goodbye(&mut self.shared).is_ok();
        let successor = edge.successor(churn.fleet_edges, &self.shared.assignment);
        self.behind += u64::from(!edge.is_behind(self.goal));
        self.turnover.see_off(mem::replace(edge, successor), said_goodbye, now);
        self.timers.retain(|Reverse((_, owner, _))| *owner != index);
        self.handshakes.remove(&index);
        self.to_connect.push_back(index);
    }

    fn set_mode(&mut self, index: usize, mode: Mode) {
        if self.edges[index].mode == mode {
            return;
        }
        if mode == Mode::Active {
            self.to_connect.push_back(index);
        }
        self.drive(index, |edge, shared| {
            edge.mode = mode;
            match mode {
                Mode::Offline => edge.disconnect(),
                Mode::Stalled => {}
                // The poll's events were ignored meanwhile, and it does not repeat them.
                Mode::Active => {
                    edge.serve(Line::Answers, Peer::Closed, shared)?;
                    edge.serve(Line::Updates, Peer::Closed, shared)?;
                }
            }
            Ok(())
        });
    }

    pub(super) fn run_timers(&mut self) {
        if !self.has_timers() {
            return;
        }
        let now = Moment::now();
        while self.timers.peek().is_some_and(|Reverse((due, ..))| *due <= now) {
            match self.timers.pop() {
                Some(Reverse((_, index, Timer::Reconnect))) => self.to_connect.push_back(index),
                Some(Reverse((_, index, Timer::Crash))) => self.set_mode(index, Mode::Offline),
                None => {}
            }
        }
        while let Some(churn) = self.turnover.next_due(self.edges.len(), now) {
            self.replace_one(churn, now);
        }
        let overdue: Vec<_> = self.handshakes.extract_if(|_, deadline| *deadline <= now).collect();
        for (index, _) in overdue {
            self.drive(index, |_, _| Err(anyhow!("no answer to a subscription in {HANDSHAKE_LIMIT:?}")));
        }
        while self.handshakes.len() < MAX_HANDSHAKES
            && let Some(index) = self.to_connect.pop_front()
        {
            if self.edges[index].mode == Mode::Active && !self.edges[index].is_connected() {
                self.handshakes.insert(index, now.after(HANDSHAKE_LIMIT));
                self.drive(index, Edge::connect);
            }
        }
    }

    /// Lets an edge act, and keeps the counts and timers in step with what it did.
    fn drive(&mut self, index: usize, action: impl FnOnce(&mut Edge, &mut Shared) -> Result<()>) {
        let Self { edges, shared, timers, .. } = self;
        let edge = &mut edges[index];
        let (was_behind, was_exposed) = (edge.is_behind(self.goal), edge.exposed);
        let (was_subscribed, old_version) = (edge.follower.subscribed, edge.follower.version());
        if let Err(error) = action(edge, shared) {
            edge.disconnect();
            shared.journal.disconnects += u64::from(was_subscribed);
            shared.journal.error(format!("{}: {error:#}", shared.assignment.servers[edge.server].url()));
            let servers = shared.assignment.servers.len();
            if shared.assignment.dialect == Dialect::Relay && servers > 1 {
                edge.server = (edge.server + fastrand::usize(1..servers)) % servers;
            }
            let delay = Duration::from_millis(fastrand::u64(RECONNECT_DELAY_MS));
            timers.push(Reverse((Moment::now().after(delay), index, Timer::Reconnect)));
        }
        if !was_subscribed && (edge.follower.subscribed || !edge.is_connected()) {
            self.handshakes.remove(&index);
        }
        shared.journal.exposed += u64::from(edge.exposed && !was_exposed);
        if edge.exposed && !was_exposed && shared.assignment.on_poison == OnPoison::LateCrash {
            timers.push(Reverse((Moment::now().after(LATE_CRASH_DELAY), index, Timer::Crash)));
        }
        self.behind = self.behind + u64::from(edge.is_behind(self.goal)) - u64::from(was_behind);
        // An update may overtake the order that names it, so the time is taken whenever an edge advances.
        if edge.follower.version() != old_version || (was_behind && self.behind == 0) {
            self.reached_at = Some(Moment::now());
        }
    }

    pub(super) fn progress(&self) -> Progress {
        let journal = &self.shared.journal;
        Progress {
            behind: self.behind,
            reached_at: self.reached_at,
            faults: journal.faults.clone(),
            disconnects: journal.disconnects,
            departures: self.turnover.departures,
            last_error: journal.last_error.clone(),
            observations: Observations::default(),
        }
    }

    pub(super) fn collect(&mut self) -> Observations {
        let mut positions = BTreeMap::new();
        for held in self.edges.iter().map(|edge| edge.follower.held.as_ref()) {
            let position = held.map(|held| Position { version: held.received.version, digest: held.digest });
            *positions.entry(position.unwrap_or_default()).or_default() += 1;
        }
        let journal = &mut self.shared.journal;
        Observations {
            arrivals: mem::take(&mut journal.arrivals),
            positions: positions.into_iter().collect(),
            exposed: journal.exposed,
            first_exposed_at: journal.first_exposed_at,
            last_restored_at: journal.last_restored_at,
        }
    }
}
