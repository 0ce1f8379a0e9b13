//! A channel's state at one moment. It is cheap to copy, so a write can be staged on a copy.

use std::collections::BTreeMap;
use std::sync::Arc;

use deltafan_api::{ChannelKind, Plan, PublishRequest, Settings};
use deltafan_core::{Manifest, Position, TokenId, Version, is_default};
use serde::{Deserialize, Serialize};

use super::safeguards::Lock;
use crate::machine::counting::ledger::{Erased, Head, Target, WaveRules};
use crate::machine::counting::rollout::Rollout;
use crate::machine::running::time::WallMs;

/// Content with more keys or bytes than these is freed on another thread, since freeing it would hold up the center.
const LIGHT_CONTENT_KEYS: usize = 4096;
const LIGHT_CONTENT_BYTES: usize = 4 << 20;

/// The channel's own row.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) position: Position,
    /// `None` before the first publish, and after a deletion.
    pub(crate) kind: Option<ChannelKind>,
    pub(crate) public: bool,
    pub(crate) size_guard: Option<f64>,
    pub(crate) policy: Option<Arc<Plan>>,
    /// Whether only an admin may skip the policy.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) enforces_policy: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) validates: bool,
    /// It outlives a deletion, so that publishing the channel again leaks nothing.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) secret: bool,
    /// When the settings above last changed. It only grows, so it tells which of two copies of them is the newer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) settings_changed_at: WallMs,
    /// Present while a restore has left the settings in doubt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) lock: Option<Lock>,
    /// The version of the newest deletion, or zero.
    pub(crate) erased_below: Version,
    /// The newest erasure since then.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) erasure: Option<Arc<Erasure>>,
    /// The newest message's number. It outlives a deletion, since edges keep their cursors.
    pub(crate) last_message: u64,
    /// `None` until a message is sent.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) horizons: Option<Arc<Horizons>>,
    /// The highest version seen from another history.
    pub(crate) diverged: Option<Version>,
    /// The numbers that each recovery has passed over.
    pub(crate) jumps: Gaps,
    /// The numbers that each restore has passed over. If the fleet holds one of them, the channel has diverged.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) skips: Gaps,
    /// New versions and messages get numbers above this. A restore or a recovery raises it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) floor: Version,
    /// True from a restore until the rollout that was running in the backup has been paused.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) must_pause: bool,
    /// The version that the newest rollback made, or zero.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) rolled_back_at: Version,
    /// The newest recovery that kept the fleet's content, or zero. The lost versions may have undone any before it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) kept_fleet_at: Version,
    /// The newest rollout.
    pub(crate) rollout: Option<Arc<Rollout>>,
    /// The token whose limit the channel counts against.
    #[serde(default)]
    pub(crate) creator: Option<TokenId>,
    /// True from the deletion of a large channel until its rows have all left the store.
    #[serde(default)]
    pub(crate) is_erasing: bool,
    /// How far writers have read their own sources.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) bookmarks: Option<Arc<BTreeMap<String, u64>>>,
}

/// Oldest first. Nearly every channel has none, so the list takes no room for growing.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub(crate) struct Gaps(Box<[Gap]>);

impl Gaps {
    pub(super) fn push(&mut self, gap: Gap) {
        self.0 = self.0.iter().copied().chain([gap]).collect();
    }
}

/// Two versions in a row whose numbers are not. It is stored as a pair.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(from = "(Version, Version)", into = "(Version, Version)")]
pub(crate) struct Gap {
    pub(crate) before: Version,
    pub(crate) after: Version,
}

impl From<(Version, Version)> for Gap {
    fn from(stored: (Version, Version)) -> Self {
        let (before, after) = stored;
        Self { before, after }
    }
}

impl From<Gap> for (Version, Version) {
    fn from(gap: Gap) -> Self {
        (gap.before, gap.after)
    }
}

/// The erasing of a channel's earlier versions.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Erasure {
    /// The oldest version that history still has.
    pub(crate) kept_from: Version,
    /// The version that the erasure itself made.
    pub(crate) version: Version,
}

/// How far back the center's knowledge of a message channel goes. It outlives a deletion.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Horizons {
    /// The newest message that was sent before the center kept results.
    pub(crate) untracked: u64,
    /// The oldest version whose fingerprint is kept.
    pub(crate) fingerprinted: Version,
    /// The newest message before the last deletion.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) erased: u64,
}

impl Record {
    pub(crate) fn horizons(&self) -> Horizons {
        self.horizons
            .as_deref()
            .copied()
            .unwrap_or(Horizons { untracked: self.last_message, ..Horizons::default() })
    }

    pub(crate) fn erased(&self) -> Erased {
        Erased { versions_below: self.oldest_kept(), messages_up_to: self.horizons().erased }
    }

    pub(crate) fn head(&self) -> Head {
        let live = self.rollout.as_ref().filter(|rollout| rollout.is_live());
        Head {
            version: self.position.version,
            stable: self.stable().version,
            waves: live.map(|rollout| Arc::clone(rollout) as Arc<dyn WaveRules>),
            last_message: self.last_message,
            untracked: self.horizons().untracked,
        }
    }

    /// Whether edges are judged by messages: the channel has messages, or is deleted and once had some.
    pub(crate) fn is_of_messages(&self) -> bool {
        self.kind != Some(ChannelKind::State) && self.last_message > 0
    }

    /// The center has nothing of the versions below this.
    pub(crate) fn oldest_kept(&self) -> Version {
        self.erasure.as_ref().map_or(Version::ZERO, |erasure| erasure.kept_from).max(self.erased_below)
    }

    /// Relays and edges keep nothing of the versions below this. One that holds such a version gets a snapshot.
    pub(crate) fn fresh_start(&self) -> Version {
        self.erasure.as_ref().map_or(Version::ZERO, |erasure| erasure.version).max(self.erased_below)
    }

    pub(crate) fn is_deleted(&self) -> bool {
        self.kind.is_none() && !self.erased_below.is_zero()
    }

    /// The plan by which a publish would roll out, if any.
    pub(crate) fn plan_for<'a>(&'a self, request: &'a PublishRequest) -> Option<&'a Plan> {
        request.rollout.as_ref().or(self.policy.as_deref().filter(|_| !request.now))
    }

    /// Whether a publish would go out with less care than the policy asks.
    pub(crate) fn is_policy_skipped_by(&self, request: &PublishRequest) -> bool {
        self.policy
            .as_ref()
            .is_some_and(|policy| self.plan_for(request).is_none_or(|plan| !plan.honours(policy)))
    }

    pub(crate) fn has_published(&self, version: Version) -> bool {
        !version.is_zero() && version <= self.position.version && !self.has_skipped(version)
    }

    /// Whether a restore or a recovery has passed over this number.
    pub(crate) fn has_skipped(&self, version: Version) -> bool {
        self.gaps().any(|gap| gap.before < version && version < gap.after)
    }

    /// The version that came before `version`, or zero.
    pub(crate) fn version_before(&self, version: Version) -> Version {
        self.gaps().find(|gap| gap.after == version).map_or(version.previous(), |gap| gap.before)
    }

    fn gaps(&self) -> impl Iterator<Item = &Gap> {
        self.jumps.0.iter().chain(&self.skips.0)
    }

    /// No version or message of the channel is known to have a higher number.
    pub(crate) fn highest_number(&self) -> u64 {
        let version = self.position.version.max(self.floor).max(self.diverged.unwrap_or_default());
        version.get().max(self.last_message)
    }

    /// The version that a restore brought back. `None` unless the channel has published since, and not been recovered.
    pub(crate) fn restored_base(&self) -> Option<Version> {
        self.skips.0.iter().find(|gap| gap.after > self.recovered_at()).map(|gap| gap.before)
    }

    /// The version of the newest recovery, or zero.
    pub(crate) fn recovered_at(&self) -> Version {
        self.jumps.0.last().map_or(Version::ZERO, |gap| gap.after)
    }

    /// The rollout of the newest version, while it is running or paused.
    pub(crate) fn live_rollout(&self) -> Option<&Rollout> {
        self.rollout.as_deref().filter(|rollout| rollout.is_live())
    }

    /// The newest position that everyone may have.
    pub(crate) fn stable(&self) -> Position {
        self.live_rollout().map_or(self.position, Rollout::stable)
    }

    /// A target that is enough for judging the edges' newest answers. It knows nothing of rollbacks or messages, so
    /// counts for callers use [`Committed::target`](super::Committed::target).
    pub(crate) fn target(&self, version: Version) -> Target {
        Target {
            version,
            rolling_out: self.live_rollout().is_some_and(|rollout| version >= rollout.version()),
            ..Target::default()
        }
    }

    pub(crate) fn settings(&self) -> Settings {
        Settings {
            public: self.public,
            size_guard: self.size_guard,
            rollout_policy: self.policy.as_deref().cloned(),
            enforce_policy: self.enforces_policy,
            validate: self.validates,
            secret: self.secret,
        }
    }
}

/// One version's content.
#[derive(Debug, Clone, Default)]
pub(crate) struct Edition {
    pub(crate) content: Manifest,
    /// How many key changes all versions so far have made. Two editions differ in no more keys than their churns do.
    pub(crate) churn: u64,
    /// How many messages it has, cancelled ones included.
    pub(crate) messages: usize,
}

impl Drop for Edition {
    fn drop(&mut self) {
        // There is no cheap way to tell how much of the content other versions share, so assume that all is freed.
        if self.content.len() > LIGHT_CONTENT_KEYS || self.content.memory_bytes() > LIGHT_CONTENT_BYTES {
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
