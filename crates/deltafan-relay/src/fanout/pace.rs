//! Holding updates back from an edge that has not answered the last ones.
//!
//! Socket buffers take hundreds of small updates, and an edge would have to work through all of
//! them to reach the newest. Held back here, they become one.

use std::time::{Duration, Instant};

/// Each further update that goes unanswered doubles the hold, twice at most.
pub(super) const FIRST_HOLD: Duration = Duration::from_secs(1);
const MOST_DOUBLINGS: u8 = 2;
const UNANSWERED_ALLOWED: u8 = 2;
/// An edge that is sent several versions at once is behind already, so the next waits for its answer.
const CONFLATED_COUNTS_AS: u8 = 3;
/// After this many holds that saved nothing, the edge is not held again until it answers.
const USELESS_HOLDS_ALLOWED: u8 = 2;

#[derive(Debug)]
pub(super) struct Pace {
    unanswered: u8,
    useless_holds: u8,
    sent_at: Instant,
}

impl Pace {
    /// An edge is held only once it has answered, since its answers may be going to another relay.
    pub(super) fn new(now: Instant) -> Self {
        Self { unanswered: 0, useless_holds: USELESS_HOLDS_ALLOWED, sent_at: now }
    }

    pub(super) fn holds(&self, now: Instant) -> bool {
        let excess = self.unanswered.checked_sub(UNANSWERED_ALLOWED);
        self.useless_holds < USELESS_HOLDS_ALLOWED
            && excess
                .is_some_and(|excess| now < self.sent_at + FIRST_HOLD * (1 << excess.min(MOST_DOUBLINGS)))
    }

    /// `conflated` says whether the update spans several versions.
    pub(super) fn sent(&mut self, conflated: bool, now: Instant) {
        if self.unanswered >= UNANSWERED_ALLOWED && !conflated {
            self.useless_holds = self.useless_holds.saturating_add(1);
        }
        let weight = if conflated { CONFLATED_COUNTS_AS } else { 1 };
        (self.unanswered, self.sent_at) = (self.unanswered.saturating_add(weight), now);
    }

    pub(super) fn answered(&mut self, newest: bool) {
        self.unanswered = if newest { 0 } else { self.unanswered.saturating_sub(1).max(1) };
        self.useless_holds = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The whole seconds for which each of six updates is held, to an edge that answered only once.
    fn holds_in_seconds(conflated: bool) -> Vec<u64> {
        let mut now = Instant::now();
        let mut pace = Pace::new(now);
        pace.answered(true);
        let mut next_hold = || {
            let seconds = (0..).find(|seconds| !pace.holds(now + Duration::from_secs(*seconds))).unwrap();
            now += Duration::from_secs(seconds);
            pace.sent(conflated, now);
            seconds
        };
        (0..6).map(|_| next_hold()).collect()
    }

    #[test]
    fn a_silent_edge_is_held_longer_and_longer_only_while_that_saves_updates() {
        assert_eq!(holds_in_seconds(true), [0, 2, 4, 4, 4, 4]);
        assert_eq!(holds_in_seconds(false), [0, 0, 1, 2, 0, 0]);
    }

    #[test]
    fn an_edge_that_has_never_answered_here_is_not_held() {
        let now = Instant::now();
        let mut pace = Pace::new(now);
        (0..10).for_each(|_| pace.sent(true, now));
        assert!(!pace.holds(now));
    }

    #[test]
    fn only_an_answer_to_the_newest_update_lifts_the_hold_of_an_edge_that_is_far_behind() {
        let now = Instant::now();
        let mut pace = Pace::new(now);
        pace.sent(true, now);
        pace.answered(false);
        assert!(pace.holds(now));
        pace.answered(true);
        assert!(!pace.holds(now));
    }
}
