//! Waiting for acks: the flags of `--wait`, its progress bar, and what to say when too few edges ack.

use std::time::Duration;

use anyhow::Result;
use deltafan_api::{Of, Status, StatusQuery};
use deltafan_client::publisher::Publisher;
use deltafan_core::{ChannelName, Version};

use super::reasons;
use super::selection::SelectionFlags;
use super::units::{one_of, parse_percent, parse_timeout};
use crate::terminal::progress::{REFRESH, bar};
use crate::terminal::text::count;

const DEFAULT_WAIT: Duration = Duration::from_secs(60);

#[derive(Debug, clap::Args)]
pub(crate) struct WaitFlags {
    /// Wait until this percentage of the expected edges has acked, and exit with 3 if it does not.
    #[arg(long = "wait", value_name = "PCT", value_parser = parse_percent)]
    pub(crate) percent: Option<f64>,
    /// Wait at most this long. [default: 60s, but a rollout is followed to its end]
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    pub(crate) timeout: Option<Duration>,
    /// With `online`, do not expect edges that were offline before the publish. [default: all]
    #[arg(long, value_parser = one_of::<Of>(&["all", "online"]))]
    pub(crate) of: Option<Of>,
}

impl WaitFlags {
    /// The wait that counts only the selected edges.
    pub(crate) fn among(&self, selection: SelectionFlags) -> Wait {
        Wait { percent: self.percent, timeout: self.timeout, of: self.of, selection }
    }
}

/// What a command waits for.
pub(crate) struct Wait {
    /// `None` if the command was given no `--wait`.
    pub(crate) percent: Option<f64>,
    pub(crate) timeout: Option<Duration>,
    of: Option<Of>,
    pub(crate) selection: SelectionFlags,
}

impl Wait {
    pub(crate) fn query(&self, version: Option<Version>) -> StatusQuery {
        let label = self.selection.label();
        let edge = self.selection.edge();
        StatusQuery { version, number: None, wait: self.percent, timeout: None, of: self.of, label, edge }
    }

    /// Waits for acks of `version`. The time that is `spent` already counts against `--timeout`.
    pub(crate) async fn for_version(
        &self,
        publisher: &Publisher,
        channel: &ChannelName,
        version: Version,
        spent: Duration,
    ) -> Result<Status> {
        let timeout = self.timeout.map_or(DEFAULT_WAIT, |timeout| timeout.saturating_sub(spent));
        wait_with_bar(publisher, channel, &self.query(Some(version)), timeout).await
    }

    /// Waits for the edges to run the message with this number.
    pub(crate) async fn for_message(
        &self,
        publisher: &Publisher,
        channel: &ChannelName,
        number: u64,
    ) -> Result<Status> {
        let query = StatusQuery { number: Some(number), ..self.query(None) };
        wait_with_bar(publisher, channel, &query, self.timeout.unwrap_or(DEFAULT_WAIT)).await
    }

    /// Says why the wait failed, which edges it lacks, and what the user can do.
    pub(crate) fn shortfall(&self, status: &Status) -> String {
        let Status { channel, version, counts, absent, .. } = status;
        let percent = self.percent.unwrap_or_default();
        let what =
            if status.rolled_back { "was rolled back".into() } else { format!("has not reached {percent}%") };
        let mut text = format!("{channel} version {version} {what}: {}", reasons::summary_of(status));
        // An edge that the wait names, but that the center has never seen, is in no region.
        let in_a_region: u64 = status.regions.iter().map(|region| region.counts.total).sum();
        let unknown = counts.total.saturating_sub(in_a_region);
        if counts.total == 0 && !self.selection.is_everyone() {
            text += "; no edge of the channel matches";
        } else if unknown > 0 && !self.selection.edges.is_empty() {
            text += &format!("; the wait names {} that the channel has never had", count(unknown, "edge"));
        }
        if !absent.is_empty() {
            let away = counts
                .expected
                .saturating_sub(counts.acked + counts.failed + counts.pending)
                .max(absent.len() as u64);
            text += &format!(
                "\n  {} away: {}\n  Start those that should run, and `deltafan forget` those that are gone for good. \
                 To leave out edges that were offline before the publish, add --of online. \
                 Pods and sleeping devices need a token with --presence ephemeral or intermittent.",
                count(away, "expected edge"),
                reasons::examples(absent, away),
            );
        }
        text
    }
}

/// One long call waits, and the center replies to it as soon as the wait is decided. Short calls beside it
/// only keep the progress bar current.
async fn wait_with_bar(
    publisher: &Publisher,
    channel: &ChannelName,
    query: &StatusQuery,
    timeout: Duration,
) -> Result<Status> {
    let progress = bar("acked");
    let draw = async {
        loop {
            tokio::time::sleep(REFRESH).await;
            if let Ok(Status { counts, .. }) = publisher.status_with(channel, query).await {
                progress.set_length(counts.expected);
                progress.set_position(counts.acked);
                progress.set_message(reasons::unacked(&counts).trim_start_matches(", ").to_owned());
            }
        }
    };
    tokio::select! {
        status = publisher.wait_with(channel, query, timeout) => Ok(status?),
        never = draw, if !progress.is_hidden() => never,
    }
}
