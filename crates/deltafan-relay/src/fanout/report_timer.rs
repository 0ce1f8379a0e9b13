//! Deciding when a shard sends its next report.

use std::time::{Duration, Instant};

/// A report waits this long for each answer that is still to come. So an update to many edges causes few
/// reports, and the last answer is reported at once.
const DELAY_PER_AWAITED: Duration = Duration::from_millis(1);
const LONGEST_DELAY: Duration = Duration::from_millis(600);
/// A nack waits less, because a rollout's gate must hear of it.
const LONGEST_NACK_DELAY: Duration = Duration::from_millis(10);
/// An answer from an edge that is not online here waits this long. The edge may just have subscribed at
/// another relay. If the answer reached the center first, that subscription's withdrawal would erase it.
const OFFLINE_ANSWER_DELAY: Duration = Duration::from_millis(50);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);

/// What kinds of news are waiting for the next report, and since when.
#[derive(Debug, Default)]
pub(super) struct ReportTimer {
    unreported_since: Option<Instant>,
    last_report_at: Option<Instant>,
    has_nack: bool,
    has_withdrawal: bool,
    has_offline_answer: bool,
}

impl ReportTimer {
    pub(super) fn note_change(&mut self, now: Instant) {
        self.unreported_since.get_or_insert(now);
    }

    pub(super) fn note_nack(&mut self) {
        self.has_nack = true;
    }

    /// A withdrawal is reported at once, because the edge's next answer may arrive through another relay.
    pub(super) fn note_withdrawal(&mut self) {
        self.has_withdrawal = true;
    }

    pub(super) fn note_offline_answer(&mut self) {
        self.has_offline_answer = true;
    }

    /// Notes that everything so far has been reported.
    pub(super) fn restart(&mut self, now: Instant) {
        *self = Self { last_report_at: Some(now), ..Self::default() };
    }

    /// When the next report is due, given how many answers are still to come.
    pub(super) fn due_at(&self, awaited: usize) -> Option<Instant> {
        let due = self.unreported_since? + self.delay(awaited);
        Some(self.last_report_at.map_or(due, |last| due.max(last + SHORTEST_INTERVAL)))
    }

    fn delay(&self, awaited: usize) -> Duration {
        if self.has_withdrawal {
            return Duration::ZERO;
        }
        let shortest = if self.has_offline_answer { OFFLINE_ANSWER_DELAY } else { Duration::ZERO };
        let longest = if self.has_nack { LONGEST_NACK_DELAY } else { LONGEST_DELAY };
        let for_the_awaited = DELAY_PER_AWAITED.saturating_mul(awaited.try_into().unwrap_or(u32::MAX));
        for_the_awaited.max(shortest).min(longest)
    }
}
