//! What edges and channels cost in memory: resident size, less that of the servers before they had any.
//! Also what the agent costs a device.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};
use deltafan_api::TokenInfo;
use deltafan_client::Fault;
use deltafan_client::machine::Route;
use deltafan_core::protocol::code;

use crate::bottleneck::Bottleneck;
use crate::clock::millis;
use crate::deployment::Deployment;
use crate::deployment::local::{Servers, Tiers};
use crate::generator::orders::Endpoint;
use crate::process::{Process, Program};
use crate::product::Product;
use crate::report::{Bound, Report};
use crate::rounds::{Contender, Rounds};
use crate::run::Run;

/// Lets the servers finish what they write behind, and free what a transfer needed.
const IDLE: Duration = Duration::from_secs(2);
/// Long enough for the trade that follows a refusal, and shorter than the pause before the next try.
const REST_OF_A_TRY: Duration = Duration::from_millis(400);
const MEASURED_TRIES: usize = 5;
const SIMULATED_DAYS: u32 = 100;
const MIB: f64 = 1024.0 * 1024.0;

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

pub(super) async fn agent(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let program = std::env::current_exe()?.with_file_name("deltafan-agent");
    let size = fs::metadata(&program).with_context(|| format!("build {} first", program.display()))?.len();
    report
        .add("size_mib", "deltafan-agent on disk", size as f64 / MIB, "MiB")
        .target(Bound::AtMost(8.0), "as released");

    let (line, directory) = (Bottleneck::tcp(deployment.relays[0].address).await?, run.directory.path());
    let Deployment { center, names, edge_token, ca_file, .. } = &*deployment;
    fs::write(directory.join("edge.token"), &edge_token.token)?;
    let arguments = [
        format!("--relay={}", Endpoint::loopback(line.address, true).url()),
        format!("--ca-file={}", ca_file.as_ref().context("this needs --tls")?.display()),
        format!("--token-file={}", directory.join("edge.token").display()),
        format!("--edge={}", names.edge(0)),
        format!("--channel={}", names.channel(0)),
        format!("--dir={}", directory.join("files").display()),
    ];
    let start = || {
        Process::spawn(
            "agent".into(),
            Program::Installed(&program),
            &arguments,
            &run.placement.others,
            directory,
        )
    };

    run.progress.phase("an idle agent");
    let (mut agent, patience) = (start()?, run.options.timeout);
    let published = center.put(&names.channel(0), "value", vec![b'x'; run.options.payload_bytes()]).await?;
    center.await_acks(names, published.version, 1, patience).await?;
    tokio::time::sleep(IDLE).await;
    let resident_mib = agent.usage.resident_kib()? / 1024.0;
    report
        .add("resident_mib", "  resident when idle", resident_mib, "MiB")
        .target(Bound::AtMost(10.0), "as released");

    run.progress.phase("a refused agent");
    center.delete::<TokenInfo>(&format!("tokens/{}", edge_token.id)).await?;
    agent.await_log(code::TOKEN_REVOKED, patience).await?;
    let mut costs = Vec::new();
    for _ in 0..MEASURED_TRIES {
        // A new process keeps no connection or TLS session, and nor does one that has paused for half an hour.
        agent.kill().await?;
        line.set(u64::MAX, None);
        agent = start()?;
        agent.await_log(code::TOKEN_REVOKED, patience).await?;
        tokio::time::sleep(REST_OF_A_TRY).await;
        costs.push(line.passed_bytes() + line.up_bytes());
    }
    costs.sort_unstable();
    let (bytes, tries) = (costs[MEASURED_TRIES / 2] as f64, refused_tries_in_a_first_day());
    report.add("refused.bytes_per_try", "refused: each try, both ways", bytes, "B");
    report.add("refused.tries_per_day", "  tries in the first day", tries, "");
    report
        .add("refused.mb_per_day", "  traffic in that day", bytes * tries / 1e6, "MB")
        .target(Bound::Below(1.0), "");
    report.note("The bytes include TLS with one small certificate, and no TCP or IP headers.");
    Ok(())
}

/// The mean by the client's own pauses, which are shortest on the first day.
fn refused_tries_in_a_first_day() -> f64 {
    let fault = Fault::Refused { code: code::TOKEN_REVOKED.into(), message: String::new() };
    let mut tries = 0.0;
    for seed in 0..SIMULATED_DAYS {
        let (mut route, mut spent) =
            (Route::new(1, 1, fastrand::Rng::with_seed(seed.into())), Duration::ZERO);
        while spent < Duration::from_secs(86_400) {
            spent += route.on_fault(&fault, None);
            tries += 1.0;
        }
    }
    tries / f64::from(SIMULATED_DAYS)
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
