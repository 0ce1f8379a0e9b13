//! `deltafan history`.

use anyhow::Result;
use deltafan_api::{Cause, History, HistoryQuery, VersionInfo};
use deltafan_core::{ChannelName, Version};

use super::paging;
use crate::context::Context;
use crate::terminal::table;
use crate::terminal::text::{notes, or_dash, timestamp};

/// List a channel's versions, newest first
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan history waf\n  deltafan history waf --before 100 --limit 5")]
pub(super) struct Args {
    /// The channel
    channel: ChannelName,
    /// Only versions below this
    #[arg(long, value_name = "N")]
    before: Option<Version>,
    /// The most versions to list
    #[arg(long, value_name = "N", default_value = "50", value_parser = paging::limit())]
    limit: u32,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let publisher = context.publisher()?;
    let (versions, next) = paging::gather(Some(args.limit), async |next, limit| {
        let page =
            publisher.history(&args.channel, &HistoryQuery { before: next.or(args.before), limit }).await?;
        Ok((page.versions, page.next))
    })
    .await?;
    context.show(&History { channel: args.channel, versions, next }, |history| {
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
    };
    [
        info.version.to_string(),
        timestamp(info.published_at),
        info.author.clone(),
        notes([(true, what), (info.skipped_policy, "skipped the policy"), (info.rolled_back, "rolled back")]),
        info.changes.to_string(),
        format!("{}/{}", info.counts.acked, info.counts.expected),
        info.counts.failed.to_string(),
        or_dash(info.message.as_ref()),
    ]
}
