//! The commands that make a version: `put`, `delete`, `push`, `rollback`, `send` and `history erase`.

mod conclusion;
mod directory;
mod dry_run;
mod flags;
mod ignore_file;
mod input;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use deltafan_api::{HistoryQuery, PublishRequest, RollbackRequest};
use deltafan_client::publisher::Publisher;
use deltafan_core::limits::MAX_MESSAGE_BYTES;
use deltafan_core::{Change, ChannelName, Key, Value, Version};
use deltafan_server::settings::parse_positive_duration;

use self::conclusion::{Following, conclude};
use self::directory::{DirectoryFlags, LeftOut};
use self::flags::{PublishFlags, PublishWaitFlags, VersionFlags};
use self::input::SizeFlag;
use crate::context::Context;
use crate::terminal::progress::{show_uploads, spinner, with_spinner};
use crate::terminal::remark;
use crate::terminal::text::{count, one_line, size};

/// Set one key
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan put flags checkout on --wait 100
  deltafan put flags checkout on --wait 100 --wait-label pop=ams
  deltafan put waf rules/main.conf --file main.conf -m 'Block the scanner'
  deltafan put geo cities.mmdb --file - < cities.mmdb")]
pub(super) struct PutArgs {
    /// Publish to this channel, which its first publish creates.
    channel: ChannelName,
    /// Set this key.
    key: Key,
    /// Set it to this value, byte for byte.
    #[arg(required_unless_present = "file", conflicts_with = "file", allow_negative_numbers = true)]
    value: Option<OsString>,
    /// Take the value from this file, or from standard input if it is `-`.
    #[arg(long)]
    file: Option<PathBuf>,
    #[command(flatten)]
    max_size: SizeFlag,
    #[command(flatten)]
    flags: PublishFlags,
}

/// Delete keys, all in one version
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan delete flags checkout search --wait 100")]
pub(super) struct DeleteArgs {
    /// Delete from this channel.
    channel: ChannelName,
    /// Delete these keys.
    #[arg(required = true, value_name = "KEY")]
    keys: Vec<Key>,
    #[command(flatten)]
    flags: PublishFlags,
}

/// Make a channel equal to a directory, in one version
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan push waf ./rules --dry-run
  deltafan push waf ./rules --wait 100
  deltafan push waf ./rules --rollout 'env=canary,1%,10%,100%' --bake 30s --gate 95")]
pub(super) struct PushArgs {
    /// Publish to this channel, which its first publish creates.
    channel: ChannelName,
    /// Each file becomes a key, named by its path below this directory
    dir: PathBuf,
    /// Allow an empty directory, or one that lacks over half of the channel's keys
    #[arg(long)]
    allow_mass_delete: bool,
    #[command(flatten)]
    directory: DirectoryFlags,
    #[command(flatten)]
    flags: PublishFlags,
}

/// Publish earlier content as a new version, to all edges at once
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan rollback waf --wait 100\n  deltafan rollback waf --to 12")]
pub(super) struct RollbackArgs {
    /// Roll this channel back.
    channel: ChannelName,
    /// Restore this version. It is needed to undo the changes of several authors. [default: the newest that
    /// differs, and was neither rolled back nor rejected]
    #[arg(long, value_name = "N")]
    to: Option<Version>,
    #[command(flatten)]
    version: VersionFlags,
    #[command(flatten)]
    wait: PublishWaitFlags,
}

/// Send a message, such as a purge or a command, which every edge runs in order
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan send purges /images/logo.png --wait 99
  deltafan send commands.pump-7 --file reboot.json --ttl 1h")]
pub(super) struct SendArgs {
    /// Send to this message channel, which its first message creates.
    channel: ChannelName,
    /// Send this message, byte for byte.
    #[arg(required_unless_present = "file", conflicts_with = "file", allow_negative_numbers = true)]
    body: Option<OsString>,
    /// Take the message from this file, or from standard input if it is `-`.
    #[arg(long)]
    file: Option<PathBuf>,
    /// Keep the message this long for edges that are away.
    #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = parse_positive_duration)]
    ttl: Duration,
    #[command(flatten)]
    max_size: SizeFlag,
    #[command(flatten)]
    wait: PublishWaitFlags,
}

/// Erase earlier versions for good, from the center, the relays and the agents
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan history erase db --before 8 --wait 100")]
pub(super) struct EraseArgs {
    /// Erase versions of this channel.
    channel: ChannelName,
    /// Keep this version and the later ones.
    #[arg(long, value_name = "VERSION")]
    before: Version,
    #[command(flatten)]
    wait: PublishWaitFlags,
}

pub(super) async fn put(args: PutArgs, context: &Context) -> Result<()> {
    let value = input::read(args.value, args.file.as_deref(), args.max_size)?;
    publish(&args.channel, vec![Change { key: args.key, value: Some(value) }], &args.flags, context).await
}

pub(super) async fn delete(args: DeleteArgs, context: &Context) -> Result<()> {
    let changes = BTreeSet::from_iter(args.keys).into_iter().map(|key| Change { key, value: None }).collect();
    publish(&args.channel, changes, &args.flags, context).await
}

async fn publish(
    channel: &ChannelName,
    changes: Vec<Change<Value>>,
    flags: &PublishFlags,
    context: &Context,
) -> Result<()> {
    let wait = flags.wait.check()?;
    let request = flags.request()?;
    let publisher = context.publisher()?;
    if flags.dry_run {
        return context
            .show(&publisher.dry_run_values(channel, &changes, &request).await?, dry_run::describe);
    }
    let progress = spinner("publishing");
    let published = show_uploads(&progress, &publisher).publish_values(channel, &changes, &request).await?;
    drop(progress);
    // The values may be large, and the wait long.
    drop(changes);
    ensure!(!published.version.is_zero(), "there is no channel {channel}; `deltafan channels` lists them");
    conclude(published, &wait, flags.following(), &publisher, context).await
}

pub(super) async fn push(args: PushArgs, context: &Context) -> Result<()> {
    let PushArgs { channel, dir, allow_mass_delete, flags, .. } = &args;
    let wait = flags.wait.check()?;
    let options = PublishRequest { allow_mass_delete: *allow_mass_delete, ..flags.request()? };
    let publisher = context.publisher()?;
    let directory = directory::read(dir, &args.directory)?;
    for LeftOut { path, reason } in &directory.left_out {
        remark(format_args!("left out {} ({reason})", one_line(&path.to_string_lossy())));
    }
    let content = directory.content;
    if content.is_empty() && !allow_mass_delete {
        bail!(
            "{} holds no file to publish, which would leave {channel} empty; if that is meant, add --allow-mass-delete",
            dir.display()
        );
    }
    if flags.dry_run {
        return context
            .show(&publisher.dry_run_replace(channel, &content, &options).await?, dry_run::describe);
    }
    let doing = format!("publishing {} ({})", count(content.len(), "file"), size(content.value_bytes()));
    let progress = spinner(doing);
    let published = show_uploads(&progress, &publisher).replace(channel, &content, &options).await?;
    drop(progress);
    // The content may be large, and the wait long.
    drop(content);
    conclude(published, &wait, flags.following(), &publisher, context).await
}

pub(super) async fn rollback(args: RollbackArgs, context: &Context) -> Result<()> {
    let wait = args.wait.check()?;
    let publisher = context.publisher()?;
    let request =
        RollbackRequest { to: args.to, if_version: args.version.if_version, message: args.version.message };
    let published = with_spinner("rolling back", publisher.rollback(&args.channel, &request)).await?;
    if let Some(restored) = published.restored {
        warn_of_content(&publisher, &args.channel, restored).await;
    }
    conclude(published, &wait, Following::ToTheEnd, &publisher, context).await
}

/// Warns if the restored version is empty, or if edges rejected it.
///
/// The rollback has happened by now, so a failure to read the history does not fail the command.
async fn warn_of_content(publisher: &Publisher, channel: &ChannelName, restored: Version) {
    let query = HistoryQuery { before: Version::new(restored.get() + 1), limit: Some(1) };
    let versions = publisher.history(channel, &query).await.map(|page| page.versions).unwrap_or_default();
    let Some(info) = versions.first() else { return };
    if info.empty {
        remark(format_args!("warning: version {restored} is empty, so every edge loses all its keys"));
    }
    if info.counts.failed > 0 {
        remark(format_args!("warning: {} rejected version {restored}", count(info.counts.failed, "edge")));
    }
}

pub(super) async fn erase(args: EraseArgs, context: &Context) -> Result<()> {
    let wait = args.wait.check()?;
    let publisher = context.publisher()?;
    let published = with_spinner("erasing", publisher.erase(&args.channel, args.before)).await?;
    conclude(published, &wait, Following::ToTheEnd, &publisher, context).await
}

pub(super) async fn send(args: SendArgs, context: &Context) -> Result<()> {
    let wait = args.wait.check()?;
    let publisher = context.publisher()?;
    let body = input::read(args.body, args.file.as_deref(), args.max_size)?;
    ensure!(
        body.len() <= MAX_MESSAGE_BYTES as u64,
        "a message may have at most {}",
        size(MAX_MESSAGE_BYTES as u64)
    );
    let published =
        with_spinner("sending", publisher.send(&args.channel, body.load()?, Some(args.ttl))).await?;
    conclude(published, &wait, Following::ToTheEnd, &publisher, context).await
}
