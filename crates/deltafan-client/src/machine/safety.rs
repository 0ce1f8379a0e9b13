//! When a stream may have lost an update, so that a pull on the side is worth its bytes.

use std::time::{Duration, Instant};

use deltafan_core::Version;

/// With a heartbeat of its own, an edge makes requests on the side at most once in this many heartbeats.
const HEARTBEATS_BETWEEN_REQUESTS: u32 = 4;

/// Lasts as long as one connection.
#[derive(Debug)]
pub(crate) struct Safety {
    /// The relay's last pong showed that the edge holds all that it was sent.
    is_confirmed: bool,
    has_had_pong: bool,
    /// A part has come since requests were last considered, and its update has not ended.
    is_receiving: bool,
    pause: Duration,
    requested_at: Instant,
}

impl Safety {
    pub(crate) fn new(heartbeat: Option<Duration>, now: Instant) -> Self {
        let pause = heartbeat.unwrap_or_default().saturating_mul(HEARTBEATS_BETWEEN_REQUESTS);
        Self { is_confirmed: false, has_had_pong: false, is_receiving: false, pause, requested_at: now }
    }

    /// Takes the sum of the versions that the relay has sent, and of those that the edge holds.
    pub(crate) fn note_pong(&mut self, sent: Version, held: Version) {
        // The first ping goes ahead of the subscriptions.
        let is_first = !std::mem::replace(&mut self.has_had_pong, true);
        self.is_confirmed = is_first || sent == held;
    }

    pub(crate) fn note_part(&mut self) {
        self.is_receiving = true;
    }

    pub(crate) fn note_update(&mut self) {
        self.is_receiving = false;
    }

    /// Whether requests on the side may be made now. If so, they count as made.
    pub(crate) fn allows_requests(&mut self, now: Instant) -> bool {
        let is_allowed =
            !std::mem::take(&mut self.is_receiving) && now.duration_since(self.requested_at) >= self.pause;
        if is_allowed {
            self.requested_at = now;
        }
        is_allowed
    }

    pub(crate) fn needs_pulls(&self) -> bool {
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
        let (start, minute) = (Instant::now(), Duration::from_secs(60));
        let mut safety = Safety::new(Some(minute), start);
        assert_eq!(
            [3, 4, 7].map(|minutes| safety.allows_requests(start + minutes * minute)),
            [false, true, false]
        );
        safety.note_part();
        assert_eq!([9, 10].map(|minutes| safety.allows_requests(start + minutes * minute)), [false, true]);
        safety.note_part();
        safety.note_update();
        assert!(safety.allows_requests(start + 14 * minute));
    }
}
