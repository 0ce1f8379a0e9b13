//! Concludes a publish: it says what was published, follows the rollout, and waits for acks.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use deltafan_api::{Published, Rollout, Status};
use deltafan_client::publisher::Publisher;
use serde::Serialize;

use crate::commands::wait::Wait;
use crate::commands::{reasons, rollout};
use crate::context::Context;
use crate::failure::NotConfirmed;
use crate::terminal::text::one_line;
use crate::terminal::{print, print_json};

/// What a command does if its publish starts a rollout.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Following {
    ToTheEnd,
    Detach,
}

/// What `--json` prints, once, whether or not the wait succeeded.
#[derive(Serialize)]
struct Output {
    #[serde(flatten)]
    published: Published,
    #[serde(skip_serializing_if = "Option::is_none")]
    rollout: Option<Rollout>,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Status>,
}

/// Fails with [`NotConfirmed`] if the rollout or the wait does. A failure to print is ignored, because the exit
/// status must tell what became of the publish.
pub(super) async fn conclude(
    published: Published,
    wait: &Wait,
    following: Following,
    publisher: &Publisher,
    context: &Context,
) -> Result<()> {
    ensure!(
        !published.version.is_zero() || wait.percent.is_none(),
        "there is no channel {}, and this gives it no key, so there is no version to wait for",
        published.channel
    );
    say(headline(&published), context);
    let mut output = Output { published, rollout: None, status: None };
    let result = async {
        let started = Instant::now();
        if output.published.rolling_out && following == Following::ToTheEnd {
            follow_rollout(&mut output, wait.timeout, publisher, context).await?;
        }
        if wait.percent.is_some() {
            wait_for_acks(&mut output, wait, started, publisher, context).await?;
        }
        Ok(())
    }
    .await;
    if context.json {
        let _ = print_json(&output);
    }
    result
}

/// Follows the version's rollout to its end, and notes in `output` how it ended.
async fn follow_rollout(
    output: &mut Output,
    timeout: Option<Duration>,
    publisher: &Publisher,
    context: &Context,
) -> Result<()> {
    let published = &output.published;
    let Published { channel, version, .. } = published;
    let followed = rollout::follow(publisher, channel, *version, timeout, context).await;
    let failures = match followed.with_context(|| cannot_follow(published))? {
        Some(ended) => {
            let ended = output.rollout.insert(ended);
            rollout::verdict(ended)?;
            &ended.reasons
        }
        None => {
            let status = publisher.status(channel, Some(*version)).await;
            let status = output.status.insert(status.with_context(|| cannot_follow(published))?);
            rollout::verdict_by_status(status)?;
            &status.reasons
        }
    };
    let failures = reasons::paragraphs(failures);
    say(format!("{channel}: version {version} is rolled out to every wave{failures}"), context);
    Ok(())
}

/// Waits for the version's acks, and notes their counts in `output`. The timeout runs from `started`.
async fn wait_for_acks(
    output: &mut Output,
    wait: &Wait,
    started: Instant,
    publisher: &Publisher,
    context: &Context,
) -> Result<()> {
    let published = &output.published;
    let Published { channel, version, .. } = published;
    let status = wait.for_version(publisher, channel, *version, started.elapsed()).await;
    let status = output.status.insert(status.with_context(|| cannot_follow(published))?);
    if status.reached != Some(true) {
        let cause = wait.shortfall(status) + &reasons::paragraphs(&status.reasons);
        return Err(NotConfirmed(cause).into());
    }
    let summary = reasons::summary(&status.counts);
    let took = whole_millis(started.elapsed());
    say(format!("{summary} in {took}{}", reasons::of_its_message(status)), context);
    if !wait.selection.is_everyone() {
        say(
            format!("That counts only the edges that you named. It goes to every edge of {channel}."),
            context,
        );
    }
    Ok(())
}

/// Prints a line for people, unless the command is to print JSON.
fn say(line: String, context: &Context) {
    if !context.json {
        let _ = print(line);
    }
}

fn cannot_follow(Published { channel, version, .. }: &Published) -> NotConfirmed {
    NotConfirmed(format!("{channel} version {version} is published, but cannot be followed"))
}

fn whole_millis(duration: Duration) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_millis(duration.as_millis().max(1) as u64))
}

fn headline(published: &Published) -> String {
    let Published { channel, version, .. } = published;
    if !published.created {
        format!("{channel}: nothing changed; still version {version}")
    } else if let Some(number) = published.number {
        format!("{channel}: sent message {number} as version {version}")
    } else if let Some(restored) = published.restored {
        let undoing = published.undone.as_ref().map(|undone| format!(", undoing {undone}"));
        let undoing = one_line(&undoing.unwrap_or_default());
        format!("{channel}: published version {version}, with the content of {restored}{undoing}")
    } else if published.rolling_out {
        format!("{channel}: published version {version}, which goes out in waves")
    } else {
        format!("{channel}: published version {version}")
    }
}
