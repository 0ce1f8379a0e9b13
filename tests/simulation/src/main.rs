//! A seeded simulation of a whole fleet.
//!
//! [`world`] runs the product's own state machines in virtual time, and writes down [`facts`].
//! [`checks`] judges those facts, and uses none of the product's code. A seed decides everything,
//! so a failure replays from it.

mod checks;
mod facts;
#[cfg(test)]
mod tests;
mod world;

use std::{
    cell::Cell,
    collections::BTreeMap,
    ops::Range,
    process::ExitCode,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
};

use clap::Parser;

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

fn run_seeds(seeds: Range<u64>) -> Summary {
    let (next, summary) = (AtomicU64::new(seeds.start), Mutex::new(Summary::default()));
    let work = || {
        while let Some(seed) = Some(next.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed))
        {
            SEED.set(seed);
            let journal = world::run(seed);
            let violations: Vec<_> = checks::violations(&journal).collect();
            let mut summary = summary.lock().expect("no thread panics while it holds the summary");
            if !violations.is_empty() {
                summary.failures.insert(seed, violations);
            }
            for kind in journal.iter().filter_map(|entry| entry.fact.landmark()) {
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
    if args.trace {
        SEED.set(args.seed);
        world::run(args.seed).iter().for_each(|entry| println!("{:>7} ms  {:?}", entry.at_ms, entry.fact));
    }
    let Summary { failures, reached } = run_seeds(args.seed..args.seed.saturating_add(args.count));
    reached.iter().for_each(|(kind, count)| println!("{count:>10}  {kind}"));
    print_failures(&failures);
    println!("{} of {} seeds failed", failures.len(), args.count);
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
