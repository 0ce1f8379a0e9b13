//! `--once`: when the agent has done what it can, and what its exit status is then.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::bail;
use deltafan_client::{ChannelName, ChannelStatus, Client, Status};

use crate::group::Group;

/// The exit status if a version was rejected.
const REJECTED: u8 = 3;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

type Statuses = BTreeMap<ChannelName, ChannelStatus>;

/// Returns when no group waits for anything, or after `timeout`.
pub(crate) async fn wait(groups: &[Group], client: &Client, timeout: Duration) {
    let statuses = client.channels();
    let began = Instant::now();
    let is_waiting = || groups.iter().any(|group| awaited(group, &statuses.borrow()).is_some());
    while is_waiting() && began.elapsed() < timeout {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Prints each rejection, and gives the exit status. It fails if a group is still waiting and nothing was rejected.
pub(crate) fn conclude(groups: &[Group], client: &Client) -> anyhow::Result<ExitCode> {
    let statuses = client.channels().borrow().clone();
    let mut has_rejected = false;
    for (channel, status) in &statuses {
        let Some((version, reason)) = &status.rejected else { continue };
        let instead = if status.applied.is_zero() {
            String::new()
        } else {
            format!(", and applied version {}", status.applied)
        };
        eprintln!("error: rejected version {version} of {channel}{instead}: {reason:?}");
        has_rejected = true;
    }
    if has_rejected {
        return Ok(ExitCode::from(REJECTED));
    }
    let Some(awaited) = groups.iter().find_map(|group| awaited(group, &statuses)) else {
        return Ok(ExitCode::SUCCESS);
    };
    match &*client.status().borrow() {
        Status::Retrying { relay, fault } => bail!("{awaited}: {relay}: {fault}"),
        _ => bail!(awaited),
    }
}

/// What the group still waits for, as the error to print if it never comes.
fn awaited(group: &Group, statuses: &Statuses) -> Option<String> {
    let Some(names) = group.names() else {
        return Some(format!("the token's labels name no channel {}", group.pattern()));
    };
    let status_of = |name: &ChannelName| statuses.get(name).cloned().unwrap_or_default();
    if let Some(name) = names.all().find(|name| status_of(name).offered.is_none()) {
        return Some(format!("no version of {name} was applied in time, and no relay said that it has none"));
    }
    let base = status_of(&names.base);
    if group.keeps_files() && base.offered.is_some_and(|version| version.is_zero()) {
        return Some(format!("nothing is published on {}", names.base));
    }
    let unanswered = names.all().find(|name| is_unanswered(&status_of(name)));
    let outdated = Some(&names.base).filter(|_| group.is_outdated() && base.rejected.is_none());
    unanswered.or(outdated).map(|name| format!("no version of {name} was applied in time"))
}

/// Whether the newest version has no answer yet, or a fallback for it has yet to be tried.
fn is_unanswered(status: &ChannelStatus) -> bool {
    let rejected = status.rejected.as_ref().map(|(version, _)| *version).unwrap_or_default();
    Some(status.applied.max(rejected)) < status.offered || status.is_falling_back
}
