//! The center's flags.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::RangedU64ValueParser;
use deltafan_core::limits::{CHANNEL_MEMORY_CEILING_BYTES, KEY_CEILING_BYTES, VALUE_CEILING_BYTES};
use deltafan_server::ServerFlags;
use deltafan_server::settings::{parse_duration, parse_positive_duration, parse_size};
use reqwest::Url;

use crate::events::{Retention, parse_type_pattern};
use crate::machine::{Limit, Settings};
use crate::store::StorageSettings;
use crate::tokens::TokenSettings;

const EXAMPLE: &str = "\
Example:
  deltafan-center --data /var/lib/deltafan-center --http 0.0.0.0:7400 --quic 0.0.0.0:7401 \\
    --tls-cert cert.pem --tls-key key.pem";

// The headings of `--help`. The few flags that everyone sets have none, which puts them first.
const TOKENS: &str = "Keys and tokens";
const STANDBYS: &str = "Several centers";
const EDGES: &str = "Edges";
const HISTORY: &str = "History";
const EVENTS: &str = "Events and webhooks";
const LIMITS: &str = "Limits";

/// The center takes publishes, sends them to the relays, and counts the edges' acks.
#[derive(Debug, Clone, clap::Parser)]
#[command(name = "deltafan-center", version, before_long_help = EXAMPLE)]
pub struct Config {
    /// Keep the store, the keys and the first admin token in this directory.
    #[arg(long, value_name = "DIR")]
    pub data: PathBuf,

    /// Serve the API and the dashboard at this address.
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7400")]
    pub http: SocketAddr,

    /// Accept relays at this address, over UDP and TCP.
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7401")]
    pub quic: SocketAddr,

    /// The relay takes these flags too.
    #[command(flatten)]
    pub server: ServerFlags,

    /// Keep the store in this PostgreSQL database, so that other centers can stand by. [default: SQLite in
    /// --data]
    #[arg(long, value_name = "postgres://…", help_heading = STANDBYS, hide_env_values = true)]
    pub store: Option<String>,

    /// Tell standby centers to reach this one's --quic port at this address, on TCP. With --store, it is
    /// needed if --http is a wildcard address, or if only --quic is on loopback. [default: from --http and
    /// --quic]
    #[arg(long, value_name = "HOST:PORT", help_heading = STANDBYS, value_parser = parse_advertised)]
    pub advertise: Option<String>,

    /// Let a standby take over once the active center has been silent for this long.
    #[arg(long, value_name = "DURATION", default_value = "3s", help_heading = STANDBYS)]
    #[arg(value_parser = parse_positive_duration)]
    pub lease: Duration,

    /// Probe an edge once it has been pending for this long. Each later try waits twice as long.
    #[arg(long, value_name = "DURATION", default_value = "30s", help_heading = EDGES)]
    #[arg(value_parser = parse_positive_duration)]
    pub redeliver_after: Duration,

    /// Count an edge as failed once it has ignored this many probes, from 1 to 30.
    #[arg(long, value_name = "N", default_value = "5", help_heading = EDGES)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=30))]
    pub redeliver_tries: u8,

    /// Forget an edge or a relay once it has been away for this long. New versions then no longer list the
    /// edge.
    #[arg(long, value_name = "DURATION", default_value = "30d", help_heading = EDGES)]
    #[arg(value_parser = parse_positive_duration)]
    pub forget_after: Duration,

    /// Forget an ephemeral edge that said no goodbye once it has been away for this long.
    #[arg(long, value_name = "DURATION", default_value = "2m", help_heading = EDGES)]
    #[arg(value_parser = parse_positive_duration)]
    pub forget_ephemeral_after: Duration,

    /// Report an edge's id as a duplicate once two relays have both had it for this long.
    #[arg(long, value_name = "DURATION", default_value = "100s", help_heading = EDGES)]
    #[arg(value_parser = parse_positive_duration)]
    pub duplicate_after: Duration,

    /// Audit each channel this often without being asked. 0s turns that off.
    #[arg(long, value_name = "DURATION", default_value = "1d", help_heading = EDGES)]
    #[arg(value_parser = parse_duration)]
    pub audit_every: Duration,

    /// Show a version's ack rate in the metrics once the version is this old.
    #[arg(long, value_name = "DURATION", default_value = "5m", help_heading = EDGES)]
    #[arg(value_parser = parse_positive_duration)]
    pub ack_rate_age: Duration,

    /// Count a channel as unhealthy in the metrics if its ack rate is under this percentage.
    #[arg(long, value_name = "PCT", default_value = "95", help_heading = EDGES, value_parser = parse_percent)]
    pub ack_rate_floor: f64,

    /// Keep the content of this many versions of each channel. The least is 2.
    #[arg(long, value_name = "N", default_value = "1000", help_heading = HISTORY, value_parser = count(2))]
    pub history_versions: usize,

    /// Keep this much of each channel's replaced values. Of a large value, about the part that changed
    /// counts.
    #[arg(long, value_name = "SIZE", default_value = "256MiB", help_heading = HISTORY)]
    #[arg(value_parser = parse_size)]
    pub history_size: usize,

    /// Remember an idempotency key for this long.
    #[arg(long, value_name = "DURATION", default_value = "24h", help_heading = HISTORY)]
    #[arg(value_parser = parse_positive_duration)]
    pub idempotency_ttl: Duration,

    /// Remember this many idempotency keys for each channel. The oldest go first.
    #[arg(long, value_name = "N", default_value = "10000", help_heading = HISTORY, value_parser = count(1))]
    pub idempotency_keys: usize,

    /// Keep events for this long.
    #[arg(long, value_name = "DURATION", default_value = "90d", help_heading = EVENTS)]
    #[arg(value_parser = parse_positive_duration)]
    pub keep_events: Duration,

    /// Keep this much of all events together. Past it, the largest family of events loses its oldest.
    #[arg(long, value_name = "SIZE", default_value = "256MiB", help_heading = EVENTS, value_parser = parse_limit)]
    pub events_size: usize,

    /// Post each event to this URL, in order, until it is taken. You can give several. Posts honour
    /// HTTPS_PROXY, and follow no redirect.
    #[arg(long, value_name = "URL", help_heading = EVENTS, value_parser = parse_webhook_url)]
    pub webhook: Vec<Url>,

    /// Sign posts with each secret in this file, one on a line. A secret is `whsec_` followed by 24 bytes or
    /// more in base64. [default: posts are not signed]
    #[arg(long, value_name = "FILE", help_heading = EVENTS, requires = "webhook")]
    pub webhook_secret_file: Option<PathBuf>,

    /// Post only the types of event that match this pattern, in which `*` stands for any text. You can give
    /// several. A pattern that matches no type is refused.
    #[arg(long, value_name = "PATTERN", default_value = "*", help_heading = EVENTS, value_delimiter = ',')]
    #[arg(value_parser = parse_type_pattern)]
    pub webhook_events: Vec<String>,

    /// Keep the center's keys in this directory. Centers that share a store need the same keys. [default:
    /// `keys` in --data]
    #[arg(long, value_name = "DIR", help_heading = TOKENS)]
    pub keys: Option<PathBuf>,

    /// Once this center is active, write a new admin token to `admin.token` in --data. Use this when all
    /// others are lost.
    #[arg(long, help_heading = TOKENS)]
    pub new_admin_token: bool,

    /// Go on listing an expired token for this long.
    #[arg(long, value_name = "DURATION", default_value = "7d", help_heading = TOKENS)]
    #[arg(value_parser = parse_positive_duration)]
    pub keep_expired_tokens: Duration,

    /// Keep records of at most this many tokens.
    #[arg(long, value_name = "N", default_value = "20000000", help_heading = TOKENS, value_parser = count(1))]
    pub max_tokens: usize,

    /// Once this many ids are revoked, revoke only tokens that the center has a record of.
    #[arg(long, value_name = "N", default_value = "1000000", help_heading = TOKENS, value_parser = count(1))]
    pub max_revoked_tokens: usize,

    /// Let this many edges enrol with one token in a second.
    #[arg(long, value_name = "N", default_value = "100", help_heading = TOKENS, value_parser = count(1))]
    pub enroll_rate: usize,

    /// Refuse a key that is longer than this. The most is 32KiB.
    #[arg(long, value_name = "SIZE", default_value = "1KiB", help_heading = LIMITS, value_parser = parse_limit)]
    pub max_key_size: usize,

    /// Refuse a value or a message that is larger than this. The most is 64GiB.
    #[arg(long, value_name = "SIZE", default_value = "4GiB", help_heading = LIMITS, value_parser = parse_limit)]
    pub max_value_size: usize,

    /// Refuse a message, or the JSON body of a publish, that is larger than this. No message may pass 512MiB.
    #[arg(long, value_name = "SIZE", default_value = "256MiB", help_heading = LIMITS, value_parser = parse_limit)]
    pub max_publish_size: usize,

    /// Allow this many keys in a channel.
    #[arg(long, value_name = "N", default_value = "1000000", help_heading = LIMITS, value_parser = count(1))]
    pub max_channel_keys: usize,

    /// Keep this many messages in a channel. At this limit, or at one on the channel's keys or size, the
    /// oldest expire to make room.
    #[arg(long, value_name = "N", default_value = "100000", help_heading = LIMITS, value_parser = count(1))]
    pub max_channel_messages: usize,

    /// Allow this much for the keys and values of one channel together.
    #[arg(long, value_name = "SIZE", default_value = "64GiB", help_heading = LIMITS, value_parser = parse_limit)]
    pub max_channel_size: usize,

    /// Allow this much for the part of a channel that servers keep in memory: its keys, its messages, and its
    /// values under 64KiB. The most is 1.75GiB.
    #[arg(long, value_name = "SIZE", default_value = "1GiB", help_heading = LIMITS, value_parser = parse_limit)]
    pub max_channel_memory: usize,

    /// Allow this much for all blobs that are uploaded and wait for a publish. Each counts as 64KiB at least.
    #[arg(long, value_name = "SIZE", default_value = "256GiB", help_heading = LIMITS, value_parser = parse_limit)]
    pub max_unpublished_size: usize,

    /// Allow one token this much of --max-unpublished-size. [default: half]
    #[arg(long, value_name = "SIZE", help_heading = LIMITS, value_parser = parse_limit)]
    pub max_unpublished_size_per_token: Option<usize>,

    /// Allow this many channels. A deleted one counts too, since its name keeps its last version. The same
    /// number separately bounds the unpublished names that edges wait for, each counted once for each relay.
    #[arg(long, value_name = "N", default_value = "2000000", help_heading = LIMITS, value_parser = count(1))]
    pub max_channels: usize,

    /// Let one token create this many channels. The same number separately bounds the unpublished names that
    /// the edges with one token wait for.
    #[arg(long, value_name = "N", default_value = "1000000", help_heading = LIMITS, value_parser = count(1))]
    pub max_channels_per_token: usize,

    /// Allow this many edges in the ledger, online or not. An edge counts once for each of its channels.
    #[arg(long, value_name = "N", default_value = "50000000", help_heading = LIMITS)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=Settings::MOST_EDGES))]
    pub max_edges: usize,

    /// Allow the edges that share one token this many of --max-edges.
    #[arg(long, value_name = "N", default_value = "5000000", help_heading = LIMITS, value_parser = count(1))]
    pub max_edges_per_token: usize,

    /// Remember at most this many relays.
    #[arg(long, value_name = "N", default_value = "10000", help_heading = LIMITS, value_parser = count(1))]
    pub max_relays: usize,

    /// Allow the relays that share one token this many of --max-relays.
    #[arg(long, value_name = "N", default_value = "5000", help_heading = LIMITS, value_parser = count(1))]
    pub max_relays_per_token: usize,

    /// Allow this much for the bodies of all calls in progress. It must be at least --max-publish-size.
    /// [default: four times --max-publish-size]
    #[arg(long, value_name = "SIZE", help_heading = LIMITS, value_parser = parse_limit)]
    pub max_upload_memory: Option<usize>,

    /// Allow one token this much of --max-upload-memory. [default: half, and at least --max-publish-size]
    #[arg(long, value_name = "SIZE", help_heading = LIMITS, value_parser = parse_limit)]
    pub max_upload_memory_per_token: Option<usize>,

    /// Allow this many writes in progress at once, and as many reads beside them.
    #[arg(long, value_name = "N", default_value = "4096", help_heading = LIMITS, value_parser = count(1))]
    pub max_calls: usize,

    /// Allow one token this many writes in progress, and as many reads. [default: half of --max-calls]
    #[arg(long, value_name = "N", help_heading = LIMITS, value_parser = count(1))]
    pub max_calls_per_token: Option<usize>,

    /// Hold this many waits and audits at once.
    #[arg(long, value_name = "N", default_value = "4096", help_heading = LIMITS, value_parser = count(1))]
    pub max_waits: usize,

    /// Hold this many waits and audits for one token. [default: half of --max-waits]
    #[arg(long, value_name = "N", help_heading = LIMITS, value_parser = count(1))]
    pub max_waits_per_token: Option<usize>,

    /// Let one token's calls keep this many of the API's connections busy. [default: half of all]
    #[arg(long, value_name = "N", help_heading = LIMITS, value_parser = count(1))]
    pub max_connections_per_token: Option<usize>,

    /// Give up on a client that is silent for this long, before a request or within one.
    #[arg(long, value_name = "DURATION", default_value = "30s", help_heading = LIMITS)]
    #[arg(value_parser = parse_positive_duration)]
    pub request_timeout: Duration,
}

/// Flags that cannot work together.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum ConfigError {
    /// A key would not fit in one message to an edge.
    #[error("--max-key-size can be at most {}", ByteSize(KEY_CEILING_BYTES as u64))]
    KeyTooLong,
    /// No relay or edge would take such a value.
    #[error("--max-value-size can be at most {}", ByteSize(VALUE_CEILING_BYTES))]
    ValueTooLarge,
    /// No edge would take a snapshot of such a channel.
    #[error("--max-channel-memory can be at most 1.75GiB")]
    ChannelMemoryTooLarge,
    /// The largest publish could never be read.
    #[error("--max-upload-memory and --max-upload-memory-per-token must be at least --max-publish-size")]
    UploadMemoryTooSmall,
    /// Standbys would have no address to forward to.
    #[error(
        "other centers cannot reach {0}, so say how they reach this one with --advertise HOST:PORT, its --quic port"
    )]
    NoAddressToAdvertise(SocketAddr),
}

impl Config {
    /// Refuses flags that parse one by one, but pass a ceiling or cannot work together.
    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        let least_upload_memory = self.upload_memory_bytes().min(self.upload_memory_bytes_per_token());
        if self.max_key_size > KEY_CEILING_BYTES {
            Err(ConfigError::KeyTooLong)
        } else if self.max_value_size as u64 > VALUE_CEILING_BYTES {
            Err(ConfigError::ValueTooLarge)
        } else if self.max_channel_memory > CHANNEL_MEMORY_CEILING_BYTES {
            Err(ConfigError::ChannelMemoryTooLarge)
        } else if least_upload_memory < self.max_publish_size {
            Err(ConfigError::UploadMemoryTooSmall)
        } else if self.store.is_some() && self.advertise.is_none() {
            self.check_default_advertised_address()
        } else {
            Ok(())
        }
    }

    fn check_default_advertised_address(&self) -> Result<(), ConfigError> {
        if self.http.ip().is_unspecified() {
            return Err(ConfigError::NoAddressToAdvertise(self.http));
        }
        let link = default_advertised_address(self.http, self.quic);
        let is_only_local = link.ip().is_loopback() && !self.http.ip().is_loopback();
        if link.ip().is_unspecified() || is_only_local {
            return Err(ConfigError::NoAddressToAdvertise(link));
        }
        Ok(())
    }

    pub(crate) fn upload_memory_bytes(&self) -> usize {
        self.max_upload_memory.unwrap_or(self.max_publish_size.saturating_mul(4))
    }

    pub(crate) fn upload_memory_bytes_per_token(&self) -> usize {
        let half = self.upload_memory_bytes() / 2;
        self.max_upload_memory_per_token.unwrap_or(half.max(self.max_publish_size))
    }

    /// How other centers reach this one, once its API and its link are bound.
    pub(crate) fn advertised_address(&self, http: SocketAddr, link: SocketAddr) -> String {
        self.advertise.clone().unwrap_or_else(|| default_advertised_address(http, link).to_string())
    }

    pub(crate) fn storage_settings(&self) -> StorageSettings {
        StorageSettings {
            data: self.data.clone(),
            keys: self.keys.clone(),
            postgres_url: self.store.clone(),
            lease: self.lease,
        }
    }

    pub(crate) fn events_retention(&self) -> Retention {
        Retention { age: self.keep_events, size_bytes: self.events_size as u64 }
    }

    pub(crate) fn token_settings(&self) -> TokenSettings {
        TokenSettings {
            max_records: self.max_tokens,
            max_revoked: self.max_revoked_tokens,
            keep_expired: self.keep_expired_tokens,
            enrolments_per_second: self.enroll_rate,
            forget_ephemeral_after: self.forget_ephemeral_after,
        }
    }

    pub(crate) fn machine_settings(&self) -> Settings {
        Settings {
            max_key_bytes: self.max_key_size,
            max_value_bytes: self.max_value_size,
            max_publish_bytes: self.max_publish_size,
            max_channel_keys: self.max_channel_keys,
            max_channel_bytes: self.max_channel_size,
            max_channel_memory_bytes: self.max_channel_memory,
            max_channels: Limit { overall: self.max_channels, per_token: self.max_channels_per_token },
            max_edges: Limit { overall: self.max_edges, per_token: self.max_edges_per_token },
            max_relays: Limit { overall: self.max_relays, per_token: self.max_relays_per_token },
            history_versions: self.history_versions,
            history_bytes: self.history_size as u64,
            idempotency_life: self.idempotency_ttl,
            idempotency_keys: self.idempotency_keys,
            redeliver_after: self.redeliver_after,
            redeliver_tries: self.redeliver_tries,
            forget_after: self.forget_after,
            forget_ephemeral_after: self.forget_ephemeral_after,
            max_channel_messages: self.max_channel_messages,
            duplicate_after: self.duplicate_after,
            audit_every: Some(self.audit_every).filter(|period| !period.is_zero()),
            ack_rate_age: self.ack_rate_age,
            ack_rate_floor_percent: self.ack_rate_floor,
            ..Settings::default()
        }
    }
}

/// A parser for a number of things, which must be at least `least`.
fn count(least: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=u64::from(u32::MAX))
}

/// Reads a size that must not be zero.
fn parse_limit(text: &str) -> Result<usize, String> {
    let size_bytes = parse_size(text)?;
    if size_bytes == 0 { Err("a limit of zero would refuse everything".into()) } else { Ok(size_bytes) }
}

fn parse_percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim_end_matches('%').parse().ok();
    percent.filter(|percent| (0.0..=100.0).contains(percent)).ok_or("expected a number from 0 to 100")
}

fn parse_webhook_url(text: &str) -> Result<Url, &'static str> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("expected an address such as https://hooks.example.com/deltafan")
}

fn parse_advertised(text: &str) -> Result<String, &'static str> {
    let has_port = text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    if has_port && !text.contains(['/', '?', '#', '@']) && Url::parse(&format!("https://{text}")).is_ok() {
        return Ok(text.to_owned());
    }
    Err("expected the host and port of --quic, as in center-1.example.com:7401")
}

/// The link's own address. If the link listens on all addresses, that of the API says which one to use.
fn default_advertised_address(http: SocketAddr, link: SocketAddr) -> SocketAddr {
    let takes_any = link.ip().is_unspecified() && (link.is_ipv6() || http.is_ipv4());
    if takes_any { SocketAddr::new(http.ip(), link.port()) } else { link }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    fn the_flags_default_to_what_the_machine_and_the_store_do() {
        let config = Config::parse_from(["deltafan-center", "--data", "data"]);
        assert_eq!(config.machine_settings(), Settings::default());
        assert_eq!(config.lease, crate::store::DEFAULT_LEASE);
        assert_eq!(config.check(), Ok(()));
    }

    #[test]
    fn a_center_that_standbys_could_not_reach_is_refused() {
        let check = |flags: &str| {
            let start = "deltafan-center --data data --store postgres://db/fleet --behind-proxy";
            Config::parse_from(start.split(' ').chain(flags.split(' '))).check()
        };
        let refusal = ConfigError::NoAddressToAdvertise("127.0.0.1:7401".parse().unwrap());
        assert_eq!(check("--http 192.0.2.1:7400"), Err(refusal));
        for flags in [
            "--http 192.0.2.1:7400 --quic 0.0.0.0:7401",
            "--http 192.0.2.1:7400 --quic 192.0.2.1:7401",
            "--http 192.0.2.1:7400 --advertise center-1.example.com:7401",
            "--http 127.0.0.1:7400 --quic 192.0.2.1:7401",
        ] {
            assert_eq!(check(flags), Ok(()), "{flags}");
        }
    }
}
