//! This build's center beside another build's, each with relays and a fleet of its own.
//!
//! Both centers are charged for the same stretch of time: their own rounds, the other's, and their ledger
//! writes after the last. So each pays for as much idle time, as it does beside the floor in a steady run.

use std::time::Duration;

use anyhow::Result;

use super::steady::{AT_FULL_SIZE, LEDGER_SETTLE, add_last_ack};
use crate::clock::millis;
use crate::deployment::Deployment;
use crate::deployment::local::Variant;
use crate::product::Product;
use crate::report::{Bound, Report};
use crate::rounds::{Rounds, us_per_edge};
use crate::run::Run;

pub(super) async fn baseline(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let mut other_deployment =
        Deployment::open(run, Variant { build: run.options.baseline.as_deref(), ..Variant::default() })
            .await?;
    let (mut product, mut other) =
        tokio::try_join!(Product::connect(run, deployment), Product::connect(run, &mut other_deployment))?;
    let (mut rounds, mut other_rounds) = (Rounds::default(), Rounds::default());

    tokio::time::sleep(LEDGER_SETTLE).await;
    let (before, other_before) = (center_cpu(&mut product)?, center_cpu(&mut other)?);
    for round in 1..=run.options.rounds {
        run.progress.phase(format!("round {round} of {}", run.options.rounds));
        rounds.play(run, &mut product).await?;
        other_rounds.play(run, &mut other).await?;
        // A thread's CPU time can be read only while the thread lives.
        center_cpu(&mut product)?;
        center_cpu(&mut other)?;
    }
    tokio::time::sleep(LEDGER_SETTLE).await;
    let (cpu, other_cpu) = (center_cpu(&mut product)? - before, center_cpu(&mut other)? - other_before);
    other.deployment.own_servers()?.ensure_running()?;

    let per_version = |cpu: Duration| millis(cpu) / f64::from(run.options.rounds);
    report.add("center_cpu_ms_per_version", "center CPU per version", per_version(cpu), "ms");
    report.add("baseline_center_cpu_ms_per_version", "  the baseline", per_version(other_cpu), "ms");
    report
        .add("center_cpu_over_baseline", "  ÷ the baseline", cpu.div_duration_f64(other_cpu), "×")
        .target(Bound::AtMost(0.6), AT_FULL_SIZE);
    add_last_ack(report, &rounds);
    report.add("baseline_last_ack_ms.p50", "  the baseline", other_rounds.last_ack.median_ms(), "ms");
    let relay_us = |rounds: &Rounds| us_per_edge(&rounds.server_cpu, run.options.edges);
    report.add(
        "relay_cpu_us_per_update",
        "relay CPU per delivered and acked update",
        relay_us(&rounds),
        "µs",
    );
    report.add("baseline_relay_cpu_us_per_update", "  the baseline", relay_us(&other_rounds), "µs");
    report.add_delivery("deltafan", rounds.delivery);
    report.add_delivery("baseline", other_rounds.delivery);
    Ok(())
}

fn center_cpu(product: &mut Product<'_>) -> Result<Duration> {
    product.deployment.own_servers()?.center.usage.cpu()
}
