//! The command line of `deltafan agent`.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command, FromArgMatches, value_parser};
use deltafan_client::{MessageOptions, StartAt, Transport};
use deltafan_core::{ChannelName, ChannelPattern, EdgeId, Labels};

use crate::disk::{ModeRule, Owner, parse_file_mode, parse_owner};

/// A failure is traced to its channel by trying them in turns.
const MAX_OVERLAYS: usize = 7;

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
pub struct Args(pub(crate) Action);

#[derive(Debug)]
pub(crate) enum Action {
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
            Some((_, status)) => Action::Status(StatusArgs::from_arg_matches(status)?),
            None => Action::Follow(Settings::from_arg_matches(matches)?.into()),
        }))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|args| *self = args)
    }
}

/// Ask the running agent; exits 0 only if it reaches the center and has applied the newest versions
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan agent status --dir /etc/nginx/waf")]
pub(crate) struct StatusArgs {
    /// Any --dir of that agent
    #[arg(long, value_name = "DIR")]
    pub(crate) dir: PathBuf,
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

/// Keep directories equal to channels, or run their messages
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Settings {
    /// A relay's base address; give several to fail over between them
    #[arg(
        long = "relay",
        value_name = "URL",
        env = "DELTAFAN_RELAY",
        value_delimiter = ',',
        required = true
    )]
    pub(crate) relays: Vec<String>,
    /// A file holding the edge or enrolment token; read again whenever the agent connects
    #[arg(long, value_name = "FILE", env = "DELTAFAN_TOKEN_FILE")]
    pub(crate) token_file: PathBuf,
    /// This edge's id, unique in the fleet
    #[arg(long, value_name = "ID", env = "DELTAFAN_EDGE")]
    pub(crate) edge: EdgeId,
    /// A label that rollouts and status can select by
    #[arg(long = "label", value_name = "K=V")]
    pub(crate) labels: Vec<Labels>,
    /// Trust the certificates in this PEM file instead of the system's
    #[arg(long, value_name = "FILE", env = "DELTAFAN_CA_FILE")]
    pub(crate) ca_file: Option<PathBuf>,
    /// The transports to try, best first
    #[arg(
        long = "transport",
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "websocket,sse,pull"
    )]
    pub(crate) transports: Vec<Transport>,
    /// How long a relay may take to accept a connection
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_period)]
    pub(crate) connect_timeout: Duration,
    /// How long a relay may then stay silent
    #[arg(long, value_name = "DURATION", default_value = "40s", value_parser = parse_period)]
    pub(crate) silence_timeout: Duration,
    /// How often a quiet connection is pinged, such as 5m on a metered link; it adds to --silence-timeout
    #[arg(long, value_name = "DURATION", value_parser = parse_period)]
    pub(crate) heartbeat: Option<Duration>,
    /// About how often to pull in case an update was lost, and to try a better transport
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_period)]
    pub(crate) safety_pull_interval: Duration,

    #[command(flatten)]
    pub(crate) channels: Channels,

    /// Apply the newest versions and exit: 0 if they were acked, 3 if one was rejected, 1 if none came
    #[arg(long)]
    pub(crate) once: bool,
    /// How long --once may take
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_period, requires = "once")]
    pub(crate) timeout: Duration,
    /// Serve /metrics, /healthz and /readyz at this address, to anyone who can reach it
    #[arg(long, value_name = "ADDR")]
    pub(crate) metrics: Option<SocketAddr>,

    /// The time limit of each command
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_period)]
    pub(crate) command_timeout: Duration,
    /// For how long --health runs after a reload
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = parse_period)]
    pub(crate) health_for: Duration,
    /// The pause before each run of --health; twice this after a failure
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_period)]
    pub(crate) health_interval: Duration,
    /// The failures of --health in a row that take a version back
    #[arg(long, value_name = "N", default_value = "3")]
    pub(crate) health_failures: NonZeroU32,
    /// The mode of the files written, in octal; those that were pushed as executable get x with each r
    #[arg(long, value_name = "MODE", default_value = "0640", value_parser = parse_file_mode)]
    pub(crate) file_mode: u32,
    /// The mode of the files that match, such as '*.key=0600'; the last match wins
    #[arg(long = "mode", value_name = "GLOB=MODE")]
    pub(crate) modes: Vec<ModeRule>,
    /// The owner of the files written
    #[arg(long, value_name = "USER[:GROUP]", value_parser = parse_owner)]
    pub(crate) owner: Option<Owner>,
    /// What becomes of the files when their channel is deleted
    #[arg(long, value_enum, default_value = "keep")]
    pub(crate) on_delete: OnDelete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum OnDelete {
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

fn parse_channel(text: &str) -> Result<ChannelPattern, String> {
    let pattern = text.parse::<ChannelPattern>().ok().filter(|_| !text.contains('*'));
    match pattern.filter(|_| text.contains('{')) {
        Some(pattern) => Ok(pattern),
        None if text.contains(['{', '}']) => {
            Err("a name may hold {edge} and {label.NAME}, and no other braces or *".into())
        }
        None => text.parse::<ChannelName>().and_then(|_| text.parse()).map_err(|error| error.to_string()),
    }
}

/// One `--channel` with the flags that follow it.
#[derive(Clone, Debug)]
pub(crate) struct ChannelArgs {
    pub(crate) name: ChannelPattern,
    pub(crate) overlays: Vec<ChannelPattern>,
    pub(crate) dir: PathBuf,
    pub(crate) check: Option<String>,
    pub(crate) reload: Option<String>,
    pub(crate) health: Option<String>,
    pub(crate) exec: Option<String>,
    pub(crate) exec_batch: Option<NonZeroU32>,
    pub(crate) messages: MessageOptions,
}

/// Parsed by hand, because the derive macro forgets the order of flags.
#[derive(Debug)]
pub(crate) struct Channels(pub(crate) Vec<ChannelArgs>);

impl clap::Args for Channels {
    fn augment_args(command: Command) -> Command {
        let flag = |name: &'static str, value: &'static str, help: &'static str| {
            Arg::new(name).long(name).value_name(value).help(help).action(ArgAction::Append)
        };
        command.args([
            flag("channel", "CHANNEL", "A channel to follow; {edge} and {label.NAME} stand for the token's")
                .value_parser(parse_channel)
                .required(true),
            flag(
                "overlay",
                "CHANNEL",
                "A channel whose files lie over those before it; it may be unpublished",
            )
            .value_parser(parse_channel),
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
            flag("start-at", "WHERE", "Where an id that the center has never seen begins [default: oldest, or now if a label names the channel]")
                .value_parser(
                    PossibleValuesParser::new(["oldest", "now"])
                        .map(|it| if it == "now" { StartAt::Now } else { StartAt::Oldest }),
                ),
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
    channel: &'a ChannelPattern,
}

impl OwnFlags<'_> {
    fn has(&self, flag: &str) -> bool {
        self.matches.indices_of(flag).into_iter().flatten().any(|at| self.span.contains(&at))
    }

    fn all<Value: Clone + Send + Sync + 'static>(&self, flag: &str) -> impl Iterator<Item = Value> {
        let all = self.matches.get_many::<Value>(flag).into_iter().flatten();
        let placed = all.zip(self.matches.indices_of(flag).into_iter().flatten());
        placed.filter(|(_, at)| self.span.contains(at)).map(|(value, _)| value.clone())
    }

    fn get<Value: Clone + Send + Sync + 'static>(&self, flag: &str) -> Result<Option<Value>, clap::Error> {
        let mut own = self.all(flag);
        match (own.next(), own.next()) {
            (first, None) => Ok(first),
            _ => Err(conflict(format!("--{flag} is given twice for --channel {}", self.channel))),
        }
    }
}

impl FromArgMatches for Channels {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let starts: Vec<usize> = matches.indices_of("channel").into_iter().flatten().collect();
        let (mut channels, mut names) = (Vec::<ChannelArgs>::new(), Vec::new());
        for (nth, name) in matches.get_many::<ChannelPattern>("channel").into_iter().flatten().enumerate() {
            let from = if nth == 0 { 0 } else { starts[nth] };
            let span = from..starts.get(nth + 1).copied().unwrap_or(usize::MAX);
            let own = OwnFlags { matches, span, channel: name };
            let value = |flag| own.get::<String>(flag);
            let mut messages = MessageOptions::default();
            (messages.at_most_once, messages.max_attempts) =
                (value("at-most-once")?.is_some(), own.get("max-attempts")?);
            // A device that moves to a site must not run what was sent to the devices that were there before.
            let is_named_by_label = name.label_names().next().is_some();
            let default_start = if is_named_by_label { StartAt::Now } else { StartAt::Oldest };
            messages.start_at = own.get("start-at")?.unwrap_or(default_start);
            let dir =
                value("dir")?.ok_or_else(|| conflict(format!("--channel {name} needs a --dir after it")))?;
            let channel = ChannelArgs {
                name: name.clone(),
                overlays: own.all("overlay").collect(),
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
            if channel.exec.is_some()
                && ["overlay", "check", "reload", "health"].iter().any(|flag| own.has(flag))
            {
                return Err(conflict(format!(
                    "--channel {name}: --exec excludes --overlay, --check, --reload and --health"
                )));
            }
            if channel.overlays.len() > MAX_OVERLAYS {
                return Err(conflict(format!("--channel {name} has more than {MAX_OVERLAYS} overlays")));
            }
            for name in [name].into_iter().chain(&channel.overlays) {
                if names.contains(name) {
                    return Err(conflict(format!("the channel {name} is given twice")));
                }
                names.push(name.clone());
            }
            let absolute = |channel: &ChannelArgs| std::path::absolute(&channel.dir).unwrap_or_default();
            for other in &channels {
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
        let matches = Settings::augment_args(Command::new("agent")).try_get_matches_from(line.split(' '))?;
        Ok(Settings::from_arg_matches(&matches)?.channels.0)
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
            ("--channel a --overlay b --dir A --channel b --dir B", "b is given twice"),
            ("--channel a --overlay b --dir A --exec x", "--exec excludes --overlay"),
            ("--channel a.{site} --dir A", "{label.NAME}"),
            ("--channel a.* --dir A", "channel name"),
            ("--channel a --dir A --timeout 1s", "--once"),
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
