//! `deltafan results` and `deltafan cancel`.

use anyhow::Result;
use deltafan_api::{MessageCounts, MessageResults, Published, ResultsQuery};
use deltafan_core::ChannelName;
use deltafan_core::results::MessageOutcome;

use super::selection::SelectionFlags;
use super::units::one_of;
use super::{paging, reasons};
use crate::context::Context;
use crate::terminal::table;
use crate::terminal::text::or_dash;

/// Show what became of a message on each edge
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Examples:\n  deltafan results commands 7\n  deltafan results commands 7 --outcome failed --label site=oslo"
)]
pub(super) struct ResultsArgs {
    /// The message channel
    channel: ChannelName,
    /// The message's number, as `send` printed it
    number: u64,
    /// List only the edges with this outcome
    #[arg(long, value_parser = one_of::<MessageOutcome>(&["ran", "failed", "expired", "cancelled", "unknown", "pending"]))]
    outcome: Option<MessageOutcome>,
    #[command(flatten)]
    selection: SelectionFlags,
    /// The most edges to list [default: all]
    #[arg(long, value_name = "N", value_parser = paging::limit())]
    limit: Option<u32>,
}

/// Have the edges that have not begun a message, or are stuck on it, pass over it
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan cancel commands 7")]
pub(super) struct CancelArgs {
    /// The message channel
    channel: ChannelName,
    /// The message's number, as `send` printed it
    number: u64,
}

pub(super) async fn results(args: ResultsArgs, context: &Context) -> Result<()> {
    let ResultsArgs { channel, number, outcome, selection, limit } = args;
    let (publisher, mut counts) = (context.publisher()?, MessageCounts::default());
    let mut left = 0;
    let (edges, next) = paging::gather(limit, async |after, limit| {
        let query = ResultsQuery { outcome, label: selection.label(), edge: selection.edge(), limit, after };
        let page = publisher.results(&channel, number, &query).await?;
        counts = page.counts;
        left = page.left;
        Ok((page.edges, page.next))
    })
    .await?;
    context.show(&MessageResults { channel, number, counts, left, edges, next }, |results| {
        let rows = results.edges.iter().map(|row| {
            [row.edge.to_string(), row.outcome.to_string(), or_dash(row.output.as_deref().map(str::trim_end))]
        });
        let headline = format!("{} message {number}: {}", results.channel, reasons::outcomes(&counts));
        if results.edges.is_empty() {
            headline
        } else {
            format!("{headline}\n\n{}", table(["EDGE", "OUTCOME", "OUTPUT"], rows))
        }
    })
}

pub(super) async fn cancel(CancelArgs { channel, number }: CancelArgs, context: &Context) -> Result<()> {
    context.confirm(&context.publisher()?.cancel(&channel, number).await?, |Published { created, .. }| {
        let what = if *created { "is cancelled" } else { "was cancelled already" };
        format!("{channel}: message {number} {what}; `deltafan results {channel} {number}` shows where it had run")
    });
    Ok(())
}
