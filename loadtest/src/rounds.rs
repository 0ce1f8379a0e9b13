//! One publish at a time, measured the same way whatever serves it.

use std::time::Duration;

use anyhow::Result;

use crate::clock::Moment;
use crate::generator::orders::Observations;
use crate::report::times::Times;
use crate::run::Run;

/// Work that a server puts off until after the last ack, such as writing its cache, belongs to the round.
const AFTERMATH: Duration = Duration::from_millis(100);

/// CPU time so far.
pub(crate) struct RoundCpu {
    /// Of those that hold the edges' connections.
    pub(crate) servers: Duration,
    pub(crate) generators: Duration,
}

/// Servers with a fleet attached.
pub(crate) trait Contender {
    /// Publishes once, and gives the time from the request until the last ack was counted.
    async fn round(&mut self, run: &Run) -> Result<Duration>;

    /// What the edges saw, having checked that all hold the last thing published.
    async fn collect(&mut self) -> Result<Observations>;

    fn cpu(&mut self) -> Result<RoundCpu>;
}

#[derive(Default)]
pub(crate) struct Rounds {
    pub(crate) last_ack: Times,
    pub(crate) delivery: Times,
    pub(crate) server_cpu: Times,
    pub(crate) generator_cpu: Times,
    pub(crate) total_server_cpu: Duration,
}

impl Rounds {
    /// As many rounds as the run asks for, back to back.
    pub(crate) async fn of(run: &Run, contender: &mut impl Contender, name: &str) -> Result<Self> {
        let mut rounds = Self::default();
        for round in 1..=run.options.rounds {
            run.progress.phase(format!("{name}: round {round} of {}", run.options.rounds));
            rounds.play(run, contender).await?;
        }
        Ok(rounds)
    }

    pub(crate) async fn play(&mut self, run: &Run, contender: &mut impl Contender) -> Result<()> {
        let before = contender.cpu()?;
        let started_at = Moment::now();
        self.last_ack.record(contender.round(run).await?, 1);
        tokio::time::sleep(AFTERMATH).await;
        let after = contender.cpu()?;
        self.total_server_cpu += after.servers - before.servers;
        self.server_cpu.record(after.servers - before.servers, 1);
        self.generator_cpu.record(after.generators - before.generators, 1);
        for arrival in contender.collect().await?.arrivals {
            self.delivery.record(arrival.at - started_at, arrival.edges);
        }
        Ok(())
    }
}

/// The median round's CPU time for each edge, in microseconds.
pub(crate) fn us_per_edge(cpu: &Times, edges: u32) -> f64 {
    cpu.median_ms() * 1e3 / f64::from(edges)
}
