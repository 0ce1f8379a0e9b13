//! Planted faults, which show that the checks of the client's world can fail.

use super::checks::violations;
use super::world::{self, Bug};

/// What the seeds must lead to, besides each fault.
const LANDMARKS: [&str; 14] = [
    "client: token refused as expired",
    "client: token refused as revoked",
    "client: token refused as unauthorized",
    "client: channel forbidden",
    "client: revocation found by a search",
    "client: enrolled",
    "client: traded",
    "client: renewed",
    "client: readmitted",
    "client: new token lost on the way",
    "client: crashed as it got a token",
    "client: made a safety pull",
    "client: tried a better transport",
    "client: looked for a fresh relay",
];

/// Everything that a thousand seeds must reach in this world.
pub(crate) fn landmarks() -> Vec<&'static str> {
    world::fault_names().chain(LANDMARKS).collect()
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        assert_eq!(world::run(seed), world::run(seed));
    }
    assert_ne!(world::run(1), world::run(2));
}

/// Requires that, under one of the first hundred seeds, `bug` breaks the invariant whose name has `words`.
#[track_caller]
fn assert_caught(bug: Bug, words: &str) {
    let is_caught = |seed| {
        violations(&world::run_with_bug(seed, bug)).any(|violation| violation.invariant.contains(words))
    };
    assert!((0..100).any(is_caught), "{bug:?} never breaks {words:?}");
}

#[test]
fn a_token_or_a_secret_that_is_not_stored_is_caught() {
    assert_caught(Bug::StoresNoTokens, "never loses a token");
    assert_caught(Bug::StoresNoSecret, "one secret");
}

#[test]
fn a_token_that_is_used_after_it_was_replaced_is_caught() {
    assert_caught(Bug::KeepsFirstToken, "after its trade or renewal");
    assert_caught(Bug::ReadsSourceOnce, "takes precedence");
}

#[test]
fn a_token_that_is_left_to_expire_is_caught() {
    assert_caught(Bug::NeverRenews, "token never expires");
}

#[test]
fn pauses_that_are_too_short_or_too_long_are_caught() {
    assert_caught(Bug::FastClock, "never hammers");
    assert_caught(Bug::FastClock, "ever more seldom");
    assert_caught(Bug::SlowClock, "never stops trying");
}

#[test]
fn a_client_that_stays_on_a_stale_relay_or_a_worse_transport_is_caught() {
    assert_caught(Bug::FindsNoFreshRelay, "reach the center in time");
    assert_caught(Bug::FindsNoBetterTransport, "best relay and transport");
}
