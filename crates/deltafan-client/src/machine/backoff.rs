//! Pauses between attempts.

use std::time::Duration;

use fastrand::Rng;

/// Pauses that double up to a limit, each shortened by up to a half at random.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    /// The pauses between searches for a relay that has the center, while the edge's own has lost it.
    pub const STALE_RELAY: Self = Self::new(Duration::from_secs(1), Duration::from_secs(30));

    /// The pauses between tries to store an update's blobs.
    pub const FULL_DISK: Self = Self::new(Duration::from_secs(1), Duration::from_secs(60));

    /// The pauses between tries with a token that is refused. A try costs under 10 kB, so a day of them stays under 1 MB.
    pub(crate) const REFUSED: Self = Self::new(Duration::from_secs(1), Duration::from_secs(40 * 60));

    /// The pauses between questions for the center about where to start.
    pub(crate) const LOCATE: Self = Self::new(Duration::from_millis(200), Duration::from_secs(10));

    pub(super) const fn new(first: Duration, longest: Duration) -> Self {
        Self { next: first, longest }
    }

    /// The pause before the next attempt.
    pub fn next_pause(&mut self, random: &mut Rng) -> Duration {
        let pause = self.next;
        self.next = (2 * pause).min(self.longest);
        pause.mul_f64(0.5 + random.f64() / 2.0)
    }
}
