//! What to offer an application that has applied nothing, and has rejected what it was given.
//!
//! The cause may be the version, or a service that has yet to start. So the newest version and the *fallback*, the last
//! one that the fleet accepted, take turns until one is acked.

use std::time::{Duration, Instant};

use deltafan_core::replica::Received;
use deltafan_core::{Manifest, Version};
use fastrand::Rng;

use super::backoff::Backoff;

const RETRY: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));

/// Why an update is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    /// A relay has sent it.
    Received,
    /// It was rejected while nothing was applied, and gets another try.
    Repeated,
    /// It is the last version that the fleet accepted, in place of the newest.
    Fallback,
}

/// The turns of one version and its fallback. A new update from a relay starts them afresh.
#[derive(Debug)]
pub(crate) struct FirstContent {
    newest: Received<Manifest>,
    fallback: Option<Received<Manifest>>,
    /// `None` while the application has yet to answer what it was given, and once it has applied the newest.
    next: Option<Turn>,
    /// Whether the fallback has come, and the application has yet to answer it.
    is_fallback_untried: bool,
    backoff: Backoff,
}

/// When the application is next given a version, and which one.
#[derive(Clone, Copy, Debug)]
struct Turn {
    at: Instant,
    occasion: Occasion,
}

impl FirstContent {
    pub(crate) fn new(newest: Received<Manifest>) -> Self {
        Self { newest, fallback: None, next: None, is_fallback_untried: false, backoff: RETRY }
    }

    pub(crate) fn is_fallback(&self, version: Version) -> bool {
        self.fallback.as_ref().is_some_and(|fallback| fallback.version == version)
    }

    pub(crate) fn is_fallback_untried(&self) -> bool {
        self.is_fallback_untried
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.next.map(|turn| turn.at)
    }

    /// Takes a rejection that leaves nothing applied. If there is no fallback yet, it returns the version whose
    /// fallback is to be fetched.
    pub(crate) fn rejected(&mut self, version: Version, now: Instant, random: &mut Rng) -> Option<Version> {
        if self.newest.deleted {
            return None;
        }
        let was_fallback = self.is_fallback(version);
        self.is_fallback_untried &= !was_fallback;
        let occasion =
            if was_fallback || self.fallback.is_none() { Occasion::Repeated } else { Occasion::Fallback };
        let pause = if self.is_fallback_untried { Duration::ZERO } else { self.backoff.next_pause(random) };
        self.next = Some(Turn { at: now + pause, occasion });
        self.fallback.is_none().then_some(self.newest.version)
    }

    pub(crate) fn take_fallback(&mut self, fallback: Received<Manifest>, now: Instant) {
        if fallback.version < self.newest.version && !fallback.deleted {
            self.fallback = Some(fallback);
            self.is_fallback_untried = true;
            self.next = Some(Turn { at: now, occasion: Occasion::Fallback });
        }
    }

    /// Takes an ack. After an ack of the fallback, the newest version gets one more try, since the service may have started only now.
    pub(crate) fn applied(&mut self, version: Version, now: Instant) {
        self.next = self.is_fallback(version).then_some(Turn { at: now, occasion: Occasion::Repeated });
        self.fallback = None;
        self.is_fallback_untried = false;
    }

    /// What to give once the deadline has passed. Nothing more is due until that is answered.
    pub(crate) fn take_due(&mut self) -> Option<(Received<Manifest>, Occasion)> {
        let occasion = self.next.take()?.occasion;
        let due = match &self.fallback {
            Some(fallback) if occasion == Occasion::Fallback => fallback,
            _ => &self.newest,
        };
        Some((due.clone(), occasion))
    }
}

#[cfg(test)]
mod tests {
    use deltafan_core::Signature;

    use super::*;

    fn received(version: u32) -> Received<Manifest> {
        Received {
            version: version.into(),
            content: Manifest::default(),
            sig: Signature::from_bytes([7; 64]),
            deleted: false,
        }
    }

    #[test]
    fn newest_and_fallback_take_turns_and_the_newest_has_the_last_word() {
        let mut first = FirstContent::new(received(5));
        let now = Instant::now();
        let random = &mut Rng::with_seed(1);
        assert_eq!(first.rejected(5.into(), now, random), Some(5.into()));
        assert!(first.deadline() > Some(now));
        first.take_fallback(received(3), now);
        assert_eq!(first.deadline(), Some(now));
        let turns = [(); 40].map(|()| {
            let (Received { version, .. }, _) = first.take_due().unwrap();
            assert_eq!(first.deadline(), None);
            assert_eq!(first.rejected(version, now, random), None);
            assert!(first.deadline().is_some_and(|at| at > now && at <= now + Duration::from_secs(30)));
            version.get()
        });
        assert_eq!(turns, [[3, 5]; 20].concat()[..]);
        first.take_due();
        first.applied(3.into(), now);
        assert_eq!(first.take_due(), Some((received(5), Occasion::Repeated)));
        first.applied(5.into(), now);
        assert_eq!(first.take_due(), None);
    }

    #[test]
    fn a_fallback_that_is_not_earlier_is_not_taken() {
        let mut first = FirstContent::new(received(5));
        first.take_fallback(received(6), Instant::now());
        assert_eq!(first.take_due(), None);
    }
}
