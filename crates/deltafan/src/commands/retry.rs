//! `deltafan retry`.

use std::time::Duration;

use anyhow::Result;
use deltafan_api::{Retried, RetryQuery, Status};
use deltafan_core::ChannelName;
use serde::Serialize;

use super::reasons;
use super::selection::SelectionFlags;
use super::wait::WaitFlags;
use crate::context::Context;
use crate::failure::NotConfirmed;
use crate::terminal::text::count;

/// Have the edges that rejected the newest version try it again
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Examples:\n  deltafan retry waf --wait 100\n  deltafan retry waf --label pop=ams --edge web-17"
)]
pub(super) struct Args {
    /// Ask the edges of this channel.
    channel: ChannelName,
    #[command(flatten)]
    wait: WaitFlags,
    #[command(flatten)]
    selection: SelectionFlags,
}

/// What `--json` prints, whether or not the wait succeeded.
#[derive(Serialize)]
struct Output {
    #[serde(flatten)]
    retried: Retried,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status>,
}

pub(super) async fn run(Args { channel, wait, selection }: Args, context: &Context) -> Result<()> {
    let publisher = context.publisher()?;
    let query = RetryQuery { label: selection.label(), edge: selection.edge() };
    let wait = wait.among(selection);
    let retried = publisher.retry(&channel, &query).await?;
    let status = match wait.percent {
        Some(_) => Some(wait.for_version(&publisher, &channel, retried.version, Duration::ZERO).await?),
        None => None,
    };
    let output = Output { retried, status };
    context.show_after_change(&output, describe);
    match output.status.filter(|status| status.reached != Some(true)) {
        Some(status) => {
            Err(NotConfirmed(wait.shortfall(&status) + &reasons::paragraphs(&status.reasons)).into())
        }
        None => Ok(()),
    }
}

fn describe(Output { retried, status }: &Output) -> String {
    let Retried { channel, version, retried, unreachable } = retried;
    let mut text = format!("{channel}: asked {} to try version {version} again", count(*retried, "edge"));
    if *retried + *unreachable == 0 {
        text += "; none is stuck on it. A message that an edge has passed over must be sent again";
    }
    if *unreachable > 0 {
        text += &format!("; {unreachable} more failed it, and cannot be reached");
    }
    if let Some(status) = status.as_ref().filter(|status| status.reached == Some(true)) {
        text += &format!("\n{}", reasons::summary_of(status));
    }
    text
}
