//! What scripted relays are to do, and what they and the conductor say to each other in JSON lines.

use std::net::SocketAddr;

use deltafan_core::ChannelName;
use serde::{Deserialize, Serialize};

use crate::generator::orders::Names;

/// The first line to the process.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Script {
    pub(super) center: SocketAddr,
    pub(super) join_token: String,
    pub(super) cast: Cast,
}

/// The relays and their edges. Edge number `n` is behind relay `n % relays`.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Cast {
    /// Relays and edges are named after this.
    pub(crate) names: Names,
    pub(crate) relays: u32,
    /// Each channel, with the number of edges that follow it: those from number 0 on.
    pub(crate) channels: Vec<(ChannelName, u32)>,
}

impl Cast {
    pub(crate) fn relay_name(&self, relay: u32) -> String {
        format!("{}-relay-{relay}", self.names.run)
    }

    /// Ids are scrambled, since a real fleet does not arrive in the order of its ids.
    pub(crate) fn edge_id(&self, edge: u32) -> String {
        self.names.edge(scramble(edge))
    }
}

/// A permutation of the numbers that sends neighbours far apart.
pub(super) fn scramble(number: u32) -> u32 {
    number.wrapping_mul(0x9e37_79b9)
}

/// What an edge does with a version.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reaction {
    Ack,
    Nack,
    Silence,
}

impl Reaction {
    /// To a version that holds the poison key. 101 is prime, so the few that fail are behind every relay.
    pub(crate) fn to_poison(edge: u32) -> Self {
        match edge % 101 {
            1 => Self::Nack,
            2 => Self::Silence,
            _ => Self::Ack,
        }
    }
}

/// Each gets one [`Progress`] in reply.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    ShowProgress,
    /// The center has restarted at this address.
    UseCenter(SocketAddr),
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Progress {
    /// Relays that have something left to report, or a report that the center has not made durable.
    pub(crate) unsettled_relays: u32,
    /// Copies of channels whose newest transfer was signed by fewer than two keys.
    pub(crate) signed_by_one_key: u64,
    /// How many links have been made, by all relays together.
    pub(crate) links: u32,
}
