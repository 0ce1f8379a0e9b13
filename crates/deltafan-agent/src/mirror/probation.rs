//! The acked versions that `--health` is still watching, and what each of them has replaced.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Each watched version keeps some content alive, in memory and on the disk.
const MOST_WATCHED: usize = 16;

/// A new version does not wait for the one before it to pass, because it may be the fix. If the new version fails, the
/// one before it returns, and is watched again unless it had passed.
pub(super) struct Probation<Replaced> {
    length: Duration,
    /// Oldest first.
    watched: VecDeque<Watched<Replaced>>,
}

struct Watched<Replaced> {
    replaced: Replaced,
    passes_at: Instant,
}

impl<Replaced> Probation<Replaced> {
    pub(super) fn new(length: Duration) -> Self {
        Self { length, watched: VecDeque::new() }
    }

    pub(super) fn is_running(&self) -> bool {
        !self.watched.is_empty()
    }

    /// What each watched version has replaced, oldest first.
    pub(super) fn replaced(&self) -> impl Iterator<Item = &Replaced> {
        self.watched.iter().map(|watched| &watched.replaced)
    }

    pub(super) fn replaced_mut(&mut self) -> impl Iterator<Item = &mut Replaced> {
        self.watched.iter_mut().map(|watched| &mut watched.replaced)
    }

    pub(super) fn begin(&mut self, replaced: Replaced, now: Instant) {
        self.end_passed(now);
        if self.watched.len() == MOST_WATCHED {
            self.merge_two_oldest();
        }
        self.watched.push_back(Watched { replaced, passes_at: now + self.length });
    }

    /// Watches the two oldest versions as one, which keeps the way back to the last version that has passed.
    fn merge_two_oldest(&mut self) {
        if let Some(oldest) = self.watched.pop_front()
            && let Some(second) = self.watched.front_mut()
        {
            second.replaced = oldest.replaced;
        }
    }

    /// Stops watching all but the oldest `count` versions.
    pub(super) fn keep_oldest(&mut self, count: usize) {
        self.watched.truncate(count);
    }

    /// Stops watching the versions whose time is up. Call it only when the service is well.
    pub(super) fn end_passed(&mut self, now: Instant) {
        self.watched.retain(|watched| watched.passes_at > now);
    }

    /// Stops watching the newest version, and gives what it has replaced. The watch of that one starts again.
    pub(super) fn fail_newest(&mut self, now: Instant) -> Option<Replaced> {
        let failed = self.watched.pop_back()?;
        if let Some(previous) = self.watched.back_mut() {
            previous.passes_at = now + self.length;
        }
        Some(failed.replaced)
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
        probation.begin(0, at(0));
        probation.begin(1, at(20));
        probation.begin(2, at(25));
        probation.end_passed(at(31));
        assert_eq!(probation.fail_newest(at(49)), Some(2));
        probation.end_passed(at(60));
        assert_eq!(probation.fail_newest(at(61)), Some(1));
        assert_eq!(probation.fail_newest(at(62)), None);
    }

    #[test]
    fn many_versions_take_bounded_room_and_still_lead_back_to_the_one_that_passed() {
        let now = Instant::now();
        let mut probation = Probation::new(Duration::from_secs(30));
        for replaced in 0..100 {
            probation.begin(replaced, now);
        }
        let steps_back: Vec<_> = std::iter::from_fn(|| probation.fail_newest(now)).collect();
        assert_eq!(steps_back, (85..100).rev().chain([0]).collect::<Vec<_>>());
    }
}
