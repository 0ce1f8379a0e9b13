//! All that decides which state an edge is in.

use deltafan_api::{Counts, EdgeState};
use deltafan_core::{Answers, Version};
use serde::{Deserialize, Serialize};

use crate::machine::relays::RelayId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Presence {
    /// Some relay has a slot for it.
    Online,
    /// It was last seen behind a relay that the center has lost.
    Lost,
    /// It left while `newest` was the channel's newest version.
    Offline { newest: Version },
}

/// Edges with equal standings are in the same state for every version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub(crate) answers: Answers,
    /// The newest version whose redelivery gave up, or zero.
    pub(crate) gave_up: Version,
    pub(crate) presence: Presence,
    /// The relay that has it, or last had it.
    pub(crate) relay: RelayId,
    /// The version of the rollout that last admitted it, and the wave. A restart works this out afresh.
    #[serde(skip)]
    pub(crate) wave: Option<(Version, u8)>,
    /// The mark that came with its last ack of a version that was rolling out, or 0.
    #[serde(skip)]
    pub(crate) ack_mark: u64,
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
        Self { answers: Answers::default(), gave_up: Version::ZERO, presence, relay, wave: None, ack_mark: 0 }
    }

    pub(crate) fn is_online(&self) -> bool {
        self.presence == Presence::Online
    }

    /// Whether the edge has rejected a version above the one that it has applied.
    pub(crate) fn ends_in_rejection(&self) -> bool {
        self.answers.rejected() > self.answers.applied()
    }

    /// The wave that admitted it to the rollout of `version`.
    pub(crate) fn wave_of(&self, version: Version) -> Option<u8> {
        self.wave.and_then(|(own, wave)| (own == version).then_some(wave))
    }

    /// The newest version that this standing names. For later ones only its relay and presence matter.
    pub(super) fn horizon(&self) -> Version {
        let left_at = if let Presence::Offline { newest } = self.presence { newest } else { Version::ZERO };
        let admitted_to = self.wave.map_or(Version::ZERO, |(version, _)| version);
        self.answers.applied().max(self.answers.rejected()).max(self.gave_up).max(left_at).max(admitted_to)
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
        target.rolling_out && self.wave_of(target.version).is_none()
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
