//! When to try something again that the disk has kept from working. A full disk may clear at any time.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct DiskRetry {
    due_at: Option<Instant>,
    last_pause: Duration,
}

impl DiskRetry {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.due_at
    }

    pub(super) fn note_failure(&mut self, now: Instant) {
        self.last_pause = (2 * self.last_pause).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.due_at = Some(now + self.last_pause);
    }

    /// Whether it is time to try again. If so another retry is planned, in case nothing can be tried just now.
    pub(super) fn take_due(&mut self, now: Instant) -> bool {
        let is_due = self.due_at.is_some_and(|at| at <= now);
        if is_due {
            self.due_at = Some(now + LONGEST_PAUSE);
        }
        is_due
    }

    pub(super) fn cancel(&mut self) {
        *self = Self::default();
    }
}
