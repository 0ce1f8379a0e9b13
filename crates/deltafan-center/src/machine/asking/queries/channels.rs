//! The list of channels, and the sum of their statuses.

use std::cmp::Ordering;
use std::mem;
use std::ops::{Bound, ControlFlow};

use deltafan_api::{
    ChannelCounts, ChannelInfo, ChannelKind, ChannelList, ChannelsQuery, Counts, ErrorCode, PrefixQuery,
    PrefixStatus, Refusal, page_rows,
};
use deltafan_core::ChannelName;

use super::listing::{Catalog, Listing};
use super::search::Search;
use crate::machine::asking::paging::{page, smallest};
use crate::machine::asking::request::{Reply, Scope};
use crate::machine::channel::Channel;
use crate::machine::context::Context;
use crate::machine::counting::ledger::{Book, Snapshot};

/// Goes through the channels that a caller may see under a prefix.
struct Cursor {
    scope: Scope,
    prefix: String,
    search: Search,
    after: Option<ChannelName>,
}

impl Cursor {
    /// Shows one slice to `visit`. Returns whether there is no more, or `visit` wants none.
    fn step(&mut self, catalog: &Catalog, mut visit: impl FnMut(&Channel) -> ControlFlow<()>) -> bool {
        let (after, slice) = (self.after.clone(), catalog.context.settings.slice_channels() * 4);
        let start = match after.as_ref().map(ChannelName::as_str) {
            Some(after) if after >= self.prefix.as_str() => Bound::Excluded(after),
            _ => Bound::Included(self.prefix.as_str()),
        };
        let mut channels =
            catalog.channels.from(start).take_while(|it| it.name().as_str().starts_with(&self.prefix));
        for channel in channels.by_ref().take(slice) {
            self.after = Some(channel.name().clone());
            let is_listed = channel.log().durable().head.exists() || channel.log().is_diverged();
            if is_listed
                && self.search.finds(channel.name().as_str())
                && self.scope.covers(channel.name())
                && visit(channel).is_break()
            {
                return true;
            }
        }
        channels.next().is_none()
    }
}

/// The same as the channel's status, unless that would take a visit to very many edges.
fn newest_counts(channel: &Channel, context: &Context) -> Counts {
    let target = channel.log().durable().newest_target();
    let Some(entries) = context.ledger.book(channel.name()).map(Book::entries) else {
        return Counts::default();
    };
    if entries.has_exceptions(target)
        && let Some(edges) = Some(context.snapshot(channel.name())).filter(Snapshot::is_small)
    {
        return edges.prospect(target).counts;
    }
    entries.counts(target)
}

pub(super) fn info(channel: &Channel, context: &Context) -> ChannelInfo {
    let (log, record) = (channel.log().durable(), channel.log().record());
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

pub(in crate::machine) fn list_channels(scope: Scope, query: ChannelsQuery) -> Listing {
    let search = Search::new(query.search.as_deref());
    let mut cursor = Cursor { scope, search, prefix: query.prefix.unwrap_or_default(), after: query.after };
    let mut rows = Vec::new();
    Box::new(move |catalog| {
        let is_done = cursor.step(catalog, |channel| {
            if !query.rolling_out || channel.log().record().live_rollout().is_some() {
                rows.push(info(channel, catalog.context));
            }
            if rows.len() > page_rows(query.limit) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        let (channels, next) =
            is_done.then(|| page(rows.drain(..), query.limit, |row| row.channel.clone()))?;
        Some(Ok(Reply::Channels(ChannelList { channels, next })))
    })
}

pub(in crate::machine) fn prefix_status(scope: Scope, query: PrefixQuery) -> Listing {
    let search = Search::new(query.search.as_deref());
    let mut cursor = Cursor { scope, search, prefix: query.prefix.unwrap_or_default(), after: None };
    let (mut channels, mut converged, mut sum, mut lagging) = (0, 0, Counts::default(), Vec::new());
    let order = if query.worst_first { worst_first } else { by_name };
    Box::new(move |catalog| {
        if query.worst_first && query.after.is_some() {
            let message = "worst_first takes no `after`, since the order changes; raise `limit` to see more";
            return Some(Err(Refusal::new(ErrorCode::BadRequest, message)));
        }
        let is_done = cursor.step(catalog, |channel| {
            let counts = newest_counts(channel, catalog.context);
            channels += 1;
            add(&mut sum, &counts);
            if counts.expected > 0
                && counts.acked == counts.expected
                && !channel.log().durable().newest_target().rolling_out
            {
                converged += 1;
            } else if (counts.total > 0 || !query.with_edges) && query.after.as_ref() < Some(channel.name()) {
                let version = channel.log().record().position.version;
                lagging.push(ChannelCounts { channel: channel.name().clone(), version, counts });
            }
            ControlFlow::Continue(())
        });
        let kept = page_rows(query.limit) + 1;
        if is_done || lagging.len() > 2 * kept {
            lagging = smallest(lagging.drain(..), kept, order);
        }
        let (lagging, next) =
            is_done.then(|| page(lagging.drain(..), query.limit, |row| row.channel.clone()))?;
        let prefix = mem::take(&mut cursor.prefix);
        Some(Ok(Reply::PrefixStatus(PrefixStatus {
            prefix,
            channels,
            converged,
            counts: sum.summed(),
            lagging,
            next,
        })))
    })
}

fn by_name(left: &ChannelCounts, right: &ChannelCounts) -> Ordering {
    left.channel.cmp(&right.channel)
}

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
