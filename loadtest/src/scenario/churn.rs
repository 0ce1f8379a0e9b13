//! Ephemeral edges come and go all the time. Good versions must pass, and bad ones stop in their first wave.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use deltafan_api::{Fleet, Plan, Rollout, RolloutState, Status, Wave};
use deltafan_core::Change;

use crate::clock::{Moment, millis};
use crate::deployment::Deployment;
use crate::feed::{KEY, random_value};
use crate::fleet::Misdelivery;
use crate::generator::orders::{Churn, Departures, OnPoison, Order, POISON_KEY};
use crate::product::Product;
use crate::report::times::Times;
use crate::report::{Bound, Report};
use crate::run::Run;

/// With this, 5 % of the edges are replaced each second.
const MEAN_LIFE: Duration = Duration::from_secs(20);
const WAVES: &str = "1%,10%,100%";
const WAVE_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_GOOD_ROLLOUTS: u32 = 5;
const FAULTS: [(OnPoison, &str, &str); 3] = [
    (OnPoison::Reject, "reject", "that edges reject"),
    (OnPoison::Crash, "crash", "that kills its edges"),
    (OnPoison::LateCrash, "late_crash", "that kills them in the bake"),
];
const POLL_PAUSE: Duration = Duration::from_millis(50);

struct Churning<'a> {
    run: &'a Run,
    product: Product<'a>,
}

pub(super) async fn churn(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let mut fleet = Churning { run, product: Product::connect(run, deployment).await? };
    let (options, started_at) = (&run.options, Moment::now());

    fleet.start_churn(0).await?;
    let times = fleet.time_waits(100, options.rounds).await?;
    report.add("wait_100_ms", "publish → a wait for 100 %, while all say goodbye", times.median_ms(), "ms");
    report.add("slowest_wait_100_ms", "  the slowest", times.percentile_ms(100.0), "ms");

    fleet.start_churn(options.vanish).await?;
    let times = fleet.time_waits(99, options.rounds).await?;
    report.add("wait_99_ms", "publish → a wait for 99 %, while some vanish", times.median_ms(), "ms");
    let (rollouts, mut times) = (options.rounds.min(MOST_GOOD_ROLLOUTS), Times::default());
    for number in 1..=rollouts {
        run.progress.phase(format!("good rollout {number} of {rollouts}"));
        times.record(fleet.pass_good_rollout().await?, 1);
    }
    report.add("good_rollouts", "good rollouts, all passed", rollouts.into(), "");
    report.add("good_rollout_ms", "  publish → done, with three bakes", times.median_ms(), "ms");
    for (fault, key, label) in FAULTS {
        run.progress.phase(format!("a rollout {label}"));
        let (exposed, time) = fleet.stop_bad_rollout(fault).await?;
        report.add(
            &format!("{key}.exposed_edges"),
            &format!("a rollout {label}: exposed"),
            exposed as f64,
            "",
        );
        report.add(&format!("{key}.rolled_back_ms"), "  publish → rolled back", millis(time), "ms");
    }

    let departures = fleet.product.fleet.order(Order::SetChurn(None)).await?.departures;
    let percent = 100.0 * departures.total() as f64 / f64::from(options.edges);
    report
        .add(
            "replaced_percent",
            "edges replaced each second",
            percent / started_at.elapsed().as_secs_f64(),
            "%",
        )
        .target(Bound::AtLeast(4.9), "");
    report.add("goodbyes", "  left with a goodbye", departures.goodbyes as f64, "");
    report.add("vanished", "  vanished without one", departures.vanished as f64, "");
    fleet.await_exact_counts(departures).await
}

impl Churning<'_> {
    async fn start_churn(&mut self, vanish_percent: u8) -> Result<()> {
        let churn = Churn { mean_life: MEAN_LIFE, vanish_percent, fleet_edges: self.run.options.edges };
        self.product.fleet.order(Order::SetChurn(Some(churn))).await.map(drop)
    }

    async fn time_waits(&mut self, percent: u8, rounds: u32) -> Result<Times> {
        self.run.progress.phase(format!("publishing, with waits for {percent} %"));
        let mut times = Times::default();
        for _ in 0..rounds {
            let started_at = Moment::now();
            self.product.feed.publish().await?;
            times.record(self.wait(percent).await? - started_at, 1);
        }
        Ok(times)
    }

    /// When a wait for the newest version was reached. The edges themselves must bear it out.
    async fn wait(&mut self, percent: u8) -> Result<Moment> {
        let Product { deployment, feed, fleet } = &mut self.product;
        let (options, version) = (&self.run.options, feed.version);
        let Status { reached, counts, .. } =
            deployment.center.wait(&fleet.names.channel(0), version, percent, options.timeout).await?;
        let reached_at = Moment::now();
        ensure!(reached == Some(true), "a wait for {percent} % of version {version} ended with {counts:?}");

        // An edge that has only just come holds nothing yet, and came after the wait was reached.
        let positions = fleet.order(Order::Collect).await?.observations.positions;
        let others = positions.iter().filter(|(held, _)| *held != feed.position() && !held.version.is_zero());
        let behind: u64 = others.map(|(_, edges)| edges).sum();
        if behind * 100 > u64::from(options.edges) * u64::from(100 - percent) {
            let cause = format!("a wait for {percent} % was reached while edges lacked version {version}");
            bail!(Misdelivery::wrong(behind, cause));
        }
        Ok(reached_at)
    }

    async fn pass_good_rollout(&mut self) -> Result<Duration> {
        let value = random_value(self.run.options.payload_bytes());
        self.product.feed.prepare(value.clone().into())?;
        let (Rollout { state, reason, .. }, time) = self.roll_out(KEY, value).await?;
        ensure!(state == RolloutState::Done, "a good rollout is {state}: {}", reason.unwrap_or_default());
        self.wait(99).await?;
        Ok(time)
    }

    /// Gives the edges that saw the bad value, and the time until it was taken back.
    async fn stop_bad_rollout(&mut self, fault: OnPoison) -> Result<(u64, Duration)> {
        let before = self.product.fleet.order(Order::SetFault(fault)).await?.departures;
        let (Rollout { state, wave, .. }, time) = self.roll_out(POISON_KEY, "bad".into()).await?;
        ensure!(
            (state, wave) == (RolloutState::RolledBack, 0),
            "a bad rollout should be rolled back in its first wave, and is {state} in wave {}",
            wave + 1
        );
        // The bad version and the one that takes it back leave the content as it was.
        self.product.feed.advance(2)?;
        let newcomers = self.product.fleet.order(Order::Revive).await?.departures.total() - before.total();
        self.wait(99).await?;

        let exposed = self.product.fleet.order(Order::Collect).await?.observations.exposed;
        // The wave also admits about one newcomer in a hundred, by chance. The next would add nine.
        let most = u64::from(self.run.options.edges.div_ceil(100)) + 3 * newcomers / 100 + 10;
        if exposed > most {
            bail!(Misdelivery::wrong(exposed - most, "edges beyond the first wave saw the bad value".into()));
        }
        ensure!(exposed > 0, "the rollout was rolled back before any edge had seen it");
        Ok((exposed, time))
    }

    /// Good and bad values go out under the same plan.
    async fn roll_out(&self, key: &str, value: String) -> Result<(Rollout, Duration)> {
        let options = &self.run.options;
        let plan = Plan {
            gate: options.gate.into(),
            bake: options.bake,
            timeout: WAVE_TIMEOUT,
            ..Plan::new(Wave::parse_list(WAVES)?)
        };
        let (channel, started_at) = (self.product.fleet.names.channel(0), Moment::now());
        let change = Change::put(key.parse()?, value);
        let rollout =
            self.product.deployment.center.roll_out(&channel, change, plan, options.timeout).await?;
        Ok((rollout, started_at.elapsed()))
    }

    /// Once the churn has stopped, a new version lists just the edges that are there, and the center has dropped
    /// those that said goodbye.
    async fn await_exact_counts(&mut self, departures: Departures) -> Result<()> {
        self.run.progress.phase("counting the edges that are left");
        let Product { deployment, feed, fleet } = &mut self.product;
        let (edges, started_at) = (u64::from(fleet.edges), Moment::now());
        let patience = self.run.options.timeout;
        // The last edges to vanish would be on the list of a version that came before the center had heard of that.
        while deployment.center.get::<Fleet>("fleet").await?.edges_online != edges {
            ensure!(
                started_at.elapsed() < patience,
                "the center never had just the {edges} edges that are left"
            );
            tokio::time::sleep(POLL_PAUSE).await;
        }
        feed.publish().await?;
        fleet.reach(self.run, feed.version).await?;
        fleet.collect(feed.position()).await?;
        let path = format!("channels/{}/status", fleet.names.channel(0));
        loop {
            let Status { counts, .. } = deployment.center.get(&path).await?;
            if counts.acked == edges
                && counts.expected == edges
                && counts.total <= edges + departures.vanished
            {
                return Ok(());
            }
            ensure!(
                started_at.elapsed() < patience,
                "{edges} edges are left and {} vanished, and the center counts {counts:?}",
                departures.vanished
            );
            tokio::time::sleep(POLL_PAUSE).await;
        }
    }
}
