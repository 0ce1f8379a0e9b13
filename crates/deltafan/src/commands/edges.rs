//! `deltafan edges`.

use anyhow::Result;
use deltafan_api::{
    EdgeDetail, EdgeList, EdgeRow, EdgeSearch, EdgeSearchQuery, EdgeState, EdgesQuery, LabelRequest,
    ReadmitRequest,
};
use deltafan_core::{ChannelName, ChannelPattern, EdgeId, Labels, Presence, Region, Version};

use super::paging::{self, Page};
use super::selection::SelectionFlags;
use super::units::one_of;
use crate::context::Context;
use crate::terminal::table;
use crate::terminal::text::{ago, notes, one_line, or_dash};

/// List edges, show one, change its labels, or let it back in.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan edges waf --state failed
  deltafan edges waf --label pop=ams
  deltafan edges --search web-
  deltafan edges --refused
  deltafan edges show web-17
  deltafan edges label pump-7 site=bergen
  deltafan edges readmit pump-7")]
pub(super) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// List the edges of this channel. [default: those of all channels]
    channel: Option<ChannelName>,
    /// List only edges in this state. Across channels, an edge matches if it is in this state on any.
    #[arg(long)]
    #[arg(value_parser = one_of::<EdgeState>(&["acked", "failed", "pending", "offline", "held"]))]
    state: Option<EdgeState>,
    /// List only edges in this region.
    #[arg(long, requires = "channel")]
    region: Option<Region>,
    #[command(flatten)]
    selection: SelectionFlags,
    /// Judge the edges by this version. [default: the newest]
    #[arg(long, value_name = "N", requires = "channel")]
    version: Option<Version>,
    /// Across channels, list only ids that contain this, in upper or lower case.
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["channel", "region", "version"])]
    search: Option<String>,
    /// Across channels, list only edges that no relay has now.
    #[arg(long, conflicts_with_all = ["channel", "region", "version"])]
    offline: bool,
    /// Across channels, list only ids that two machines seem to share.
    #[arg(long, conflicts_with_all = ["channel", "state", "region", "version"])]
    duplicate: bool,
    /// Across channels, list only edges that relays are turning away.
    #[arg(long, conflicts_with_all = ["channel", "state", "region", "version"])]
    refused: bool,
    /// List at most this many edges. [default: all]
    #[arg(long, value_name = "N", value_parser = paging::limit())]
    limit: Option<u32>,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Show what one edge holds on each channel, and why it lags
    Show {
        /// Show the edge with this id.
        edge: EdgeId,
    },
    /// Change the labels of an edge that has a token of its own. Channels named by {label.NAME} change with
    /// them.
    #[command(after_help = "Examples:\n  deltafan edges label pump-7 site=bergen --remove canary")]
    Label {
        /// Change the edge with this id.
        edge: EdgeId,
        /// Add or change these labels.
        #[arg(value_name = "NAME=VALUE", required_unless_present = "remove")]
        labels: Vec<Labels>,
        /// Remove the label with this name.
        #[arg(long, value_name = "NAME")]
        remove: Vec<String>,
    },
    /// Let an edge back in whose token has expired, was revoked or lacks a channel. The old token stays
    /// invalid.
    #[command(
        after_help = "Examples:\n  deltafan edges readmit pump-7\n  deltafan edges readmit pump-7 --channel firmware"
    )]
    Readmit {
        /// Readmit the edge with this id.
        edge: EdgeId,
        /// Add this channel to the edge's scope.
        #[arg(long = "channel", value_name = "PATTERN")]
        channels: Vec<ChannelPattern>,
        /// Name the token that the edge holds, by its id. This is needed if that token was made by hand and
        /// revoked. [default: its newest]
        #[arg(long = "holding", value_name = "ID")]
        holding: Option<String>,
    },
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    match args.action {
        Some(Action::Show { edge }) => context.show(&context.publisher()?.edge(&edge).await?, describe),
        Some(Action::Label { edge, labels, remove }) => {
            relabel(&edge, &LabelRequest { set: merged(&labels), remove }, context).await
        }
        Some(Action::Readmit { edge, channels, holding }) => {
            readmit(&edge, &ReadmitRequest { token: holding, channels }, context).await
        }
        None => match &args.channel {
            Some(channel) => list_channel(channel, &args, context).await,
            None => list_fleet(&args, context).await,
        },
    }
}

async fn relabel(edge: &EdgeId, request: &LabelRequest, context: &Context) -> Result<()> {
    let changed = context.publisher()?.label_edge(edge, request).await?;
    let all = merged(changed.tokens.iter().map(|token| &token.labels));
    context
        .show_after_change(&changed, |_| one_line(&format!("the labels of {edge} are now {}", labels(&all))));
    Ok(())
}

async fn readmit(edge: &EdgeId, request: &ReadmitRequest, context: &Context) -> Result<()> {
    let readmitted = context.publisher()?.readmit_edge(edge, request).await?;
    let patterns = readmitted.tokens.iter().flat_map(|token| &token.channels);
    let scope = patterns.map(ChannelPattern::as_str).collect::<Vec<_>>().join(", ");
    context.show_after_change(&readmitted, |_| {
        format!(
            "{edge} gets a new token for {scope} when it next tries, which a running agent does within 40 minutes"
        )
    });
    Ok(())
}

async fn list_fleet(args: &Args, context: &Context) -> Result<()> {
    let publisher = context.publisher()?;
    let Page { rows: edges, next } = paging::gather(args.limit, async |after, limit| {
        let query = EdgeSearchQuery {
            search: args.search.clone(),
            online: args.offline.then_some(false),
            state: args.state,
            relay: None,
            label: args.selection.label(),
            edge: args.selection.edge(),
            duplicate: args.duplicate,
            refused: args.refused,
            after,
            limit,
        };
        let page = publisher.search_edges(&query).await?;
        Ok(Page { rows: page.edges, next: page.next })
    })
    .await?;
    let header = ["EDGE", "STATE", "REGION", "RELAY", "CHANNELS", "HEARD", "LABELS", "RELEASE"];
    context.show(&EdgeSearch { edges, next }, |list| table(header, list.edges.iter().map(fleet_row)))
}

async fn list_channel(channel: &ChannelName, args: &Args, context: &Context) -> Result<()> {
    let publisher = context.publisher()?;
    let Page { rows: edges, next } = paging::gather(args.limit, async |after, limit| {
        let query = EdgesQuery {
            state: args.state,
            region: args.region.clone(),
            label: args.selection.label(),
            edge: args.selection.edge(),
            version: args.version,
            after,
            limit,
        };
        let page = publisher.edges(channel, &query).await?;
        Ok(Page { rows: page.edges, next: page.next })
    })
    .await?;
    let header = ["EDGE", "STATE", "APPLIED", "REGION", "RELAY", "ACKED", "LABELS", "REASON OR RESULT"];
    context.show(&EdgeList { edges, next }, |list| table(header, list.edges.iter().map(channel_row)))
}

/// All the labels together. Where two have one name, the later wins.
fn merged<'a>(sets: impl IntoIterator<Item = &'a Labels>) -> Labels {
    sets.into_iter().fold(Labels::default(), |all, more| all.overridden_by(more))
}

fn labels(labels: &Labels) -> String {
    or_dash((!labels.is_empty()).then_some(labels))
}

fn reason_or_result(reason: Option<&str>, result: Option<&str>) -> String {
    or_dash(reason.or(result).map(str::trim_end))
}

fn contact(edge: &EdgeDetail) -> String {
    let presence = edge.presence.to_string();
    let refusal = edge.refusal.as_ref().map(|refusal| format!("refused: {}", refusal.code));
    notes([
        (edge.online, "online"),
        (!edge.online, "offline"),
        (edge.presence != Presence::Steady, &presence),
        (edge.duplicate, "duplicate id"),
        (refusal.is_some(), refusal.as_deref().unwrap_or_default()),
    ])
}

/// An edge that only receives, such as a gateway's client, cannot say that it has applied a version.
fn state(state: EdgeState, only_receives: bool) -> String {
    if only_receives && state == EdgeState::Acked { "received".into() } else { state.to_string() }
}

fn channel_row(row: &EdgeRow) -> [String; 8] {
    [
        row.edge.to_string(),
        notes([
            (true, &state(row.state, row.only_receives)),
            (row.presence != Presence::Steady, &row.presence.to_string()),
            (row.duplicate, "duplicate id"),
        ]),
        row.applied_version.to_string(),
        row.region.to_string(),
        row.relay.to_string(),
        or_dash(row.acked_at.map(ago)),
        labels(&row.labels),
        reason_or_result(row.reason.as_deref(), row.result.as_deref()),
    ]
}

fn fleet_row(edge: &EdgeDetail) -> [String; 8] {
    [
        edge.edge.to_string(),
        contact(edge),
        edge.region.to_string(),
        edge.relay.to_string(),
        edge.channels.len().to_string(),
        ago(edge.last_contact),
        labels(&edge.labels),
        or_dash(edge.release.as_ref()),
    ]
}

fn describe(edge: &EdgeDetail) -> String {
    let rows = edge.channels.iter().map(|row| {
        [
            row.channel.to_string(),
            state(row.state, edge.only_receives),
            row.applied_version.to_string(),
            row.version.to_string(),
            or_dash(row.acked_at.map(ago)),
            reason_or_result(row.reason.as_deref(), row.result.as_deref()),
        ]
    });
    let refusal = edge.refusal.as_ref().map_or_else(String::new, |refusal| {
        let channel = refusal.channel.as_ref().map(|channel| format!(" for {channel}")).unwrap_or_default();
        let when = ago(refusal.at);
        one_line(&format!("tried:  {when}{channel}, with the token {}; {}", refusal.token, refusal.reason))
            + "\n"
    });
    let differing = edge.channels.iter().filter(|row| row.labels != edge.labels);
    let by_channel: String = differing
        .map(|row| format!("\n        on {}: {}", row.channel, one_line(&labels(&row.labels))))
        .collect();
    [
        format!("edge:   {} ({})", edge.edge, contact(edge)),
        format!("relay:  {}, in {}", edge.relay, edge.region),
        format!("runs:   {}", or_dash(edge.release.as_ref())),
        format!("labels: {}{by_channel}", one_line(&labels(&edge.labels))),
        format!("heard:  {}\n{refusal}", ago(edge.last_contact)),
        table(["CHANNEL", "STATE", "APPLIED", "NEWEST", "ACKED", "REASON OR RESULT"], rows),
    ]
    .join("\n")
}
