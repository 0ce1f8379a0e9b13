//! The limits and periods that an operator can set.

use std::time::Duration;

use deltafan_server::quota::{Full, Limit};

const MIB: usize = 1 << 20;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// In a sweep, visiting a channel costs about as much as visiting this many edges.
const EDGES_PER_CHANNEL_VISIT: usize = 16;

/// How a [`Center`](crate::machine::Center) behaves. The defaults are the documented ones.
#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    /// The longest key.
    pub max_key_bytes: usize,
    /// The largest value or message.
    pub max_value_bytes: usize,
    /// The most bytes of keys and values in one publish, not counting blobs.
    pub max_publish_bytes: usize,
    /// The most keys in a channel.
    pub max_channel_keys: usize,
    /// The most messages in a channel. The oldest are dropped to make room.
    pub max_channel_messages: usize,
    /// The most bytes of keys and values in one channel.
    pub max_channel_bytes: usize,
    /// The same, not counting blobs.
    pub max_channel_memory_bytes: usize,
    /// The most channels, deleted ones included.
    pub max_channels: Limit,
    /// The most entries in the ledger. An edge counts once for each of its channels.
    pub max_edges: Limit,
    /// The most relays that the center remembers.
    pub max_relays: Limit,
    /// The most versions that a channel's history keeps. The newest two always stay.
    pub history_versions: usize,
    /// The most bytes of replaced values that a channel's history keeps.
    pub history_bytes: u64,
    /// How long an idempotency key is remembered.
    pub idempotency_life: Duration,
    /// The most idempotency keys remembered for one channel; the oldest go first.
    pub idempotency_keys: usize,
    /// How long an edge may stay pending before it is probed. Each later try waits twice as long.
    pub redeliver_after: Duration,
    /// How many probes an edge may ignore before it counts as failed.
    pub redeliver_tries: u8,
    /// How long an edge or a relay may be away before it is forgotten.
    pub forget_after: Duration,
    /// The same for an ephemeral edge that has said no goodbye.
    pub forget_ephemeral_after: Duration,
    /// How long two relays must both have an edge for its id to count as a duplicate.
    pub duplicate_after: Duration,
    /// How often each channel is audited without a request, if at all.
    pub audit_every: Option<Duration>,
    /// How long changes to the ledger gather before they are written.
    pub ledger_delay: Duration,
    /// How old a version must be before its ack rate shows in [`Gauges`](crate::machine::Gauges).
    pub ack_rate_age: Duration,
    /// Channels under this ack rate count in [`Gauges`](crate::machine::Gauges).
    pub ack_rate_floor_percent: f64,
    /// How many edges a sweep handles before the center takes events again. Tests lower it.
    pub slice_edges: usize,
}

impl Settings {
    /// The highest limit on edges that may be set, since all of them must fit in the stored pages of one channel.
    pub const MOST_EDGES: u64 = 1 << 27;

    /// How many channels a sweep handles at a time.
    pub(crate) fn slice_channels(&self) -> usize {
        self.slice_edges.div_ceil(EDGES_PER_CHANNEL_VISIT)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_key_bytes: 1024,
            max_value_bytes: 4096 * MIB,
            max_publish_bytes: 256 * MIB,
            max_channel_keys: 1_000_000,
            max_channel_messages: 100_000,
            max_channel_bytes: 65_536 * MIB,
            max_channel_memory_bytes: 1024 * MIB,
            max_channels: Limit { overall: 2_000_000, per_token: 1_000_000 },
            max_edges: Limit { overall: 50_000_000, per_token: 5_000_000 },
            max_relays: Limit { overall: 10_000, per_token: 5000 },
            history_versions: 1000,
            history_bytes: 256 * MIB as u64,
            idempotency_life: DAY,
            idempotency_keys: 10_000,
            redeliver_after: Duration::from_secs(30),
            redeliver_tries: 5,
            forget_after: 30 * DAY,
            forget_ephemeral_after: Duration::from_secs(120),
            // This is longer than a relay keeps a dead stream (60 s) or a pulling edge (90 s).
            duplicate_after: Duration::from_secs(100),
            audit_every: Some(DAY),
            ledger_delay: Duration::from_secs(2),
            ack_rate_age: Duration::from_secs(5 * 60),
            ack_rate_floor_percent: 95.0,
            slice_edges: 1024,
        }
    }
}

/// The text of a refusal at one of the limits. `things` is the word in its flags, such as "edges".
pub(crate) fn at_limit(full: Full, things: &str) -> String {
    match full {
        Full::Overall(limit) => format!("the center has its limit of {limit} {things} (--max-{things})"),
        Full::Token(limit) => {
            format!("this token has its limit of {limit} {things} (the center's --max-{things}-per-token)")
        }
    }
}
