//! Counts the failures of `--health` in a row, and says when they add up to a verdict.

use std::time::Duration;

use tracing::warn;

use super::actions::Failure;
use super::settings::HealthSettings;

/// What the runs of `--health` so far say of the service.
#[derive(Debug)]
pub(super) enum Verdict {
    Well,
    /// The last run has failed, but that may be a blip.
    Undecided,
    Unwell(Failure),
}

#[derive(Clone, Copy)]
pub(super) struct Streak {
    settings: HealthSettings,
    failures: u32,
}

impl Streak {
    pub(super) fn new(settings: HealthSettings) -> Self {
        Self { settings, failures: 0 }
    }

    pub(super) fn interval(&self) -> Duration {
        self.settings.interval
    }

    /// The pause before the next run. It is twice as long after a failure, so that the default of three failures
    /// outlasts a blip of four intervals.
    pub(super) fn pause(&self) -> Duration {
        if self.failures > 0 { 2 * self.interval() } else { self.interval() }
    }

    /// Takes the result of one run. Counting starts again after each verdict.
    pub(super) fn count(&mut self, result: Result<(), Failure>) -> Verdict {
        let failures = std::mem::take(&mut self.failures) + 1;
        match result {
            Ok(()) => Verdict::Well,
            Err(failure) if failures >= self.settings.most_failures => Verdict::Unwell(failure),
            Err(failure) => {
                warn!(reason = ?failure.reason, "failure {failures} of {}", self.settings.most_failures);
                self.failures = failures;
                Verdict::Undecided
            }
        }
    }
}
