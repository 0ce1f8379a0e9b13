//! When a relay that may use either kind of link takes TCP, and when it goes back.

use std::iter::successors;
use std::str::FromStr;
use std::time::Duration;

/// Most handshakes on QUIC are over by then, and TCP is never tried.
const QUIC_HEAD_START: Duration = Duration::from_millis(250);
const FIRST_PROBE_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PROBE_PAUSE: Duration = Duration::from_secs(60);
/// A link on QUIC that has lasted this long shows that the path is good. It is also the longest stay on TCP
/// without a probe.
const PROVEN_AFTER: Duration = Duration::from_secs(600);
/// Some firewalls let a handshake through, and drop what follows it.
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

/// How QUIC has lately fared on the way to one address.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Fallback {
    /// Links on QUIC that went silent, one after another.
    silences: u32,
    /// Returns to QUIC since a link on it last proved itself.
    returns: u32,
}

impl Fallback {
    pub(super) fn tries_tcp_first(self) -> bool {
        self.silences >= SILENCES_BEFORE_TCP_FIRST
    }

    /// How long QUIC is tried alone. After a silence, the link has been down for long enough already.
    pub(super) fn head_start(self) -> Duration {
        if self.silences == 0 { QUIC_HEAD_START } else { Duration::ZERO }
    }

    /// The pause before each probe of a link on TCP. Every return that did not last makes the first one longer.
    pub(super) fn probe_pauses(self) -> impl Iterator<Item = Duration> {
        let first = FIRST_PROBE_PAUSE.saturating_mul(4u32.saturating_pow(self.returns)).min(PROVEN_AFTER);
        successors(Some(first), |pause| Some((*pause * 2).min(LONGEST_PROBE_PAUSE)))
    }

    pub(super) fn on_quic_ended(&mut self, lasted: Duration, went_silent: bool) {
        if lasted >= PROVEN_AFTER {
            *self = Self::default();
        }
        self.silences = if went_silent { self.silences.saturating_add(1) } else { 0 };
    }

    /// TCP fails too, so the silence was the peer's and says nothing of UDP.
    pub(super) fn on_unreachable(&mut self) {
        self.silences = 0;
    }

    /// After a return, one more silence is enough to go back to TCP.
    pub(super) fn on_return(&mut self) {
        self.silences = SILENCES_BEFORE_TCP_FIRST - 1;
        self.returns = self.returns.saturating_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BRIEFLY: Duration = Duration::from_secs(5);

    fn pauses(fallback: Fallback, count: usize) -> Vec<u64> {
        fallback.probe_pauses().take(count).map(|pause| pause.as_secs()).collect()
    }

    #[test]
    fn probes_of_a_blocked_path_slow_down_to_one_a_minute() {
        assert_eq!(pauses(Fallback::default(), 7), [2, 4, 8, 16, 32, 60, 60]);
    }

    #[test]
    fn path_that_keeps_failing_is_tried_ever_more_seldom_until_a_link_on_it_lasts() {
        let (mut fallback, mut stays) = (Fallback::default(), Vec::new());
        for _ in 0..40 {
            fallback.on_return();
            assert!(!fallback.tries_tcp_first());
            fallback.on_quic_ended(BRIEFLY, true);
            assert!(fallback.tries_tcp_first());
            stays.extend(pauses(fallback, 1));
        }
        assert_eq!((&stays[..5], stays[39]), (&[8, 32, 128, 512, 600][..], 600));

        fallback.on_return();
        fallback.on_quic_ended(PROVEN_AFTER, true);
        assert!(!fallback.tries_tcp_first());
        assert_eq!(pauses(fallback, 1), [2]);
    }

    #[test]
    fn peer_that_dies_again_and_again_is_not_held_against_udp() {
        let mut fallback = Fallback::default();
        for _ in 0..3 {
            fallback.on_quic_ended(BRIEFLY, true);
            assert!(!fallback.tries_tcp_first());
            fallback.on_unreachable();
        }
    }
}
