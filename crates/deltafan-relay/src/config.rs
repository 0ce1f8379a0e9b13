//! The relay's flags.

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use deltafan_core::{ChannelPattern, Region, RelayName, limits};
use deltafan_link::{
    MAX_SLOTS_PER_SHARD,
    quic::{DEFAULT_LINK_TIMEOUT, LinkChoice},
};
use deltafan_server::{
    ServerFlags,
    settings::{parse_duration, parse_positive_duration, parse_size},
};

const EXAMPLE: &str = "\
Example:
  deltafan-relay --data /var/lib/deltafan-relay --center center.example.com:7401 \\
    --token-file relay.token --region eu-west";

// The headings of `--help`. The few flags that everyone sets have none, which puts them first.
const IDENTITY: &str = "Name and threads";
const LINKS: &str = "Links and tiers";
const CACHE: &str = "Cache";
const EDGES: &str = "Edges";
const GATEWAYS: &str = "Gateways";
const LIMITS: &str = "Limits";

const MAX_THREADS: u32 = 256;

/// A relay serves the center's channels to edges over WebSocket, SSE and pull, and reports their answers.
#[derive(Clone, Debug, clap::Parser)]
#[command(name = "deltafan-relay", version, before_long_help = EXAMPLE)]
pub struct Config {
    /// Keep the cache in this directory. The relay serves from it while the center is away.
    #[arg(long, value_name = "DIR")]
    pub data: PathBuf,

    /// Connect to this --quic address of the center, or of a parent relay. Give several for failover, with
    /// the preferred one first.
    #[arg(long, value_name = "HOST:PORT", required = true, value_parser = parse_center)]
    pub center: Vec<String>,

    /// Read the join token from this file. `deltafan token create --role relay` makes one.
    #[arg(long, value_name = "FILE")]
    pub token_file: PathBuf,

    /// Count this relay's edges in this region.
    #[arg(long, value_name = "NAME")]
    pub region: Region,

    /// Serve edges at this address.
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7410")]
    pub listen: SocketAddr,

    #[command(flatten)]
    pub server: ServerFlags,

    /// Tell the center to call this relay by this name. [default: the region and a random suffix, kept in
    /// --data]
    #[arg(long, value_name = "NAME", help_heading = IDENTITY)]
    pub name: Option<RelayName>,

    /// Put this text before the random suffix of the default name. [default: the region]
    #[arg(long, value_name = "NAME", help_heading = IDENTITY)]
    pub name_prefix: Option<RelayName>,

    /// Serve edges on this many threads, from 1 to 256. [default: one for each core]
    #[arg(long, value_name = "N", help_heading = IDENTITY)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_THREADS)))]
    pub threads: Option<u32>,

    /// Run the link to the center on quic or on tcp. With auto, the relay takes TCP only while UDP is
    /// blocked. TCP honours HTTPS_PROXY and NO_PROXY.
    #[arg(long, value_name = "KIND", default_value = "auto", help_heading = LINKS)]
    pub link: LinkChoice,

    /// Count the center as lost once it has been silent for this long.
    #[arg(long, value_name = "DURATION", help_heading = LINKS, value_parser = parse_positive_duration)]
    #[arg(default_value = format!("{}ms", DEFAULT_LINK_TIMEOUT.as_millis()))]
    pub link_timeout: Duration,

    /// Be a parent: accept other relays at this address, over UDP and TCP. The variable differs from the
    /// center's, so that the two can share an environment.
    #[arg(id = "DELTAFAN_RELAY_QUIC", long = "quic", value_name = "ADDRESS", help_heading = LINKS)]
    pub quic: Option<SocketAddr>,

    /// Follow the channels that match this pattern before any edge asks for them. You can give several.
    #[arg(long, value_name = "PATTERN", help_heading = CACHE)]
    pub warm: Vec<ChannelPattern>,

    /// Stop following a channel once no edge has asked for it for this long.
    #[arg(long, value_name = "DURATION", default_value = "7d", help_heading = CACHE)]
    #[arg(value_parser = parse_duration)]
    pub keep_unused: Duration,

    /// Hold this many past versions of a channel for deltas, out of 4,096 that all channels share. Older
    /// ones come from the center.
    #[arg(long, value_name = "N", default_value_t = 64, help_heading = CACHE)]
    pub history: usize,

    /// Let one channel's past versions take this much, in memory and on disk. The large values of the
    /// version before the newest stay, whatever their size.
    #[arg(long, value_name = "SIZE", default_value = "64MiB", help_heading = CACHE, value_parser = parse_size)]
    pub history_size: usize,

    /// Send a heartbeat on an idle stream this often. A WebSocket that misses four is closed.
    #[arg(long, value_name = "DURATION", default_value = "15s", help_heading = EDGES)]
    #[arg(value_parser = parse_positive_duration)]
    pub heartbeat: Duration,

    /// Let an edge ask for heartbeats that are at most this far apart, as it may on a metered link.
    #[arg(long, value_name = "DURATION", default_value = "10m", help_heading = EDGES)]
    #[arg(value_parser = parse_positive_duration)]
    pub max_heartbeat: Duration,

    /// Close a stream that takes no data for this long.
    #[arg(long, value_name = "DURATION", default_value = "30s", help_heading = EDGES)]
    #[arg(value_parser = parse_positive_duration)]
    pub stall_timeout: Duration,

    /// Let an HTTP cache reuse the snapshot of a public channel for this long without asking again.
    #[arg(long, value_name = "DURATION", default_value = "5s", help_heading = EDGES)]
    #[arg(value_parser = parse_duration)]
    pub public_max_age: Duration,

    /// Serve Nacos's clients, with HTTP at this address and gRPC 1,000 ports above it.
    #[arg(long, value_name = "ADDRESS", help_heading = GATEWAYS)]
    pub nacos: Option<SocketAddr>,

    /// Serve Apollo's clients at this address.
    #[arg(long, value_name = "ADDRESS", help_heading = GATEWAYS)]
    pub apollo: Option<SocketAddr>,

    #[command(flatten, next_help_heading = LIMITS)]
    pub limits: Limits,
}

// These flags bound what edges may cost the relay. A doc comment here would replace the program's `--help` text.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Limits {
    /// Allow this many connections at once. [default: what the open-file limit allows]
    #[arg(long, value_name = "N")]
    pub max_connections: Option<usize>,

    /// Allow this many connections with one token, subscribed or not. [default: 98 % of --max-connections]
    #[arg(long, value_name = "N")]
    pub max_connections_per_token: Option<usize>,

    /// Allow this many connections with one token that is bound to an edge id.
    #[arg(long, value_name = "N", default_value_t = 1024)]
    pub max_connections_per_bound_token: usize,

    /// Accept this many new connections in a second. Further ones wait their turn.
    #[arg(long, value_name = "N", default_value = "20000")]
    pub max_accept_rate: NonZeroU32,

    /// Let the edges of each thread follow this many channels, published or not.
    #[arg(long, value_name = "N", default_value_t = 300_000)]
    pub max_channels: usize,

    /// Let one token be the first to ask for this many of a thread's channels. [default: 98 % of
    /// --max-channels]
    #[arg(long, value_name = "N")]
    pub max_channels_per_token: Option<usize>,

    /// Track this many pairs of edge and channel on each thread, up to 16,777,216.
    #[arg(long, value_name = "N", default_value_t = 1_200_000, value_parser = parse_slots)]
    pub max_slots: usize,

    /// Allow one token this many of a thread's pairs of edge and channel. [default: 98 % of --max-slots]
    #[arg(long, value_name = "N")]
    pub max_slots_per_token: Option<usize>,

    /// Allow this many subscriptions on one connection.
    #[arg(long, value_name = "N", default_value_t = limits::MAX_SUBSCRIPTIONS)]
    pub max_subscriptions: usize,

    /// Let an edge give itself this many labels.
    #[arg(long, value_name = "N", default_value_t = limits::MAX_LABELS)]
    pub max_labels: usize,

    /// Refuse a message from an edge that is larger than this.
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    #[arg(default_value = in_kibibytes(limits::MAX_EDGE_MESSAGE_BYTES))]
    pub max_edge_message: usize,

    /// Cut a nack's reason to this length.
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    #[arg(default_value = in_kibibytes(limits::MAX_REASON_BYTES))]
    pub max_reason: usize,

    /// Refuse an ack whose result is longer than this.
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    #[arg(default_value = in_kibibytes(limits::MAX_RESULT_BYTES))]
    pub max_result: usize,
}

impl Config {
    /// The number of shards, each with a thread.
    pub(crate) fn shards(&self) -> u32 {
        self.threads.unwrap_or_else(|| {
            let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
            cores.min(MAX_THREADS as usize) as u32
        })
    }
}

/// Writes a default size as a person would type it.
fn in_kibibytes(bytes: usize) -> String {
    if bytes.is_multiple_of(1024) { format!("{}KiB", bytes / 1024) } else { bytes.to_string() }
}

/// Reads `--max-slots`. A number higher than the link can express is lowered to the highest that it can.
fn parse_slots(text: &str) -> Result<usize, std::num::ParseIntError> {
    text.parse().map(|slots: usize| slots.min(MAX_SLOTS_PER_SHARD as usize))
}

fn parse_center(text: &str) -> Result<String, String> {
    match text.rsplit_once(':') {
        Some((host, port))
            if !host.is_empty() && !host.contains(['/', '@']) && port.parse::<u16>().is_ok() =>
        {
            Ok(text.into())
        }
        _ => Err("give the center's QUIC address as HOST:PORT, such as center.example.com:7401".into()),
    }
}

/// Pairs an overall limit with the limit for one token, which is 98 % of it unless `per_token` is given.
///
/// A whole fleet may share one token, so the default only keeps a small share for the other tokens.
pub(crate) fn limit(overall: usize, per_token: Option<usize>) -> deltafan_server::quota::Limit {
    deltafan_server::quota::Limit { overall, per_token: per_token.unwrap_or(overall - overall / 50) }
}
