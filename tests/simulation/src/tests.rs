//! The seeds that the test suite runs, and planted faults that show that the checks can fail.

use std::ops::Range;

use clap::ValueEnum;
use deltafan_core::Presence;
use deltafan_link::{ChannelReport, Down, Transfer, Up};

use crate::{
    Summary, World, agent, checks, client, name_the_seed_in_panics, run_seeds,
    world::{self, Bug},
};

/// What the seeds must lead to, besides each fault.
const OUTCOMES: [&str; 30] = [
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
    "first versions in the storm",
    "churn",
    "killed by a version",
    "bricked by a version",
    "forgotten",
    "forget refused",
    "enrolled",
    "enrolment refused",
    "rollout with devices asleep",
];

#[test]
fn a_thousand_seeds_keep_every_invariant_and_reach_every_kind_of_fault() {
    name_the_seed_in_panics();
    let Summary { failures, reached } = run_seeds(0..1000, World::value_variants());
    assert!(
        failures.is_empty(),
        "replay with `cargo run -p deltafan-simulation -- --trace --seed N`: {failures:#?}"
    );
    for kind in
        world::fault_names().iter().chain(&OUTCOMES).chain(&client::landmarks()).chain(&agent::LANDMARKS)
    {
        assert!(reached.get(kind) >= Some(&10), "too few of {kind:?} in {reached:#?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        assert_eq!(world::run(seed), world::run(seed));
    }
    assert_ne!(world::run(1), world::run(2));
}

/// Whether, under one of the seeds, `bug` breaks the invariant whose name has `words`.
fn is_caught(mut seeds: Range<u64>, bug: Bug, words: &str) -> bool {
    seeds.any(|seed| {
        checks::violations(&world::run_with_bug(seed, bug))
            .any(|violation| violation.invariant.contains(words))
    })
}

/// The same as [`is_caught`], but how many of them.
fn times_caught(seeds: Range<u64>, bug: Bug, words: &str) -> usize {
    seeds.filter(|seed| is_caught(*seed..*seed + 1, bug, words)).count()
}

fn parts_of(message: &mut Up) -> &mut [ChannelReport] {
    if let Up::Report(report) = message { &mut report.channels } else { &mut [] }
}

#[test]
fn a_first_wave_that_admits_everyone_is_caught() {
    let admit_everyone = |message: &mut Down| {
        if let Down::Transfer(Transfer { candidate: Some(candidate), .. }) = message {
            candidate.admission.max_rank = Some(u64::MAX);
        }
    };
    // Under some seeds every plan is refused, since a wave names a label that no edge has.
    assert!(times_caught(0..20, Bug { down: admit_everyone, ..Bug::NONE }, "stays inside its waves") >= 12);
}

#[test]
fn a_wait_that_leaves_out_a_server_which_is_away_is_caught() {
    let call_everyone_intermittent = |message: &mut Up| {
        for announcement in parts_of(message).iter_mut().flat_map(|part| &mut part.announced) {
            announcement.profile.presence = Presence::Intermittent;
        }
    };
    let bug = Bug { up: call_everyone_intermittent, ..Bug::NONE };
    assert!(is_caught(0..100, bug, "only by its share of the list"));
}

#[test]
fn a_message_that_reads_as_run_where_it_was_passed_over_is_caught() {
    let drop_exceptions = |message: &mut Up| {
        for line in parts_of(message).iter_mut().flat_map(|part| &mut part.gave_results) {
            line.results.spans = Default::default();
        }
    };
    assert!(times_caught(0..40, Bug { up: drop_exceptions, ..Bug::NONE }, "results say what happened") >= 5);
}

/// The center then takes a pod that a version has killed for one that was stopped on purpose.
fn say_goodbye_for_all_who_leave(message: &mut Up) {
    for part in parts_of(message) {
        part.goodbye |= &part.left;
    }
}

#[test]
fn a_wait_that_passes_on_the_pods_that_survived_is_caught() {
    let bug = Bug { up: say_goodbye_for_all_who_leave, ..Bug::NONE };
    assert!(is_caught(0..100, bug, "only by its share of the list"));
}

#[test]
fn a_wave_that_passes_without_the_canaries_that_never_returned_is_caught() {
    // The goodbye of an ephemeral edge takes it off its wave's list, and that of a server must not.
    let call_everyone_ephemeral = |message: &mut Up| {
        for announcement in parts_of(message).iter_mut().flat_map(|part| &mut part.announced) {
            announcement.profile.presence = Presence::Ephemeral;
        }
    };
    assert!(is_caught(0..200, Bug { up: call_everyone_ephemeral, ..Bug::NONE }, "have confirmed twice"));
}

#[test]
fn a_restored_center_that_uses_a_number_again_is_caught() {
    assert!(is_caught(0..100, Bug { marks_restores: false, ..Bug::NONE }, "no number is used twice"));
}

#[test]
fn a_message_that_runs_after_its_time_is_caught() {
    assert!(is_caught(0..100, Bug { time_lag_ms: 60_000, ..Bug::NONE }, "begins after its expiry"));
}
