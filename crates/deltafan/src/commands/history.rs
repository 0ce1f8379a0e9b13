//! `deltafan history`.

use anyhow::{Context as _, Result};
use deltafan_api::{Cause, History, HistoryQuery, VersionInfo};
use deltafan_core::{ChannelName, Version};

use super::paging::{self, Page};
use super::{publish, reasons};
use crate::context::Context;
use crate::terminal::table;
use crate::terminal::text::{notes, or_dash, timestamp};

/// List a channel's versions, newest first, or erase earlier ones
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan history waf
  deltafan history waf --before 100 --limit 5
  deltafan history erase db --before 8")]
#[command(
    args_conflicts_with_subcommands = true,
    subcommand_negates_reqs = true,
    disable_help_subcommand = true
)]
pub(super) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// List the versions of this channel.
    #[arg(required = true)]
    channel: Option<ChannelName>,
    /// List only versions below this one.
    #[arg(long, value_name = "N")]
    before: Option<Version>,
    /// List at most this many versions.
    #[arg(long, value_name = "N", default_value = "50", value_parser = paging::limit())]
    limit: u32,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    Erase(publish::EraseArgs),
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    if let Some(Action::Erase(args)) = args.action {
        return publish::erase(args, context).await;
    }
    let channel = args.channel.context("name a channel")?;
    let publisher = context.publisher()?;
    let Page { rows: versions, next } = paging::gather(Some(args.limit), async |next, limit| {
        let page = publisher.history(&channel, &HistoryQuery { before: next.or(args.before), limit }).await?;
        Ok(Page { rows: page.versions, next: page.next })
    })
    .await?;
    context.show(&History { channel, versions, next }, |history| {
        let header = ["VERSION", "PUBLISHED", "BY", "WHAT", "CHANGES", "ACKED", "FAILED", "MESSAGE"];
        table(header, history.versions.iter().map(row))
    })
}

fn row(info: &VersionInfo) -> [String; 8] {
    let what = match (info.cause, info.restored) {
        (Cause::Rollback, Some(restored)) => &format!("rollback to {restored}"),
        (Cause::Rollback, None) => "rollback",
        (Cause::Publish, _) => "publish",
        (Cause::Message, _) => "message",
        (Cause::Expiry, _) => "expiry",
        (Cause::Cancellation, _) => "cancellation",
        (Cause::Recovery, _) => "recovery",
        (Cause::Deletion, _) => "deletion",
        (Cause::Erasure, _) => "erasure",
    };
    [
        info.version.to_string(),
        timestamp(info.published_at),
        info.author.clone(),
        notes([(true, what), (info.skipped_policy, "skipped the policy"), (info.rolled_back, "rolled back")]),
        info.changes.to_string(),
        format!(
            "{}/{}{}",
            info.counts.acked,
            info.counts.expected,
            reasons::those_that_left(info.counts.left)
        ),
        info.counts.failed.to_string(),
        or_dash(info.message.as_ref()),
    ]
}
