//! The newer versions that an edge hears of while it is still downloading an older one.
//!
//! If a download is out of date when it finishes, the edge *withholds* that version: it keeps it from the application,
//! and fetches the newer one first.

use std::collections::VecDeque;

use crate::patience::Patience;
use crate::{Digest, Position, Signature, Version};

/// The most versions that are remembered, to recognize a rollback to one of them.
const MAX_HEARD: usize = 64;
/// Once this many downloads were out of date when they finished, the edge's connection counts as too slow to keep up.
const OUTPACED_AFTER: u8 = 2;
/// The center may send one probe while a newer version is still on its way to the relay. A second probe shows that
/// this version is not coming.
const PROBES_BEFORE_GIVING_UP: u8 = 2;

/// How far an edge is behind. This is reset whenever the edge has the newest version that it knows of.
#[derive(Clone, Debug, Default)]
pub(super) struct Lag {
    /// Decides when to give up a download for that of a newer version.
    pub(super) patience: Patience,
    /// The edge has subscribed again to learn which downloads the newest version needs, and has no reply yet.
    pub(super) is_asking: bool,
    /// Oldest first.
    heard: VecDeque<(Position, Signature)>,
    finished_late: u8,
    probes: u8,
}

impl Lag {
    /// Takes a position whose signature has been checked.
    pub(super) fn hear(&mut self, position: Position, sig: Signature) {
        if position.version <= self.newest_version() {
            return;
        }
        if self.heard.len() == MAX_HEARD {
            self.heard.pop_front();
        }
        self.heard.push_back((position, sig));
        self.probes = 0;
    }

    pub(super) fn newest(&self) -> Option<(Position, Signature)> {
        self.heard.back().copied()
    }

    pub(super) fn newest_version(&self) -> Version {
        self.newest().map_or(Version::ZERO, |(position, _)| position.version)
    }

    /// Whether some version before `version` had this digest.
    pub(super) fn heard_before(&self, version: Version, digest: Digest) -> bool {
        self.heard.iter().any(|(heard, _)| heard.version < version && heard.digest == digest)
    }

    /// Notes that a version became whole only after a newer one was published.
    pub(super) fn note_finished_late(&mut self) {
        self.finished_late = self.finished_late.saturating_add(1);
    }

    /// Counts a probe of the version that the edge withholds. Returns true if the edge should stop waiting for a newer
    /// one. That may never come, if a restore has lost it or the edge is no longer in its rollout.
    pub(super) fn note_probe(&mut self) -> bool {
        self.probes = self.probes.saturating_add(1);
        self.probes >= PROBES_BEFORE_GIVING_UP
    }

    /// Whether new versions come faster than the edge can download them. It then applies versions that are out of date,
    /// since it would otherwise never apply any.
    pub(super) fn is_outpaced(&self) -> bool {
        self.finished_late >= OUTPACED_AFTER
    }
}
