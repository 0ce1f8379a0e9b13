//! What the conductor and a generator say to each other, one JSON line at a time.

use std::net::SocketAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use deltafan_core::{ChannelName, Position, UpdateKey, Version};
use serde::{Deserialize, Serialize};

use crate::clock::Moment;
use crate::mix::Mix;

/// A version that holds this key is the bad one of a rollout.
pub(crate) const POISON_KEY: &str = "poison";

/// The first line to a generator. Edge number `n` follows channel `n % channels` on server `n % servers`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Assignment {
    pub(crate) edges: Range<u32>,
    pub(crate) names: Names,
    pub(crate) servers: Vec<Endpoint>,
    pub(crate) dialect: Dialect,
    pub(crate) mix: Mix,
    pub(crate) token: String,
    pub(crate) update_key: UpdateKey,
    pub(crate) ca_file: Option<PathBuf>,
    pub(crate) on_poison: OnPoison,
    /// Gives the tenth that will stall small socket buffers, so that the relay feels the stall soon.
    pub(crate) narrow_tenth: bool,
    pub(crate) takes_packs: bool,
}

/// The names of a run's channels and edges, which no other run shares.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Names {
    pub(crate) run: String,
    pub(crate) channels: u32,
}

impl Names {
    pub(crate) fn random(channels: u32) -> Self {
        Self { run: format!("load-{:08x}", fastrand::u32(..)), channels }
    }

    pub(crate) fn channel(&self, number: u32) -> ChannelName {
        format!("{}.{number}", self.run).parse().expect("a run's name and a number make a channel name")
    }

    /// How the names begin of the channels that a relay follows before any edge asks.
    pub(crate) fn warm_prefix(&self, relay: u32) -> String {
        format!("{}-warm.{relay}.", self.run)
    }

    /// A channel that every site relay keeps warm.
    pub(crate) fn site_channel(&self) -> ChannelName {
        format!("{}-sites", self.run).parse().expect("a run's name and a word make a channel name")
    }

    pub(crate) fn edge(&self, number: u32) -> String {
        format!("{}-{number}", self.run)
    }
}

/// Where edges connect.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    pub(crate) address: SocketAddr,
    /// The name that the certificate must bear, if the server speaks TLS.
    pub(crate) tls_name: Option<String>,
    pub(crate) host_header: String,
    pub(crate) base_path: String,
}

impl Endpoint {
    pub(crate) fn loopback(address: SocketAddr, tls: bool) -> Self {
        let tls_name = tls.then(|| address.ip().to_string());
        Self { address, tls_name, host_header: address.to_string(), base_path: String::new() }
    }

    pub(crate) fn url(&self) -> String {
        let scheme = if self.tls_name.is_some() { "https" } else { "http" };
        format!("{scheme}://{}{}", self.host_header, self.base_path)
    }
}

/// How a server wants to be subscribed to. Updates and acks are the same JSON in all.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Dialect {
    Relay,
    /// To connect is to subscribe.
    Bare,
    Nats,
}

/// What an edge does with the bad version of a rollout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub(crate) enum OnPoison {
    /// Answer with a nack
    Reject,
    /// Answer with a nack whose reason no other edge gives
    #[value(skip)]
    RejectUniquely,
    /// Disconnect without an answer
    Crash,
    /// Ack, and disconnect during the bake
    LateCrash,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mode {
    Active,
    /// Disconnected, with its content kept.
    Offline,
    /// Connected, but not reading.
    Stalled,
}

/// Edges leave at random, and each is replaced at once by one with a new id and no content.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Churn {
    pub(crate) mean_life: Duration,
    /// How many of those that leave say no goodbye.
    pub(crate) vanish_percent: u8,
    /// A new edge's number is this much above that of the one it replaces, so no two are alike.
    pub(crate) fleet_edges: u32,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Departures {
    pub(crate) goodbyes: u64,
    pub(crate) vanished: u64,
}

impl Departures {
    pub(crate) fn total(self) -> u64 {
        self.goodbyes + self.vanished
    }
}

/// Each is answered with one [`Progress`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    /// Answer once every active edge is subscribed and has answered `version`, or after `patience`.
    Reach { version: Version, patience: Duration },
    /// Puts a tenth of each server's edges in this mode.
    SetTenth(Mode),
    /// Makes every edge active, crashed ones too.
    Revive,
    /// Starts, changes or stops the churn.
    SetChurn(Option<Churn>),
    /// Changes what edges do with a bad version, and counts the exposed afresh.
    SetFault(OnPoison),
    /// Hand over the [`Observations`].
    Collect,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) behind: u64,
    /// When the last edge got there, after [`Order::Reach`].
    pub(crate) reached_at: Option<Moment>,
    pub(crate) faults: Faults,
    pub(crate) disconnects: u64,
    pub(crate) departures: Departures,
    /// The newest refusal or connection error, to explain edges that stay behind.
    pub(crate) last_error: Option<String>,
    pub(crate) observations: Observations,
}

/// What fails a run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Faults {
    pub(crate) lost: u64,
    pub(crate) repeated: u64,
    pub(crate) wrong: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Observations {
    /// Since the last [`Order::Collect`].
    pub(crate) arrivals: Vec<Arrival>,
    /// How many edges hold each position.
    pub(crate) positions: Vec<(Position, u64)>,
    /// Edges that were ever given the bad version.
    pub(crate) exposed: u64,
    pub(crate) first_exposed_at: Option<Moment>,
    /// When an exposed edge last took a good version.
    pub(crate) last_restored_at: Option<Moment>,
}

/// Edges that took the same step within a moment of each other.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Arrival {
    pub(crate) channel: u32,
    pub(crate) from: Version,
    pub(crate) at: Moment,
    pub(crate) edges: u32,
}

impl Progress {
    /// Adds another generator's answer to the same order.
    pub(crate) fn merge(&mut self, other: Self) {
        self.behind += other.behind;
        self.reached_at = self.reached_at.max(other.reached_at);
        self.faults.lost += other.faults.lost;
        self.faults.repeated += other.faults.repeated;
        self.faults.wrong += other.faults.wrong;
        self.disconnects += other.disconnects;
        self.departures.goodbyes += other.departures.goodbyes;
        self.departures.vanished += other.departures.vanished;
        self.last_error = self.last_error.take().or(other.last_error);
        let (ours, theirs) = (&mut self.observations, other.observations);
        ours.arrivals.extend(theirs.arrivals);
        ours.positions.extend(theirs.positions);
        ours.exposed += theirs.exposed;
        ours.first_exposed_at = ours.first_exposed_at.into_iter().chain(theirs.first_exposed_at).min();
        ours.last_restored_at = ours.last_restored_at.max(theirs.last_restored_at);
    }
}
