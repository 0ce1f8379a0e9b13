//! A channel's state at one moment. It is cheap to copy, so a write can be staged on a copy.

use std::sync::Arc;

use deltafan_api::{ChannelKind, Plan, PublishRequest, Settings};
use deltafan_core::{Manifest, Position, TokenId, Version};
use serde::{Deserialize, Serialize};

use crate::machine::ledger::Target;
use crate::machine::rollout::Rollout;

/// Freeing more than this much content would hold up the center.
const LIGHT_CONTENT: (usize, usize) = (4096, 4 << 20);

/// The channel's own row.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) position: Position,
    /// `None` before the first publish, and after a deletion.
    pub(crate) kind: Option<ChannelKind>,
    pub(crate) public: bool,
    pub(crate) size_guard: Option<f64>,
    pub(crate) policy: Option<Arc<Plan>>,
    /// The version of the newest deletion, or zero.
    pub(crate) erased_below: Version,
    /// The newest message's number. It outlives a deletion, since edges keep their cursors.
    pub(crate) last_message: u64,
    /// The highest version seen from another history.
    pub(crate) diverged: Option<Version>,
    /// The versions before and after each recovery.
    pub(crate) jumps: Vec<(Version, Version)>,
    /// The newest rollout.
    pub(crate) rollout: Option<Arc<Rollout>>,
    /// The token whose limit the channel counts against.
    #[serde(default)]
    pub(crate) creator: Option<TokenId>,
    /// True from the deletion of a large channel until its rows have all left the store.
    #[serde(default)]
    pub(crate) is_erasing: bool,
}

impl Record {
    pub(crate) fn is_deleted(&self) -> bool {
        self.kind.is_none() && !self.erased_below.is_zero()
    }

    /// The plan by which a publish would roll out, if any.
    pub(crate) fn plan_for<'a>(&'a self, request: &'a PublishRequest) -> Option<&'a Plan> {
        request.rollout.as_ref().or(self.policy.as_deref().filter(|_| !request.now))
    }

    pub(crate) fn has_published(&self, version: Version) -> bool {
        let is_skipped = self.jumps.iter().any(|(before, after)| *before < version && version < *after);
        !version.is_zero() && version <= self.position.version && !is_skipped
    }

    /// The version of the newest recovery, or zero.
    pub(crate) fn recovered_at(&self) -> Version {
        self.jumps.last().map_or(Version::ZERO, |(_, after)| *after)
    }

    /// The rollout of the newest version, while it is running or paused.
    pub(crate) fn live_rollout(&self) -> Option<&Rollout> {
        self.rollout.as_deref().filter(|rollout| rollout.is_live())
    }

    /// The newest position that everyone may have.
    pub(crate) fn stable(&self) -> Position {
        self.live_rollout().map_or(self.position, Rollout::stable)
    }

    /// What to judge the edges by, for `version`.
    pub(crate) fn target(&self, version: Version) -> Target {
        Target {
            version,
            rolling_out: self.live_rollout().is_some_and(|rollout| version >= rollout.version()),
        }
    }

    /// Before the first publish, edges are judged by the version that they wait for.
    pub(crate) fn newest_target(&self) -> Target {
        self.target(self.position.version.max(Version::from(1)))
    }

    pub(crate) fn settings(&self) -> Settings {
        Settings {
            public: self.public,
            size_guard: self.size_guard,
            rollout_policy: self.policy.as_deref().cloned(),
        }
    }
}

/// One version's content.
#[derive(Debug, Default)]
pub(crate) struct Edition {
    pub(crate) content: Manifest,
    /// The keys changed by all versions so far. Its growth bounds the cost of a difference.
    pub(crate) churn: u64,
}

impl Drop for Edition {
    fn drop(&mut self) {
        // This may be the last holder, and nothing tells how much of the content other versions share.
        let (keys, bytes) = LIGHT_CONTENT;
        if self.content.len() > keys || self.content.memory_bytes() > bytes {
            crate::blocking::drop_elsewhere(std::mem::take(&mut self.content));
        }
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct State {
    pub(crate) record: Record,
    pub(crate) newest: Arc<Edition>,
    /// The content before `newest`, while that is rolling out.
    pub(crate) before_rollout: Option<Arc<Edition>>,
}

impl State {
    pub(crate) fn version(&self) -> Version {
        self.record.position.version
    }

    pub(crate) fn exists(&self) -> bool {
        self.record.kind.is_some()
    }

    pub(crate) fn stable(&self) -> &Arc<Edition> {
        self.before_rollout.as_ref().unwrap_or(&self.newest)
    }
}
