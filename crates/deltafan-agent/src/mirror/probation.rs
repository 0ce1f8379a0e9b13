//! The acknowledged versions that `--health` is still watching, and what each of them replaced.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A new version does not wait for the one before it to pass, since it may be the fix. If it
/// fails, the one before returns, and is watched again unless it had passed.
pub(super) struct Probation<Replaced> {
    length: Duration,
    /// Oldest first, with the time at which each has passed.
    watched: VecDeque<(Replaced, Instant)>,
}

impl<Replaced> Probation<Replaced> {
    pub(super) fn new(length: Duration) -> Self {
        Self { length, watched: VecDeque::new() }
    }

    pub(super) fn is_running(&self) -> bool {
        !self.watched.is_empty()
    }

    pub(super) fn begin(&mut self, replaced: Replaced, now: Instant) {
        self.on_healthy(now);
        self.watched.push_back((replaced, now + self.length));
    }

    pub(super) fn on_healthy(&mut self, now: Instant) {
        self.watched.retain(|(_, until)| *until > now);
    }

    /// Gives what to go back to.
    pub(super) fn on_unhealthy(&mut self, now: Instant) -> Option<Replaced> {
        let (replaced, _) = self.watched.pop_back()?;
        if let Some((_, until)) = self.watched.back_mut() {
            *until = now + self.length;
        }
        Some(replaced)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_go_back_step_by_step_but_never_past_a_version_that_passed() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut probation = Probation::new(Duration::from_secs(30));
        for (replaced, seconds) in [(0, 0), (1, 20), (2, 25)] {
            probation.begin(replaced, at(seconds));
        }
        probation.on_healthy(at(31));
        assert_eq!(probation.on_unhealthy(at(49)), Some(2));
        probation.on_healthy(at(60));
        assert_eq!(probation.on_unhealthy(at(61)), Some(1));
        assert_eq!(probation.on_unhealthy(at(62)), None);
    }
}
