//! No heavy call may delay a channel that it does not concern.
//!
//! The sizes all follow from `--edges`. At 100,000 there are as many channels and tokens, lists of 10,000
//! lines, and a channel of 200 MB.

mod content;
mod credentials;
mod fleet;
mod timer;

use std::time::Duration;

use anyhow::{Result, bail};
use deltafan_api::RelayList;
use deltafan_core::ChannelName;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::Method;

use self::timer::Timer;
use crate::clock::Moment;
use crate::deployment::Deployment;
use crate::deployment::center::Center;
use crate::feed::{KEY, random_value};
use crate::generator::orders::Names;
use crate::product::Product;
use crate::report::Report;
use crate::requests::CONCURRENT_PUBLISHES;
use crate::run::Run;
use crate::scripted::{Cast, ScriptedRelays};

const POLL_PAUSE: Duration = Duration::from_millis(50);
/// The most rows that the center gives in one page.
const PAGE: u32 = 10_000;

pub(super) async fn bystander(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let (center, names) = (deployment.center.clone(), deployment.names.clone());
    let channels = publish_channels(run, &center, &names).await?;
    run.progress.phase("putting one edge on every channel, behind a scripted relay");
    let everywhere = Cast {
        names: Names { run: format!("{}-everywhere", names.run), channels: 0 },
        relays: 1,
        channels: channels.into_iter().map(|channel| (channel, 1)).collect(),
    };
    let mut scripted = ScriptedRelays::start(run, deployment, everywhere.clone()).await?;
    let mut product = Product::connect(run, deployment).await?;
    scripted.await_settled(run).await?;
    await_current_relays(run, &center).await?;

    let deployment = &mut *product.deployment;
    let timer = &mut Timer::start(run, deployment, report).await?;
    let tokens = credentials::issue_and_list(run, timer, &center, &names).await?;
    content::compare_lists(run, timer, &center, &names).await?;
    content::scan_channels(run, timer, &center).await?;
    fleet::search_and_plan(timer, &center, &names, &everywhere).await?;
    credentials::rotate_key(run, timer, &center, &mut scripted).await?;
    drop(scripted);
    fleet::forget_edge(run, timer, deployment, everywhere).await?;
    fleet::forget_relay(run, timer, deployment).await?;
    credentials::revoke(run, timer, deployment, tokens).await?;
    fleet::explain_failures(run, timer, &mut product).await?;
    timer.beside_repeated("backup", "backups", async || read(&center, "backup").await).await?;
    content::delete_large_channel(run, timer, &center, &names).await
}

/// As many channels as edges, each followed by one of the relays.
async fn publish_channels(run: &Run, center: &Center, names: &Names) -> Result<Vec<ChannelName>> {
    run.progress.phase(format!("creating {} channels", run.options.edges));
    let publish = async |number: u32| {
        let channel = format!("{}{number}", names.warm_prefix(number % run.options.relays())).parse()?;
        anyhow::Ok(center.put(&channel, KEY, random_value(run.options.payload_bytes())).await?.channel)
    };
    stream::iter(0..run.options.edges).map(publish).buffer_unordered(CONCURRENT_PUBLISHES).try_collect().await
}

async fn read(center: &Center, path: &str) -> Result<()> {
    center.call_and_discard(Method::GET, path, Vec::new()).await
}

async fn await_current_relays(run: &Run, center: &Center) -> Result<()> {
    poll_until(run, "every relay to confirm its transfers", async || {
        let RelayList { relays } = center.get("relays").await?;
        Ok(relays.iter().all(|relay| !relay.connected || relay.lag_seconds == 0.0))
    })
    .await
}

async fn poll_until(run: &Run, what: &str, mut is_so: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let started_at = Moment::now();
    while !is_so().await? {
        if started_at.elapsed() > run.options.timeout {
            bail!("waited in vain for {what}");
        }
        tokio::time::sleep(POLL_PAUSE).await;
    }
    Ok(())
}
