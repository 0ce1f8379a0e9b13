//! The command line of `deltafan agent`.

use std::num::NonZeroU32;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command, FromArgMatches, value_parser};
use deltafan_client::{MessageOptions, StartAt, Transport};
use deltafan_core::{ChannelName, EdgeId, Labels};

use super::permissions::{Owner, parse_file_mode, parse_owner};
use crate::commands::units::one_of;

const EXAMPLES: &str = "\
--dir, --check, --reload, --health, --exec and the flags for messages belong to the --channel before them.

Examples:
  deltafan agent --relay https://relay.example.com --token-file edge.token --edge web-1 \\
      --channel waf --dir /etc/nginx/waf --reload 'nginx -s reload'

  deltafan agent --relay https://relay.example.com --token-file edge.token --edge pump-7 \\
      --channel state.pump-7 --dir /var/lib/pump/state \\
      --channel commands.pump-7 --dir /var/lib/pump/commands --exec /usr/bin/pump-command --at-most-once

  deltafan agent --relay https://relay.example.com --token-file edge.token --edge cache-1 \\
      --channel purges --dir /var/lib/purges --exec /usr/bin/purge --exec-batch 1000 --start-at now";

/// Keep directories equal to channels, or run their messages
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A relay's base address; give several to fail over between them
    #[arg(
        long = "relay",
        value_name = "URL",
        env = "DELTAFAN_RELAY",
        value_delimiter = ',',
        required = true
    )]
    pub(super) relays: Vec<String>,
    /// A file holding the edge token; read again whenever the agent connects
    #[arg(long, value_name = "FILE", env = "DELTAFAN_TOKEN_FILE")]
    pub(super) token_file: PathBuf,
    /// This edge's id, unique in the fleet
    #[arg(long, value_name = "ID", env = "DELTAFAN_EDGE")]
    pub(super) edge: EdgeId,
    /// A label that rollouts and status can select by
    #[arg(long = "label", value_name = "K=V")]
    pub(super) labels: Vec<Labels>,
    /// Trust the certificates in this PEM file instead of the system's
    #[arg(long, value_name = "FILE", env = "DELTAFAN_CA_FILE")]
    pub(super) ca_file: Option<PathBuf>,
    /// The transports to try, best first (`poll` also means `pull`)
    #[arg(
        long = "transport",
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "websocket,sse,pull"
    )]
    pub(super) transports: Vec<Transport>,
    /// How long a relay may take to accept a connection
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_period)]
    pub(super) connect_timeout: Duration,
    /// How long a relay may then stay silent
    #[arg(long, value_name = "DURATION", default_value = "40s", value_parser = parse_period)]
    pub(super) silence_timeout: Duration,
    /// How often a quiet connection is pinged, such as 5m on a metered link; it adds to --silence-timeout
    #[arg(long, value_name = "DURATION", value_parser = parse_period)]
    pub(super) heartbeat: Option<Duration>,
    /// About how often to pull in case an update was lost, and to try a better transport
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_period)]
    pub(super) safety_pull_interval: Duration,

    #[command(flatten)]
    pub(super) channels: Channels,

    /// The time limit of each command
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_period)]
    pub(super) command_timeout: Duration,
    /// For how long --health runs after a reload
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_period)]
    pub(super) health_for: Duration,
    /// The pause before each run of --health
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_period)]
    pub(super) health_interval: Duration,
    /// The mode of the files written, in octal
    #[arg(long, value_name = "MODE", default_value = "0640", value_parser = parse_file_mode)]
    pub(super) file_mode: u32,
    /// The owner of the files written
    #[arg(long, value_name = "USER[:GROUP]", value_parser = parse_owner)]
    pub(super) owner: Option<Owner>,
    /// What becomes of the files when their channel is deleted
    #[arg(long, value_enum, default_value = "keep")]
    pub(super) on_delete: OnDelete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum OnDelete {
    /// Leave the last content in place
    Keep,
    /// Empty the directory, through --check and --reload
    Empty,
}

fn parse_period(text: &str) -> Result<Duration, String> {
    let period = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let usable = Duration::from_millis(1)..=Duration::from_secs(365 * 86_400);
    usable.contains(&period).then_some(period).ok_or_else(|| "must be between 1ms and 365d".into())
}

/// One `--channel` with the flags that follow it.
#[derive(Debug)]
pub(super) struct ChannelArgs {
    pub(super) name: ChannelName,
    pub(super) dir: PathBuf,
    pub(super) check: Option<String>,
    pub(super) reload: Option<String>,
    pub(super) health: Option<String>,
    pub(super) exec: Option<String>,
    pub(super) exec_batch: Option<NonZeroU32>,
    pub(super) messages: MessageOptions,
}

/// Parsed by hand, because the derive macro forgets the order of flags.
#[derive(Debug)]
pub(super) struct Channels(pub(super) Vec<ChannelArgs>);

impl clap::Args for Channels {
    fn augment_args(command: Command) -> Command {
        let flag = |name: &'static str, value: &'static str, help: &'static str| {
            Arg::new(name).long(name).value_name(value).help(help).action(ArgAction::Append)
        };
        command.args([
            flag("channel", "CHANNEL", "A channel to follow; all share one connection")
                .value_parser(value_parser!(ChannelName))
                .required(true),
            flag("dir", "DIR", "The directory to keep equal to it; with --exec, where to keep the cursor")
                .required(true),
            flag("check", "CMD", "Run before the swap, with DELTAFAN_DIR naming the staged copy"),
            flag("reload", "CMD", "Run after the swap; if it fails, the last good content returns"),
            flag(
                "health",
                "CMD",
                "Run repeatedly after a reload; if it fails, the last good content returns",
            ),
            flag("exec", "CMD", "Run for each message of a message channel, with the body on standard input"),
            flag("exec-batch", "N", "Give --exec up to N waiting messages at once, one a line")
                .value_parser(value_parser!(NonZeroU32)),
            flag("max-attempts", "N", "Give a message up after N failures [default: never]")
                .value_parser(value_parser!(NonZeroU32)),
            flag("start-at", "WHERE", "Where an id that the center has never seen begins [default: oldest]")
                .value_parser(one_of::<StartAt>(&["oldest", "now"])),
            // Unlike a switch, a flag with a value keeps the place of each of its uses.
            Arg::new("at-most-once")
                .long("at-most-once")
                .help("Never run a message twice, even after a failure or a crash; for reboots")
                .action(ArgAction::Append)
                .num_args(0)
                .default_missing_value("true"),
        ])
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

fn conflict(message: String) -> clap::Error {
    clap::Error::raw(ErrorKind::ArgumentConflict, message + "\n")
}

/// The flags that stand between one `--channel` and the next.
struct OwnFlags<'a> {
    matches: &'a ArgMatches,
    span: Range<usize>,
    channel: &'a ChannelName,
}

impl OwnFlags<'_> {
    fn has(&self, flag: &str) -> bool {
        self.matches.indices_of(flag).into_iter().flatten().any(|at| self.span.contains(&at))
    }

    fn get<Value: Clone + Send + Sync + 'static>(&self, flag: &str) -> Result<Option<Value>, clap::Error> {
        let all = self.matches.get_many::<Value>(flag).into_iter().flatten();
        let mut own = all
            .zip(self.matches.indices_of(flag).into_iter().flatten())
            .filter(|(_, at)| self.span.contains(at));
        match (own.next(), own.next()) {
            (first, None) => Ok(first.map(|(value, _)| value.clone())),
            _ => Err(conflict(format!("--{flag} is given twice for --channel {}", self.channel))),
        }
    }
}

impl FromArgMatches for Channels {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let starts: Vec<usize> = matches.indices_of("channel").into_iter().flatten().collect();
        let mut channels = Vec::<ChannelArgs>::new();
        for (nth, name) in matches.get_many::<ChannelName>("channel").into_iter().flatten().enumerate() {
            let from = if nth == 0 { 0 } else { starts[nth] };
            let span = from..starts.get(nth + 1).copied().unwrap_or(usize::MAX);
            let own = OwnFlags { matches, span, channel: name };
            let value = |flag| own.get::<String>(flag);
            let mut messages = MessageOptions::default();
            (messages.at_most_once, messages.max_attempts) =
                (value("at-most-once")?.is_some(), own.get("max-attempts")?);
            messages.start_at = own.get("start-at")?.unwrap_or_default();
            let dir =
                value("dir")?.ok_or_else(|| conflict(format!("--channel {name} needs a --dir after it")))?;
            let channel = ChannelArgs {
                name: name.clone(),
                dir: dir.into(),
                check: value("check")?,
                reload: value("reload")?,
                health: value("health")?,
                exec: value("exec")?,
                exec_batch: own.get("exec-batch")?,
                messages,
            };
            let for_messages = ["exec-batch", "max-attempts", "start-at", "at-most-once"];
            if let Some(flag) = for_messages.into_iter().find(|flag| channel.exec.is_none() && own.has(flag))
            {
                return Err(conflict(format!("--channel {name}: --{flag} needs --exec")));
            }
            if messages.at_most_once && messages.max_attempts.is_some_and(|most| most.get() > 1) {
                return Err(conflict(format!("--channel {name}: --at-most-once allows no second attempt")));
            }
            if channel.exec.is_some() && [&channel.check, &channel.reload, &channel.health] != [&None; 3] {
                return Err(conflict(format!(
                    "--channel {name}: --exec excludes --check, --reload and --health"
                )));
            }
            let absolute = |channel: &ChannelArgs| std::path::absolute(&channel.dir).unwrap_or_default();
            for other in &channels {
                if other.name == *name {
                    return Err(conflict(format!("--channel {name} is given twice")));
                }
                if absolute(other).starts_with(absolute(&channel))
                    || absolute(&channel).starts_with(absolute(other))
                {
                    return Err(conflict(format!("the directories of {} and {name} overlap", other.name)));
                }
            }
            channels.push(channel);
        }
        Ok(Self(channels))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use clap::Args as _;

    use super::*;

    fn parse(flags: &str) -> Result<Vec<ChannelArgs>, clap::Error> {
        let line = format!("agent --relay http://127.0.0.1:1 --token-file t --edge e {flags}");
        let matches = Args::augment_args(Command::new("agent")).try_get_matches_from(line.split(' '))?;
        Ok(Args::from_arg_matches(&matches)?.channels.0)
    }

    #[test]
    fn flags_belong_to_the_channel_before_them() {
        let channels = parse("--dir A --channel a --check ok --channel b --exec run --dir B").unwrap();
        let seen: Vec<_> = channels
            .iter()
            .map(|c| (c.dir.to_str().unwrap(), c.check.as_deref(), c.exec.as_deref()))
            .collect();
        assert_eq!(seen, [("A", Some("ok"), None), ("B", None, Some("run"))]);
    }

    #[test]
    fn contradictory_flags_are_refused_by_name() {
        for (flags, cause) in [
            ("--channel a --dir A --channel b", "b needs a --dir"),
            ("--channel a --channel b --dir A --dir B", "a needs a --dir"),
            ("--channel a --dir A --dir B", "--dir is given twice"),
            ("--channel a --dir A --channel a --dir B", "a is given twice"),
            ("--channel a --dir A --channel b --dir A/b", "overlap"),
            ("--channel a --dir A --exec x --reload y", "--exec excludes"),
            (
                "--channel a --dir A --at-most-once --channel b --dir B --exec x",
                "a: --at-most-once needs --exec",
            ),
            ("--channel a --dir A --exec x --at-most-once --max-attempts 2", "no second attempt"),
            ("--channel a --dir A --exec x --exec-batch 0", "--exec-batch"),
        ] {
            let error = parse(flags).unwrap_err().to_string();
            assert!(error.contains(cause), "{flags}: {error}");
        }
    }
}
