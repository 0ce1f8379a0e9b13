//! Something goes wrong, and every edge must still end up current.

use anyhow::Result;

use crate::clock::{Moment, millis};
use crate::deployment::Deployment;
use crate::deployment::local::Servers;
use crate::generator::orders::{Mode, Order};
use crate::product::Product;
use crate::report::times::Times;
use crate::report::{Bound, Report};
use crate::rounds::Contender;
use crate::run::Run;

pub(super) async fn relay_kill(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let mut product = Product::connect(run, deployment).await?;
    run.progress.phase("killing a relay, and publishing");
    let killed_at = Moment::now();
    product.deployment.own_servers()?.relays.swap_remove(0).kill().await?;
    let version = product.feed.publish().await?;
    let recovery = product.converge(run, version).await? - killed_at;

    let disconnects = product.fleet.reach(run, version).await?.disconnects;
    report.add("disconnects", "edges that lost their connection", disconnects as f64, "");
    let label = "kill → all are back, current and counted";
    report.add("recovery_ms", label, millis(recovery), "ms").target(Bound::AtMost(10_000.0), "");
    report.add_delivery("deltafan", delivery_since(killed_at, &mut product).await?);
    Ok(())
}

pub(super) async fn offline(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let mut product = Product::connect(run, deployment).await?;
    product.fleet.order(Order::SetTenth(Mode::Offline)).await?;
    let last_edge = publish_to_active_edges(run, &mut product, "a tenth is offline").await?;
    report.add("last_edge_ms.p50", "publish → last online edge has it", last_edge.median_ms(), "ms");
    catch_up(run, &mut product, report).await
}

pub(super) async fn slow_readers(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let mut product = Product::connect(run, deployment).await?;
    let resident_kib =
        |product: &Product| product.deployment.servers.as_ref().map(Servers::resident_kib).transpose();
    let before = publish_to_active_edges(run, &mut product, "all are reading").await?;
    let before_kib = resident_kib(&product)?;
    product.fleet.order(Order::SetTenth(Mode::Stalled)).await?;
    let stalled = publish_to_active_edges(run, &mut product, "a tenth has stopped reading").await?;

    report.add("last_edge_ms.p50", "publish → last edge has it", before.median_ms(), "ms");
    report.add(
        "stalled_last_edge_ms.p50",
        "  the others, while a tenth does not read",
        stalled.median_ms(),
        "ms",
    );
    if let Some((before, after)) = before_kib.zip(resident_kib(&product)?) {
        let kib = (after.relays - before.relays) / f64::from(run.options.edges / 10);
        report.add("relay_kib_per_stalled_edge", "relay memory added per stalled edge", kib, "KiB");
    }
    catch_up(run, &mut product, report).await
}

/// Times by the generators' clocks, because the center keeps waiting for the edges that are not active.
async fn publish_to_active_edges(run: &Run, product: &mut Product<'_>, phase: &str) -> Result<Times> {
    let mut last_edge = Times::default();
    for round in 1..=run.options.rounds {
        run.progress.phase(format!("{phase}: round {round} of {}", run.options.rounds));
        let started_at = Moment::now();
        let version = product.feed.publish().await?;
        let reached_at = product.fleet.reach(run, version).await?.reached_at;
        last_edge.record(reached_at.unwrap_or(started_at) - started_at, 1);
    }
    Ok(last_edge)
}

async fn catch_up(run: &Run, product: &mut Product<'_>, report: &mut Report) -> Result<()> {
    run.progress.phase("the tenth catches up");
    product.fleet.order(Order::Collect).await?;
    let revived_at = Moment::now();
    let behind = product.fleet.order(Order::Revive).await?.behind;
    let counted_at = product.converge(run, product.feed.version).await?;
    report.add("returning_edges", "edges that were behind on their return", behind as f64, "");
    report.add(
        "catch_up_ms",
        "their return → all are current and counted",
        millis(counted_at - revived_at),
        "ms",
    );
    product.collect().await.map(drop)
}

async fn delivery_since(start: Moment, product: &mut Product<'_>) -> Result<Times> {
    let mut times = Times::default();
    product
        .collect()
        .await?
        .arrivals
        .iter()
        .for_each(|arrival| times.record(arrival.at - start, arrival.edges));
    Ok(times)
}
