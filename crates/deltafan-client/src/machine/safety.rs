//! When requests beside a stream are worth their bytes, and whether the stream may have lost an update.

use std::time::{Duration, Instant};

use deltafan_core::Version;

/// With a heartbeat of its own, an edge makes side requests at most once in this many heartbeats.
const HEARTBEATS_BETWEEN_REQUESTS: u32 = 4;

/// What one connection has shown so far.
#[derive(Debug)]
pub(super) struct Safety {
    /// Whether the relay's last pong showed that the edge holds all that it was sent.
    is_confirmed: bool,
    has_had_pong: bool,
    /// Whether a part of an update has come since the last safety round, and that update is not yet whole.
    is_receiving: bool,
    /// The least time between two turns for requests.
    pause: Duration,
    requested_at: Instant,
}

impl Safety {
    pub(super) fn new(heartbeat: Option<Duration>, now: Instant) -> Self {
        let pause = heartbeat.unwrap_or_default().saturating_mul(HEARTBEATS_BETWEEN_REQUESTS);
        Self { is_confirmed: false, has_had_pong: false, is_receiving: false, pause, requested_at: now }
    }

    /// Takes the sum of the versions that the relay has sent, and of those that the edge holds.
    pub(super) fn note_pong(&mut self, sent: Version, held: Version) {
        // The first ping goes ahead of the subscriptions, so its pong counts none of them.
        let is_first = !std::mem::replace(&mut self.has_had_pong, true);
        self.is_confirmed = is_first || sent == held;
    }

    pub(super) fn note_part(&mut self) {
        self.is_receiving = true;
    }

    pub(super) fn note_update(&mut self) {
        self.is_receiving = false;
    }

    /// Returns whether side requests may be made now. If so, they count as made.
    pub(super) fn take_turn_for_requests(&mut self, now: Instant) -> bool {
        let was_receiving = std::mem::take(&mut self.is_receiving);
        let is_allowed = !was_receiving && now.duration_since(self.requested_at) >= self.pause;
        if is_allowed {
            self.requested_at = now;
        }
        is_allowed
    }

    /// Whether the stream may have lost an update.
    pub(super) fn needs_pulls(&self) -> bool {
        !self.is_confirmed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pulls_are_needed_unless_the_last_pong_agreed() {
        let mut safety = Safety::new(None, Instant::now());
        assert!(safety.needs_pulls());
        let needs = [0, 7, 8, 7].map(|sent| {
            safety.note_pong(Version::from(sent), 7.into());
            safety.needs_pulls()
        });
        assert_eq!(needs, [false, false, true, false]);
    }

    #[test]
    fn no_request_is_made_beside_an_update_or_within_four_heartbeats() {
        let start = Instant::now();
        let minute = Duration::from_secs(60);
        let mut safety = Safety::new(Some(minute), start);
        assert_eq!(
            [3, 4, 7].map(|minutes| safety.take_turn_for_requests(start + minutes * minute)),
            [false, true, false]
        );
        safety.note_part();
        assert_eq!(
            [9, 10].map(|minutes| safety.take_turn_for_requests(start + minutes * minute)),
            [false, true]
        );
        safety.note_part();
        safety.note_update();
        assert!(safety.take_turn_for_requests(start + 14 * minute));
    }
}
