//! All that decides which state an edge is in.

use deltafan_api::{Counts, EdgeState};
use deltafan_core::{Answers, Version};
use serde::{Deserialize, Serialize};

use crate::machine::relays::RelayId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Presence {
    /// Some relay claims it.
    Online,
    /// It was last seen behind a relay that the center has lost.
    Lost,
    /// It left while `newest` was the channel's newest version.
    Offline { newest: Version },
}

/// Edges with equal standings are in the same state for every version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub(crate) answers: Answers,
    /// The newest version whose redelivery gave up, or zero.
    pub(crate) gave_up: Version,
    pub(crate) presence: Presence,
    /// The relay that has it, or last had it.
    pub(crate) relay: RelayId,
    /// The wave that admitted it to the present rollout. A restart works it out afresh.
    #[serde(skip)]
    pub(crate) wave: Option<u8>,
    /// Whether it acked again after its wave's bake.
    #[serde(skip)]
    pub(crate) verified: bool,
}

/// A version to judge edges by.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Target {
    pub(crate) version: Version,
    /// Whether only edges in a wave may have it.
    pub(crate) rolling_out: bool,
}

impl Standing {
    pub(crate) fn new(relay: RelayId, presence: Presence) -> Self {
        Self {
            answers: Answers::default(),
            gave_up: Version::ZERO,
            presence,
            relay,
            wave: None,
            verified: false,
        }
    }

    pub(crate) fn is_online(&self) -> bool {
        self.presence == Presence::Online
    }

    /// The rejected and the applied version, if a rejection is the edge's last word.
    pub(crate) fn rejection(&self) -> Option<(Version, Version)> {
        let (rejected, applied) = (self.answers.rejected(), self.answers.applied());
        (rejected > applied).then_some((rejected, applied))
    }

    pub(crate) fn state(&self, target: Target) -> EdgeState {
        if self.answers.applied() >= target.version {
            EdgeState::Acked
        } else if self.answers.rejected().max(self.gave_up) >= target.version {
            EdgeState::Failed
        } else if matches!(self.presence, Presence::Offline { .. }) {
            EdgeState::Offline
        } else if self.is_kept_from(target) {
            EdgeState::Held
        } else {
            EdgeState::Pending
        }
    }

    pub(crate) fn is_expected(&self, target: Target) -> bool {
        match (self.state(target), self.presence) {
            (EdgeState::Held, _) => false,
            (EdgeState::Offline, Presence::Offline { newest }) => {
                newest >= target.version && !self.is_kept_from(target)
            }
            _ => true,
        }
    }

    fn is_kept_from(&self, target: Target) -> bool {
        target.rolling_out && self.wave.is_none()
    }

    /// Adds `edges` of this standing to `counts`, whose sums are left for later.
    pub(crate) fn count(&self, target: Target, edges: u64, counts: &mut Counts) {
        *match self.state(target) {
            EdgeState::Acked => &mut counts.acked,
            EdgeState::Failed => &mut counts.failed,
            EdgeState::Pending => &mut counts.pending,
            EdgeState::Offline => &mut counts.offline,
            EdgeState::Held => &mut counts.held,
        } += edges;
        if self.is_expected(target) {
            counts.expected += edges;
        }
    }
}

pub(crate) fn add_counts(left: Counts, right: Counts) -> Counts {
    Counts {
        acked: left.acked + right.acked,
        failed: left.failed + right.failed,
        pending: left.pending + right.pending,
        offline: left.offline + right.offline,
        held: left.held + right.held,
        expected: left.expected + right.expected,
        ..left
    }
    .summed()
}
