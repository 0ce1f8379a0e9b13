//! Large values on lines that are slow or keep breaking, on each hop.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;

use crate::bottleneck::{Bottleneck, OUTAGE};
use crate::client_edge::ClientEdge;
use crate::deployment::Deployment;
use crate::feed::{KEY, noise};
use crate::generator::orders::{Endpoint, Names};
use crate::report::{Bound, Report};
use crate::run::Run;

const SLOW_BYTES_PER_SECOND: u64 = 2 << 20;
const BREAKING_BYTES_PER_SECOND: u64 = 20 << 20;
const CUT_EVERY_BYTES: u64 = 2_000_000;
/// They share half of `--size`.
const LARGE_CHANNELS: u64 = 4;
/// Each cut of the link takes seconds, in which no ack comes.
const PATIENCE: Duration = Duration::from_secs(3600);

pub(super) async fn thin_links(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let line = Bottleneck::tcp(deployment.relays[0].address).await?;
    let relay = Endpoint::loopback(line.address, false);
    measure(run, deployment, report, ("edge", "relay → edge"), &line, &relay).await?;

    let line = Bottleneck::udp(deployment.own_servers()?.link_address).await?;
    let link_timeout = format!("--link-timeout={}ms", OUTAGE.as_millis() / 2);
    let relay = deployment.add_relay(run, line.address, vec![link_timeout, "--link=quic".into()]).await?;
    measure(run, deployment, report, ("link", "center → relay"), &line, &relay).await
}

async fn measure(
    run: &Run,
    deployment: &Deployment,
    report: &mut Report,
    (hop, way): (&str, &str),
    line: &Bottleneck,
    relay: &Endpoint,
) -> Result<()> {
    let names = |part: &str| Names { run: format!("{}-{hop}-{part}", deployment.names.run), channels: 1 };
    let (size_bytes, mut config) =
        (run.options.size_bytes(), ClientEdge::config(deployment, &names("small"))?);
    config.relays = vec![relay.url()];
    let mut small = ClientEdge::start(deployment.center.clone(), config, names("small"), PATIENCE)?;
    let large = (0..LARGE_CHANNELS).map(|number| small.also_following(names(&format!("large-{number}"))));
    let mut large = large.collect::<Result<Vec<_>>>()?;

    run.progress.phase(format!("{way}: small updates beside large ones"));
    line.set(SLOW_BYTES_PER_SECOND, None);
    let alone_ms = small.time_alone().await?;
    let transfers = large.iter_mut().map(|edge| edge.time_put(KEY, noise(size_bytes / 2 / LARGE_CHANNELS)));
    let beside_ms = small.time_beside(try_join_all(transfers)).await?;
    report.add(
        &format!("{hop}.alone_ms"),
        &format!("{way} at 2 MiB/s: a small update, publish → ack"),
        alone_ms,
        "ms",
    );
    let figure =
        report.add(&format!("{hop}.beside_ms"), "  the slowest beside four large ones", beside_ms, "ms");
    figure.target(Bound::AtMost(alone_ms + 500.0), "");

    run.progress.phase(format!("{way}: a large value over a line that keeps breaking"));
    line.set(BREAKING_BYTES_PER_SECOND, Some(CUT_EVERY_BYTES));
    large[0].time_put("second", noise(size_bytes)).await?;
    let ratio = line.passed_bytes() as f64 / size_bytes as f64;
    let figure = report.add(
        &format!("{hop}.cut_over_size"),
        "  cut every 2 MB: bytes passed ÷ the value's",
        ratio,
        "×",
    );
    figure.target(Bound::AtMost(1.15), "for 40 MB");
    Ok(())
}
