//! A channel's ledger, edge by edge.

use deltafan_api::{EdgeList, EdgeRow, EdgeState, EdgesQuery};

use crate::machine::asking::paging::{Page, page_of_unsorted};
use crate::machine::asking::read::{ChannelNeed, Prepared, Read, ReadNeeds};
use crate::machine::asking::reply::{ReplyBody, ShownEdges};
use crate::machine::asking::request::LedgerNeed;
use crate::machine::counting::ledger::{Entry, Selection, Snapshot, Target};
use crate::machine::counting::rollout::Rollout;
use crate::machine::publishing::log::Committed;
use crate::machine::running::time::WallMs;
use crate::machine::running::work::Work;

impl Read<EdgeList> {
    /// Lists the channel's edges, and how each stands with a version.
    pub fn edges(query: EdgesQuery) -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::Needed, channel: ChannelNeed::HasVersion, shows_values: false };
        Self::new(needs, move |channel, context| {
            list_edges(channel.log().durable(), query, context.snapshot(channel.name()))
        })
    }
}

impl ReplyBody for EdgeList {
    fn shown_edges(&self) -> ShownEdges<'_> {
        // The list does not name its channel.
        ShownEdges::OfAnyChannel
    }
}

fn list_edges(log: &Committed, query: EdgesQuery, edges: Snapshot) -> Prepared<EdgeList> {
    let edges = edges.narrowed(Selection::new(&query.label, &query.edge));
    let target = edges.aim(log.known_target(query.version)?);
    let published_at = log.history.published_at(target.version);
    let rollout = log.head.record.rollout.clone().filter(|_| target.rolling_out);
    Ok(Work::new(move || {
        let wanted = edges.selected().filter(|entry| {
            query.after.as_ref() < Some(entry.edge())
                && query.state.is_none_or(|state| entry.judge(target).state == state)
                && query.region.as_ref().is_none_or(|region| edges.site_of(entry.standing).region == *region)
        });
        let Page { rows, next } = page_of_unsorted(wanted, query.limit, |entry| entry.edge());
        let describe = |entry: Entry| EdgeRow {
            applied_version: entry.standing.answers.applied(),
            reason: entry.reason(target).map(str::to_owned),
            result: entry.result(target).map(str::to_owned),
            dispatched_at: published_at
                .and_then(|at| dispatched_at(entry, target, at, rollout.as_deref()))
                .map(Into::into),
            acked_at: entry.acked_at().map(Into::into),
            duplicate: edges.is_duplicate(entry.edge()),
            ..EdgeRow::new(
                entry.edge().clone(),
                edges.site_of(entry.standing).region.clone(),
                edges.site_of(entry.standing).name.clone(),
                entry.profile().clone(),
                entry.judge(target).state,
            )
        };
        Ok(EdgeList { edges: rows.into_iter().map(describe).collect(), next })
    }))
}

/// When a version was sent an edge's way, if it was. That is the latest of three times: the publish, the opening
/// of the edge's wave, and the edge's coming online.
fn dispatched_at(
    entry: Entry,
    target: Target,
    published_at: WallMs,
    rollout: Option<&Rollout>,
) -> Option<WallMs> {
    let standing = entry.standing;
    let judgement = entry.judge(target);
    let was_away = standing.is_offline() && standing.listed_until < target.version;
    if !judgement.is_expected || was_away {
        return None;
    }
    let place = standing.place_in(target.version);
    let admitted_at = rollout.zip(place).and_then(|(rollout, place)| rollout.opened_at(place.wave));
    let came_before_ack = judgement.state != EdgeState::Acked || Some(entry.seen_at()) <= entry.acked_at();
    let came_at = (standing.is_online() && came_before_ack).then_some(entry.seen_at());
    Some(published_at).max(admitted_at).max(came_at)
}
