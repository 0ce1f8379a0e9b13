//! The list of channels, and the sum of their statuses.

use std::cmp::Ordering;
use std::mem;
use std::ops::{Bound, ControlFlow};

use deltafan_api::{
    ChannelCounts, ChannelList, ChannelsQuery, Counts, ErrorCode, PrefixQuery, PrefixStatus, Refusal,
    page_rows,
};
use deltafan_core::ChannelName;

use super::info::{describe, newest_counts};
use super::listing::{Catalog, Listing};
use super::search::Search;
use crate::machine::asking::paging::{Page, page, smallest};
use crate::machine::asking::reply::{ReplyBody, ShownEdges};
use crate::machine::asking::request::{LedgerNeed, Needs, Quota, Request};
use crate::machine::asking::scope::Scope;
use crate::machine::channel::Channel;

/// Reading a channel is cheaper than giving it a turn, so a listing's slices are this many times as long.
const SLICE_FACTOR: usize = 4;

impl Request<ChannelList> {
    /// Lists the channels in `scope`.
    pub fn channels(scope: Scope, query: ChannelsQuery) -> Self {
        Self::listing(Needs { quota: Quota::Reads, ledger: LedgerNeed::Needed }, list_channels(scope, query))
    }
}

impl ReplyBody for ChannelList {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::OfAnyChannel
    }
}

impl Request<PrefixStatus> {
    /// Sums the statuses of the channels in `scope` that have a prefix, and lists those that lag.
    pub fn prefix_status(scope: Scope, query: PrefixQuery) -> Self {
        Self::listing(Needs { quota: Quota::Reads, ledger: LedgerNeed::Needed }, sum_statuses(scope, query))
    }
}

impl ReplyBody for PrefixStatus {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::OfAnyChannel
    }
}

/// Goes through the channels that have a prefix and that a caller may see, in the order of their names.
struct ChannelSweep {
    scope: Scope,
    prefix: String,
    search: Search,
    /// The last channel that the sweep has passed.
    after: Option<ChannelName>,
}

impl ChannelSweep {
    /// Shows one slice to `visit`. Returns true if no channel is left, or `visit` wants no more.
    fn step(&mut self, catalog: &Catalog, mut visit: impl FnMut(&Channel) -> ControlFlow<()>) -> bool {
        let after = self.after.clone();
        let start = match after.as_ref().map(ChannelName::as_str) {
            Some(after) if after >= self.prefix.as_str() => Bound::Excluded(after),
            _ => Bound::Included(self.prefix.as_str()),
        };
        let has_prefix = |channel: &&Channel| channel.name().as_str().starts_with(&self.prefix);
        let mut channels = catalog.channels.from(start).take_while(has_prefix);
        let slice = catalog.context.settings.slice_channels() * SLICE_FACTOR;
        for channel in channels.by_ref().take(slice) {
            let name = channel.name();
            self.after = Some(name.clone());
            let is_listed = channel.log().durable().head.exists() || channel.log().is_diverged();
            let is_wanted = is_listed && self.search.finds(name.as_str()) && self.scope.covers(name);
            if is_wanted && visit(channel).is_break() {
                return true;
            }
        }
        channels.next().is_none()
    }
}

fn list_channels(scope: Scope, query: ChannelsQuery) -> Listing<ChannelList> {
    let search = Search::new(query.search.as_deref());
    let prefix = query.prefix.unwrap_or_default();
    let mut sweep = ChannelSweep { scope, search, prefix, after: query.after };
    let mut found = Vec::new();
    Box::new(move |catalog| {
        let is_done = sweep.step(catalog, |channel| {
            if !query.rolling_out || channel.log().record().live_rollout().is_some() {
                found.push(describe(channel, catalog.context));
            }
            if found.len() > page_rows(query.limit) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        if !is_done {
            return None;
        }
        let Page { rows, next } = page(found.drain(..), query.limit, |row| row.channel.clone());
        Some(Ok(ChannelList { channels: rows, next }))
    })
}

fn sum_statuses(scope: Scope, query: PrefixQuery) -> Listing<PrefixStatus> {
    let search = Search::new(query.search.as_deref());
    let prefix = query.prefix.unwrap_or_default();
    let mut sweep = ChannelSweep { scope, search, prefix, after: None };
    let order = if query.worst_first { worst_first } else { by_name };
    let mut channels = 0;
    let mut converged = 0;
    let mut sum = Counts::default();
    let mut lagging = Vec::new();
    Box::new(move |catalog| {
        if query.worst_first && query.after.is_some() {
            let message = "worst_first takes no `after`, since the order changes; raise `limit` to see more";
            return Some(Err(Refusal::new(ErrorCode::BadRequest, message)));
        }
        let is_done = sweep.step(catalog, |channel| {
            let counts = newest_counts(channel, catalog.context);
            channels += 1;
            add(&mut sum, &counts);
            let has_all_acks = counts.expected > 0 && counts.acked == counts.expected;
            if has_all_acks && !channel.log().durable().newest_target().rolling_out {
                converged += 1;
            } else if (counts.total > 0 || !query.with_edges) && query.after.as_ref() < Some(channel.name()) {
                let version = channel.log().record().position.version;
                lagging.push(ChannelCounts { channel: channel.name().clone(), version, counts });
            }
            ControlFlow::Continue(())
        });
        // Only one page is kept, and one row more that shows whether another page follows.
        let kept_rows = page_rows(query.limit) + 1;
        if is_done || lagging.len() > 2 * kept_rows {
            lagging = smallest(lagging.drain(..), kept_rows, order);
        }
        if !is_done {
            return None;
        }
        let Page { rows, next } = page(lagging.drain(..), query.limit, |row| row.channel.clone());
        let prefix = mem::take(&mut sweep.prefix);
        Some(Ok(PrefixStatus { prefix, channels, converged, counts: sum.summed(), lagging: rows, next }))
    })
}

fn by_name(left: &ChannelCounts, right: &ChannelCounts) -> Ordering {
    left.channel.cmp(&right.channel)
}

/// Orders by the most failed edges, then the lowest ack rate, then the most pending edges.
fn worst_first(left: &ChannelCounts, right: &ChannelCounts) -> Ordering {
    let rate = |row: &ChannelCounts| row.counts.ack_rate.unwrap_or(f64::INFINITY);
    (right.counts.failed.cmp(&left.counts.failed))
        .then(rate(left).total_cmp(&rate(right)))
        .then(right.counts.pending.cmp(&left.counts.pending))
        .then_with(|| by_name(left, right))
}

fn add(sum: &mut Counts, counts: &Counts) {
    sum.acked += counts.acked;
    sum.received += counts.received;
    sum.failed += counts.failed;
    sum.pending += counts.pending;
    sum.offline += counts.offline;
    sum.held += counts.held;
    sum.expected += counts.expected;
    sum.left += counts.left;
}
