//! What a channel's record says: its newest version, its settings and its bookmarks.

use deltafan_api::{Bookmarks, ChannelInfo, ChannelKind, Counts, Settings};

use crate::machine::asking::read::{ChannelNeed, Read, ReadNeeds, ready};
use crate::machine::asking::reply::{ReplyBody, ShownEdges};
use crate::machine::asking::request::LedgerNeed;
use crate::machine::channel::Channel;
use crate::machine::context::Context;

impl Read<ChannelInfo> {
    /// Gives the channel's newest position, its size, and how its edges stand.
    pub fn info() -> Self {
        let needs = ReadNeeds {
            ledger: LedgerNeed::Needed,
            channel: ChannelNeed::ExistsOrHasDiverged,
            shows_values: false,
        };
        Self::new(needs, |channel, context| ready(describe(channel, context)))
    }
}

impl ReplyBody for ChannelInfo {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::Of(&self.channel)
    }
}

pub(super) fn describe(channel: &Channel, context: &Context) -> ChannelInfo {
    let log = channel.log().durable();
    let record = channel.log().record();
    ChannelInfo {
        channel: log.channel.clone(),
        version: record.position.version,
        digest: Some(record.position.digest),
        keys: log.head.newest.content.len() as u64,
        bytes: Some(log.head.newest.content.value_bytes()),
        kind: record.kind.unwrap_or(ChannelKind::State),
        published_at: log.history.published_at(record.position.version).unwrap_or_default().into(),
        public: record.public,
        secret: record.secret,
        diverged: channel.log().is_diverged(),
        locked: record.lock.is_some(),
        rollout: record.rollout.as_ref().map(|rollout| rollout.state()),
        counts: newest_counts(channel, context),
    }
}

/// The counts of the newest version, as in the channel's status. If exact counts would take a visit to very many
/// edges, these leave out the exceptions of single entries.
pub(super) fn newest_counts(channel: &Channel, context: &Context) -> Counts {
    let target = channel.log().durable().newest_target();
    let Some(channel_ledger) = context.ledger.channel(channel.name()) else { return Counts::default() };
    let entries = channel_ledger.entries();
    if entries.has_exceptions(target) {
        let edges = context.snapshot(channel.name());
        if edges.is_small() {
            return edges.prospect(target).counts;
        }
    }
    entries.counts(target)
}

impl Read<Settings> {
    /// Gives the channel's settings.
    pub fn settings() -> Self {
        let needs = ReadNeeds {
            ledger: LedgerNeed::NotNeeded,
            channel: ChannelNeed::ExistsOrIsSecret,
            shows_values: false,
        };
        Self::new(needs, |channel, _| ready(channel.log().record().settings()))
    }
}

impl ReplyBody for Settings {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::None
    }
}

impl Read<bool> {
    /// Tells whether the channel is secret.
    pub fn is_secret() -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::NotNeeded, channel: ChannelNeed::Nothing, shows_values: false };
        Self::new(needs, |channel, _| ready(channel.log().record().secret))
    }
}

impl Read<Bookmarks> {
    /// Gives the bookmarks that writers have stored with the channel.
    pub fn bookmarks() -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::NotNeeded, channel: ChannelNeed::Nothing, shows_values: false };
        Self::new(needs, |channel, _| {
            let bookmarks = channel.log().record().bookmarks.as_deref().cloned().unwrap_or_default();
            ready(Bookmarks { bookmarks })
        })
    }
}

impl ReplyBody for Bookmarks {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::None
    }
}
