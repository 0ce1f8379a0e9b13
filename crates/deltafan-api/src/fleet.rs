//! The relays, and the fleet at a glance.

use deltafan_core::{Region, RelayName, Release};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Timestamp;

/// The response to `GET /v1/relays`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RelayList {
    /// Every relay that the center remembers, by name.
    pub relays: Vec<RelayInfo>,
}

/// One relay.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct RelayInfo {
    /// Its name.
    #[schema(value_type = String)]
    pub relay: RelayName,
    /// Its region.
    #[schema(value_type = String)]
    pub region: Region,
    /// The relay that it hangs from, or last did. None under the center.
    #[schema(value_type = Option<String>)]
    pub parent: Option<RelayName>,
    /// Its release of deltafan.
    #[schema(value_type = Option<String>)]
    pub release: Option<Release>,
    /// Whether its link is up, and that of each relay above it.
    pub connected: bool,
    /// What its link runs on while it is up: `quic` or `tcp`.
    pub link: Option<String>,
    /// The edges online behind it, or last known to be.
    pub edges: u64,
    /// The channels that it follows.
    pub channels: u64,
    /// The age of the oldest version that it has not confirmed; 0 if it is current.
    pub lag_seconds: f64,
    /// When the center last heard from it.
    pub last_contact: Timestamp,
}

/// The response to `GET /v1/fleet`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Fleet {
    /// The center that is active.
    pub center: CenterInfo,
    /// How many channels exist.
    pub channels: u64,
    /// Channels whose publishes wait for a recovery.
    pub channels_diverged: u64,
    /// Rollouts that are running or paused.
    pub rollouts_running: u64,
    /// Edges that some relay has now.
    pub edges_online: u64,
    /// Edges that the center remembers, and no relay has now.
    #[serde(default)]
    pub edges_offline: u64,
    /// Ids that two machines seem to share.
    pub duplicate_edges: u64,
    /// Every relay, by name.
    pub relays: Vec<RelayInfo>,
}

/// The active center.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct CenterInfo {
    /// Its release of deltafan.
    pub release: String,
    /// `sqlite` or `postgres`.
    pub store: String,
    /// When it became active.
    pub active_since: Timestamp,
    /// The bytes of link packets that it has received from relays since it started.
    pub link_received_bytes: u64,
}
