//! The choice of carrier: when a relay that may use either kind of link takes TCP, and when it returns to QUIC.

use std::iter::successors;
use std::str::FromStr;
use std::time::Duration;

/// How long QUIC is tried before TCP joins in. Most handshakes are over by then, so that TCP is never tried.
const QUIC_HEAD_START: Duration = Duration::from_millis(250);
const FIRST_TEST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_TEST_PAUSE: Duration = Duration::from_secs(60);
/// A link on QUIC that has lasted this long shows that the path is good. It is also the longest stay on TCP
/// without a test of UDP.
const PROVEN_AFTER: Duration = Duration::from_secs(600);
/// After this many links on QUIC have gone silent in a row, TCP is tried first. Some firewalls let a handshake
/// through and drop what follows it, so a handshake that succeeds proves little.
const SILENCES_BEFORE_TCP_FIRST: u32 = 2;

/// Which kinds of link a relay may use.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum LinkChoice {
    /// QUIC while UDP passes, and otherwise TCP.
    #[default]
    Auto,
    Quic,
    Tcp,
}

impl FromStr for LinkChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "quic" => Ok(Self::Quic),
            "tcp" => Ok(Self::Tcp),
            _ => Err("give auto, quic or tcp"),
        }
    }
}

/// How the last links on QUIC to one address have ended. It decides which carrier is tried first.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct QuicHistory {
    /// How many links on QUIC have gone silent in a row.
    silences: u32,
    /// How often the relay has returned from TCP to QUIC since a link on QUIC last lasted for [`PROVEN_AFTER`].
    returns: u32,
}

/// How a link on QUIC ended.
#[derive(Debug, Clone, Copy)]
pub(super) enum QuicEnding {
    /// The peer's packets stopped coming, as they do when a firewall drops them.
    WentSilent,
    /// The link ended in any other way.
    Closed,
}

impl QuicHistory {
    pub(super) fn tries_tcp_first(self) -> bool {
        self.silences >= SILENCES_BEFORE_TCP_FIRST
    }

    /// How long QUIC is tried alone. After a silence it gets no head start, because the link has been down for a
    /// whole timeout already.
    pub(super) fn head_start(self) -> Duration {
        if self.silences == 0 { QUIC_HEAD_START } else { Duration::ZERO }
    }

    /// The pauses between the tests of UDP that are made while the link is on TCP. Each return to QUIC that did not
    /// last makes the first pause four times as long.
    pub(super) fn udp_test_pauses(self) -> impl Iterator<Item = Duration> {
        let first = FIRST_TEST_PAUSE.saturating_mul(4u32.saturating_pow(self.returns)).min(PROVEN_AFTER);
        successors(Some(first), |pause| Some((*pause * 2).min(LONGEST_TEST_PAUSE)))
    }

    pub(super) fn on_quic_ended(&mut self, lasted: Duration, ending: QuicEnding) {
        if lasted >= PROVEN_AFTER {
            *self = Self::default();
        }
        self.silences = match ending {
            QuicEnding::WentSilent => self.silences.saturating_add(1),
            QuicEnding::Closed => 0,
        };
    }

    /// Notes that TCP has failed too. So the peer was down, and the silences say nothing about UDP.
    pub(super) fn on_unreachable(&mut self) {
        self.silences = 0;
    }

    /// Notes a return from TCP to QUIC. One more silence is then enough to go back to TCP.
    pub(super) fn on_return(&mut self) {
        self.silences = SILENCES_BEFORE_TCP_FIRST - 1;
        self.returns = self.returns.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BRIEFLY: Duration = Duration::from_secs(5);

    fn pauses(history: QuicHistory, count: usize) -> Vec<u64> {
        history.udp_test_pauses().take(count).map(|pause| pause.as_secs()).collect()
    }

    #[test]
    fn udp_tests_of_a_blocked_path_slow_down_to_one_a_minute() {
        assert_eq!(pauses(QuicHistory::default(), 7), [2, 4, 8, 16, 32, 60, 60]);
    }

    #[test]
    fn path_that_keeps_failing_is_tried_ever_more_seldom_until_a_link_on_it_lasts() {
        let mut history = QuicHistory::default();
        let mut stays = Vec::new();
        for _ in 0..40 {
            history.on_return();
            assert!(!history.tries_tcp_first());
            history.on_quic_ended(BRIEFLY, QuicEnding::WentSilent);
            assert!(history.tries_tcp_first());
            stays.extend(pauses(history, 1));
        }
        assert_eq!(stays[..5], [8, 32, 128, 512, 600]);
        assert_eq!(stays.last(), Some(&600));

        history.on_return();
        history.on_quic_ended(PROVEN_AFTER, QuicEnding::WentSilent);
        assert!(!history.tries_tcp_first());
        assert_eq!(pauses(history, 1), [2]);
    }

    #[test]
    fn peer_that_dies_again_and_again_is_not_held_against_udp() {
        let mut history = QuicHistory::default();
        for _ in 0..3 {
            history.on_quic_ended(BRIEFLY, QuicEnding::WentSilent);
            assert!(!history.tries_tcp_first());
            history.on_unreachable();
        }
    }
}
