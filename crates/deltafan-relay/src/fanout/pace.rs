//! Holding updates back from an edge that has not answered the last ones.
//!
//! Socket buffers take hundreds of small updates, and a slow edge would have to work through all of them to
//! reach the newest. Updates that are held back here are merged into one.

use std::time::{Duration, Instant};

/// How long an update is held at first. Each further update that goes unanswered doubles the hold, up to
/// [`MOST_DOUBLINGS`] times.
pub(super) const FIRST_HOLD: Duration = Duration::from_secs(1);
const MOST_DOUBLINGS: u8 = 2;
/// Holding begins once this many updates are unanswered.
const UNANSWERED_ALLOWED: u8 = 2;
/// An update that covers several versions counts as this many. Its edge is behind already, so the next update
/// waits for an answer.
const CONFLATED_COUNTS_AS: u8 = 3;
/// A hold is useless if the update after it still covers only one version. After this many, the edge is not
/// held again until it answers.
const USELESS_HOLDS_ALLOWED: u8 = 2;

/// How many versions an update covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Covers {
    OneVersion,
    SeveralVersions,
}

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
        let Some(excess) = self.unanswered.checked_sub(UNANSWERED_ALLOWED) else { return false };
        self.useless_holds < USELESS_HOLDS_ALLOWED
            && now < self.sent_at + FIRST_HOLD * (1 << excess.min(MOST_DOUBLINGS))
    }

    pub(super) fn sent(&mut self, covers: Covers, now: Instant) {
        if self.unanswered >= UNANSWERED_ALLOWED && covers == Covers::OneVersion {
            self.useless_holds = self.useless_holds.saturating_add(1);
        }
        let weight = match covers {
            Covers::OneVersion => 1,
            Covers::SeveralVersions => CONFLATED_COUNTS_AS,
        };
        self.unanswered = self.unanswered.saturating_add(weight);
        self.sent_at = now;
    }

    /// Notes an answer to the last update that was sent.
    pub(super) fn answered_newest(&mut self) {
        self.unanswered = 0;
        self.useless_holds = 0;
    }

    /// Notes an answer to an earlier update. At least the last one is still unanswered.
    pub(super) fn answered_older(&mut self) {
        self.unanswered = self.unanswered.saturating_sub(1).max(1);
        self.useless_holds = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The whole seconds for which each of six updates is held, to an edge that answered only once.
    fn holds_in_seconds(covers: Covers) -> Vec<u64> {
        let mut now = Instant::now();
        let mut pace = Pace::new(now);
        pace.answered_newest();
        let mut next_hold = || {
            let seconds = (0..).find(|seconds| !pace.holds(now + Duration::from_secs(*seconds))).unwrap();
            now += Duration::from_secs(seconds);
            pace.sent(covers, now);
            seconds
        };
        (0..6).map(|_| next_hold()).collect()
    }

    #[test]
    fn a_silent_edge_is_held_longer_and_longer_only_while_that_saves_updates() {
        assert_eq!(holds_in_seconds(Covers::SeveralVersions), [0, 2, 4, 4, 4, 4]);
        assert_eq!(holds_in_seconds(Covers::OneVersion), [0, 0, 1, 2, 0, 0]);
    }

    #[test]
    fn an_edge_that_has_never_answered_here_is_not_held() {
        let now = Instant::now();
        let mut pace = Pace::new(now);
        for _ in 0..10 {
            pace.sent(Covers::SeveralVersions, now);
        }
        assert!(!pace.holds(now));
    }

    #[test]
    fn only_an_answer_to_the_newest_update_lifts_the_hold_of_an_edge_that_is_far_behind() {
        let now = Instant::now();
        let mut pace = Pace::new(now);
        pace.sent(Covers::SeveralVersions, now);
        pace.answered_older();
        assert!(pace.holds(now));
        pace.answered_newest();
        assert!(!pace.holds(now));
    }
}
