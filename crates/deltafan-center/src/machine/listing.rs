//! Questions that span channels, and the paging that all lists share.

use std::ops::Bound;

use deltafan_api::{
    ChannelCounts, ChannelList, ChannelsQuery, Counts, EdgeDetail, EdgeSearch, EdgeSearchQuery, ErrorCode,
    PrefixQuery, PrefixStatus, Refusal, page_rows,
};
use deltafan_core::{ChannelName, EdgeId};

use super::channel::Channel;
use super::ledger::{Edge, add_counts};
use super::{Center, Scope};

/// Takes one page of `rows`, and the cursor of its last row if more follow.
pub(crate) fn page<Row, Cursor>(
    rows: impl Iterator<Item = Row>,
    limit: Option<u32>,
    cursor: impl Fn(&Row) -> Cursor,
) -> (Vec<Row>, Option<Cursor>) {
    let mut rows = rows.peekable();
    let taken: Vec<Row> = rows.by_ref().take(page_rows(limit)).collect();
    let next = rows.peek().and(taken.last()).map(cursor);
    (taken, next)
}

/// As [`page`], for rows in no order. Only those of the page are sorted.
pub(crate) fn page_of_unsorted<Row, Cursor: Ord + Clone>(
    rows: impl Iterator<Item = Row>,
    limit: Option<u32>,
    cursor: impl Fn(&Row) -> &Cursor,
) -> (Vec<Row>, Option<Cursor>) {
    let mut rows: Vec<Row> = rows.collect();
    let (wanted, order) = (page_rows(limit), |left: &Row, right: &Row| cursor(left).cmp(cursor(right)));
    if rows.len() > wanted {
        rows.select_nth_unstable_by(wanted, order);
        rows.truncate(wanted + 1);
    }
    rows.sort_unstable_by(order);
    page(rows.into_iter(), limit, |row| cursor(row).clone())
}

impl Center {
    fn channels_with_prefix<'a>(
        &'a self,
        scope: &'a Scope,
        prefix: &'a str,
        after: Option<&'a ChannelName>,
    ) -> impl Iterator<Item = &'a Channel> {
        let start = match after.map(ChannelName::as_str) {
            Some(after) if after >= prefix => Bound::Excluded(after),
            _ => Bound::Included(prefix),
        };
        self.channels
            .range::<str, _>((start, Bound::Unbounded))
            .map(|(_, channel)| &**channel)
            .take_while(move |channel| channel.name.as_str().starts_with(prefix))
            .filter(|channel| (channel.head.exists() || channel.is_diverged()) && scope.covers(&channel.name))
    }

    pub(super) fn list_channels(&self, scope: &Scope, query: &ChannelsQuery) -> ChannelList {
        let prefix = query.prefix.as_deref().unwrap_or_default();
        let rows = self.channels_with_prefix(scope, prefix, query.after.as_ref()).map(Channel::info);
        let (channels, next) = page(rows, query.limit, |info| info.channel.clone());
        ChannelList { channels, next }
    }

    pub(super) fn prefix_status(&self, scope: &Scope, query: PrefixQuery) -> PrefixStatus {
        let prefix = query.prefix.unwrap_or_default();
        let (mut channels, mut converged, mut sum) = (0, 0, Counts::default());
        let mut lagging = Vec::new();
        for channel in self.channels_with_prefix(scope, &prefix, None) {
            let (version, counts) = (channel.head.version(), channel.newest_counts());
            channels += 1;
            sum = add_counts(sum, counts);
            if counts.total > 0 && counts.acked == counts.total {
                converged += 1;
            } else if (counts.total > 0 || !query.with_edges)
                && query.after.as_ref() < Some(&channel.name)
                && lagging.len() <= page_rows(query.limit)
            {
                lagging.push(ChannelCounts { channel: channel.name.clone(), version, counts });
            }
        }
        let (lagging, next) = page(lagging.into_iter(), query.limit, |row| row.channel.clone());
        PrefixStatus { prefix, channels, converged, counts: sum, lagging, next }
    }

    pub(super) fn show_edge(&self, scope: &Scope, id: &EdgeId) -> Result<EdgeDetail, Refusal> {
        let detail = self.context.directory.get(id).and_then(|edge| self.describe_edge(scope, id, edge));
        detail.ok_or_else(|| Refusal::new(ErrorCode::NotFound, format!("the center knows no edge {id}")))
    }

    pub(super) fn search_edges(&self, scope: &Scope, query: &EdgeSearchQuery) -> EdgeSearch {
        let (context, search) = (&self.context, query.search.as_deref().unwrap_or_default());
        let rows = context
            .directory
            .after(query.after.as_ref())
            .filter(|(id, _)| id.as_str().contains(search))
            .filter(|(id, _)| !query.duplicate || context.duplicates.includes(id, context.now.instant))
            .filter_map(|(id, edge)| self.describe_edge(scope, id, edge));
        let (edges, next) = page(rows, query.limit, |detail| detail.edge.clone());
        EdgeSearch { edges, next }
    }

    /// `None` if the edge has no channel within `scope`.
    fn describe_edge(&self, scope: &Scope, id: &EdgeId, edge: &Edge) -> Option<EdgeDetail> {
        let context = &self.context;
        let memberships: Vec<_> = edge
            .memberships()
            .filter(|(name, _)| scope.covers(name))
            .filter_map(|(name, member)| {
                let channel = self.channels.get(name)?;
                let (member, standing) = channel.ledger.member(*member)?;
                Some((channel, member, standing))
            })
            .collect();
        let (_, latest, standing) = memberships
            .iter()
            .max_by_key(|(_, member, standing)| (standing.is_online(), member.last_contact()))?;
        let relay = &context.relays[standing.relay];
        Some(EdgeDetail {
            edge: id.clone(),
            region: relay.region.clone(),
            relay: relay.name.clone(),
            labels: latest.labels.clone(),
            online: standing.is_online(),
            last_contact: if standing.is_online() { context.now.wall_ms() } else { latest.last_contact() }
                .into(),
            duplicate: context.duplicates.includes(id, context.now.instant),
            channels: memberships
                .iter()
                .map(|(channel, member, standing)| channel.describe_membership(member, standing))
                .collect(),
        })
    }
}
