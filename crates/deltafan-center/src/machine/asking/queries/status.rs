//! How far a version has got: its counts, its acks over time, its rollout and the newest audit.

use deltafan_api::{Audit, Convergence, Rollout, Status, StatusQuery};
use deltafan_core::{ChannelName, Version};

use crate::machine::asking::read::{ChannelNeed, Read, ReadNeeds, ready};
use crate::machine::asking::reply::{ReplyBody, ShownEdges};
use crate::machine::asking::request::{LedgerNeed, Needs, Quota, Request};
use crate::machine::counting::status::{View, check_query};

impl Request<Status> {
    /// Counts a channel's edges in each state. If the query has a `wait`, the reply is held until that ends.
    pub fn status(name: ChannelName, query: StatusQuery) -> Self {
        if query.wait.is_none() {
            return Self::read(name, Read::present_status(query));
        }
        let needs = Needs { quota: Quota::Waits, ledger: LedgerNeed::Needed };
        Self::starting(needs, move |id, channels, context| {
            channels.edit(&name, context, |channel, context| {
                ChannelNeed::HasVersion.check(channel)?;
                channel.start_wait(id, &query, context)
            })
        })
    }
}

impl Read<Status> {
    fn present_status(query: StatusQuery) -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::Needed, channel: ChannelNeed::HasVersion, shows_values: false };
        Self::new(needs, move |channel, context| {
            check_query(&query)?;
            let view = View::asked_for(channel.log().durable(), &query, context.snapshot(channel.name()))?;
            Ok(view.status().map(Ok))
        })
    }
}

impl ReplyBody for Status {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::Of(&self.channel)
    }
}

impl Read<Convergence> {
    /// Gives the acks over time of a version, or of the newest.
    pub fn convergence(version: Option<Version>) -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::Needed, channel: ChannelNeed::HasVersion, shows_values: false };
        Self::new(needs, move |channel, context| {
            let log = channel.log().durable();
            let target = log.known_target(version)?;
            let version = target.version;
            let points = channel.curves().points(version);
            let published_at = log.history.published_at(version).unwrap_or_default().into();
            let counting = View::new(log, target, context.snapshot(channel.name())).status();
            Ok(counting.map(move |Status { channel, counts, .. }| {
                Ok(Convergence { channel, version, published_at, expected: counts.expected, points })
            }))
        })
    }
}

impl ReplyBody for Convergence {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::Of(&self.channel)
    }
}

impl Read<Rollout> {
    /// Gives the channel's newest rollout.
    pub fn rollout() -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::Needed, channel: ChannelNeed::Exists, shows_values: false };
        Self::new(needs, |channel, context| Ok(channel.describe_rollout(context)))
    }
}

impl ReplyBody for Rollout {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::Of(&self.channel)
    }
}

impl Read<Audit> {
    /// Gives the newest audit that has ended since the center was loaded.
    pub fn last_audit() -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::Needed, channel: ChannelNeed::Exists, shows_values: false };
        Self::new(needs, |channel, _| ready(channel.audits().last(channel.name())?))
    }
}
