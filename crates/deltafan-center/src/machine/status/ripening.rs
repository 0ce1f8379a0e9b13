//! The newest version that has reached some age, in bounded memory at any rate of publishing.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use deltafan_core::Version;

use crate::machine::Now;
use crate::machine::time::later;

/// A version may ripen late by this fraction of the age, because close ones are merged.
const PRECISION: u32 = 32;

#[derive(Debug, Default)]
pub(crate) struct Ripening {
    ripe: Version,
    /// Oldest first: when each ripens, and until when a newer version takes its place.
    unripe: VecDeque<(Version, Instant, Instant)>,
}

impl Ripening {
    /// `version` ripens once `age` has passed.
    pub(crate) fn push(&mut self, version: Version, age: Duration, now: Now) {
        let merged = self.unripe.pop_back_if(|(_, _, open_until)| now.instant < *open_until);
        let open_until = merged.map_or(later(now.instant, age / PRECISION), |(_, _, open_until)| open_until);
        if self.unripe.is_empty() {
            self.unripe.reserve_exact(1);
        }
        self.unripe.push_back((version, now.after(age), open_until));
    }

    /// Returns whether a version has ripened.
    pub(crate) fn advance(&mut self, now: Now) -> bool {
        let before = self.ripe;
        while let Some((version, _, _)) = self.unripe.pop_front_if(|(_, due, _)| *due <= now.instant) {
            self.ripe = version;
        }
        if self.unripe.is_empty() {
            self.unripe.shrink_to_fit();
        }
        self.ripe != before
    }

    /// Zero if no version is old enough.
    pub(crate) fn ripe(&self) -> Version {
        self.ripe
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.unripe.front().map(|(_, due, _)| *due)
    }
}
