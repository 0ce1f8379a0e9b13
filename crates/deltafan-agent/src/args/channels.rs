//! The flags that belong to the `--channel` before them. They are parsed by hand, because clap's derive macro forgets the
//! order of flags.

use std::num::NonZeroU32;
use std::ops::Range;
use std::path::PathBuf;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command, FromArgMatches, value_parser};
use deltafan_client::{MessageOptions, StartAt};
use deltafan_core::{ChannelName, ChannelPattern};

use super::{FILES, HEALTH, MESSAGES};

/// The agent finds the channel that causes a failure by trying the layers in turns, which takes longer with each one.
const MAX_OVERLAYS: usize = 7;
const FLAGS_OF_FILES: [&str; 4] = ["overlay", "check", "reload", "health"];
const FLAGS_OF_MESSAGES: [&str; 4] = ["exec-batch", "max-attempts", "start-at", "at-most-once"];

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

/// Every `--channel`, in the order in which they were given.
#[derive(Debug)]
pub(crate) struct Channels(pub(crate) Vec<ChannelArgs>);

impl clap::Args for Channels {
    fn augment_args(command: Command) -> Command {
        let flag = |name: &'static str, value: &'static str, help: &'static str| {
            Arg::new(name).long(name).value_name(value).help(help).action(ArgAction::Append)
        };
        let start_at_help = "Choose where an id that the center has never seen begins \
                             [default: oldest, or now if a label names the channel]";
        let parse_start_at = PossibleValuesParser::new(["oldest", "now"])
            .map(|word| if word == "now" { StartAt::Now } else { StartAt::Oldest });
        command.args([
            flag(
                "channel",
                "CHANNEL",
                "Follow this channel. {edge} and {label.NAME} are filled in from the token.",
            )
            .value_parser(parse_channel)
            .required(true),
            flag(
                "dir",
                "DIR",
                "Keep this directory equal to the channel. With --exec, keep the cursor here.",
            )
            .required(true),
            flag(
                "check",
                "CMD",
                "Run this before the files change. DELTAFAN_DIR names a copy of the new ones.",
            ),
            flag(
                "reload",
                "CMD",
                "Run this after the files change. If it fails, the last good content returns.",
            ),
            flag(
                "overlay",
                "CHANNEL",
                "Lay this channel's files over those before it. It may be unpublished.",
            )
            .value_parser(parse_channel)
            .help_heading(FILES),
            flag(
                "health",
                "CMD",
                "Run this repeatedly after a reload. If it fails, the last good content returns.",
            )
            .help_heading(HEALTH),
            flag(
                "exec",
                "CMD",
                "Run this for each message of a message channel, with the body on standard input.",
            )
            .help_heading(MESSAGES),
            flag("exec-batch", "N", "Give --exec up to N waiting messages at once, one a line.")
                .value_parser(value_parser!(NonZeroU32))
                .help_heading(MESSAGES),
            flag("max-attempts", "N", "Give a message up after N failures [default: never]")
                .value_parser(value_parser!(NonZeroU32))
                .help_heading(MESSAGES),
            flag("start-at", "WHERE", start_at_help).value_parser(parse_start_at).help_heading(MESSAGES),
            // This has a hidden value, because clap remembers where each use of a flag stood only if the flag has one.
            Arg::new("at-most-once")
                .long("at-most-once")
                .help("Never run a message twice, even after a failure or a crash. Use it for reboots.")
                .action(ArgAction::Append)
                .num_args(0)
                .default_missing_value("true")
                .help_heading(MESSAGES),
        ])
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Channels {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let starts: Vec<usize> = matches.indices_of("channel").into_iter().flatten().collect();
        let mut channels = Self(Vec::new());
        for (nth, name) in matches.get_many::<ChannelPattern>("channel").into_iter().flatten().enumerate() {
            // Flags before the first `--channel` belong to it too.
            let start = if nth == 0 { 0 } else { starts[nth] };
            let end = starts.get(nth + 1).copied().unwrap_or(usize::MAX);
            let own_flags = OwnFlags { matches, indices: start..end, channel: name };
            channels.add(own_flags.parse()?)?;
        }
        Ok(channels)
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Channels {
    /// Refuses a channel that is followed already, and a directory that lies inside another or holds one.
    fn add(&mut self, channel: ChannelArgs) -> Result<(), clap::Error> {
        let mut followed: Vec<_> = self.0.iter().flat_map(ChannelArgs::patterns).collect();
        for name in channel.patterns() {
            if followed.contains(&name) {
                return Err(conflict(format!("the channel {name} is given twice")));
            }
            followed.push(name);
        }
        let own_dir = std::path::absolute(&channel.dir).unwrap_or_default();
        for other in &self.0 {
            let other_dir = std::path::absolute(&other.dir).unwrap_or_default();
            if other_dir.starts_with(&own_dir) || own_dir.starts_with(&other_dir) {
                return Err(conflict(format!(
                    "the directories of {} and {} overlap",
                    other.name, channel.name
                )));
            }
        }
        self.0.push(channel);
        Ok(())
    }
}

impl ChannelArgs {
    /// The `--channel`, and then its overlays.
    pub(crate) fn patterns(&self) -> impl Iterator<Item = &ChannelPattern> {
        [&self.name].into_iter().chain(&self.overlays)
    }
}

/// The flags that stand between one `--channel` and the next.
struct OwnFlags<'a> {
    matches: &'a ArgMatches,
    /// Their places on the command line, as clap counts them.
    indices: Range<usize>,
    channel: &'a ChannelPattern,
}

impl OwnFlags<'_> {
    fn parse(&self) -> Result<ChannelArgs, clap::Error> {
        let name = self.channel;
        let messages = self.message_options()?;
        let dir: Option<String> = self.get("dir")?;
        let channel = ChannelArgs {
            name: name.clone(),
            overlays: self.all("overlay").collect(),
            dir: dir.ok_or_else(|| conflict(format!("--channel {name} needs a --dir after it")))?.into(),
            check: self.get("check")?,
            reload: self.get("reload")?,
            health: self.get("health")?,
            exec: self.get("exec")?,
            exec_batch: self.get("exec-batch")?,
            messages,
        };
        if channel.exec.is_none()
            && let Some(flag) = FLAGS_OF_MESSAGES.into_iter().find(|flag| self.has(flag))
        {
            return Err(conflict(format!("--channel {name}: --{flag} needs --exec")));
        }
        if messages.at_most_once && messages.max_attempts.is_some_and(|most| most.get() > 1) {
            return Err(conflict(format!("--channel {name}: --at-most-once allows no second attempt")));
        }
        if channel.exec.is_some() && FLAGS_OF_FILES.into_iter().any(|flag| self.has(flag)) {
            return Err(conflict(format!(
                "--channel {name}: --exec excludes --overlay, --check, --reload and --health"
            )));
        }
        if channel.overlays.len() > MAX_OVERLAYS {
            return Err(conflict(format!("--channel {name} has more than {MAX_OVERLAYS} overlays")));
        }
        Ok(channel)
    }

    fn message_options(&self) -> Result<MessageOptions, clap::Error> {
        // A device that moves to a site must not run what was sent to the devices that were there before it.
        let is_named_by_label = self.channel.label_names().next().is_some();
        let default_start = if is_named_by_label { StartAt::Now } else { StartAt::Oldest };
        let mut options = MessageOptions::default();
        options.at_most_once = self.get::<String>("at-most-once")?.is_some();
        options.max_attempts = self.get("max-attempts")?;
        options.start_at = self.get("start-at")?.unwrap_or(default_start);
        Ok(options)
    }

    fn has(&self, flag: &str) -> bool {
        self.matches.indices_of(flag).into_iter().flatten().any(|index| self.indices.contains(&index))
    }

    fn all<Value: Clone + Send + Sync + 'static>(&self, flag: &str) -> impl Iterator<Item = Value> {
        let values = self.matches.get_many::<Value>(flag).into_iter().flatten();
        let indices = self.matches.indices_of(flag).into_iter().flatten();
        values.zip(indices).filter(|(_, index)| self.indices.contains(index)).map(|(value, _)| value.clone())
    }

    /// The value of a flag that may be given at most once.
    fn get<Value: Clone + Send + Sync + 'static>(&self, flag: &str) -> Result<Option<Value>, clap::Error> {
        let mut values = self.all(flag);
        let first = values.next();
        match values.next() {
            None => Ok(first),
            Some(_) => Err(conflict(format!("--{flag} is given twice for --channel {}", self.channel))),
        }
    }
}

fn conflict(message: String) -> clap::Error {
    clap::Error::raw(ErrorKind::ArgumentConflict, message + "\n")
}

/// A pattern may have placeholders but no `*`, because it must stand for one channel.
fn parse_channel(text: &str) -> Result<ChannelPattern, String> {
    if !text.contains(['{', '}']) {
        // Parsing a name first gives the better error, and refuses a `*`.
        return text.parse::<ChannelName>().and_then(|_| text.parse()).map_err(|error| error.to_string());
    }
    let pattern = text.parse().ok().filter(|_| text.contains('{') && !text.contains('*'));
    pattern.ok_or_else(|| "a name may hold {edge} and {label.NAME}, and no other braces or *".into())
}

#[cfg(test)]
mod tests {
    use clap::Args as _;

    use super::*;
    use crate::args::Settings;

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
            .map(|channel| (channel.dir.to_str().unwrap(), channel.check.as_deref(), channel.exec.as_deref()))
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
