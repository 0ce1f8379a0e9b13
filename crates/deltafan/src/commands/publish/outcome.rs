//! What follows a publish: say so, follow its rollout, and wait for acks.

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
    wait: &Wait,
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
        if wait.percent.is_some() {
            let status = wait.for_version(publisher, &channel, version, started.elapsed()).await;
            let status = outcome.status.insert(status.with_context(out_of_sight)?);
            if status.reached != Some(true) {
                let cause = wait.shortfall(status) + &reasons::paragraphs(&status.reasons);
                return Err(NotConfirmed(cause).into());
            }
            let took = whole_millis(started.elapsed());
            say(format!("{} in {took}{}", reasons::summary(&status.counts), reasons::of_its_message(status)));
            if !wait.selection.is_everyone() {
                say(format!(
                    "That counts only the edges that you named. It goes to every edge of {channel}."
                ));
            }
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
            let undoing = published.undone.as_ref().map(|undone| format!(", undoing {undone}"));
            let undoing = one_line(&undoing.unwrap_or_default());
            format!("{channel}: published version {version}, with the content of {restored}{undoing}")
        }
        _ if published.rolling_out => {
            format!("{channel}: published version {version}, which goes out in waves")
        }
        _ => format!("{channel}: published version {version}"),
    }
}
