//! Planted faults that show that the agent's checks can fail.

use super::checks;
use super::world::{self, Bug};

/// Whether, under one of the first seeds, `bug` breaks the invariant whose name has `words`.
fn is_caught(bug: Bug, words: &str) -> bool {
    (0..1000).any(|seed| {
        let journal = world::run_with_bug(seed, Some(bug));
        checks::violations(&journal).any(|violation| violation.invariant.contains(words))
    })
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        assert_eq!(world::run(seed), world::run(seed));
    }
    assert_ne!(world::run(1), world::run(2));
}

#[test]
fn a_mistake_that_is_loaded_though_its_fix_is_known_is_caught() {
    assert!(is_caught(Bug::HideWithdrawals, "known to be withdrawn"));
}

#[test]
fn a_rolled_back_version_that_returns_is_caught() {
    assert!(is_caught(Bug::HideRollbacks, "does not return"));
    assert!(is_caught(Bug::UndoFinalSwitches, "does not return"));
}

#[test]
fn an_ack_after_a_failure_of_health_is_caught() {
    assert!(is_caught(Bug::HideIllness, "known to be unwell"));
}

#[test]
fn half_of_a_switch_that_outlasts_a_crash_is_caught() {
    assert!(is_caught(Bug::LeaveSwitchAtStart, "holds whole versions"));
}

#[test]
fn an_agent_that_forgets_its_flags_in_a_crash_is_caught() {
    assert!(is_caught(Bug::LoseFlags, "the files are in service"));
    assert!(is_caught(Bug::LoseFlags, "does not return"));
}

#[test]
fn a_version_that_is_not_tried_again_after_a_disk_error_is_caught() {
    assert!(is_caught(Bug::StopTimers, "is answered"));
}
