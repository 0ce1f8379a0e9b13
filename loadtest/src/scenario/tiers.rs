//! Site relays under regional ones: what a large value costs the center, and the loss of a regional relay.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use deltafan_api::{RelayInfo, RelayList};

use crate::clock::{Moment, millis};
use crate::deployment::Deployment;
use crate::deployment::local::{LINK_RECEIVED, region_name};
use crate::feed::{KEY, noise};
use crate::product::Product;
use crate::report::{Bound, Report};
use crate::rounds::Contender;
use crate::run::Run;

const POLL_PERIOD: Duration = Duration::from_millis(20);

pub(super) async fn tiers(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let mut product = Product::connect(run, deployment).await?;
    send_large_value(run, product.deployment, report).await?;

    run.progress.phase("killing a regional relay, and publishing");
    let doomed = region_name(0);
    let is_below = |relay: &RelayInfo| relay.parent.as_ref().is_some_and(|parent| parent.as_str() == doomed);
    let orphans = relays(product.deployment).await?.iter().filter(|relay| is_below(relay)).count();
    let killed_at = Moment::now();
    product.deployment.own_servers()?.regions.remove(0).0.kill().await?;
    let version = product.feed.publish().await?;
    let recovery = product.converge(run, version).await? - killed_at;
    product.collect().await?;

    let has_moved =
        |relay: &RelayInfo| relay.relay.as_str() == doomed || (relay.connected && !is_below(relay));
    ensure!(
        relays(product.deployment).await?.iter().all(has_moved),
        "a site is not under another regional relay"
    );
    let disconnects = product.fleet.reach(run, version).await?.disconnects;
    report.add("moved_sites", "sites that moved to another regional relay", orphans as f64, "");
    report.add("disconnects", "edges that lost their connection", disconnects as f64, "");
    let label = "kill → all edges are current and counted";
    report.add("recovery_ms", label, millis(recovery), "ms").target(Bound::AtMost(10_000.0), "");
    ensure!(disconnects == 0, "{disconnects} edges lost their connection");
    Ok(())
}

/// No edge follows this channel, since 100,000 copies would only measure the loopback.
async fn send_large_value(run: &Run, deployment: &Deployment, report: &mut Report) -> Result<()> {
    run.progress.phase("sending a large value to every site");
    let (channel, size_bytes) = (deployment.names.site_channel(), run.options.size_bytes());
    let (value, before, started_at) = (noise(size_bytes), from_center(deployment).await?, Moment::now());
    deployment.center.put(&channel, KEY, value).await?;
    // A relay confirms a version only once it has checked the hash of each value.
    let holds_both = |relay: &RelayInfo| relay.connected && relay.channels == 2 && relay.lag_seconds == 0.0;
    while !relays(deployment).await?.iter().all(holds_both) {
        ensure!(started_at.elapsed() < run.options.timeout, "some relays never confirmed the large value");
        tokio::time::sleep(POLL_PERIOD).await;
    }
    report.add(
        "large_value_ms",
        "publish → every site has the large value",
        millis(started_at.elapsed()),
        "ms",
    );
    let bytes = from_center(deployment).await? - before;
    report.add("center_bytes", "bytes from the center meanwhile", bytes, "B");
    let copies = size_bytes as f64 * f64::from(run.options.regions());
    report
        .add("center_bytes_over_copies", "  ÷ one copy for each regional relay", bytes / copies, "×")
        .target(Bound::AtMost(1.1), "");
    Ok(())
}

async fn relays(deployment: &Deployment) -> Result<Vec<RelayInfo>> {
    Ok(deployment.center.get::<RelayList>("relays").await?.relays)
}

/// The sites do not know the center's address, so all that it sends goes to the regional relays.
async fn from_center(deployment: &Deployment) -> Result<f64> {
    let mut bytes = 0.0;
    for (_, endpoint) in &deployment.servers.as_ref().context("this needs relays of its own")?.regions {
        bytes += deployment.metrics_of(endpoint, [LINK_RECEIVED]).await?[0];
    }
    Ok(bytes)
}
