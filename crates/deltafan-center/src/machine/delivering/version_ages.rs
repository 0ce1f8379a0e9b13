//! Finding the newest version that has reached some age, in bounded memory at any rate of publishing.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use deltafan_core::Version;

use crate::machine::running::time::{Now, later};

/// Versions that are published within this fraction of the age share one entry. So a version may count as old enough
/// that much too late.
const PRECISION: u32 = 32;

/// A version that is not old enough yet.
#[derive(Debug)]
struct Young {
    version: Version,
    old_enough_at: Instant,
    /// Until this time, a newer version replaces this entry and does not get one of its own.
    merges_until: Instant,
}

#[derive(Debug, Default)]
pub(crate) struct VersionAges {
    aged: Version,
    /// Oldest first.
    young: VecDeque<Young>,
}

impl VersionAges {
    /// Adds the newest version, which is old enough once `age` has passed.
    pub(crate) fn push(&mut self, version: Version, age: Duration, now: Now) {
        let merges_until = match self.young.pop_back_if(|last| now.instant < last.merges_until) {
            Some(replaced) => replaced.merges_until,
            None => later(now.instant, age / PRECISION),
        };
        // Most channels have at most one young version, and there may be very many channels.
        if self.young.is_empty() {
            self.young.reserve_exact(1);
        }
        self.young.push_back(Young { version, old_enough_at: now.after(age), merges_until });
    }

    /// Returns whether another version has become old enough.
    pub(crate) fn advance(&mut self, now: Now) -> bool {
        let before = self.aged;
        while let Some(first) = self.young.pop_front_if(|first| first.old_enough_at <= now.instant) {
            self.aged = first.version;
        }
        if self.young.is_empty() {
            self.young.shrink_to_fit();
        }
        self.aged != before
    }

    /// The newest version that is old enough, or zero if none is.
    pub(crate) fn aged(&self) -> Version {
        self.aged
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.young.front().map(|first| first.old_enough_at)
    }
}
