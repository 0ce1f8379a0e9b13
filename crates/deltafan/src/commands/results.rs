//! `deltafan results` and `deltafan cancel`.

use anyhow::Result;
use deltafan_api::{MessageCounts, MessageResults, Published, ResultsQuery, Status};
use deltafan_client::publisher::Publisher;
use deltafan_core::ChannelName;
use deltafan_core::results::MessageOutcome;
use serde::Serialize;

use super::paging::{self, Page};
use super::reasons;
use super::selection::SelectionFlags;
use super::units::one_of;
use super::wait::WaitFlags;
use crate::context::Context;
use crate::failure::NotConfirmed;
use crate::terminal::table;
use crate::terminal::text::or_dash;

/// Show what became of a message on each edge
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan results commands 7
  deltafan results commands 7 --wait 100 --timeout 10m
  deltafan results commands 7 --outcome failed --label site=oslo")]
#[command(mut_group("WaitFlags", |group| group.requires("percent")))]
pub(super) struct ResultsArgs {
    /// Look in this message channel.
    channel: ChannelName,
    /// Show the message with this number, as `send` printed it.
    number: u64,
    /// List only the edges with this outcome
    #[arg(long, value_parser = one_of::<MessageOutcome>(&["ran", "failed", "expired", "cancelled", "unknown", "pending"]))]
    outcome: Option<MessageOutcome>,
    #[command(flatten)]
    selection: SelectionFlags,
    #[command(flatten)]
    wait: WaitFlags,
    /// List at most this many edges. [default: all]
    #[arg(long, value_name = "N", value_parser = paging::limit())]
    limit: Option<u32>,
}

/// Have the edges that have not begun a message, or are stuck on it, pass over it
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan cancel commands 7")]
pub(super) struct CancelArgs {
    /// Look in this message channel.
    channel: ChannelName,
    /// Cancel the message with this number, as `send` printed it.
    number: u64,
}

/// What `--json` prints, whether or not the wait succeeded.
#[derive(Serialize)]
struct Output {
    #[serde(flatten)]
    results: MessageResults,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status>,
}

pub(super) async fn results(args: ResultsArgs, context: &Context) -> Result<()> {
    let publisher = context.publisher()?;
    let wait = args.wait.among(args.selection.clone());
    let status = match wait.percent {
        Some(_) => Some(wait.for_message(&publisher, &args.channel, args.number).await?),
        None => None,
    };
    let output = Output { results: gather(&publisher, &args).await?, status };
    match &output.status {
        Some(status) if status.reached != Some(true) => {
            context.show_after_change(&output, describe);
            Err(NotConfirmed(wait.shortfall(status)).into())
        }
        _ => context.show(&output, describe),
    }
}

/// Fetches the rows of all pages, with the counts of the last.
async fn gather(publisher: &Publisher, args: &ResultsArgs) -> Result<MessageResults> {
    let ResultsArgs { channel, number, outcome, selection, .. } = args;
    let mut counts = MessageCounts::default();
    let mut left = 0;
    let mut partial = false;
    let Page { rows: edges, next } = paging::gather(args.limit, async |after, limit| {
        let query = ResultsQuery {
            outcome: *outcome,
            label: selection.label(),
            edge: selection.edge(),
            limit,
            after,
        };
        let page = publisher.results(channel, *number, &query).await?;
        counts = page.counts;
        left = page.left;
        partial = page.partial;
        Ok(Page { rows: page.edges, next: page.next })
    })
    .await?;
    Ok(MessageResults { channel: channel.clone(), number: *number, counts, left, partial, edges, next })
}

fn describe(Output { results, .. }: &Output) -> String {
    let MessageResults { channel, number, counts, left, partial, edges, .. } = results;
    let mut headline = format!(
        "{channel} message {number}: {}{}",
        reasons::outcomes(counts),
        reasons::those_that_left(*left)
    );
    if *partial {
        headline += "; the center no longer knows which of the edges that are gone had to run it";
    }
    if edges.is_empty() {
        return headline;
    }
    let rows = edges.iter().map(|row| {
        [row.edge.to_string(), row.outcome.to_string(), or_dash(row.output.as_deref().map(str::trim_end))]
    });
    format!("{headline}\n\n{}", table(["EDGE", "OUTCOME", "OUTPUT"], rows))
}

pub(super) async fn cancel(CancelArgs { channel, number }: CancelArgs, context: &Context) -> Result<()> {
    let published = context.publisher()?.cancel(&channel, number).await?;
    context.show_after_change(&published, |Published { created, .. }| {
        let what = if *created { "is cancelled" } else { "was cancelled already" };
        format!(
            "{channel}: message {number} {what}; `deltafan results {channel} {number}` shows where it had run"
        )
    });
    Ok(())
}
