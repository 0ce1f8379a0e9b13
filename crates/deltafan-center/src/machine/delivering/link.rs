//! What the center knows of one connection from a relay.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use deltafan_core::{ChannelName, ChannelPattern, TokenId};
use deltafan_link::{ChannelLimit, Hello, Report, quic::LinkKind};

/// How many jobs a link may have under way, beyond one for each channel that it follows.
const SPARE_JOBS: usize = 256;

/// The number of one connection from a relay. The shell picks it, and never uses a number twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u64);

/// What the shell has found out about a relay that may join.
#[derive(Debug, Clone, Default)]
pub struct Admitted {
    pub token: Option<TokenId>,
    /// The link of the relay's parent. `None` if the relay is linked directly to the center.
    pub parent: Option<LinkId>,
    pub limit: ChannelLimit,
}

#[derive(Debug)]
pub(crate) struct Link {
    parent: Option<LinkId>,
    children: BTreeSet<LinkId>,
    limit: ChannelLimit,
    kind: Option<LinkKind>,
    shards: u32,
    /// The shards that have announced all their edges.
    announced: BTreeSet<u32>,
    warm: Vec<ChannelPattern>,
    /// For each shard, the sequence number of its newest report, unless that is being saved already.
    unsettled: BTreeMap<u32, u64>,
    followed: BTreeSet<ChannelName>,
    /// The channels with a change that the relay has not confirmed, and since when.
    behind: BTreeSet<(Instant, ChannelName)>,
    /// How many of the feeds' jobs are running for this link.
    jobs: usize,
}

impl Link {
    pub(crate) fn new(hello: &Hello, parent: Option<LinkId>, limit: ChannelLimit) -> Self {
        Self {
            parent,
            children: BTreeSet::new(),
            limit,
            kind: hello.joining.kind,
            shards: hello.shards.max(1),
            announced: BTreeSet::new(),
            warm: hello.warm.clone(),
            unsettled: BTreeMap::new(),
            followed: BTreeSet::new(),
            behind: BTreeSet::new(),
            jobs: 0,
        }
    }

    pub(crate) fn parent(&self) -> Option<LinkId> {
        self.parent
    }

    pub(crate) fn children(&self) -> &BTreeSet<LinkId> {
        &self.children
    }

    pub(crate) fn adopt(&mut self, child: LinkId) {
        self.children.insert(child);
    }

    pub(crate) fn lose(&mut self, child: LinkId) {
        self.children.remove(&child);
    }

    pub(crate) fn kind(&self) -> Option<LinkKind> {
        self.kind
    }

    pub(crate) fn limit(&self) -> &ChannelLimit {
        &self.limit
    }

    /// Returns false for a report from a shard that the relay does not have.
    pub(crate) fn note_report(&mut self, report: &Report) -> bool {
        let is_known = report.shard < self.shards;
        if is_known {
            self.unsettled.insert(report.shard, report.sequence);
            if report.announced_all {
                self.announced.insert(report.shard);
            }
        }
        is_known
    }

    pub(crate) fn has_announced_all(&self) -> bool {
        self.announced.len() >= self.shards as usize
    }

    /// For each shard that has reported since the last call, the sequence number of its newest report.
    pub(crate) fn take_unsettled(&mut self) -> BTreeMap<u32, u64> {
        std::mem::take(&mut self.unsettled)
    }

    pub(crate) fn keeps_any_warm(&self) -> bool {
        !self.warm.is_empty()
    }

    pub(crate) fn keeps_warm(&self, channel: &ChannelName) -> bool {
        self.warm.iter().any(|pattern| pattern.matches(channel, None))
    }

    /// The number of channels that the relay follows.
    pub(crate) fn followed(&self) -> usize {
        self.followed.len()
    }

    pub(crate) fn into_followed(self) -> BTreeSet<ChannelName> {
        self.followed
    }

    pub(crate) fn follow(&mut self, channel: &ChannelName) {
        self.followed.insert(channel.clone());
    }

    pub(crate) fn unfollow(&mut self, channel: &ChannelName) {
        self.followed.remove(channel);
    }

    /// Since when the oldest change has waited for the relay's confirmation.
    pub(crate) fn behind_since(&self) -> Option<Instant> {
        self.behind.first().map(|(since, _)| *since)
    }

    /// Changes since when the relay has been behind on a channel. `None` means that it is not behind.
    pub(crate) fn move_behind(&mut self, channel: &ChannelName, old: Option<Instant>, new: Option<Instant>) {
        if let Some(old) = old {
            self.behind.remove(&(old, channel.clone()));
        }
        if let Some(new) = new {
            self.behind.insert((new, channel.clone()));
        }
    }

    pub(crate) fn has_room_for_job(&self) -> bool {
        self.jobs < SPARE_JOBS + self.followed.len()
    }

    pub(crate) fn start_job(&mut self) {
        self.jobs += 1;
    }

    pub(crate) fn end_job(&mut self) {
        self.jobs -= 1;
    }
}
