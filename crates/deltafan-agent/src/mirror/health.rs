//! When failures of `--health` add up to a verdict.

use std::time::Duration;

/// A pause that doubles after a failure lets the default of three outlast a blip of four intervals.
#[derive(Clone, Copy)]
pub(super) struct Streak {
    interval: Duration,
    most_failures: u32,
    failures: u32,
}

impl Streak {
    pub(super) fn new(interval: Duration, most_failures: u32) -> Self {
        Self { interval, most_failures, failures: 0 }
    }

    pub(super) fn interval(&self) -> Duration {
        self.interval
    }

    /// Before the next run.
    pub(super) fn pause(&self) -> Duration {
        self.interval * if self.failures > 0 { 2 } else { 1 }
    }

    /// Gives a pass at once, and a failure once it is the last allowed.
    pub(super) fn note(&mut self, outcome: anyhow::Result<()>) -> Option<anyhow::Result<()>> {
        self.failures = if outcome.is_ok() { 0 } else { self.failures + 1 };
        if let Err(error) = &outcome
            && self.failures < self.most_failures
        {
            tracing::warn!(reason = ?error.to_string(), "failure {} of {}", self.failures, self.most_failures);
            return None;
        }
        self.failures = 0;
        Some(outcome)
    }
}
