//! A rollout of a value that every edge fails on must stop at its first wave.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use deltafan_api::{Plan, PublishRequest, Published, Rollout, RolloutState, Wave};
use deltafan_core::Change;
use reqwest::Method;

use crate::clock::{Moment, millis};
use crate::deployment::Deployment;
use crate::deployment::center::Center;
use crate::feed::random_value;
use crate::fleet::Misdelivery;
use crate::generator::orders::{OnPoison, Order, POISON_KEY};
use crate::product::Product;
use crate::report::{Bound, Report};
use crate::rounds::Contender;
use crate::run::Run;

const WAVES: &str = "1%,10%,100%";
const BAKE: Duration = Duration::from_secs(2);
/// Edges that crash on a long poll stay online for a while, so only this ends their wave.
const WAVE_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_PAUSE: Duration = Duration::from_millis(20);

pub(super) async fn bad_rollout(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let center = deployment.center.clone();
    let channel = format!("channels/{}", deployment.names.channel(0));
    let mut product = Product::connect(run, deployment).await?;

    run.progress.phase(format!("rolling out a bad value in waves of {WAVES}"));
    let request = PublishRequest {
        changes: vec![Change::put(POISON_KEY.parse()?, random_value(run.options.payload_bytes()))],
        rollout: Some(Plan {
            gate: run.options.gate.into(),
            bake: BAKE,
            timeout: WAVE_TIMEOUT,
            ..Plan::new(Wave::parse_list(WAVES)?)
        }),
        ..PublishRequest::default()
    };
    let published_at = Moment::now();
    center.call::<Published>(Method::POST, &format!("{channel}/versions"), &request).await?;
    let rollout = await_rollback(run, &center, &channel).await?;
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
    report.note(format!("The center's reason: {}", rollout.reason.unwrap_or_default()));
    if seen.exposed > first_wave {
        bail!(Misdelivery::wrong(
            seen.exposed - first_wave,
            "edges beyond the first wave saw the bad value".into()
        ));
    }
    ensure!(seen.exposed > 0, "the rollout was rolled back before any edge had seen it");
    Ok(())
}

async fn await_rollback(run: &Run, center: &Center, channel: &str) -> Result<Rollout> {
    let deadline = Moment::now().after(BAKE + 2 * WAVE_TIMEOUT + run.options.timeout);
    loop {
        let rollout: Rollout = center.get(&format!("{channel}/rollout")).await?;
        match rollout.state {
            RolloutState::RolledBack => return Ok(rollout),
            RolloutState::Running if Moment::now() < deadline => tokio::time::sleep(POLL_PAUSE).await,
            state => bail!("the bad rollout should have been rolled back, and is {state}"),
        }
    }
}
