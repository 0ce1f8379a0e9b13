//! One agent in virtual time: the product's `Mirror`, with models of all that its driver would do.
//!
//! A run has a storm, in which anything may fail, and then a calm. `script.rs` plans what happens from outside.
//! `disk.rs`, `service.rs` and `client.rs` each perform one kind of the mirror's actions.

mod client;
mod disk;
mod publisher;
mod script;
mod service;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use deltafan_agent::mirror::{Action, HealthSettings, Input, LayerId, Mirror, Reply, Settings, Stored};

use self::script::{END_MS, Event, STORM_MS};
use super::facts::{Entry, Fact, Setup};

/// Keeps this world's random numbers apart from those of the other worlds under the same seed.
const STREAM: u64 = 0x6167_656e_745f_6469;
/// A mirror that asks for this many actions under one seed is going round in circles.
const MOST_ACTIONS: u32 = 100_000;

/// A fault that a test plants between the mirror and the world, to show that a check can fail.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(test), allow(dead_code))]
pub(crate) enum Bug {
    /// The mirror is never told that a version was withdrawn.
    HideWithdrawals,
    /// The mirror is never told which versions were rolled back.
    HideRollbacks,
    /// A start undoes a final switch like any other.
    UndoFinalSwitches,
    /// The mirror is told that every run of `--health` has passed.
    HideIllness,
    /// A start does not undo the switch that a crash has cut short.
    LeaveSwitchAtStart,
    /// A crash loses all the flags.
    LoseFlags,
    /// The mirror's deadlines never come.
    StopTimers,
}

/// How often things go wrong in the storm, in thousandths.
struct FaultRates {
    /// For each action.
    crash: u32,
    /// For each write.
    disk_error: u32,
    /// For each command.
    slowness: u32,
    /// For each value that is published.
    flaw: u32,
}

/// The agent has died in the middle of an action.
struct Crash;

struct World {
    random: fastrand::Rng,
    began: Instant,
    now_ms: u64,
    /// By time, and then in the order of their making.
    events: BTreeMap<(u64, u64), Event>,
    serial: u64,
    journal: Vec<Entry>,
    setup: Setup,
    rates: FaultRates,
    bug: Option<Bug>,

    publisher: publisher::Publisher,
    /// One for each layer, while the agent is subscribed.
    subscriptions: Vec<client::Subscription>,
    disk: disk::Disk,
    service: service::Service,
    /// The script has killed the agent, which has yet to be noticed.
    is_killed: bool,
    actions_performed: u32,
}

/// Everything that happens under `seed`.
pub(crate) fn run(seed: u64) -> Vec<Entry> {
    run_with_bug(seed, None)
}

pub(crate) fn run_with_bug(seed: u64, bug: Option<Bug>) -> Vec<Entry> {
    let mut world = World::new(seed, bug);
    world.note(Fact::Began(world.setup));
    world.plan();
    while world.now_ms < END_MS {
        world.run_agent();
        world.subscriptions.clear();
        let downtime_ms = world.random.u64(10..3_000);
        world.pass(downtime_ms);
    }
    world.note(Fact::Ended);
    world.journal
}

impl World {
    fn new(seed: u64, bug: Option<Bug>) -> Self {
        let mut random = fastrand::Rng::with_seed(seed ^ STREAM);
        let setup = Setup {
            layers: random.usize(1..=publisher::MOST_LAYERS),
            has_check: random.u8(..4) > 0,
            has_reload: random.u8(..8) > 0,
            has_health: random.u8(..5) > 0,
            health_for_ms: random.u64(1_000..20_000),
        };
        // Each kind of fault is missing from some seeds, so that it cannot hide the others.
        let mut rate_up_to = |most: u32| if random.bool() { random.u32(..most) } else { 0 };
        let rates = FaultRates {
            crash: rate_up_to(40),
            disk_error: rate_up_to(150),
            slowness: rate_up_to(400),
            flaw: rate_up_to(500),
        };
        Self {
            random,
            began: Instant::now(),
            now_ms: 0,
            events: BTreeMap::new(),
            serial: 0,
            journal: Vec::new(),
            setup,
            rates,
            bug,
            publisher: publisher::Publisher::new(setup.layers),
            subscriptions: Vec::new(),
            disk: disk::Disk::new(setup.layers),
            service: service::Service::default(),
            is_killed: false,
            actions_performed: 0,
        }
    }

    /// Runs one process of the agent, until it dies or the run ends.
    fn run_agent(&mut self) {
        self.is_killed = false;
        let stored = self.take_directory();
        let mut mirror = Mirror::new(self.settings(), stored, self.now());
        while self.now_ms < END_MS {
            self.tell_rollbacks(&mut mirror);
            let survived = match mirror.next_action(self.now()) {
                Some(Action::Exit(reason)) => return self.note(Fact::Exited { reason }),
                Some(action) => self.perform(action).map(|reply| mirror.take_reply(reply)),
                None => self.wait_for_input(&mut mirror),
            };
            if survived.is_err() {
                return self.note(Fact::Crashed);
            }
        }
    }

    /// Does what the agent does before it makes a mirror: it ends any switch, and reads its state.
    fn take_directory(&mut self) -> Stored {
        if self.bug != Some(Bug::LeaveSwitchAtStart) {
            self.recover_switch();
        }
        if self.bug == Some(Bug::LoseFlags) {
            self.disk.flags.clear();
        }
        self.note(Fact::Started { directory: self.disk.directory.clone() });
        self.start_service_after_reboot();
        self.disk.stored(&self.publisher)
    }

    fn settings(&self) -> Settings {
        let health = HealthSettings {
            interval: Duration::from_secs(1),
            most_failures: 2,
            watch_for: Duration::from_millis(self.setup.health_for_ms),
        };
        let channel = |layer: usize| format!("layer-{layer}").parse().expect("the name is valid");
        Settings {
            channels: (0..self.setup.layers).map(channel).collect(),
            has_overlays: self.setup.layers > 1,
            has_check: self.setup.has_check,
            has_reload: self.setup.has_reload,
            health: self.setup.has_health.then_some(health),
            keeps_files_of_deleted_channels: true,
            is_once: false,
        }
    }

    fn perform(&mut self, action: Action) -> Result<Reply, Crash> {
        self.actions_performed += 1;
        assert!(self.actions_performed < MOST_ACTIONS, "the mirror never rests, and now asks for {action:?}");
        self.maybe_crash()?;
        match action {
            Action::Disk(action) => self.perform_on_disk(action),
            Action::Run(command, _) => self.run_command(command),
            Action::Channel(LayerId(layer), action) => self.perform_on_channel(layer, action),
            Action::Subscribe => {
                self.subscribe();
                Ok(Reply::Done)
            }
            Action::SleepUntil(at) => {
                self.pass(self.ms_of(at).saturating_sub(self.now_ms));
                Ok(Reply::Done)
            }
            Action::Exit(_) => unreachable!("an exit is not performed"),
        }
    }

    /// Gives an idle mirror its next inputs, in the order in which the agent's driver would.
    fn wait_for_input(&mut self, mirror: &mut Mirror) -> Result<(), Crash> {
        self.note(Fact::Idle { directory: self.disk.directory.clone() });
        let deadline = mirror.deadline().filter(|_| self.bug != Some(Bug::StopTimers));
        let deadline_ms = deadline.map_or(u64::MAX, |at| self.ms_of(at));
        while self.now_ms < END_MS {
            if self.is_killed {
                return Err(Crash);
            }
            let mut inputs =
                if deadline_ms <= self.now_ms { vec![Input::Deadline] } else { self.news(mirror) };
            if mirror.is_outdated() && (self.take_status_change() || !inputs.is_empty()) {
                inputs.push(Input::Unpublished(self.unpublished_layers()));
            }
            if !inputs.is_empty() {
                for input in inputs {
                    mirror.take_input(input, self.now());
                }
                break;
            }
            let next_event_ms = self.events.first_key_value().map_or(END_MS, |((at_ms, _), _)| *at_ms);
            self.pass(next_event_ms.min(deadline_ms) - self.now_ms);
        }
        Ok(())
    }

    /// Lets time pass, in which the script goes on.
    fn pass(&mut self, duration_ms: u64) {
        let until_ms = self.now_ms + duration_ms;
        while let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= until_ms) {
            let ((at_ms, _), event) = next.remove_entry();
            self.now_ms = at_ms;
            self.happen(event);
        }
        self.now_ms = until_ms;
    }

    fn after(&mut self, delay_ms: u64, event: Event) {
        self.serial += 1;
        self.events.insert((self.now_ms + delay_ms, self.serial), event);
    }

    fn maybe_crash(&mut self) -> Result<(), Crash> {
        if self.is_killed || self.goes_wrong(self.rates.crash) { Err(Crash) } else { Ok(()) }
    }

    /// Whether a fault with this rate happens now. None does after the storm.
    fn goes_wrong(&mut self, thousandths: u32) -> bool {
        self.is_stormy() && self.random.u32(..1_000) < thousandths
    }

    fn is_stormy(&self) -> bool {
        self.now_ms < STORM_MS
    }

    fn now(&self) -> Instant {
        self.began + Duration::from_millis(self.now_ms)
    }

    fn ms_of(&self, at: Instant) -> u64 {
        (at - self.began).as_millis() as u64
    }

    fn note(&mut self, fact: Fact) {
        self.journal.push(Entry { at_ms: self.now_ms, fact });
    }
}
