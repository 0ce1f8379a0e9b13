//! Which relay and transport to try next, and after what pause.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use deltafan_core::protocol::code;

use crate::Fault;

const RECONNECT_PAUSES: (Duration, Duration) = (Duration::from_millis(200), Duration::from_secs(5));
/// Long, so that two machines with one edge id do not take the stream from each other in a loop.
const SUPERSEDED_PAUSES: (Duration, Duration) = (Duration::from_secs(10), Duration::from_secs(120));
/// A connection that lasted this long was a success, and the pauses start small again.
const STEADY_AFTER: Duration = Duration::from_secs(10);

/// Pauses that double up to a limit, each shortened by up to a half at random.
#[derive(Debug)]
pub(crate) struct Backoff {
    pauses: ExponentialBackoff,
    longest: Duration,
}

impl Backoff {
    pub(crate) fn new(first: Duration, longest: Duration) -> Self {
        let builder = ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest);
        Self { pauses: builder.without_max_times().build(), longest }
    }

    pub(crate) fn next_pause(&mut self) -> Duration {
        self.pauses.next().unwrap_or(self.longest).mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}

pub(super) struct Route {
    relay: usize,
    /// For each relay, the place in the list of transports of the one to try there.
    ranks: Vec<usize>,
    transports: usize,
    failed_attempts: usize,
    reconnect: Backoff,
    superseded: Backoff,
}

impl Route {
    pub(super) fn new(relays: usize, transports: usize) -> Self {
        Self {
            relay: 0,
            ranks: vec![0; relays],
            transports,
            failed_attempts: 0,
            reconnect: Backoff::new(RECONNECT_PAUSES.0, RECONNECT_PAUSES.1),
            superseded: Backoff::new(SUPERSEDED_PAUSES.0, SUPERSEDED_PAUSES.1),
        }
    }

    pub(super) fn relay(&self) -> usize {
        self.relay
    }

    pub(super) fn rank(&self) -> usize {
        self.ranks[self.relay]
    }

    pub(super) fn move_to_relay(&mut self, relay: usize) {
        self.relay = relay;
    }

    pub(super) fn move_to_rank(&mut self, rank: usize) {
        self.ranks[self.relay] = rank;
    }

    /// Moves on, and gives the pause before the next attempt. `lasted` counts from the relay's
    /// first sign of life, if it gave one.
    pub(super) fn on_fault(&mut self, fault: &Fault, lasted: Option<Duration>) -> Duration {
        if lasted >= Some(STEADY_AFTER) {
            self.reconnect = Backoff::new(RECONNECT_PAUSES.0, RECONNECT_PAUSES.1);
        }
        if lasted >= Some(2 * SUPERSEDED_PAUSES.1) {
            self.superseded = Backoff::new(SUPERSEDED_PAUSES.0, SUPERSEDED_PAUSES.1);
        }
        let rank = match (fault, lasted) {
            (Fault::Refused { code, .. }, _) if code == code::SUPERSEDED => {
                return self.superseded.next_pause();
            }
            // Something answers there, and may let another transport through.
            (Fault::Silent | Fault::Protocol(_), None) => (self.rank() + 1) % self.transports,
            (_, None) => 0,
            (_, Some(_)) => self.rank(),
        };
        self.move_to_rank(rank);
        self.relay = (self.relay + 1) % self.ranks.len();
        self.failed_attempts = if lasted.is_some() { 0 } else { self.failed_attempts + 1 };
        // The pause is per round of all relays, so that dead ones do not delay reaching a live one.
        if self.failed_attempts.is_multiple_of(self.ranks.len()) {
            self.reconnect.next_pause()
        } else {
            Duration::ZERO
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_relay_is_tried_before_a_worse_transport() {
        let mut route = Route::new(2, 3);
        let tried = [(); 7].map(|()| {
            let attempt = (route.relay(), route.rank());
            route.on_fault(&Fault::Silent, None);
            attempt
        });
        assert_eq!(tried, [(0, 0), (1, 0), (0, 1), (1, 1), (0, 2), (1, 2), (0, 0)]);
    }

    #[test]
    fn relay_that_is_down_is_retried_for_good_with_bounded_pauses() {
        let mut route = Route::new(1, 3);
        let pauses = [(); 1000].map(|()| route.on_fault(&Fault::Network("refused".into()), None));
        assert!(pauses[0] <= RECONNECT_PAUSES.0 && route.rank() == 0);
        assert!(
            pauses[10..].iter().all(|pause| (RECONNECT_PAUSES.1 / 2..=RECONNECT_PAUSES.1).contains(pause))
        );
        assert_ne!(pauses[998], pauses[999]);
    }

    #[test]
    fn superseded_edge_waits_ever_longer_on_the_same_relay() {
        let mut route = Route::new(2, 3);
        let fault = Fault::Refused { code: code::SUPERSEDED.into(), message: String::new() };
        let pauses = [(); 5].map(|()| route.on_fault(&fault, Some(Duration::from_secs(30))));
        assert!(pauses[0] >= Duration::from_secs(5) && pauses[4] >= Duration::from_secs(60));
        assert_eq!(route.relay(), 0);
    }
}
