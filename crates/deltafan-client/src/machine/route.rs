//! Which relay and transport to try next, and after what pause.

use std::ops::Range;
use std::time::Duration;

use deltafan_core::protocol::code;
use fastrand::Rng;

use super::backoff::Backoff;
use crate::error::Fault;

const RECONNECT: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
/// These pauses are long, so that two machines with one edge id do not take the stream from each other in a loop.
const SUPERSEDED: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(120));
/// A connection that lasted this long was a success, so the pauses start small again.
const STEADY_AFTER: Duration = Duration::from_secs(10);
/// Another machine with the same edge id would have taken the stream back within this time.
const UNRIVALLED_AFTER: Duration = Duration::from_secs(240);
/// However long the earlier relays have been away, they are asked at least once in this many safety rounds.
const MOST_ROUNDS_BETWEEN_LOOKS: u64 = 8;

/// The relay and the transport in use. Each is named by its index in the configured list, which for a transport is
/// called its *rank*.
#[derive(Debug)]
pub struct Route {
    relay: usize,
    /// For each relay, the rank of the transport to try there.
    ranks: Vec<usize>,
    transport_count: usize,
    /// The attempts in a row in which no relay gave a sign of life.
    failed_attempts: usize,
    /// The safety rounds since the last one that found the edge on its first relay.
    rounds_away: u64,
    reconnect: Backoff,
    superseded: Backoff,
    /// How often in a row the token has been refused.
    refusals: usize,
    refused: Backoff,
    random: Rng,
}

impl Route {
    /// Starts with the first relay and the best transport.
    pub fn new(relay_count: usize, transport_count: usize, random: Rng) -> Self {
        Self {
            relay: 0,
            ranks: vec![0; relay_count],
            transport_count,
            failed_attempts: 0,
            rounds_away: 0,
            reconnect: RECONNECT,
            superseded: SUPERSEDED,
            refusals: 0,
            refused: Backoff::REFUSED,
            random,
        }
    }

    /// Every relay, starting with the one in use. That one must be asked too, because a relay sends no message when it
    /// has the center again.
    pub fn relays_from_own(&self) -> impl Iterator<Item = usize> {
        (self.relay..self.ranks.len()).chain(0..self.relay)
    }

    /// The earlier relays to ask, in this safety round, whether the edge can return to them. They are asked in fewer and
    /// fewer rounds, so that a relay costs little if it is gone, or if it responds and then turns the edge away.
    pub(super) fn relays_to_return_to(&mut self) -> Range<usize> {
        self.rounds_away = if self.relay == 0 { 0 } else { self.rounds_away + 1 };
        let is_due =
            self.rounds_away.is_power_of_two() || self.rounds_away.is_multiple_of(MOST_ROUNDS_BETWEEN_LOOKS);
        if is_due { 0..self.relay } else { 0..0 }
    }

    /// The relay in use, or the one to try next.
    pub fn relay(&self) -> usize {
        self.relay
    }

    pub(super) fn rank(&self) -> usize {
        self.ranks[self.relay]
    }

    /// Makes `relay` the one to try next.
    pub fn move_to_relay(&mut self, relay: usize) {
        self.relay = relay;
    }

    pub(super) fn move_to_rank(&mut self, rank: usize) {
        self.ranks[self.relay] = rank;
    }

    pub(super) fn forget_refusals(&mut self) {
        self.refusals = 0;
        self.refused = Backoff::REFUSED;
    }

    /// Moves on, and gives the pause before the next attempt. `lasted` counts from the relay's
    /// first sign of life, if it gave one.
    pub fn on_fault(&mut self, fault: &Fault, lasted: Option<Duration>) -> Duration {
        if lasted >= Some(STEADY_AFTER) {
            self.reconnect = RECONNECT;
            self.forget_refusals();
        }
        if lasted >= Some(UNRIVALLED_AFTER) {
            self.superseded = SUPERSEDED;
        }
        if fault.has_code(code::SUPERSEDED) {
            return self.superseded.next_pause(&mut self.random);
        }
        let rank = match fault {
            _ if lasted.is_some() => self.rank(),
            // Something accepted the connection, and it may let another transport through.
            Fault::Silent | Fault::Protocol(_) => (self.rank() + 1) % self.transport_count,
            // The transport was not the cause, so the best one gets the next try.
            _ => 0,
        };
        self.move_to_rank(rank);
        self.relay = (self.relay + 1) % self.ranks.len();
        self.failed_attempts = if lasted.is_some() { 0 } else { self.failed_attempts + 1 };
        if fault.needs_another_token() {
            self.refusals += 1;
            // One relay may be out of date, so each is asked before the pauses begin.
            if self.refusals >= self.ranks.len() {
                return self.refused.next_pause(&mut self.random);
            }
        }
        // The edge pauses only after it has tried every relay, so that dead ones do not delay reaching a live one.
        if self.failed_attempts.is_multiple_of(self.ranks.len()) {
            self.reconnect.next_pause(&mut self.random)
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
        let mut route = Route::new(2, 3, Rng::with_seed(1));
        let tried = [(); 7].map(|()| {
            let attempt = (route.relay(), route.rank());
            route.on_fault(&Fault::Silent, None);
            attempt
        });
        assert_eq!(tried, [(0, 0), (1, 0), (0, 1), (1, 1), (0, 2), (1, 2), (0, 0)]);
    }

    #[test]
    fn relay_that_is_down_is_retried_for_good_with_bounded_pauses() {
        let mut route = Route::new(1, 3, Rng::with_seed(1));
        let pauses = [(); 1000].map(|()| route.on_fault(&Fault::Network("refused".into()), None));
        assert!(pauses[0] <= Duration::from_millis(200) && route.rank() == 0);
        assert!(pauses[10..].iter().all(|pause| (2500..=5000).contains(&pause.as_millis())));
        assert_ne!(pauses[998], pauses[999]);
    }

    #[test]
    fn earlier_relays_are_asked_ever_more_seldom_until_the_edge_has_settled_on_the_first() {
        let mut route = Route::new(3, 3, Rng::with_seed(1));
        for _ in 0..2 {
            route.move_to_relay(2);
            let looks = Vec::from_iter((1..=30).filter(|_| route.relays_to_return_to() == (0..2)));
            assert_eq!(looks, [1, 2, 4, 8, 16, 24]);
            route.move_to_relay(0);
            assert!(route.relays_to_return_to().is_empty());
        }
    }

    #[test]
    fn refused_edge_tries_under_a_hundred_times_a_day_with_any_number_of_relays() {
        for relays in [1, 2, 8] {
            let mut route = Route::new(relays, 3, Rng::with_seed(1));
            let fault = Fault::Refused { code: code::TOKEN_EXPIRED.into(), message: String::new() };
            let pauses = [(); 80].map(|()| route.on_fault(&fault, None));
            assert!(pauses[..relays].iter().sum::<Duration>() <= Duration::from_secs(1));
            assert!(pauses.iter().sum::<Duration>() > Duration::from_secs(86_400));
        }
    }

    #[test]
    fn superseded_edge_waits_ever_longer_on_the_same_relay() {
        let mut route = Route::new(2, 3, Rng::with_seed(1));
        let fault = Fault::Refused { code: code::SUPERSEDED.into(), message: String::new() };
        let pauses = [(); 5].map(|()| route.on_fault(&fault, Some(Duration::from_secs(30))));
        assert!(pauses[0] >= Duration::from_secs(5) && pauses[4] >= Duration::from_secs(60));
        assert_eq!(route.relay(), 0);
    }
}
