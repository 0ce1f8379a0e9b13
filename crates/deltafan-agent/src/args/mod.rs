//! The command line of `deltafan agent`.

mod channels;

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::{ArgMatches, Command, FromArgMatches};
use deltafan_client::Transport;
use deltafan_core::{EdgeId, Labels};

pub(crate) use self::channels::ChannelArgs;
use self::channels::Channels;
use crate::disk::{ModeRule, Owner, parse_file_mode, parse_owner};

// The headings of `--help`. The flags that nearly every agent needs have none, which puts them first.
const FILES: &str = "Files";
const HEALTH: &str = "Health";
const MESSAGES: &str = "Messages";
const CONNECTION: &str = "Connection";
const MONITORING: &str = "Running once, and monitoring";

const LONGEST_PERIOD: Duration = Duration::from_secs(365 * 24 * 60 * 60);

const EXAMPLES: &str = "\
--overlay, --dir, --check, --reload, --health, --exec and the flags for messages belong to the --channel before them.

Examples:
  deltafan agent --relay https://relay.example.com --token-file edge.token --edge web-1 \\
      --channel waf --dir /etc/nginx/waf --reload /usr/local/bin/reload-waf

  deltafan agent --relay https://relay.example.com --token-file edge.token --edge pump-7 \\
      --channel state.pump-7 --dir /var/lib/pump/state \\
      --channel commands.pump-7 --dir /var/lib/pump/commands --exec /usr/bin/pump-command --at-most-once

  deltafan agent --relay https://relay.example.com --token-file edge.token --edge cache-1 \\
      --channel purges --dir /var/lib/purges --exec /usr/bin/purge --exec-batch 1000 --start-at now

  deltafan agent --relay https://relay.example.com --token-file image.token --edge till-12 \\
      --channel tills --overlay 'site.{label.site}' --overlay 'till.{edge}' --dir /etc/till

  deltafan agent --once --relay https://relay.example.com --token-file edge.token --edge web-1 \\
      --channel waf --dir /etc/nginx/waf

  deltafan agent status --dir /etc/nginx/waf";

/// The agent's command line.
#[derive(Debug)]
pub struct Args(pub(crate) Mode);

#[derive(Debug)]
pub(crate) enum Mode {
    Follow(Arc<Settings>),
    Status(StatusArgs),
}

impl clap::Args for Args {
    fn augment_args(command: Command) -> Command {
        let command =
            Settings::augment_args(command).subcommand(StatusArgs::augment_args(Command::new("status")));
        command
            .subcommand_negates_reqs(true)
            .args_conflicts_with_subcommands(true)
            .disable_help_subcommand(true)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Args {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(match matches.subcommand() {
            Some((_, status)) => Mode::Status(StatusArgs::from_arg_matches(status)?),
            None => Mode::Follow(Settings::from_arg_matches(matches)?.into()),
        }))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|args| *self = args)
    }
}

/// Ask the running agent. The exit status is 0 only if it reaches the center and has applied the newest versions.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan agent status --dir /etc/nginx/waf")]
pub(crate) struct StatusArgs {
    /// Find the agent by any of its --dir directories.
    #[arg(long, value_name = "DIR")]
    pub(crate) dir: PathBuf,
    /// Print JSON.
    #[arg(long)]
    pub(crate) json: bool,
}

/// Keep directories equal to channels, or run their messages.
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Settings {
    /// Connect to the relay at this base address. Give several to fail over between them.
    #[arg(
        long = "relay",
        value_name = "URL",
        env = "DELTAFAN_RELAY",
        value_delimiter = ',',
        required = true
    )]
    pub(crate) relays: Vec<String>,
    /// Read the edge or enrolment token from this file, each time that the agent connects.
    #[arg(long, value_name = "FILE", env = "DELTAFAN_TOKEN_FILE")]
    pub(crate) token_file: PathBuf,
    /// Use this edge id, which must be unique in the fleet.
    #[arg(long, value_name = "ID", env = "DELTAFAN_EDGE")]
    pub(crate) edge: EdgeId,
    /// Give the edge a label, by which rollouts and status can select it.
    #[arg(long = "label", value_name = "K=V")]
    pub(crate) labels: Vec<Labels>,

    #[command(flatten)]
    pub(crate) channels: Channels,

    /// Kill a command that runs for longer than this.
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_period)]
    pub(crate) command_timeout: Duration,

    /// Write files with this mode, in octal. Those that were pushed as executable get x wherever they have r.
    #[arg(long, value_name = "MODE", default_value = "0640", value_parser = parse_file_mode, help_heading = FILES)]
    pub(crate) file_mode: u32,
    /// Use another mode for the files that match, such as '*.key=0600'. The last match wins.
    #[arg(long = "mode", value_name = "GLOB=MODE", help_heading = FILES)]
    pub(crate) modes: Vec<ModeRule>,
    /// Give the written files to this owner.
    #[arg(long, value_name = "USER[:GROUP]", value_parser = parse_owner, help_heading = FILES)]
    pub(crate) owner: Option<Owner>,
    /// Choose what becomes of the files when their channel is deleted.
    #[arg(long, value_enum, default_value = "keep", help_heading = FILES)]
    pub(crate) on_delete: OnDelete,

    /// Go on running --health for this long after a reload.
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_period, help_heading = HEALTH)]
    pub(crate) health_for: Duration,
    /// Pause for this long before each run of --health, and for twice as long after a failure.
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_period, help_heading = HEALTH)]
    pub(crate) health_interval: Duration,
    /// Take a version back after this many failures of --health in a row.
    #[arg(long, value_name = "N", default_value = "3", help_heading = HEALTH)]
    pub(crate) health_failures: NonZeroU32,

    /// Trust the certificates in this PEM file, and not the system's.
    #[arg(long, value_name = "FILE", env = "DELTAFAN_CA_FILE", help_heading = CONNECTION)]
    pub(crate) ca_file: Option<PathBuf>,
    /// Try these transports, the best first.
    #[arg(
        long = "transport",
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "websocket,sse,pull",
        help_heading = CONNECTION
    )]
    pub(crate) transports: Vec<Transport>,
    /// Give a relay this long to accept a connection.
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_period, help_heading = CONNECTION)]
    pub(crate) connect_timeout: Duration,
    /// Leave a relay that stays silent for this long.
    #[arg(long, value_name = "DURATION", default_value = "40s", value_parser = parse_period, help_heading = CONNECTION)]
    pub(crate) silence_timeout: Duration,
    /// Ping a quiet connection this often, such as 5m on a metered link. This time is added to --silence-timeout.
    #[arg(long, value_name = "DURATION", value_parser = parse_period, help_heading = CONNECTION)]
    pub(crate) heartbeat: Option<Duration>,
    /// Pull about this often in case an update was lost, and try a better transport then.
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_period, help_heading = CONNECTION)]
    pub(crate) safety_pull_interval: Duration,

    /// Apply the newest versions and exit. The status is 0 if they were acked, 3 if one was rejected, and 1 if none came.
    #[arg(long, help_heading = MONITORING)]
    pub(crate) once: bool,
    /// Let --once take this long.
    #[arg(
        long,
        value_name = "DURATION",
        default_value = "60s",
        value_parser = parse_period,
        requires = "once",
        help_heading = MONITORING
    )]
    pub(crate) timeout: Duration,
    /// Serve /metrics, /healthz and /readyz at this address, to anyone who can reach it.
    #[arg(long, value_name = "ADDR", help_heading = MONITORING)]
    pub(crate) metrics: Option<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum OnDelete {
    /// Leave the last content in place.
    Keep,
    /// Empty the directory, with --check and --reload as for any version.
    Empty,
}

fn parse_period(text: &str) -> Result<Duration, String> {
    let period = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let usable = Duration::from_millis(1)..=LONGEST_PERIOD;
    usable.contains(&period).then_some(period).ok_or_else(|| "must be between 1ms and 365d".into())
}

#[cfg(test)]
mod tests {
    use clap::Args as _;

    use super::*;

    #[test]
    fn help_begins_with_the_flags_that_every_agent_needs() {
        let help = Args::augment_args(Command::new("agent")).render_help().to_string();
        let (_usage, flags) = help.split_once("\nOptions:\n").unwrap();
        let (first_group, _others) = flags.split_once(&format!("\n{FILES}:\n")).unwrap();
        for flag in ["--relay <", "--token-file <", "--edge <", "--channel <", "--dir <", "--reload <"] {
            assert!(first_group.contains(flag), "{flag} is missing from {first_group}");
        }
        assert!(!first_group.contains("--heartbeat"), "{first_group}");
    }
}
