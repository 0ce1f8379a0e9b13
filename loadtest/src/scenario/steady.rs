//! One publish at a time: beside the floor and the peers, and at two sizes of fleet.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::try_join_all;

use super::footprint;
use crate::clock::millis;
use crate::deployment::Deployment;
use crate::deployment::local::Tiers;
use crate::generator::orders::Names;
use crate::product::Product;
use crate::reference::{Kind, Listening, Reference};
use crate::report::{Bound, Report};
use crate::rounds::{Rounds, us_per_edge};
use crate::run::Run;

/// Long enough for the center to have written its ledger behind.
pub(super) const LEDGER_SETTLE: Duration = Duration::from_secs(3);
pub(super) const AT_FULL_SIZE: &str = "at 100,000 edges";

/// What the servers have spent so far.
struct Spent {
    cpu: Tiers<Duration>,
    link_received_bytes: u64,
}

pub(super) async fn steady(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let Some(servers) = &deployment.servers else {
        let rounds = Rounds::of(run, &mut Product::connect(run, deployment).await?, "deltafan").await?;
        add_last_ack(report, &rounds);
        add_generator_cpu(run, report, &rounds);
        report.add_delivery("deltafan", rounds.delivery);
        return Ok(());
    };
    let empty_kib = servers.resident_kib()?.relays;
    let (mut product, mut references) = if run.options.floor_after {
        (Product::connect(run, deployment).await?, Vec::new())
    } else {
        connect_with_references(run, deployment, report).await?
    };
    let mut rounds = Rounds::default();

    let before = spent_once_settled(product.deployment).await?;
    for round in 1..=run.options.rounds {
        run.progress.phase(format!("round {round} of {}", run.options.rounds));
        rounds.play(run, &mut product).await?;
        for (reference, rounds) in &mut references {
            rounds.play(run, reference).await?;
        }
    }
    let after = spent_once_settled(product.deployment).await?;
    let growth_kib = product.deployment.own_servers()?.resident_kib()?.relays - empty_kib;
    add_last_ack(report, &rounds);
    if run.options.floor_after {
        run.progress.phase("disconnecting deltafan's edges");
        drop(product);
        let servers = deployment.own_servers()?;
        servers.ensure_running()?;
        servers.relays.clear();
        servers.regions.clear();
        references = connect_references(run, start_references(run, deployment, report).await?).await?;
        for (reference, rounds) in &mut references {
            let name = reference.kind.name();
            *rounds = Rounds::of(run, reference, name).await?;
        }
        report.note("The floor was measured after deltafan, and not in alternate rounds.");
    }

    let [(_, floor), peers @ ..] = &references[..] else { unreachable!("the floor is always measured") };
    let (ours_ms, floor_ms) = (rounds.last_ack.median_ms(), floor.last_ack.median_ms());
    report.add("floor_last_ack_ms.p50", "  the floor", floor_ms, "ms");
    report
        .add("last_ack_over_floor", "  ÷ the floor", ours_ms / floor_ms, "×")
        .target(Bound::AtMost(if run.options.regions() > 0 { 1.2 } else { 1.1 }), AT_FULL_SIZE);
    for (peer, rounds) in peers {
        let name = peer.kind.name();
        report.add(
            &format!("peers.{name}.last_ack_ms.p50"),
            &format!("  {name}"),
            rounds.last_ack.median_ms(),
            "ms",
        );
    }
    add_relay_cpu(run, report, &rounds, floor, peers);
    // Whatever the relays do between their rounds takes cores from the floor's.
    let idle_cpu = (after.cpu.relays - before.cpu.relays).saturating_sub(rounds.total_server_cpu);
    let idle_percent = 100.0 * idle_cpu.div_duration_f64(rounds.total_server_cpu);
    report.add("relay_cpu_percent_between_rounds", "  spent on top, between rounds", idle_percent, "%");
    add_generator_cpu(run, report, &rounds);
    report.add(
        "floor_generator_cpu_us_per_update",
        "  on the floor",
        us_per_edge(&floor.generator_cpu, run.options.edges),
        "µs",
    );
    add_center_cost(run, report, &rounds, &before, &after);
    footprint::add_kib_per_edge(run, report, "relay_kib_per_edge", "relay memory per idle edge", growth_kib);
    for (peer, _) in peers {
        let name = peer.kind.name();
        report.add(&format!("peers.{name}.kib_per_edge"), &format!("  {name}"), peer.kib_per_edge, "KiB");
    }

    report.add_delivery("deltafan", rounds.delivery);
    for (reference, rounds) in references {
        report.add_delivery(reference.kind.name(), rounds.delivery);
    }
    Ok(())
}

pub(super) async fn scale(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let names = Names { run: format!("{}-tenth", deployment.names.run), channels: 1 };
    let mut product = Product::connect_as(run, deployment, names, run.options.edges / 10).await?;
    let tenth = Rounds::of(run, &mut product, "a tenth of the edges").await?;
    drop(product);
    let all = Rounds::of(run, &mut Product::connect(run, deployment).await?, "all the edges").await?;

    add_last_ack(report, &all);
    let (all_ms, tenth_ms) = (all.last_ack.median_ms(), tenth.last_ack.median_ms());
    report.add("tenth_last_ack_ms.p50", "  with a tenth of the edges", tenth_ms, "ms");
    report
        .add("last_ack_over_tenth", "  ten times the edges take", all_ms / tenth_ms, "×")
        .target(Bound::AtMost(12.0), "");
    report.add_delivery("all", all.delivery);
    report.add_delivery("tenth", tenth.delivery);
    Ok(())
}

/// The fleets connect together, so that [none is favoured](crate::fleet::Fleet::connect).
pub(super) async fn connect_with_references<'a>(
    run: &Run,
    deployment: &'a mut Deployment,
    report: &mut Report,
) -> Result<(Product<'a>, Vec<(Reference, Rounds)>)> {
    let listening = start_references(run, deployment, report).await?;
    tokio::try_join!(Product::connect(run, deployment), connect_references(run, listening))
}

/// The floor first, then each peer that was asked for and is installed.
async fn start_references(run: &Run, deployment: &Deployment, report: &mut Report) -> Result<Vec<Listening>> {
    let mut listening = vec![Listening::start(run, deployment, Kind::Floor).await?];
    for peer in Kind::PEERS.into_iter().filter(|_| run.options.peers) {
        match peer.installed_version() {
            Ok(version) => {
                report.note(format!("Peer {}: {version}", peer.name()));
                listening.push(Listening::start(run, deployment, peer).await?);
            }
            Err(cause) => report.note(format!("Peer {} was not measured: {cause}", peer.name())),
        }
    }
    Ok(listening)
}

async fn connect_references(run: &Run, listening: Vec<Listening>) -> Result<Vec<(Reference, Rounds)>> {
    let connect = async |servers: Listening| Ok((servers.connect(run).await?, Rounds::default()));
    try_join_all(listening.into_iter().map(connect)).await
}

async fn spent_once_settled(deployment: &mut Deployment) -> Result<Spent> {
    tokio::time::sleep(LEDGER_SETTLE).await;
    let fleet: deltafan_api::Fleet = deployment.center.get("fleet").await?;
    let cpu = deployment.own_servers()?.cpu()?;
    Ok(Spent { cpu, link_received_bytes: fleet.center.link_received_bytes })
}

pub(super) fn add_last_ack(report: &mut Report, rounds: &Rounds) {
    report.add(
        "last_ack_ms.max",
        "publish → last ack counted, worst round",
        rounds.last_ack.percentile_ms(100.0),
        "ms",
    );
    report.add("last_ack_ms.p50", "publish → last ack counted, median", rounds.last_ack.median_ms(), "ms");
}

fn add_generator_cpu(run: &Run, report: &mut Report, rounds: &Rounds) {
    let cpu_us = us_per_edge(&rounds.generator_cpu, run.options.edges);
    report.add("generator_cpu_us_per_update", "generator CPU per update", cpu_us, "µs");
}

fn add_relay_cpu(
    run: &Run,
    report: &mut Report,
    ours: &Rounds,
    floor: &Rounds,
    peers: &[(Reference, Rounds)],
) {
    let cpu_us = |rounds: &Rounds| us_per_edge(&rounds.server_cpu, run.options.edges);
    report.add("relay_cpu_us_per_update", "relay CPU per delivered and acked update", cpu_us(ours), "µs");
    report.add("floor_cpu_us_per_update", "  the floor", cpu_us(floor), "µs");
    let ratio = report.add("relay_cpu_over_floor", "  ÷ the floor", cpu_us(ours) / cpu_us(floor), "×");
    if run.options.one_core() {
        ratio.target(Bound::AtMost(1.15), "at 15,000 edges");
    }
    for (peer, rounds) in peers {
        let name = peer.kind.name();
        report.add(&format!("peers.{name}.cpu_us_per_update"), &format!("  {name}"), cpu_us(rounds), "µs");
    }
    if let Some(best_us) = peers.iter().map(|(_, rounds)| cpu_us(rounds)).reduce(f64::min) {
        report
            .add("relay_cpu_over_best_peer", "  ÷ the best peer", cpu_us(ours) / best_us, "×")
            .target(Bound::Below(1.0), "");
    }
}

/// The center is charged for the whole series, pauses included; the relays only for the rounds.
fn add_center_cost(run: &Run, report: &mut Report, rounds: &Rounds, before: &Spent, after: &Spent) {
    let (versions, cpu) = (f64::from(run.options.rounds), after.cpu.center - before.cpu.center);
    report.add("center_cpu_ms_per_version", "center CPU per version", millis(cpu) / versions, "ms");
    let percent = 100.0 * cpu.div_duration_f64(rounds.total_server_cpu);
    report
        .add("center_cpu_percent_of_relays", "  of the relays'", percent, "%")
        .target(Bound::AtMost(5.0), AT_FULL_SIZE);
    let bytes = (after.link_received_bytes - before.link_received_bytes) as f64
        / versions
        / f64::from(run.options.edges);
    report
        .add("upstream_bytes_per_edge", "relays → center, per edge and version", bytes, "B")
        .target(Bound::AtMost(1.0), "");
}
