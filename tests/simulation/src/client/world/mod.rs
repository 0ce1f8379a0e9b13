//! One client, its relays and their center, in virtual time.
//!
//! A run has a storm of faults, and then a calm in which at least one relay is healthy. The calm lasts until the client
//! has confirmed the newest versions, and has then had time to return to its best relay and transport.
//!
//! | file | plays |
//! | --- | --- |
//! | `process.rs` | The client's shell, its disk and its application. The decisions are the product's own. |
//! | `relays.rs` | The relays, and the connection and side requests that reach them. |
//! | `center.rs` | The center's tokens and versions. |
//! | `faults.rs` | The storm, and its end. |

mod center;
mod faults;
mod process;
mod relays;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use deltafan_client::Transport;
use deltafan_client::machine::Settings;
use fastrand::Rng;

use self::center::Center;
#[cfg(test)]
pub(super) use self::faults::fault_names;
use self::process::{Disk, Process};
use self::relays::RelayNode;
use super::facts::{Entry, Fact, TokenId};

/// Keeps this world's random numbers apart from those that other worlds draw from the same seed.
const RANDOM_STREAM: u64 = 0x636c_6965_6e74_0000;
/// What the wall clock reads when a run begins, in Unix seconds.
const START_SECONDS: u64 = 1_800_000_000;

const SECOND_MS: u64 = 1000;
const MINUTE_MS: u64 = 60 * SECOND_MS;
const STORM_MS: u64 = 20 * MINUTE_MS;
const FAULTS_PER_STORM: usize = 24;
/// A client that has not recovered by now never will. It may have to sit out a long pause at each relay.
const LONGEST_RUN_MS: u64 = 10 * 60 * MINUTE_MS;
/// A client looks for an earlier relay in one of eight safety rounds, and may need a look for each transport.
const SAFETY_ROUNDS_TO_SETTLE: u64 = 40;

/// A fault that a test plants between the client's decisions and the world, to show that a check can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Bug {
    /// Renewed and traded tokens are not stored.
    StoresNoTokens,
    /// The secret for trades is not stored.
    StoresNoSecret,
    /// Every connection of a process shows the token of its first one.
    KeepsFirstToken,
    /// The source is read only when the process starts.
    ReadsSourceOnce,
    /// The clock runs a hundred times too fast.
    FastClock,
    /// The clock runs a hundred times too slowly.
    SlowClock,
    /// No search for a fresh relay finds one.
    FindsNoFreshRelay,
    /// No trial of a better transport succeeds.
    FindsNoBetterTransport,
    /// No renewal reaches a relay.
    NeverRenews,
}

type Event = Box<dyn FnOnce(&mut World)>;

/// Events happen in the order of their times, and then in the order in which they were planned.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EventKey {
    at_ms: u64,
    serial: u64,
}

struct World {
    random: Rng,
    bug: Option<Bug>,
    /// The instant that stands for the start of the run.
    origin: Instant,
    now_ms: u64,
    events: BTreeMap<EventKey, Event>,
    last_serial: u64,
    journal: Vec<Entry>,
    is_stormy: bool,
    /// When the run ends. It is brought forward once the client has recovered.
    end_ms: u64,

    settings: Settings,
    center: Center,
    relays: Vec<RelayNode>,
    /// The token in the client's source.
    source: TokenId,
    disk: Disk,
    /// `None` while the client is down.
    process: Option<Process>,
}

pub(crate) fn run(seed: u64) -> Vec<Entry> {
    World::new(seed, None).run()
}

#[cfg(test)]
pub(super) fn run_with_bug(seed: u64, bug: Bug) -> Vec<Entry> {
    World::new(seed, Some(bug)).run()
}

impl World {
    fn new(seed: u64, bug: Option<Bug>) -> Self {
        let mut random = Rng::with_seed(seed ^ RANDOM_STREAM);
        let relay_count = random.usize(1..=4);
        let transports = match random.u8(..8) {
            0 => vec![Transport::WebSocket],
            1 => vec![Transport::Sse, Transport::LongPoll],
            _ => vec![Transport::WebSocket, Transport::Sse, Transport::LongPoll],
        };
        let settings = Settings {
            relays: (0..relay_count).map(|relay| format!("relay-{relay}")).collect(),
            transports,
            edge: Some(center::EDGE.parse().expect("an id")),
            heartbeat: None,
            safety_pull_interval: Duration::from_secs(if random.u8(..4) == 0 { 10 } else { 60 }),
            has_token_file: true,
            token_source_name: "the source".into(),
        };
        let mut center = Center::new(&mut random);
        let source =
            if random.u8(..3) == 0 { center.issue_for_enrolment() } else { center.issue_new_family(0) };
        Self {
            bug,
            origin: Instant::now(),
            now_ms: 0,
            events: BTreeMap::new(),
            last_serial: 0,
            journal: Vec::new(),
            is_stormy: true,
            end_ms: LONGEST_RUN_MS,
            relays: (0..relay_count).map(|_| RelayNode::default()).collect(),
            settings,
            center,
            source,
            disk: Disk::default(),
            process: None,
            random,
        }
    }

    fn run(mut self) -> Vec<Entry> {
        self.note(Fact::Configured {
            relays: self.relays.len(),
            transports: self.settings.transports.len(),
            channels: self.center.channel_count(),
        });
        self.publish_everywhere();
        self.after(0..SECOND_MS, Self::start_process);
        for _ in 0..FAULTS_PER_STORM {
            self.after(0..STORM_MS, Self::cause_fault);
        }
        self.at(STORM_MS, Self::begin_calm);
        while let Some((key, event)) = self.events.pop_first()
            && key.at_ms <= self.end_ms
        {
            self.now_ms = key.at_ms;
            event(&mut self);
        }
        self.now_ms = self.end_ms;
        self.note(Fact::Ended);
        self.journal
    }

    /// Plans the end of the run, now that the client has recovered.
    fn end_after_settling(&mut self) {
        let round_ms = self.settings.safety_pull_interval.as_millis() as u64;
        self.end_ms = self.end_ms.min(self.now_ms + SAFETY_ROUNDS_TO_SETTLE * round_ms + 5 * MINUTE_MS);
    }

    fn note(&mut self, fact: Fact) {
        self.journal.push(Entry { at_ms: self.now_ms, fact });
    }

    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    fn at(&mut self, at_ms: u64, event: impl FnOnce(&mut Self) + 'static) {
        let key = EventKey { at_ms: at_ms.max(self.now_ms), serial: self.next_serial() };
        self.events.insert(key, Box::new(event));
    }

    /// Plans an event after a delay that is drawn from `delay_ms`.
    fn after(&mut self, delay_ms: Range<u64>, event: impl FnOnce(&mut Self) + 'static) {
        let at_ms = self.now_ms + self.random.u64(delay_ms);
        self.at(at_ms, event);
    }

    fn one_in(&mut self, chances: u32) -> bool {
        self.random.u32(..chances) == 0
    }

    fn wall_time(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs(START_SECONDS) + Duration::from_millis(self.now_ms)
    }
}
