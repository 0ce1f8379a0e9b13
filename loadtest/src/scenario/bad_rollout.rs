//! A rollout of a value that every edge fails on must stop at its first wave.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use deltafan_api::{Plan, Rollout, RolloutState, Wave};
use deltafan_core::Change;

use crate::clock::{Moment, millis};
use crate::deployment::Deployment;
use crate::feed::random_value;
use crate::fleet::Misdelivery;
use crate::generator::orders::{OnPoison, Order, POISON_KEY};
use crate::product::Product;
use crate::report::{Bound, Report};
use crate::rounds::Contender;
use crate::run::Run;

const WAVES: &str = "1%,10%,100%";
/// Edges that crash on a long poll stay online for a while, so only this ends their wave.
const WAVE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn bad_rollout(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let center = deployment.center.clone();
    let channel = deployment.names.channel(0);
    let mut product = Product::connect(run, deployment).await?;

    run.progress.phase(format!("rolling out a bad value in waves of {WAVES}"));
    let change = Change::put(POISON_KEY.parse()?, random_value(run.options.payload_bytes()));
    let plan = Plan {
        gate: run.options.gate.into(),
        bake: run.options.bake,
        timeout: WAVE_TIMEOUT,
        ..Plan::new(Wave::parse_list(WAVES)?)
    };
    let published_at = Moment::now();
    let Rollout { state, reason, .. } = center.roll_out(&channel, change, plan, run.options.timeout).await?;
    ensure!(
        state == RolloutState::RolledBack,
        "the bad rollout should have been rolled back, and is {state}"
    );
    let rolled_back_at = Moment::now();

    run.progress.phase("restoring the fleet");
    // The bad version and the one that takes it back leave the content as it was.
    product.feed.advance(2)?;
    product.fleet.order(Order::Revive).await?;
    let restored_at = product.converge(run, product.feed.version).await?;
    let seen = product.collect().await?;

    let first_wave = u64::from(run.options.edges.div_ceil(100));
    report.add("first_wave_edges", "edges in the first wave", first_wave as f64, "");
    report
        .add("exposed_edges", "edges exposed", seen.exposed as f64, "")
        .target(Bound::AtMost(first_wave as f64), "");
    report.add("rolled_back_ms", "publish → rolled back", millis(rolled_back_at - published_at), "ms");
    if run.options.fault() == OnPoison::Reject
        && let Some((first_nack_at, last_restored_at)) = seen.first_exposed_at.zip(seen.last_restored_at)
    {
        let restored_ms = millis(last_restored_at - first_nack_at);
        let figure =
            report.add("canaries_restored_ms", "first nack → last canary restored", restored_ms, "ms");
        figure.target(Bound::Below(1000.0), "");
    }
    report.add(
        "fleet_restored_ms",
        "publish → every edge has acked the rollback",
        millis(restored_at - published_at),
        "ms",
    );
    report.note(format!("The center's reason: {}", reason.unwrap_or_default()));
    if seen.exposed > first_wave {
        bail!(Misdelivery::wrong(
            seen.exposed - first_wave,
            "edges beyond the first wave saw the bad value".into()
        ));
    }
    ensure!(seen.exposed > 0, "the rollout was rolled back before any edge had seen it");
    Ok(())
}
