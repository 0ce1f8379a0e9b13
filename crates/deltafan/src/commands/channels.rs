//! `deltafan channels`.

use std::io::{self, IsTerminal};

use anyhow::{Result, ensure};
use deltafan_api::{
    ChannelInfo, ChannelKind, ChannelList, ChannelsQuery, RolloutState, Settings, SettingsChange,
};
use deltafan_core::ChannelName;
use serde::Serialize;

use super::paging::{self, Page};
use super::{reasons, rollout};
use crate::context::Context;
use crate::terminal::text::{ago, count, notes, or_dash, size, timestamp};
use crate::terminal::{remark, table};

/// List, configure and delete channels
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan channels --prefix device.
  deltafan channels --search billing
  deltafan channels show waf
  deltafan channels set flags --public
  deltafan channels set waf --size-guard 2
  deltafan channels set waf --validate
  deltafan channels set db --secret
  deltafan channels delete device.pump-7")]
pub(super) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// List only names that start with this
    #[arg(long)]
    prefix: Option<String>,
    /// List only names that contain this, in upper or lower case.
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// List at most this many channels. [default: all]
    #[arg(long, value_name = "N", value_parser = paging::limit())]
    limit: Option<u32>,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Show a channel's position, size and settings
    Show {
        /// Show this channel.
        channel: ChannelName,
    },
    /// Make a channel public or secret, or set its guards
    Set {
        /// Change this channel.
        channel: ChannelName,
        #[command(flatten)]
        change: SettingsFlags,
    },
    /// Delete a channel, and its values from the center's history and the relays' disks
    Delete {
        /// Delete this channel.
        channel: ChannelName,
        /// Do not ask for confirmation on a terminal.
        #[arg(short, long)]
        yes: bool,
    },
}

#[derive(Debug, clap::Args)]
#[group(required = true, multiple = true)]
struct SettingsFlags {
    /// Let anyone read the channel's snapshot from a relay, with no token.
    #[arg(long, conflicts_with = "private")]
    public: bool,
    /// Require a token again.
    #[arg(long)]
    private: bool,
    /// Refuse a publish that multiplies the channel's size by more than this, unless it has --allow-growth.
    #[arg(long, value_name = "FACTOR", conflicts_with = "no_size_guard", value_parser = parse_factor)]
    size_guard: Option<f64>,
    /// Remove the size guard
    #[arg(long)]
    no_size_guard: bool,
    /// Refuse a .json, .yaml, .yml or .toml value that does not parse. The values that the channel has now
    /// must parse too.
    #[arg(long, conflicts_with = "no_validate")]
    validate: bool,
    /// Take any value again
    #[arg(long)]
    no_validate: bool,
    /// Show the channel's values only in `get`, and record each such read. This works before the first
    /// publish too.
    #[arg(long, conflicts_with_all = ["no_secret", "public"])]
    secret: bool,
    /// Show the channel's values in diffs again. Only an admin may do this.
    #[arg(long)]
    no_secret: bool,
}

impl SettingsFlags {
    /// The change that the flags ask for. A setting for which neither flag is given stays as it is.
    fn to_change(&self) -> SettingsChange {
        SettingsChange {
            public: (self.public || self.private).then_some(self.public),
            size_guard: (self.size_guard.is_some() || self.no_size_guard).then_some(self.size_guard),
            validate: (self.validate || self.no_validate).then_some(self.validate),
            secret: (self.secret || self.no_secret).then_some(self.secret),
            ..SettingsChange::default()
        }
    }
}

fn parse_factor(text: &str) -> Result<f64, &'static str> {
    let factor = text.trim_end_matches('x').parse().ok();
    factor
        .filter(|factor| (1.0..=f64::MAX).contains(factor))
        .ok_or("expected a factor of 1 or more, such as 1.5")
}

/// What `channels show` prints.
#[derive(Serialize)]
struct Details {
    #[serde(flatten)]
    info: ChannelInfo,
    settings: Settings,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let publisher = context.publisher()?;
    match args.action {
        None => {
            let Page { rows: channels, next } = paging::gather(args.limit, async |after, limit| {
                let query = ChannelsQuery {
                    prefix: args.prefix.clone(),
                    search: args.search.clone(),
                    after,
                    limit,
                    ..ChannelsQuery::default()
                };
                let page = publisher.channels(&query).await?;
                Ok(Page { rows: page.channels, next: page.next })
            })
            .await?;
            let header = ["CHANNEL", "VERSION", "KEYS", "SIZE", "EDGES", "ACKED", "PUBLISHED", "NOTES"];
            context
                .show(&ChannelList { channels, next }, |list| table(header, list.channels.iter().map(row)))?;
        }
        Some(Action::Show { channel }) => {
            let (info, settings) =
                tokio::try_join!(publisher.channel(&channel), publisher.settings(&channel))?;
            context.show(&Details { info, settings }, describe)?;
        }
        Some(Action::Set { channel, change }) => {
            let settings = publisher.change_settings(&channel, &change.to_change()).await?;
            context.show_after_change(&settings, describe_settings);
        }
        Some(Action::Delete { channel, yes }) => {
            if !yes && io::stdin().is_terminal() {
                ask_before_deleting(&publisher.channel(&channel).await?)?;
            }
            let last = publisher.delete_channel(&channel).await?;
            context
                .show_after_change(&last, |last| format!("{channel}: deleted, as version {}", last.version));
        }
    }
    Ok(())
}

fn ask_before_deleting(info: &ChannelInfo) -> Result<()> {
    let keys = count(info.keys, "key");
    let edges = count(info.counts.total, "edge");
    remark(format_args!("{} has {keys} and {edges}, and cannot be rolled back once deleted.", info.channel));
    remark("Type its name to delete it:");
    let mut typed = String::new();
    io::stdin().read_line(&mut typed)?;
    ensure!(typed.trim() == info.channel.as_str(), "that is not its name, so nothing was deleted");
    Ok(())
}

fn channel_notes(info: &ChannelInfo) -> String {
    notes([
        (info.kind == ChannelKind::Messages, "messages"),
        (info.public, "public"),
        (info.secret, "secret"),
        (info.rollout == Some(RolloutState::Running), "rolling out"),
        (info.rollout == Some(RolloutState::Paused), "rollout paused"),
        (info.diverged, "diverged"),
        (info.locked, "locked"),
    ])
}

fn row(info: &ChannelInfo) -> [String; 8] {
    [
        info.channel.to_string(),
        info.version.to_string(),
        info.keys.to_string(),
        or_dash(info.bytes.map(size)),
        info.counts.total.to_string(),
        reasons::rate(&info.counts),
        ago(info.published_at),
        channel_notes(info),
    ]
}

fn describe(Details { info, settings }: &Details) -> String {
    [
        format!("channel:    {}", info.channel),
        format!("version:    {}, published {}", info.version, timestamp(info.published_at)),
        format!("digest:     {}", or_dash(info.digest)),
        format!("content:    {}, {}", count(info.keys, "key"), or_dash(info.bytes.map(size))),
        format!("edges:      {}", reasons::summary(&info.counts)),
        format!("notes:      {}", channel_notes(info)),
        describe_settings(settings),
    ]
    .join("\n")
}

fn describe_settings(settings: &Settings) -> String {
    let yes_or_no = |is_on: bool| if is_on { "yes" } else { "no" };
    let enforced = if settings.enforce_policy { ", enforced" } else { "" };
    let size_guard = settings.size_guard.map_or("none".to_owned(), |factor| format!("{factor}x"));
    let policy = settings.rollout_policy.as_ref().map_or("none".to_owned(), rollout::describe_plan);
    [
        format!("public:     {}", yes_or_no(settings.public)),
        format!("secret:     {}", yes_or_no(settings.secret)),
        format!("validate:   {}", yes_or_no(settings.validate)),
        format!("size guard: {size_guard}"),
        format!("policy:     {policy}{enforced}"),
    ]
    .join("\n")
}
