//! `--once`: when the agent has done what it can, and what its exit status is then.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::bail;
use deltafan_client::{ChannelName, ChannelStatus, Client, Status};

use crate::group::Group;

const REJECTED: u8 = 3;
const LOOK_PERIOD: Duration = Duration::from_millis(10);

type Statuses = BTreeMap<ChannelName, ChannelStatus>;

pub(crate) async fn wait(groups: &[Group], client: &Client, timeout: Duration) {
    let (channels, began) = (client.channels(), Instant::now());
    while groups.iter().any(|group| awaited(group, &channels.borrow()).is_some()) && began.elapsed() < timeout
    {
        tokio::time::sleep(LOOK_PERIOD).await;
    }
}

pub(crate) fn conclude(groups: &[Group], client: &Client) -> anyhow::Result<ExitCode> {
    let all = client.channels().borrow().clone();
    let mut code = None;
    for (channel, (version, reason)) in
        all.iter().filter_map(|(name, it)| Some((name, it.rejected.as_ref()?)))
    {
        let instead = Some(all[channel].applied)
            .filter(|it| !it.is_zero())
            .map(|it| format!(", and applied version {it}"));
        eprintln!(
            "error: rejected version {version} of {channel}{}: {reason:?}",
            instead.unwrap_or_default()
        );
        code = Some(ExitCode::from(REJECTED));
    }
    match (code, groups.iter().find_map(|group| awaited(group, &all)), &*client.status().borrow()) {
        (Some(code), ..) => Ok(code),
        (None, None, _) => Ok(ExitCode::SUCCESS),
        (None, Some(awaited), Status::Retrying { relay, fault }) => bail!("{awaited}: {relay}: {fault}"),
        (None, Some(awaited), _) => bail!(awaited),
    }
}

/// What the group still waits for.
fn awaited(group: &Group, all: &Statuses) -> Option<String> {
    let Some(names) = group.names() else {
        return Some(format!("the token's labels name no channel {}", group.pattern()));
    };
    let status_of = |name: &ChannelName| all.get(name).cloned().unwrap_or_default();
    if let Some(name) = names.all().find(|name| status_of(name).offered.is_none()) {
        return Some(format!("no version of {name} was applied in time, and no relay said that it has none"));
    }
    let base = status_of(&names.base);
    if group.keeps_files() && base.offered.is_some_and(|it| it.is_zero()) {
        return Some(format!("nothing is published on {}", names.base));
    }
    let is_open = |status: ChannelStatus| {
        let answered = status.applied.max(status.rejected.map(|(version, _)| version).unwrap_or_default());
        Some(answered) < status.offered || status.is_falling_back
    };
    let outdated = Some(&names.base).filter(|_| group.is_outdated() && base.rejected.is_none());
    names
        .all()
        .find(|name| is_open(status_of(name)))
        .or(outdated)
        .map(|name| format!("no version of {name} was applied in time"))
}
