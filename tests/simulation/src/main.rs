//! A seeded simulation of a whole fleet.
//!
//! [`world`] runs the product's own state machines in virtual time, and writes down [`facts`].
//! [`checks`] judges those facts, and uses none of the product's code. A seed decides everything,
//! so a failure replays from it.
//!
//! [`client`] and [`agent`] are smaller worlds of the same shape, which run under every seed too.

mod agent;
mod checks;
mod client;
mod facts;
#[cfg(test)]
mod tests;
mod world;

use std::{
    cell::Cell,
    collections::BTreeMap,
    fmt::Debug,
    ops::Range,
    process::ExitCode,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use clap::{Parser, ValueEnum};

const SEEDS_SHOWN: usize = 10;

/// Runs deltafan's center, relay and edge logic through faults, and checks its invariants
#[derive(Parser)]
struct Args {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many seeds to run
    #[arg(long, default_value_t = 1)]
    count: u64,
    /// Print everything that happens under the first seed
    #[arg(long)]
    trace: bool,
    /// Run this world alone [default: all of them]
    #[arg(long, value_enum)]
    world: Option<World>,
}

/// The worlds share nothing but the seed.
#[derive(Clone, Copy, ValueEnum)]
enum World {
    /// A center, its relays and their edges
    Fleet,
    /// One client, among relays that fail
    Client,
    /// One agent, with its directory and its service
    Agent,
}

impl World {
    /// Runs `seed`, and adds what came of it to `findings`.
    fn judge(self, seed: u64, findings: &mut Findings) {
        match self {
            Self::Fleet => {
                let journal = world::run(seed);
                findings.violations.extend(checks::violations(&journal));
                findings.landmarks.extend(journal.iter().filter_map(|entry| entry.fact.landmark()));
            }
            Self::Client => {
                let journal = client::world::run(seed);
                findings.violations.extend(client::checks::violations(&journal));
                findings.landmarks.extend(journal.iter().filter_map(|entry| entry.fact.landmark()));
            }
            Self::Agent => {
                let journal = agent::world::run(seed);
                findings.violations.extend(agent::checks::violations(&journal));
                findings.landmarks.extend(journal.iter().filter_map(|entry| entry.fact.landmark()));
            }
        }
    }

    fn trace(self, seed: u64) {
        let print = |at_ms: u64, fact: &dyn Debug| println!("{at_ms:>7} ms  {fact:?}");
        match self {
            Self::Fleet => world::run(seed).iter().for_each(|entry| print(entry.at_ms, &entry.fact)),
            Self::Client => client::world::run(seed).iter().for_each(|entry| print(entry.at_ms, &entry.fact)),
            Self::Agent => agent::world::run(seed).iter().for_each(|entry| print(entry.at_ms, &entry.fact)),
        }
    }
}

/// What came of one seed.
#[derive(Default)]
struct Findings {
    violations: Vec<checks::Violation>,
    landmarks: Vec<&'static str>,
}

thread_local! {
    static SEED: Cell<u64> = const { Cell::new(0) };
}

#[derive(Debug, Default)]
struct Summary {
    failures: BTreeMap<u64, Vec<checks::Violation>>,
    /// How often each kind of thing happened, which shows that the seeds reach it.
    reached: BTreeMap<&'static str, u64>,
}

fn run_seeds(seeds: Range<u64>, worlds: &[World]) -> Summary {
    let (next, summary) = (AtomicU64::new(seeds.start), Mutex::new(Summary::default()));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed))
        {
            SEED.set(seed);
            let mut findings = Findings::default();
            for world in worlds {
                world.judge(seed, &mut findings);
            }
            let Findings { violations, landmarks } = findings;
            let mut summary = summary.lock().expect("no thread panics while it holds the summary");
            if !violations.is_empty() {
                summary.failures.insert(seed, violations);
            }
            for kind in landmarks {
                *summary.reached.entry(kind).or_default() += 1;
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    summary.into_inner().expect("the threads have ended")
}

fn name_the_seed_in_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        eprintln!("under seed {}:", SEED.get());
        report(panic);
    }));
}

/// Shows how often each invariant broke, with its first few seeds.
fn print_failures(failures: &BTreeMap<u64, Vec<checks::Violation>>) {
    let mut by_invariant = BTreeMap::<_, Vec<_>>::new();
    for (seed, violations) in failures {
        for violation in violations {
            by_invariant.entry(violation.invariant).or_default().push((seed, &violation.evidence));
        }
    }
    for (invariant, seeds) in by_invariant {
        println!("{} seeds broke \"{invariant}\"", seeds.len());
        for (seed, evidence) in seeds.iter().take(SEEDS_SHOWN) {
            println!("  seed {seed}: {evidence}");
        }
    }
}

fn main() -> ExitCode {
    let args = Args::parse();
    name_the_seed_in_panics();
    let worlds = if args.world.is_some() { args.world.as_slice() } else { World::value_variants() };
    if args.trace {
        SEED.set(args.seed);
        for world in worlds {
            world.trace(args.seed);
        }
    }
    let Summary { failures, reached } = run_seeds(args.seed..args.seed.saturating_add(args.count), worlds);
    reached.iter().for_each(|(kind, count)| println!("{count:>10}  {kind}"));
    print_failures(&failures);
    println!("{} of {} seeds failed", failures.len(), args.count);
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
