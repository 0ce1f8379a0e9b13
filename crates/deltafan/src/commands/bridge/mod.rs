//! `deltafan bridge kafka`.

mod ages;
mod brokers;
mod inbound;
mod metrics;
mod outbound;
mod writes;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use deltafan_core::ChannelName;
use deltafan_server::settings::{parse_duration, parse_positive_duration};

use self::brokers::{Brokers, is_misconfiguration};
use self::inbound::Inbound;
use self::metrics::Metrics;
use self::outbound::Outbound;
use super::daemon::{Daemon, Progress};
use crate::context::Context;

const EXAMPLES: &str = "Examples:
  deltafan bridge kafka --brokers kafka:9092 --topic prices --channel prices
  deltafan bridge kafka --brokers kafka:9092 --topic purges --channel purge --messages --start-at now
  deltafan bridge kafka --brokers kafka:9093 --topic audit --events \\
    --tls --sasl scram-sha-512 --sasl-user bridge --sasl-password-file password";

/// Connect the center with another system
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[command(subcommand)]
    system: System,
}

#[derive(Debug, clap::Subcommand)]
enum System {
    /// Publish a topic's records to a channel, or the center's events to a topic
    ///
    /// Each record takes effect exactly once, since its offset is stored with the version. It runs until SIGTERM.
    #[command(after_help = EXAMPLES)]
    Kafka(KafkaArgs),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Start {
    /// Begin with the oldest that is kept.
    Oldest,
    /// Begin with what comes from now on.
    Now,
}

/// What becomes of the records that a restored center may have sent already.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum AfterRestore {
    /// Send none of them, so that none runs twice
    Skip,
    /// Send them all, so that none is lost
    Repeat,
}

#[derive(Debug, clap::Args)]
struct KafkaArgs {
    /// Use this topic, which must exist.
    #[arg(long)]
    topic: String,
    /// Publish to this channel, where each record sets its key and a tombstone deletes it. With --events,
    /// write only this channel's events.
    #[arg(long, required_unless_present = "events")]
    channel: Option<ChannelName>,
    /// Send each record's value as a message
    #[arg(long, conflicts_with = "events")]
    messages: bool,
    /// Let a message run for this long after its record was written. [default: 24h]
    #[arg(long, value_name = "DURATION", requires = "messages", value_parser = parse_positive_duration)]
    ttl: Option<Duration>,
    /// Write the center's events to the topic instead
    #[arg(long)]
    events: bool,
    /// Choose where to begin the first time.
    #[arg(long, value_name = "WHERE", default_value = "oldest")]
    start_at: Start,
    /// If records or events were removed before the bridge had read them, go on with the oldest that is left
    #[arg(long)]
    skip_missing: bool,
    /// If the center was restored from a backup, choose what becomes of the records since that backup.
    #[arg(long, value_name = "CHOICE", requires = "messages")]
    after_restore: Option<AfterRestore>,
    /// Copy records that cannot be published to this topic, with the reason in a header
    #[arg(long, value_name = "TOPIC", conflicts_with = "events")]
    set_aside_topic: Option<String>,
    /// Let a record wait this long for others to share its version.
    #[arg(long, value_name = "DURATION", default_value = "50ms", value_parser = parse_duration)]
    linger: Duration,
    /// Serve /metrics and /healthz at this address. They hold only counts, and need no token.
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<SocketAddr>,
    #[command(flatten)]
    brokers: Brokers,
}

pub(super) async fn run(Args { system: System::Kafka(args) }: Args, context: &Context) -> Result<()> {
    // A wrong --url or a missing token should end the command now, and not be tried again.
    context.publisher()?;
    let metrics = Metrics::new();
    let daemon = Daemon {
        name: "bridge",
        registry: &metrics.registry,
        metrics_address: args.metrics,
        is_misconfiguration,
    };
    let mut direction = match &args.channel {
        Some(channel) if !args.events => Direction::In(Inbound::new(&args, channel, context, &metrics)),
        _ => Direction::Out(Outbound::new(&args, context, &metrics)),
    };
    let attempt = async |progress: &Progress| {
        let failure = match &mut direction {
            Direction::In(inbound) => inbound.attempt(progress).await,
            Direction::Out(outbound) => outbound.attempt(progress).await,
        };
        metrics.up.set(0);
        failure
    };
    daemon.run(attempt).await
}

/// The way that the bridge runs, with what it keeps from one attempt to the next.
enum Direction<'a> {
    In(Inbound<'a>),
    Out(Outbound<'a>),
}
