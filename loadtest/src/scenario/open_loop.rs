//! Publishes on a schedule, however far the edges fall behind.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use anyhow::Result;

use crate::clock::{Moment, micros, millis};
use crate::deployment::Deployment;
use crate::deployment::local::{Servers, Tiers};
use crate::feed::Sent;
use crate::generator::orders::Arrival;
use crate::product::Product;
use crate::reference::{Kind, Listening};
use crate::report::times::Times;
use crate::report::{Bound, Report};
use crate::rounds::{Contender, Rounds};
use crate::run::Run;

/// The servers are sampled at the start, and at the end of each of this many slices of the duration.
const SLICES: usize = 30;
const FIRST_TENTH: Range<usize> = 0..SLICES / 10;
const LAST_TENTH: Range<usize> = SLICES - SLICES / 10..SLICES;
const FLOOR_ROUNDS: u32 = 5;

struct Sample {
    at: Moment,
    /// Zero for an existing deployment.
    cpu: Tiers<Duration>,
    resident_kib: Tiers<f64>,
    center_open_files: usize,
}

struct Flood {
    sent: Vec<Sent>,
    samples: Vec<Sample>,
    /// From the last publish until the center had counted every ack of it.
    last_ack: Duration,
    arrivals: Vec<Arrival>,
}

pub(super) async fn burst(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let mut floor = Rounds::default();
    if deployment.servers.is_some() {
        let mut reference = Listening::start(run, deployment, Kind::Floor).await?.connect(run).await?;
        run.progress.phase("measuring the floor");
        for _ in 0..FLOOR_ROUNDS.min(run.options.rounds) {
            floor.play(run, &mut reference).await?;
        }
    }
    let flood = Flood::play(run, deployment, report).await?;
    if deployment.servers.is_some() {
        let floor_ms = floor.last_ack.median_ms();
        report.add("floor_last_ack_ms.p50", "  the floor, for one publish", floor_ms, "ms");
        let ratio =
            report.add("last_ack_over_floor", "  ÷ the floor", millis(flood.last_ack) / floor_ms, "×");
        ratio.target(Bound::AtMost(3.0), "at 100,000 edges");
        flood.add_memory(report, "center", |kib| kib.center);
        flood.add_memory(report, "relay", |kib| kib.relays);
        let open_files: Vec<_> = flood.samples.iter().map(|sample| sample.center_open_files).collect();
        report.add_detail("center_open_files_series", open_files);
    }
    report.add_delivery("deltafan", flood.delivery(0..SLICES));
    Ok(())
}

pub(super) async fn messages(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let flood = Flood::play(run, deployment, report).await?;
    if deployment.servers.is_some() {
        let (first_us, last_us) =
            (flood.cpu_us_per_publish(FIRST_TENTH), flood.cpu_us_per_publish(LAST_TENTH));
        report.add(
            "first_cpu_us_per_message",
            "center and relay CPU per message, first tenth",
            first_us,
            "µs",
        );
        report.add("last_cpu_us_per_message", "  last tenth", last_us, "µs");
        report
            .add("cpu_last_over_first", "  last ÷ first", last_us / first_us, "×")
            .target(Bound::AtMost(2.0), "");
    }
    // Relays that never rest spend the same CPU throughout, and a rising cost shows as delay instead.
    let (first, last) = (flood.delivery(FIRST_TENTH), flood.delivery(LAST_TENTH));
    let ratio = last.median_ms() / first.median_ms();
    if !ratio.is_normal() {
        report.note("The first or the last tenth has no timed delivery, so they are not compared.");
        return Ok(());
    }
    report
        .add("delivery_last_over_first", "median delivery, last ÷ first tenth", ratio, "×")
        .target(Bound::AtMost(2.0), "");
    report.add_delivery("all", flood.delivery(0..SLICES));
    report.add_delivery("first_tenth", first);
    report.add_delivery("last_tenth", last);
    Ok(())
}

impl Flood {
    async fn play(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<Self> {
        let (rate, duration) = (run.options.rate(), run.options.duration());
        let mut product = Product::connect(run, deployment).await?;
        product.feed.open_connections().await?;
        run.progress
            .phase(format!("publishing {rate} a second for {}", humantime::format_duration(duration)));
        let (started_at, generators_before) = (Moment::now(), product.fleet.cpu()?);
        let sampling = sample(product.deployment.servers.as_mut(), duration);
        let publishing =
            async { Ok((product.feed.publish_at_rate(rate, duration).await?, started_at.elapsed())) };
        let ((sent, elapsed), samples) = tokio::try_join!(publishing, sampling)?;
        let generator_cores =
            (product.fleet.cpu()? - generators_before).div_duration_f64(started_at.elapsed());
        run.progress.phase("waiting for the last publish to arrive");
        let last_ack = product.round(run).await?;

        let achieved = sent.len() as f64 / elapsed.max(duration).as_secs_f64();
        report.add("publishes", "publishes", sent.len() as f64, "");
        // An open loop that the center slows down has not offered the load that it names.
        report
            .add("publishes_per_second", "  a second", achieved, "")
            .target(Bound::AtLeast(0.95 * f64::from(rate)), "");
        let answers: Times = sent.iter().map(|sent| sent.answered_at - sent.due_at).collect();
        report.add("publish_ms.p50", "  due → answered, median", answers.median_ms(), "ms");
        report.add("publish_ms.p99", "  due → answered, p99", answers.percentile_ms(99.0), "ms");
        let (first, last) = (&samples[0], &samples[SLICES]);
        if product.deployment.servers.is_some() {
            let cores = |cpu: Duration| cpu.div_duration_f64(last.at - first.at);
            report.add(
                "center_cores",
                "CPU of the center",
                cores(last.cpu.center - first.cpu.center),
                "cores",
            );
            report.add(
                "relay_cores",
                "CPU of the relays",
                cores(last.cpu.relays - first.cpu.relays),
                "cores",
            );
        }
        report.add("generator_cores", "CPU of the generators", generator_cores, "cores");
        report.add("last_ack_ms.p50", "last publish → last ack counted", millis(last_ack), "ms");
        Ok(Self { sent, samples, last_ack, arrivals: product.collect().await?.arrivals })
    }

    fn period(&self, slices: Range<usize>) -> Range<Moment> {
        self.samples[slices.start].at..self.samples[slices.end].at
    }

    /// An update may carry many versions; it is timed from the oldest, which has waited longest.
    fn delivery(&self, slices: Range<usize>) -> Times {
        let period = self.period(slices);
        let in_period = self.sent.iter().filter(|sent| period.contains(&sent.due_at));
        let due_after: HashMap<_, _> =
            in_period.map(|sent| ((sent.channel, sent.version.previous()), sent.due_at)).collect();
        let mut times = Times::default();
        for arrival in &self.arrivals {
            if let Some(due_at) = due_after.get(&(arrival.channel, arrival.from)) {
                times.record(arrival.at - *due_at, arrival.edges);
            }
        }
        times
    }

    fn cpu_us_per_publish(&self, slices: Range<usize>) -> f64 {
        let cpu = |slice: usize| self.samples[slice].cpu.center + self.samples[slice].cpu.relays;
        let (spent, period) = (cpu(slices.end) - cpu(slices.start), self.period(slices));
        micros(spent)
            / self.sent.iter().filter(|sent| period.contains(&sent.answered_at)).count().max(1) as f64
    }

    /// Memory is flat if its peak in the last third is within a tenth of that in the first.
    fn add_memory(&self, report: &mut Report, tier: &str, pick: fn(Tiers<f64>) -> f64) {
        let peak_mib = |samples: &[Sample]| {
            samples.iter().map(|sample| pick(sample.resident_kib)).fold(0.0, f64::max) / 1024.0
        };
        let (first, last) =
            (peak_mib(&self.samples[..=SLICES / 3]), peak_mib(&self.samples[2 * SLICES / 3..]));
        report.add(
            &format!("{tier}_peak_mib"),
            &format!("{tier} memory, peak of the last third"),
            last,
            "MiB",
        );
        let growth =
            report.add(&format!("{tier}_memory_growth"), "  ÷ that of the first third", last / first, "×");
        growth.target(Bound::AtMost(1.1), "");
        let middle = peak_mib(&self.samples[SLICES / 3..=2 * SLICES / 3]);
        report.add(&format!("{tier}_memory_late_growth"), "  ÷ that of the middle third", last / middle, "×");
        let series: Vec<_> = self.samples.iter().map(|sample| pick(sample.resident_kib) as u64).collect();
        report.add_detail(&format!("{tier}_kib_series"), series);
    }
}

async fn sample(mut servers: Option<&mut Servers>, duration: Duration) -> Result<Vec<Sample>> {
    let mut ticks = tokio::time::interval(duration / SLICES as u32);
    let mut samples = Vec::new();
    for _ in 0..=SLICES {
        ticks.tick().await;
        let (cpu, resident_kib, center_open_files) = match &mut servers {
            Some(servers) => (servers.cpu()?, servers.resident_kib()?, servers.center.usage.open_files()?),
            None => Default::default(),
        };
        samples.push(Sample { at: Moment::now(), cpu, resident_kib, center_open_files });
    }
    Ok(samples)
}
