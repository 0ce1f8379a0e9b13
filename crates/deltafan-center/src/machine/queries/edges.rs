//! A channel's ledger, edge by edge.

use deltafan_api::{EdgeList, EdgeRow, EdgeState, EdgesQuery, Refusal};

use crate::machine::ledger::{Entry, Snapshot, Standing, Target};
use crate::machine::log::Committed;
use crate::machine::paging::page_of_unsorted;
use crate::machine::request::{Reply, Response};
use crate::machine::rollout::Rollout;
use crate::machine::time::WallMs;
use crate::machine::work::Work;

pub(super) fn list(log: &Committed, query: EdgesQuery, edges: Snapshot) -> Result<Work<Response>, Refusal> {
    let target = log.head.record.target(log.known_version(query.version)?);
    let published_at = log.history.published_at(target.version);
    let rollout = log.head.record.rollout.clone().filter(|_| target.rolling_out);
    Ok(Work::new(move || {
        let is_wanted = |standing: &Standing| {
            query.state.is_none_or(|state| standing.state(target) == state)
                && query.region.as_ref().is_none_or(|region| edges.site_of(standing).region == *region)
        };
        let wanted =
            edges.entries().matching(is_wanted).filter(|entry| query.after.as_ref() < Some(entry.edge()));
        let (listed, next) = page_of_unsorted(wanted, query.limit, |entry| entry.edge());
        let describe = |entry: Entry| EdgeRow {
            edge: entry.edge().clone(),
            region: edges.site_of(entry.standing).region.clone(),
            relay: edges.site_of(entry.standing).name.clone(),
            labels: entry.labels().clone(),
            state: entry.standing.state(target),
            applied_version: entry.standing.answers.applied(),
            reason: entry.reason(target).map(str::to_owned),
            result: entry.result().map(str::to_owned),
            dispatched_at: published_at
                .and_then(|at| dispatched_at(entry, target, at, rollout.as_deref()))
                .map(Into::into),
            acked_at: entry.acked_at().map(Into::into),
            duplicate: edges.is_duplicate(entry.edge()),
        };
        Ok(Reply::Edges(EdgeList { edges: listed.into_iter().map(describe).collect(), next }))
    }))
}

/// The latest of the publish, the opening of the edge's wave, and its coming online for it.
fn dispatched_at(
    entry: Entry,
    target: Target,
    published_at: WallMs,
    rollout: Option<&Rollout>,
) -> Option<WallMs> {
    let standing = entry.standing;
    let admitted_at =
        rollout.zip(standing.wave_of(target.version)).and_then(|(rollout, wave)| rollout.opened_at(wave));
    let came_before_ack =
        standing.state(target) != EdgeState::Acked || Some(entry.seen_at()) <= entry.acked_at();
    let came_at = (standing.is_online() && came_before_ack).then_some(entry.seen_at());
    Some(published_at).max(admitted_at).max(came_at).filter(|_| standing.is_expected(target))
}
