//! A seeded simulation of a whole fleet.
//!
//! [`world`] runs the product's own state machines in virtual time, and writes down [`facts`].
//! [`checks`] judges those facts, and uses none of the product's code. A seed decides everything,
//! so a failure replays from it.

mod checks;
mod facts;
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
    failures: BTreeMap<u64, checks::Violation>,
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
            let violation = checks::violations(&journal).next();
            let mut summary = summary.lock().expect("no thread panics while it holds the summary");
            summary.failures.extend(violation.map(|violation| (seed, violation)));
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

fn main() -> ExitCode {
    let args = Args::parse();
    name_the_seed_in_panics();
    if args.trace {
        SEED.set(args.seed);
        world::run(args.seed).iter().for_each(|entry| println!("{:>7} ms  {:?}", entry.at_ms, entry.fact));
    }
    let Summary { failures, reached } = run_seeds(args.seed..args.seed.saturating_add(args.count));
    reached.iter().for_each(|(kind, count)| println!("{count:>10}  {kind}"));
    failures.iter().take(20).for_each(|(seed, violation)| println!("seed {seed}: {violation}"));
    println!("{} of {} seeds failed", failures.len(), args.count);
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[cfg(test)]
mod tests {
    use deltafan_core::Presence;
    use deltafan_link::{ChannelReport, Down, Transfer, Up};

    use super::{world::Bug, *};

    #[test]
    fn a_thousand_seeds_keep_every_invariant_and_reach_every_kind_of_fault() {
        name_the_seed_in_panics();
        let Summary { failures, reached } = run_seeds(0..1000);
        assert!(
            failures.is_empty(),
            "replay with `cargo run -p deltafan-simulation -- --trace --seed N`: {failures:#?}"
        );
        let outcomes = [
            "diverged",
            "flat fleet",
            "joined the third tier",
            "joined a parent that is cut off",
            "loop refused",
            "missed messages",
            "patched",
            "blob patched",
            "pack in a blob",
            "resumed",
            "rolled back",
            "rolled out",
            "repaired",
            "acks taken back",
            "waits reached",
            "waits not reached",
            "ran",
            "failed",
            "expired",
            "cancelled",
            "unknown",
        ];
        for kind in world::fault_names().iter().chain(&outcomes) {
            assert!(reached.get(kind) >= Some(&10), "too few of {kind:?} in {reached:#?}");
        }
    }

    #[test]
    fn a_first_wave_that_admits_everyone_is_caught() {
        let admit_everyone = |message: &mut Down| {
            if let Down::Transfer(Transfer { candidate: Some(candidate), .. }) = message {
                candidate.admission.max_rank = Some(u64::MAX);
            }
        };
        // Under some seeds every plan is refused, since a wave names a label that no edge has.
        assert!(caught(0..20, Bug { down: admit_everyone, ..Bug::NONE }, "stays inside its waves") >= 12);
    }

    /// The number of seeds under which `bug` breaks an invariant whose name has `words`.
    fn caught(seeds: Range<u64>, bug: Bug, words: &str) -> usize {
        let is_caught = |seed: &u64| {
            checks::violations(&world::run_with_bug(*seed, bug)).any(|it| it.to_string().contains(words))
        };
        seeds.filter(is_caught).count()
    }

    fn parts_of(message: &mut Up) -> &mut [ChannelReport] {
        if let Up::Report(report) = message { &mut report.channels } else { &mut [] }
    }

    #[test]
    fn a_wait_that_leaves_out_a_server_which_is_away_is_caught() {
        let excuse_everyone = |message: &mut Up| {
            let announced = parts_of(message).iter_mut().flat_map(|part| &mut part.announced);
            announced.for_each(|edge| edge.presence = Presence::Intermittent);
        };
        assert!(caught(0..100, Bug { up: excuse_everyone, ..Bug::NONE }, "every steady edge") >= 1);
    }

    #[test]
    fn a_message_that_reads_as_run_where_it_was_passed_over_is_caught() {
        let drop_exceptions = |message: &mut Up| {
            let accounted = parts_of(message).iter_mut().flat_map(|part| &mut part.accounted);
            accounted.for_each(|line| line.results.spans = Default::default());
        };
        assert!(caught(0..40, Bug { up: drop_exceptions, ..Bug::NONE }, "results say what happened") >= 5);
    }

    #[test]
    fn a_seed_replays_exactly() {
        for seed in 0..10 {
            assert_eq!(world::run(seed), world::run(seed));
        }
        assert_ne!(world::run(1), world::run(2));
    }
}
