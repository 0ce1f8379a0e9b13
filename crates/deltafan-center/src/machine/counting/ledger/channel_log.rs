//! What the ledger needs to know of a channel's log and rollout. It sees them only through these traits.

use std::fmt::Debug;
use std::sync::Arc;

use deltafan_core::results::Spans;
use deltafan_core::{ChannelName, EdgeId, Labels, Region, Version};

use super::judging::target::Target;
use super::reports::erasure::Erased;
use crate::machine::delivering::relays::Sites;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::Now;

/// What a channel has published. The default methods describe a name under which nothing is published yet.
pub(crate) trait ChannelLog {
    fn head(&self) -> Head {
        Head::default()
    }

    fn erased(&self) -> Erased {
        Erased::default()
    }

    /// The versions that were rolled back, oldest first.
    fn undone(&self) -> &[UndoneVersions] {
        &[]
    }

    fn target(&self, version: Version) -> Target {
        Target { version, ..Target::default() }
    }

    /// `None` unless it is a message channel, or was one when it was deleted.
    fn messages(&self) -> Option<&dyn MessageLog> {
        None
    }
}

/// The log of a name that is no channel yet.
pub(crate) struct Unpublished;

impl ChannelLog for Unpublished {}

/// What the ledger asks about a channel's messages.
pub(crate) trait MessageLog {
    /// The newest message's number.
    fn newest(&self) -> u64;
    /// The newest message's number in `version`, if that is known.
    fn last_in(&self, version: Version) -> Option<u64>;
    /// Whether any message above `after`, up to `last`, can still be run.
    fn has_live(&self, after: u64, last: u64) -> bool;
    /// The first version whose newest message is this one or a later one. The number may be one that was
    /// skipped.
    fn first_reaching(&self, number: u64) -> Option<Version>;
    /// The number up to which an ack of `version` does not prove that an edge ran the messages. Those
    /// messages are from before a recovery. A version that was then lost may have cancelled them, and the
    /// edge may have skipped them.
    fn doubted_in(&self, version: Version) -> u64;
    /// The messages above `number` that had been sent by the time of `version`, and had already expired or
    /// been cancelled.
    fn gone_from(&self, version: Version, number: u64) -> Spans;
}

/// Whom each wave of a rollout admits.
pub(crate) trait WaveRules: Debug + Send + Sync {
    /// The first of the waves so far that admits the edge.
    fn wave_admitting(
        &self,
        channel: &ChannelName,
        edge: &EdgeId,
        labels: &Labels,
        region: &Region,
    ) -> Option<u8>;

    /// False while the rollout is paused.
    fn is_running(&self) -> bool;
}

/// Where a channel stands.
#[derive(Debug, Clone, Default)]
pub(crate) struct Head {
    pub(crate) version: Version,
    /// The newest version that every edge may have.
    pub(crate) stable: Version,
    /// Present while `version` is rolling out.
    pub(crate) waves: Option<Arc<dyn WaveRules>>,
    pub(crate) last_message: u64,
    /// The newest message that was sent before the center kept results.
    pub(crate) untracked: u64,
}

/// Versions in a row that one rollback undid.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct UndoneVersions {
    pub(crate) first: Version,
    pub(crate) last: Version,
    /// The first version that lacks their changes.
    pub(crate) by: Version,
    /// Whether this is a single version that was still rolling out, and so had reached only some waves.
    pub(crate) was_rolling_out: bool,
}

/// What a change to a channel's entries needs to know: the channel's log, the relays' regions, the settings
/// and the time.
pub(crate) struct ChannelContext<'a> {
    pub(super) log: &'a dyn ChannelLog,
    pub(super) head: Head,
    pub(super) sites: Sites,
    pub(super) settings: &'a Settings,
    pub(super) now: Now,
}

impl<'a> ChannelContext<'a> {
    pub(crate) fn new(log: &'a dyn ChannelLog, sites: &Sites, settings: &'a Settings, now: Now) -> Self {
        Self { log, head: log.head(), sites: sites.clone(), settings, now }
    }
}
