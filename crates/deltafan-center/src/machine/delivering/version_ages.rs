//! The newest version that has reached some age, in bounded memory at any rate of publishing.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use deltafan_core::Version;

use crate::machine::running::time::{Now, later};

/// A version may count as old late by this fraction of the age, because close ones are merged.
const PRECISION: u32 = 32;

#[derive(Debug, Default)]
pub(crate) struct VersionAges {
    aged: Version,
    /// Oldest first: when each is old enough, and until when a newer version takes its place.
    young: VecDeque<(Version, Instant, Instant)>,
}

impl VersionAges {
    /// `version` is old enough once `age` has passed.
    pub(crate) fn push(&mut self, version: Version, age: Duration, now: Now) {
        let merged = self.young.pop_back_if(|(_, _, open_until)| now.instant < *open_until);
        let open_until = merged.map_or(later(now.instant, age / PRECISION), |(_, _, open_until)| open_until);
        if self.young.is_empty() {
            self.young.reserve_exact(1);
        }
        self.young.push_back((version, now.after(age), open_until));
    }

    /// Returns whether another version has become old enough.
    pub(crate) fn advance(&mut self, now: Now) -> bool {
        let before = self.aged;
        while let Some((version, _, _)) = self.young.pop_front_if(|(_, due, _)| *due <= now.instant) {
            self.aged = version;
        }
        if self.young.is_empty() {
            self.young.shrink_to_fit();
        }
        self.aged != before
    }

    /// Zero if no version is old enough.
    pub(crate) fn aged(&self) -> Version {
        self.aged
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.young.front().map(|(_, due, _)| *due)
    }
}
