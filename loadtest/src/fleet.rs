//! The conductor's handle on a set of generators, whose edges follow the same servers.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use deltafan_core::{Position, Version};
use tokio::sync::Mutex;

use crate::clock::Moment;
use crate::generator;
use crate::generator::orders::{Assignment, Faults, Names, Observations, Order, Progress};
use crate::process::usage::total_cpu;
use crate::process::{Process, Program};
use crate::run::Run;

/// How often the generators report while their edges are still behind.
const REPORT_PERIOD: Duration = Duration::from_millis(500);

/// An update was lost, repeated or wrong.
#[derive(Debug)]
pub(crate) struct Misdelivery {
    pub(crate) faults: Faults,
    pub(crate) cause: String,
}

impl Misdelivery {
    pub(crate) fn wrong(edges: u64, cause: String) -> Self {
        Self { faults: Faults { wrong: edges, ..Faults::default() }, cause }
    }
}

impl fmt::Display for Misdelivery {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Faults { lost, repeated, wrong } = self.faults;
        write!(formatter, "{lost} lost, {repeated} repeated, {wrong} wrong: {}", self.cause)
    }
}

impl std::error::Error for Misdelivery {}

pub(crate) struct Fleet {
    generators: Vec<Process>,
    pub(crate) names: Names,
    pub(crate) edges: u32,
}

impl Fleet {
    /// Starts generators that share the edges of `whole` between them, and returns when all are connected.
    ///
    /// The kernel finds a newer socket sooner than an older one in the same chain of its table, which is
    /// overfull at these sizes. So fleets that connect together take turns, a generator at a time.
    pub(crate) async fn connect(run: &Run, name: &str, whole: Assignment) -> Result<Self> {
        static TURN: Mutex<()> = Mutex::const_new(());
        let edges = whole.edges.end;
        run.progress.phase(format!("connecting {edges} edges to {name}"));
        let boundary =
            |number: u32| (u64::from(edges) * u64::from(number) / u64::from(run.generators)) as u32;
        let mut fleet = Self { generators: Vec::new(), names: whole.names.clone(), edges };
        for number in 0..run.generators {
            let _turn = TURN.lock().await;
            let (name, program) = (format!("generator {number} for {name}"), Program::Role(generator::ROLE));
            let mut generator =
                Process::spawn(name, program, &[], &run.placement.others, run.directory.path())?;
            let share = Assignment { edges: boundary(number)..boundary(number + 1), ..whole.clone() };
            generator.write_line(&serde_json::to_vec(&share)?).await?;
            fleet.generators.push(generator);
            fleet.reach(run, Version::ZERO).await?;
        }
        Ok(fleet)
    }

    /// Gives every generator the order, and fails if any has seen a fault.
    pub(crate) async fn order(&mut self, order: Order) -> Result<Progress> {
        let line = serde_json::to_vec(&order)?;
        for generator in &mut self.generators {
            generator.write_line(&line).await?;
        }
        let mut progress = Progress::default();
        for generator in &mut self.generators {
            let answer: Progress = serde_json::from_str(&generator.read_line().await?)?;
            if answer.faults != Faults::default() && progress.faults == Faults::default() {
                progress.last_error = None;
            }
            progress.merge(answer);
        }
        if progress.faults != Faults::default() {
            return Err(Misdelivery {
                faults: progress.faults,
                cause: progress.last_error.unwrap_or_default(),
            }
            .into());
        }
        Ok(progress)
    }

    /// Returns when every active edge has answered `version`. Those that stop short of it are lost.
    pub(crate) async fn reach(&mut self, run: &Run, version: Version) -> Result<Progress> {
        let (mut fewest_behind, mut advanced_at) = (u64::MAX, Moment::now());
        loop {
            let progress = self.order(Order::Reach { version, patience: REPORT_PERIOD }).await?;
            let Progress { behind, last_error, .. } = &progress;
            if *behind == 0 {
                return Ok(progress);
            }
            let last_error =
                last_error.as_ref().map(|error| format!(" (last error: {error})")).unwrap_or_default();
            run.progress.detail(format!("{behind} edges to go{last_error}"));
            if *behind < fewest_behind {
                (fewest_behind, advanced_at) = (*behind, Moment::now());
            } else if advanced_at.elapsed() > run.options.timeout {
                let cause = format!("{behind} edges did not reach version {version}{last_error}");
                return Err(
                    Misdelivery { faults: Faults { lost: *behind, ..Faults::default() }, cause }.into()
                );
            }
        }
    }

    /// What the edges saw since the last call. Every one of them must hold exactly `expected`.
    pub(crate) async fn collect(&mut self, expected: Position) -> Result<Observations> {
        let observations = self.order(Order::Collect).await?.observations;
        let others = observations.positions.iter().filter(|(position, _)| *position != expected);
        match others.map(|(_, edges)| edges).sum() {
            0 => Ok(observations),
            edges => {
                let cause = format!("edges do not hold what was published as version {}", expected.version);
                Err(Misdelivery::wrong(edges, cause).into())
            }
        }
    }

    pub(crate) fn cpu(&mut self) -> Result<Duration> {
        total_cpu(&mut self.generators)
    }
}
