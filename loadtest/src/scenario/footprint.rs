//! What edges and channels cost in memory: resident size, less that of the servers before they had any.

use std::time::Duration;

use anyhow::Result;

use crate::clock::millis;
use crate::deployment::Deployment;
use crate::deployment::local::{Servers, Tiers};
use crate::product::Product;
use crate::report::{Bound, Report};
use crate::rounds::{Contender, Rounds};
use crate::run::Run;

/// Lets the servers finish what they write behind, and free what a transfer needed.
const IDLE: Duration = Duration::from_secs(2);

pub(super) async fn memory(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let empty_kib = deployment.own_servers()?.resident_kib()?.relays;
    let mut product = Product::connect(run, deployment).await?;
    let idle_kib = idle_resident_kib(product.deployment.own_servers()?).await?.relays;
    add_kib_per_edge(run, report, "relay_kib_per_edge", "relay memory per idle edge", idle_kib - empty_kib);

    run.progress.phase(format!("sending {} bytes to every edge", run.options.payload_bytes()));
    let mut rounds = Rounds::default();
    rounds.play(run, &mut product).await?;
    let after_kib = idle_resident_kib(product.deployment.own_servers()?).await?.relays;
    add_kib_per_edge(
        run,
        report,
        "relay_kib_per_edge_after_update",
        "  after the update",
        after_kib - empty_kib,
    );
    report.add("last_ack_ms.p50", "publish → last ack counted", rounds.last_ack.median_ms(), "ms");
    report.add_delivery("deltafan", rounds.delivery);
    Ok(())
}

pub(super) async fn devices(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let empty_kib = deployment.servers.as_ref().map(Servers::resident_kib).transpose()?;
    let mut product = Product::connect(run, deployment).await?;
    let channels = f64::from(run.options.channels());
    if let Some((empty, servers)) = empty_kib.zip(product.deployment.servers.as_ref()) {
        let full = idle_resident_kib(servers).await?;
        let tiers = [("center", full.center - empty.center), ("relay", full.relays - empty.relays)];
        for (tier, growth_kib) in tiers {
            let label = format!("{tier} memory per channel, with its edge");
            let figure = report.add(&format!("{tier}_kib_per_channel"), &label, growth_kib / channels, "KiB");
            figure.target(Bound::AtMost(4.0), "at 100,000 channels");
        }
    }

    run.progress.phase("publishing to every channel");
    let time = product.round(run).await?;
    product.collect().await?;
    report.add("last_ack_ms.p50", "a publish to every channel → last ack counted", millis(time), "ms");
    report.add("publishes_per_second", "  publishes a second", channels / time.as_secs_f64(), "");
    Ok(())
}

pub(super) fn add_kib_per_edge(run: &Run, report: &mut Report, key: &str, label: &str, growth_kib: f64) {
    let figure = report.add(key, label, growth_kib / f64::from(run.options.edges), "KiB");
    if run.options.transports.is_websocket_only() {
        figure.target(Bound::AtMost(if run.options.tls { 10.0 } else { 2.0 }), "");
    }
}

async fn idle_resident_kib(servers: &Servers) -> Result<Tiers<f64>> {
    tokio::time::sleep(IDLE).await;
    servers.resident_kib()
}
