//! What follows a publish: say so, follow its rollout, and wait for acks.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use deltafan_api::{Published, Rollout, Status};
use deltafan_client::publisher::Publisher;
use deltafan_core::{ChannelName, Version};
use serde::Serialize;

use super::WaitFlags;
use crate::commands::{reasons, rollout};
use crate::context::Context;
use crate::failure::NotConfirmed;
use crate::terminal::progress::{REFRESH, bar};
use crate::terminal::{print, print_json};

/// What `--json` prints, once, whether or not the wait succeeded.
#[derive(Serialize)]
struct Outcome {
    #[serde(flatten)]
    published: Published,
    #[serde(skip_serializing_if = "Option::is_none")]
    rollout: Option<Rollout>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status>,
}

/// Output that cannot be written is dropped here, since the exit status must tell of the publish.
pub(super) async fn conclude(
    published: Published,
    wait: &WaitFlags,
    detach: bool,
    publisher: &Publisher,
    context: &Context,
) -> Result<()> {
    ensure!(
        !published.version.is_zero() || wait.percent.is_none(),
        "there is no channel {}, and this gives it no key, so there is no version to wait for",
        published.channel
    );
    let say = |line: String| {
        if !context.json {
            let _ = print(line);
        }
    };
    say(headline(&published));
    let (channel, version) = (published.channel.clone(), published.version);
    let mut outcome = Outcome { published, rollout: None, status: None };
    let out_of_sight =
        || NotConfirmed(format!("{channel} version {version} is published, but cannot be followed"));
    let started = Instant::now();

    let verdict = async {
        if outcome.published.rolling_out && !detach {
            let followed = rollout::follow(publisher, &channel, version, wait.timeout, context).await;
            let failures = if let Some(rollout) = followed.with_context(out_of_sight)? {
                let rollout = outcome.rollout.insert(rollout);
                rollout::verdict(rollout).map(|()| &rollout.reasons)?
            } else {
                let status = outcome
                    .status
                    .insert(publisher.status(&channel, Some(version)).await.with_context(out_of_sight)?);
                rollout::verdict_by_status(status).map(|()| &status.reasons)?
            };
            say(format!(
                "{channel}: version {version} is rolled out to every wave{}",
                reasons::paragraphs(failures)
            ));
        }
        if let Some(percent) = wait.percent {
            let left = wait.timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
            let timeout = left.unwrap_or(wait.timeout_or_default());
            let status = wait_with_bar(publisher, &channel, version, percent, timeout).await;
            let status = outcome.status.insert(status.with_context(out_of_sight)?);
            if status.reached != Some(true) {
                let cause = shortfall(status, percent) + &reasons::paragraphs(&status.reasons);
                return Err(NotConfirmed(cause).into());
            }
            say(format!("{} in {}", reasons::summary(&status.counts), whole_millis(started.elapsed())));
        }
        Ok(())
    };
    let verdict = verdict.await;
    if context.json {
        let _ = print_json(&outcome);
    }
    verdict
}

fn whole_millis(duration: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_millis(duration.as_millis().max(1) as u64))
}

fn headline(published: &Published) -> String {
    let Published { channel, version, .. } = published;
    match (published.number, published.restored) {
        _ if !published.created => format!("{channel}: nothing changed; still version {version}"),
        (Some(number), _) => format!("{channel}: sent message {number} as version {version}"),
        (_, Some(restored)) => {
            format!("{channel}: published version {version}, with the content of {restored}")
        }
        _ if published.rolling_out => {
            format!("{channel}: published version {version}, which goes out in waves")
        }
        _ => format!("{channel}: published version {version}"),
    }
}

/// Why a wait was not reached, in one line.
pub(crate) fn shortfall(status: &Status, percent: f64) -> String {
    let Status { channel, version, counts, .. } = status;
    let what =
        if status.rolled_back { "was rolled back".into() } else { format!("has not reached {percent}%") };
    format!("{channel} version {version} {what}: {}", reasons::summary(counts))
}

/// The center answers the wait the moment that it is decided; the polls beside it only feed the bar.
pub(crate) async fn wait_with_bar(
    publisher: &Publisher,
    channel: &ChannelName,
    version: Version,
    percent: f64,
    timeout: Duration,
) -> Result<Status> {
    let progress = bar("acked");
    let draw = async {
        loop {
            tokio::time::sleep(REFRESH).await;
            if let Ok(Status { counts, .. }) = publisher.status(channel, Some(version)).await {
                progress.set_length(counts.expected);
                progress.set_position(counts.acked);
                progress.set_message(reasons::unacked(&counts).trim_start_matches(", ").to_owned());
            }
        }
    };
    tokio::select! {
        status = publisher.wait(channel, version, percent, timeout) => Ok(status?),
        never = draw, if !progress.is_hidden() => never,
    }
}
