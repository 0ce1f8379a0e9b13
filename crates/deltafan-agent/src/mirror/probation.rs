//! The acknowledged versions that `--health` is still watching, and what each of them replaced.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Each keeps some content alive, in memory and on the disk.
const MOST_WATCHED: usize = 16;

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

    /// What each watched version replaced, oldest first.
    pub(super) fn replaced(&self) -> impl Iterator<Item = &Replaced> {
        self.watched.iter().map(|(replaced, _)| replaced)
    }

    pub(super) fn begin(&mut self, replaced: Replaced, now: Instant) {
        self.on_healthy(now);
        if self.watched.len() == MOST_WATCHED {
            // The two oldest versions are watched as one from now on, so the way back to one that has passed stays.
            if let Some((_, until)) = self.watched.remove(1) {
                self.watched[0].1 = until;
            }
        }
        self.watched.push_back((replaced, now + self.length));
    }

    /// Stops watching all but the oldest `count` versions.
    pub(super) fn keep_oldest(&mut self, count: usize) {
        self.watched.truncate(count);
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

    #[test]
    fn many_versions_take_bounded_room_and_still_lead_back_to_the_one_that_passed() {
        let now = Instant::now();
        let mut probation = Probation::new(Duration::from_secs(30));
        (0..100).for_each(|replaced| probation.begin(replaced, now));
        let steps_back: Vec<_> = std::iter::from_fn(|| probation.on_unhealthy(now)).collect();
        assert_eq!(steps_back, (85..100).rev().chain([0]).collect::<Vec<_>>());
    }
}
