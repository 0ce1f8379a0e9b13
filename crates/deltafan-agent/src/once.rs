//! `--once`: when the agent has done what it can, and what its exit status is then.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use deltafan_client::{ChannelName, ChannelStatus, Client, Status};

use crate::group::Group;

const REJECTED: u8 = 3;

type Statuses = BTreeMap<ChannelName, ChannelStatus>;

pub(crate) async fn wait(groups: &[Group], client: &Client, timeout: Duration) {
    let mut channels = client.channels();
    let is_done = |all: &Statuses| groups.iter().all(|group| awaited(group, all).is_none());
    let _ = tokio::time::timeout(timeout, async { channels.wait_for(is_done).await.is_ok() }).await;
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
    for name in names.all() {
        let status = all.get(name).cloned().unwrap_or_default();
        let answered =
            status.applied.max(status.rejected.as_ref().map(|(version, _)| *version).unwrap_or_default());
        if status.offered.is_none_or(|offered| answered < offered) || status.is_falling_back {
            return Some(format!("no version of {name} was applied in time"));
        }
        // Overlays wait for something to lie over.
        if *name == names.base && status.applied.is_zero() {
            return (group.keeps_files() && answered.is_zero())
                .then(|| format!("nothing is published on {name}"));
        }
    }
    None
}
