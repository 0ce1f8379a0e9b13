//! Heavy calls about channels and what they hold.

use std::time::Duration;

use anyhow::{Result, ensure};
use deltafan_api::{ChannelList, PublishRequest, Published};
use deltafan_core::Change;
use futures_util::future::try_join_all;
use reqwest::Method;

use super::timer::Timer;
use super::{PAGE, await_current_relays, read};
use crate::deployment::center::Center;
use crate::feed::random_value;
use crate::generator::orders::Names;
use crate::run::Run;

const LISTS: u32 = 40;
const DIFF_CALLERS: u32 = 4;
const HANG_UP_AFTER: Duration = Duration::from_secs(1);
const LARGE_CHANNEL_PUBLISHES: u32 = 10;
const VALUES_PER_PUBLISH: u32 = 20;
const VALUE_BYTES_PER_EDGE: usize = 10;

/// Lines that are the same but in another order are the worst case of a text diff.
pub(super) async fn compare_lists(
    run: &Run,
    timer: &mut Timer<'_>,
    center: &Center,
    names: &Names,
) -> Result<()> {
    let channel = format!("channels/{}-lists", names.run);
    let mut lines: Vec<_> =
        (0..run.options.edges / 10).map(|line| format!("host-{line}.example\n")).collect();
    let mut reordered = || {
        let list = |number| {
            fastrand::shuffle(&mut lines);
            Ok(Change::put(format!("list-{number}").parse()?, lines.concat()))
        };
        let changes = (0..LISTS).map(list).collect::<Result<_>>()?;
        anyhow::Ok(serde_json::to_vec(&PublishRequest { changes, ..PublishRequest::default() })?)
    };
    for _ in 0..2 {
        center.call_and_discard(Method::POST, &format!("{channel}/versions"), reordered()?).await?;
    }

    let path = format!("{channel}/diff?from=1&to=2");
    let diff = async |_| tokio::time::timeout(HANG_UP_AFTER, read(center, &path)).await.unwrap_or(Ok(()));
    let diffs = async || try_join_all((0..DIFF_CALLERS).map(diff)).await.map(drop);
    timer.beside_repeated("diff", "diffs of reordered lists, whose callers hang up", diffs).await?;

    let (path, body) = (format!("{channel}/dry-run"), reordered()?);
    let dry_run = async || center.call_and_discard(Method::POST, &path, body.clone()).await;
    timer.beside_repeated("dry_run", "dry runs of such lists", dry_run).await
}

pub(super) async fn scan_channels(run: &Run, timer: &mut Timer<'_>, center: &Center) -> Result<()> {
    let status = async || read(center, &format!("status?limit={PAGE}")).await;
    timer.beside_repeated("all_status", "the status of all channels", status).await?;

    let list = async || {
        let (mut listed, mut after) = (0, Some(String::new()));
        while let Some(query) = after {
            let page: ChannelList = center.get(&format!("channels?limit={PAGE}{query}")).await?;
            listed += page.channels.len();
            after = page.next.map(|next| format!("&after={next}"));
        }
        ensure!(listed > run.options.edges as usize, "the center lists only {listed} channels");
        Ok(())
    };
    timer.beside_repeated("channel_list", "the list of all channels", list).await
}

/// The bystander's own relay follows the channel, so it has to drop the content too.
pub(super) async fn delete_large_channel(
    run: &Run,
    timer: &mut Timer<'_>,
    center: &Center,
    names: &Names,
) -> Result<()> {
    run.progress.phase("filling a large channel");
    let channel = format!("channels/{}large", names.warm_prefix(0));
    let filler = random_value(run.options.edges as usize * VALUE_BYTES_PER_EDGE);
    for publish in 0..LARGE_CHANNEL_PUBLISHES {
        let value = |number| {
            let key = format!("value-{publish}-{number}");
            Ok(Change::put(key.parse()?, key + &filler))
        };
        let changes = (0..VALUES_PER_PUBLISH).map(value).collect::<Result<_>>()?;
        let request = PublishRequest { changes, allow_growth: true, ..PublishRequest::default() };
        center.call::<Published>(Method::POST, &format!("{channel}/versions"), &request).await?;
    }
    await_current_relays(run, center).await?;
    // The relay writes its cache behind, which is part of the publish and not of the deletion.
    tokio::time::sleep(run.options.duration()).await;

    let deleting = async {
        center.delete::<Published>(&channel).await?;
        await_current_relays(run, center).await
    };
    timer.beside("delete_channel", "deleting a large channel", deleting).await
}
