//! The center's ledger at a size for which one machine has no sockets: the relays are scripted.

use std::time::Duration;

use anyhow::Result;
use deltafan_api::{Counts, Status};
use deltafan_core::{ChannelName, Version};

use crate::clock::{Moment, micros, millis};
use crate::deployment::Deployment;
use crate::deployment::center::Center;
use crate::feed::{KEY, random_value};
use crate::generator::orders::POISON_KEY;
use crate::report::times::Times;
use crate::report::{Bound, Report};
use crate::run::Run;
use crate::scripted::{Cast, Reaction, ScriptedRelays};

const AT_FULL_SIZE: &str = "at 10,000,000 edges";
const SMALL_EDGES: u32 = 1000;
const RESTART_PATIENCE_PER_EDGE: Duration = Duration::from_micros(20);
const STATUS_CALLS: u32 = 100;
/// How much slower a status may be, and still count as no slower.
const STATUS_TOLERANCE: f64 = 1.2;

/// A channel that the first `edges` of the scripted edges follow.
struct Counted {
    channel: ChannelName,
    edges: u32,
    /// What the edges' reactions to a poisoned version add up to.
    poisoned: Counts,
}

pub(super) async fn ledger(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    report.note("The relays are scripted: the center and its links are real, but no edge has a socket.");
    let (options, names, center) = (&run.options, deployment.names.clone(), deployment.center.clone());
    let large = Counted::new(names.channel(0), options.edges);
    let small = Counted::new(names.channel(1), SMALL_EDGES.min(options.edges));
    let mut version = large.put(run, &center, KEY).await?;
    small.put(run, &center, KEY).await?;
    let empty_kib = deployment.own_servers()?.center.usage.resident_kib()?;

    run.progress.phase(format!("announcing {} edges", options.edges));
    let channels = [&small, &large].map(|counted| (counted.channel.clone(), counted.edges)).into();
    let started_at = Moment::now();
    let mut relays =
        ScriptedRelays::start(run, deployment, Cast { names, relays: options.relays(), channels }).await?;
    large.await_acks(run, &center, version).await?;
    relays.await_settled(run).await?;
    report.add("arrival_ms", "every edge announced, counted and stored", millis(started_at.elapsed()), "ms");

    let usage = &mut deployment.own_servers()?.center.usage;
    let (cpu_before, mut last_ack) = (usage.cpu()?, Times::default());
    for round in 1..=options.rounds {
        run.progress.phase(format!("round {round} of {}", options.rounds));
        let started_at = Moment::now();
        version = large.put(run, &center, KEY).await?;
        last_ack.record(large.await_acks(run, &center, version).await? - started_at, 1);
        // Otherwise one write of the ledger would serve several versions.
        relays.await_settled(run).await?;
        // A thread's CPU time can be read only while the thread lives.
        usage.cpu()?;
    }
    let (cpu, edges) = ((usage.cpu()? - cpu_before) / options.rounds, f64::from(options.edges));
    report.add("last_ack_ms.p50", "publish → last ack counted, median", last_ack.median_ms(), "ms");
    report.add("center_cpu_ms_per_version", "center CPU per version, with ledger writes", millis(cpu), "ms");
    report
        .add("center_cpu_us_per_edge", "  per edge", micros(cpu) / edges, "µs")
        .target(Bound::AtMost(0.05), AT_FULL_SIZE);
    let bytes_per_edge = |resident_kib: f64| (resident_kib - empty_kib) * 1024.0 / edges;
    report
        .add("center_bytes_per_edge", "center memory per edge", bytes_per_edge(usage.resident_kib()?), "B")
        .target(Bound::AtMost(300.0), AT_FULL_SIZE);
    compare_status(&center, [&large, &small], report, "status", "status").await?;

    run.progress.phase("publishing a version that some edges reject or ignore");
    for counted in [&small, &large] {
        let version = counted.put(run, &center, POISON_KEY).await?;
        center.await_counts(&counted.channel, version, counted.poisoned, options.timeout).await?;
    }
    let links = relays.await_settled(run).await?.links;
    compare_status(&center, [&large, &small], report, "failing_status", "status with failed edges").await?;
    report.add("broken_links", "links that broke before the kill", f64::from(links - options.relays()), "");

    crash(run, deployment, &mut relays, &large, version, report).await?;
    let resident_kib = deployment.own_servers()?.center.usage.resident_kib()?;
    report
        .add("restart_bytes_per_edge", "  center memory per edge", bytes_per_edge(resident_kib), "B")
        .target(Bound::AtMost(300.0), AT_FULL_SIZE);
    Ok(())
}

/// Kills the center and publishes through its successor. Every edge has acked `acked_by_all`.
async fn crash(
    run: &Run,
    deployment: &mut Deployment,
    relays: &mut ScriptedRelays,
    large: &Counted,
    acked_by_all: Version,
    report: &mut Report,
) -> Result<()> {
    run.progress.phase("killing and restarting the center");
    let killed_at = deployment.crash_center(run).await?;
    relays.use_center(deployment.own_servers()?.link_address).await?;
    let center = &deployment.center;
    let version = large.put(run, center, KEY).await?;
    report
        .add("restart_publish_ms", "kill -9 → a publish is answered", millis(killed_at.elapsed()), "ms")
        .target(Bound::AtMost(5000.0), AT_FULL_SIZE);
    // No answer comes until the ledger is read and a relay has announced all its edges again.
    let patience = run.options.timeout + RESTART_PATIENCE_PER_EDGE * large.edges;
    let exact_at = center.await_counts(&large.channel, version, large.poisoned, patience).await?;
    report.add("restart_exact_ms", "  → its counts are exact", millis(exact_at - killed_at), "ms");
    // No relay repeats a settled ack, so only the stored ledger has those of the edges that now fail.
    large.await_acks(run, center, acked_by_all).await?;
    let Counts { acked, failed, pending, .. } = large.status(center).await?.counts;
    for (state, edges) in [("acked", acked), ("failed", failed), ("pending", pending)] {
        report.add(&format!("counted.{state}"), &format!("  {state}, as scripted"), edges as f64, "");
    }
    Ok(())
}

async fn compare_status(
    center: &Center,
    channels: [&Counted; 2],
    report: &mut Report,
    key: &str,
    label: &str,
) -> Result<()> {
    let mut times = [Times::default(), Times::default()];
    for _ in 0..STATUS_CALLS {
        for (counted, times) in channels.iter().zip(&mut times) {
            let started_at = Moment::now();
            counted.status(center).await?;
            times.record(started_at.elapsed(), 1);
        }
    }
    let [large_ms, small_ms] = times.map(|times| times.median_ms());
    report.add(&format!("{key}_ms.p50"), &format!("{label}, median"), large_ms, "ms");
    let small_label = format!("  of {} edges behind the same relays", channels[1].edges);
    report.add(&format!("small_{key}_ms.p50"), &small_label, small_ms, "ms");
    report
        .add(&format!("{key}_over_small"), "  large ÷ small", large_ms / small_ms, "×")
        .target(Bound::AtMost(STATUS_TOLERANCE), AT_FULL_SIZE);
    Ok(())
}

impl Counted {
    fn new(channel: ChannelName, edges: u32) -> Self {
        let mut poisoned = Counts::default();
        for edge in 0..edges {
            match Reaction::to_poison(edge) {
                Reaction::Ack => poisoned.acked += 1,
                Reaction::Nack => poisoned.failed += 1,
                Reaction::Silence => poisoned.pending += 1,
            }
        }
        Self { channel, edges, poisoned }
    }

    async fn put(&self, run: &Run, center: &Center, key: &str) -> Result<Version> {
        Ok(center.put(&self.channel, key, random_value(run.options.payload_bytes())).await?.version)
    }

    async fn status(&self, center: &Center) -> Result<Status> {
        center.get(&format!("channels/{}/status", self.channel)).await
    }

    async fn await_acks(&self, run: &Run, center: &Center, version: Version) -> Result<Moment> {
        let all = Counts { acked: self.edges.into(), ..Counts::default() };
        center.await_counts(&self.channel, version, all, run.options.timeout).await
    }
}
