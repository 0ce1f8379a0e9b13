//! The relay's flags.

use std::{net::SocketAddr, num::NonZeroU32, path::PathBuf, time::Duration};

use deltafan_core::{ChannelPattern, Region, RelayName, limits};
use deltafan_link::{
    MAX_SLOTS_PER_SHARD,
    quic::{DEFAULT_LINK_TIMEOUT, LinkChoice},
};
use deltafan_server::{
    ServerFlags,
    settings::{parse_duration, parse_positive_duration, parse_size},
};

const EXAMPLE: &str = "Example:\n  deltafan-relay --data /var/lib/deltafan-relay --center center.example.com:7401 \\\n    \
    --token-file relay.token --region eu-west";

/// Serves a center's channels to edges over WebSocket, SSE and pull, and reports their answers
#[derive(Clone, Debug, clap::Parser)]
#[command(name = "deltafan-relay", version, before_long_help = EXAMPLE)]
pub struct Config {
    /// The directory for the cache, from which the relay serves while the center is away
    #[arg(long, value_name = "DIR")]
    pub data: PathBuf,

    /// The --quic address of the center, or of a relay to hang from; repeat it for failover, the preferred one first
    #[arg(long, value_name = "HOST:PORT", required = true, value_parser = parse_center)]
    pub center: Vec<String>,

    /// The file with the join token, from `deltafan token create --role relay`
    #[arg(long, value_name = "FILE")]
    pub token_file: PathBuf,

    /// The region that this relay's edges count in
    #[arg(long, value_name = "NAME")]
    pub region: Region,

    /// The address for edges
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7410")]
    pub listen: SocketAddr,

    /// Serve Nacos's clients: HTTP at this address, and gRPC 1000 ports above it
    #[arg(long, value_name = "ADDRESS")]
    pub nacos: Option<SocketAddr>,

    /// Serve Apollo's clients at this address
    #[arg(long, value_name = "ADDRESS")]
    pub apollo: Option<SocketAddr>,
    /// Where to accept relays below this one, over UDP and TCP [default: it takes none]
    // A center beside this relay may share its environment, and has DELTAFAN_QUIC.
    #[arg(id = "DELTAFAN_RELAY_QUIC", long = "quic", value_name = "ADDRESS")]
    pub quic: Option<SocketAddr>,

    /// How many cores to use [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=256))]
    pub threads: Option<u32>,

    /// What the center calls this relay [default: the region and a random suffix, kept in --data]
    #[arg(long, value_name = "NAME")]
    pub name: Option<RelayName>,

    /// What stands before that suffix, in place of the region
    #[arg(long, value_name = "NAME")]
    pub name_prefix: Option<RelayName>,

    /// Follow these channels before any edge asks for them; may be repeated
    #[arg(long, value_name = "PATTERN")]
    pub warm: Vec<ChannelPattern>,

    /// How long to go on following a channel that no edge asks for
    #[arg(long, value_name = "DURATION", default_value = "7d", value_parser = parse_duration)]
    pub keep_unused: Duration,

    /// Past versions of a channel to hold for deltas; older ones are fetched from the center
    #[arg(long, value_name = "N", default_value_t = 64)]
    pub history: usize,

    /// The most that one channel's past versions may hold
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = parse_size)]
    pub history_size: usize,

    /// What the link runs on: quic, tcp, or auto, which takes TCP only while UDP is blocked. TCP honours HTTPS_PROXY
    #[arg(long, value_name = "KIND", default_value = "auto")]
    pub link: LinkChoice,

    /// How long the center may be silent before it counts as lost
    #[arg(long, value_name = "DURATION", value_parser = parse_positive_duration)]
    #[arg(default_value = humantime::format_duration(DEFAULT_LINK_TIMEOUT).to_string())]
    pub link_timeout: Duration,

    /// How often an idle stream gets a heartbeat; a WebSocket that misses four is closed
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = parse_positive_duration)]
    pub heartbeat: Duration,

    /// The longest heartbeat that an edge may ask for
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = parse_positive_duration)]
    pub max_heartbeat: Duration,

    /// Close a stream that takes no data for this long
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_positive_duration)]
    pub stall_timeout: Duration,

    /// How long a cache in front may reuse a public snapshot without asking again
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    pub public_max_age: Duration,

    #[command(flatten)]
    pub server: ServerFlags,

    #[command(flatten, next_help_heading = "Limits")]
    pub limits: Limits,
}

// What edges may cost. A doc comment here would replace the program's `--help` text.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Limits {
    /// Connections at once [default: what the open-file limit allows]
    #[arg(long, value_name = "N")]
    pub max_connections: Option<usize>,

    /// Connections with one token [default: 98 % of --max-connections]
    #[arg(long, value_name = "N")]
    pub max_connections_per_token: Option<usize>,

    /// Connections with one token that is bound to an edge id
    #[arg(long, value_name = "N", default_value_t = 1024)]
    pub max_connections_per_bound_token: usize,

    /// New connections a second; more wait their turn
    #[arg(long, value_name = "N", default_value = "20000")]
    pub max_accept_rate: NonZeroU32,

    /// Channels that each thread's edges may follow
    #[arg(long, value_name = "N", default_value_t = 300_000)]
    pub max_channels: usize,

    /// Of those, the channels that one token was the first to ask for [default: 98 % of --max-channels]
    #[arg(long, value_name = "N")]
    pub max_channels_per_token: Option<usize>,

    /// Pairs of edge and channel that each thread tracks
    #[arg(long, value_name = "N", default_value_t = 1_200_000, value_parser = parse_slots)]
    pub max_slots: usize,

    /// Of those, the pairs with one token [default: 98 % of --max-slots]
    #[arg(long, value_name = "N")]
    pub max_slots_per_token: Option<usize>,

    /// Subscriptions on one connection
    #[arg(long, value_name = "N", default_value_t = limits::MAX_SUBSCRIPTIONS)]
    pub max_subscriptions: usize,

    /// Labels that an edge may give itself
    #[arg(long, value_name = "N", default_value_t = limits::MAX_LABELS)]
    pub max_labels: usize,

    /// One message from an edge
    #[arg(long, value_name = "SIZE", default_value_t = limits::MAX_EDGE_MESSAGE_BYTES, value_parser = parse_size)]
    pub max_edge_message: usize,

    /// A nack's reason; a longer one is cut
    #[arg(long, value_name = "SIZE", default_value_t = limits::MAX_REASON_BYTES, value_parser = parse_size)]
    pub max_reason: usize,

    /// An ack's result; a longer one is refused
    #[arg(long, value_name = "SIZE", default_value_t = limits::MAX_RESULT_BYTES, value_parser = parse_size)]
    pub max_result: usize,
}

impl Config {
    /// The number of shards, each with a thread.
    pub(crate) fn shards(&self) -> u32 {
        let cores = || std::thread::available_parallelism().map_or(1, |cores| cores.get().min(256) as u32);
        self.threads.unwrap_or_else(cores)
    }
}

/// A higher number than the link can express means as many as possible.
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

/// Without `per_token`, a token may use 98 %. A whole fleet may share a token, so the default is a share for
/// the others and not a small number.
pub(crate) fn limit(overall: usize, per_token: Option<usize>) -> deltafan_server::quota::Limit {
    deltafan_server::quota::Limit { overall, per_token: per_token.unwrap_or(overall - overall / 50) }
}
