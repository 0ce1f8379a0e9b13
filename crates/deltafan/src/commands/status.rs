//! `deltafan status`.

use std::time::Duration;

use anyhow::Result;
use deltafan_api::{
    Counts, Fleet, LagGroup, MAX_PAGE_ROWS, PrefixQuery, PrefixStatus, Status, Why, WhyQuery,
};
use deltafan_core::{ChannelName, Version};

use super::selection::SelectionFlags;
use super::wait::WaitFlags;
use super::{paging, reasons, relays};
use crate::context::Context;
use crate::failure::NotConfirmed;
use crate::terminal::table;
use crate::terminal::text::{count, one_line, timestamp};

/// Show who has applied a version, or without a channel the fleet at a glance.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan status
  deltafan status waf --why
  deltafan status waf --version 12 --wait 99 --timeout 2m
  deltafan status waf --label pop=ams
  deltafan status --prefix device.")]
#[command(mut_group("WaitFlags", |group| group.requires("channel").conflicts_with("prefix")))]
#[command(mut_group("SelectionFlags", |group| group.requires("channel").conflicts_with("prefix")))]
pub(super) struct Args {
    /// Count the edges of this channel.
    channel: Option<ChannelName>,
    /// Count for this version. [default: the newest]
    #[arg(long, value_name = "N", requires = "channel", conflicts_with = "prefix")]
    version: Option<Version>,
    /// Group the edges that lag by relay, label and reason
    #[arg(long, requires = "channel", conflicts_with_all = ["percent", "prefix"])]
    why: bool,
    #[command(flatten)]
    wait: WaitFlags,
    #[command(flatten)]
    selection: SelectionFlags,
    /// Sum over all channels whose names start with this, and list those that lag
    #[arg(long, conflicts_with = "channel")]
    prefix: Option<String>,
    /// With --prefix, list at most this many of the channels that lag.
    #[arg(long, value_name = "N", default_value = "100", value_parser = paging::limit().range(..=MAX_PAGE_ROWS as i64))]
    limit: u32,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let publisher = context.publisher()?;
    let Some(channel) = &args.channel else {
        if args.prefix.is_none() {
            return context.show(&publisher.fleet().await?, describe_fleet);
        }
        let query = PrefixQuery {
            prefix: args.prefix,
            limit: Some(args.limit),
            worst_first: true,
            ..PrefixQuery::default()
        };
        return context.show(&publisher.prefix_status(&query).await?, describe_prefix);
    };
    if args.why {
        let query =
            WhyQuery { version: args.version, label: args.selection.label(), edge: args.selection.edge() };
        return context.show(&publisher.why_with(channel, &query).await?, describe_why);
    }
    let wait = args.wait.among(args.selection);
    let status = publisher.status_with(channel, &wait.query(args.version)).await?;
    if wait.percent.is_none() {
        return context.show(&status, describe);
    }
    let status = wait.for_version(&publisher, channel, status.version, Duration::ZERO).await?;
    context.show_after_change(&status, describe);
    if status.reached == Some(true) { Ok(()) } else { Err(NotConfirmed(wait.shortfall(&status)).into()) }
}

/// A table with a row of counts for each name. `kind` heads the column of names.
fn counts_table(kind: &str, rows: impl Iterator<Item = (String, Counts)>) -> String {
    let rows = rows.map(|(name, counts)| {
        [
            name,
            counts.acked.to_string(),
            counts.failed.to_string(),
            counts.pending.to_string(),
            counts.offline.to_string(),
            counts.held.to_string(),
            reasons::rate(&counts),
        ]
    });
    table([kind, "ACKED", "FAILED", "PENDING", "OFFLINE", "HELD", "RATE"], rows)
}

fn describe(status: &Status) -> String {
    let rolled_back = if status.rolled_back { " (rolled back)" } else { "" };
    let summary = reasons::summary_of(status);
    let mut text = format!("{} version {}{rolled_back}: {summary}", status.channel, status.version);
    if !status.regions.is_empty() {
        text += "\n\n";
        text +=
            &counts_table("REGION", status.regions.iter().map(|row| (row.region.to_string(), row.counts)));
    }
    if !status.reasons.is_empty() {
        text += "\n";
        text += &reasons::paragraphs(&status.reasons);
    }
    text
}

fn describe_why(why: &Why) -> String {
    let section = |kind: &str, groups: &[LagGroup]| {
        let rows = groups.iter().map(|group| {
            let examples = reasons::examples(&group.examples, group.count);
            [group.count.to_string(), group.state.to_string(), examples, group.name.trim_end().to_owned()]
        });
        (!groups.is_empty()).then(|| table(["EDGES", "STATE", "EXAMPLES", kind], rows))
    };
    let lagging = count(why.lagging, "edge");
    let left = reasons::those_that_left(why.left);
    let headline = format!("{} version {}: {lagging} lagging{left}", why.channel, why.version);
    let sections =
        [section("REASON", &why.by_reason), section("RELAY", &why.by_relay), section("LABEL", &why.by_label)];
    [headline].into_iter().chain(sections.into_iter().flatten()).collect::<Vec<_>>().join("\n\n")
}

fn describe_prefix(status: &PrefixStatus) -> String {
    let channels = count(status.channels, "channel");
    let summary = reasons::summary(&status.counts);
    let mut text =
        format!("{}*: {channels}, {} converged; {summary}", one_line(&status.prefix), status.converged);
    if !status.lagging.is_empty() {
        text += "\n\n";
        text +=
            &counts_table("CHANNEL", status.lagging.iter().map(|row| (row.channel.to_string(), row.counts)));
    }
    if status.next.is_some() {
        text += "\n… and more; raise --limit to see them";
    }
    text
}

fn describe_fleet(fleet: &Fleet) -> String {
    let center = &fleet.center;
    let mut lines = vec![
        one_line(&format!(
            "center {} on {}, active since {}",
            center.release,
            center.store,
            timestamp(center.active_since)
        )),
        format!(
            "{}, {} online and {} offline, {} in progress",
            count(fleet.channels, "channel"),
            count(fleet.edges_online, "edge"),
            fleet.edges_offline,
            count(fleet.rollouts_running, "rollout")
        ),
    ];
    if fleet.channels_diverged > 0 {
        lines.push(format!(
            "{} diverged: see `deltafan recover --help`",
            count(fleet.channels_diverged, "channel")
        ));
    }
    if fleet.duplicate_edges > 0 {
        lines.push(format!(
            "{} shared: see `deltafan edges --duplicate`",
            count(fleet.duplicate_edges, "edge id")
        ));
    }
    format!("{}\n\n{}", lines.join("\n"), relays::describe(&fleet.relays))
}
