//! Holding updates back from an edge that has not answered the last ones.
//!
//! Socket buffers take hundreds of small updates, and an edge would have to work through all of
//! them to reach the newest. Held back here, they become one.

use std::time::{Duration, Instant};

pub(super) const LONGEST_HOLD: Duration = Duration::from_secs(1);
const UNANSWERED_ALLOWED: u8 = 2;
/// With this many unanswered, the edge is taken for one that does not answer here at all.
const UNANSWERED_IGNORED: u8 = 4;

#[derive(Debug)]
pub(super) struct Pace {
    unanswered: u8,
    sent_at: Instant,
}

impl Pace {
    pub(super) fn new(now: Instant) -> Self {
        Self { unanswered: UNANSWERED_IGNORED, sent_at: now }
    }

    pub(super) fn holds(&self, now: Instant) -> bool {
        (UNANSWERED_ALLOWED..UNANSWERED_IGNORED).contains(&self.unanswered)
            && now < self.sent_at + LONGEST_HOLD
    }

    pub(super) fn sent(&mut self, now: Instant) {
        (self.unanswered, self.sent_at) = ((self.unanswered + 1).min(UNANSWERED_IGNORED), now);
    }

    pub(super) fn answered(&mut self, newest: bool) {
        self.unanswered = if newest { 0 } else { self.unanswered.saturating_sub(1).max(1) };
    }
}
