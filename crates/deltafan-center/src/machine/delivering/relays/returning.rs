//! Waiting for the relays to return after the center has started.
//!
//! Until they are back, the online edges are not a fair sample of the fleet. A restarted center waits for the relays
//! that its store has as linked. After a restore the store may lack some relays, so the center waits out the whole
//! time.

use std::time::{Duration, Instant};

use deltafan_core::Version;

use super::Relays;
use crate::machine::running::time::Now;

/// A restarted center expects its relays until none has announced edges for this long.
pub(super) const RETURN_WAIT: Duration = Duration::from_secs(15);

/// How often a rollout or a wait that is held up looks whether the relays are back.
pub(crate) const RETURN_CHECK_EVERY: Duration = Duration::from_millis(100);

impl Relays {
    /// Starts the wait.
    pub(crate) fn expect_returns(&mut self, now: Now) {
        self.expected_until = Some(now.after(RETURN_WAIT));
    }

    /// Whether relays from before the center's start may still be on their way back.
    pub(crate) fn are_returning(&self, now: Instant) -> bool {
        let may_unknown_ones_return = self.waiting_after.is_some() && self.expected_until > Some(now);
        may_unknown_ones_return || self.are_known_ones_returning(now)
    }

    /// Makes [`Relays::are_returning`] true for the whole of the wait, whoever has returned. It does nothing, and
    /// returns false, if an earlier center has waited that out since the restore with this floor.
    pub(crate) fn expect_unknown_ones(&mut self, floor: Version) -> bool {
        self.waiting_after = (floor > self.waited_after).then_some(floor);
        self.waiting_after.is_some()
    }

    /// When [`Relays::end_wait_after_restore`] is due.
    pub(crate) fn restore_deadline(&self) -> Option<Instant> {
        self.waiting_after.and(self.expected_until)
    }

    /// Records in every relay's row that the wait is over, so that the next start need not repeat it.
    pub(crate) fn end_wait_after_restore(&mut self) {
        let Some(floor) = self.waiting_after.take() else { return };
        self.waited_after = floor;
        for (id, relay) in &mut self.relays {
            relay.waited_after = floor;
            self.unsaved.insert(*id);
        }
    }

    /// Whether a relay that the store has as linked may still be on its way back.
    pub(crate) fn are_known_ones_returning(&self, now: Instant) -> bool {
        self.expected_until > Some(now)
            && self.relays.iter().any(|(id, relay)| relay.expected && !self.has_announced_all(*id))
    }

    /// Whether over half of the relays that the center knows are linked, and have said what they hold.
    pub(crate) fn are_most_back(&self) -> bool {
        let back = self.links().filter(|(_, link)| link.has_announced_all()).count();
        2 * back > self.relays.len()
    }

    /// When the center stops waiting for its relays to return.
    pub(crate) fn return_deadline(&self) -> Option<Instant> {
        self.expected_until
    }

    /// Once the wait is over, counts each relay that has not returned as lost.
    pub(crate) fn stop_expecting(&mut self, now: Instant) {
        if self.expected_until.take_if(|until| *until <= now).is_none() {
            return;
        }
        for (id, relay) in &mut self.relays {
            if relay.expected && relay.link.is_none() {
                relay.expected = false;
                self.events.push_back(relay.event("relay.lost", "has not heard since its own start from"));
                self.unsaved.insert(*id);
            }
        }
    }
}
