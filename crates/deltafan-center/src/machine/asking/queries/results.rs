//! What became of one message, edge by edge.

use deltafan_api::{EdgeResult, MessageCounts, MessageResults, Refusal, ResultsQuery};

use crate::machine::asking::paging::page_of_unsorted;
use crate::machine::asking::request::{Reply, Response};
use crate::machine::counting::ledger::{Entry, Selection, Snapshot};
use crate::machine::counting::status::Subject;
use crate::machine::publishing::log::Committed;
use crate::machine::running::work::Work;

pub(super) fn list(
    log: &Committed,
    number: u64,
    query: ResultsQuery,
    edges: Snapshot,
) -> Result<Work<Response>, Refusal> {
    let (channel, target) = (log.channel.clone(), log.target_of_message(number)?);
    let edges = edges.narrowed(Selection::new(&query.label, &query.edge));
    let target = edges.aim(target);
    let knows_list = Subject::Message(number).target(log, edges.entries()).is_ok();
    let partial = !knows_list && edges.may_lack_departed();
    Ok(Work::new(move || {
        let mut counts = MessageCounts::default();
        let judged = edges.selected().filter_map(|entry| Some((entry, entry.judge(target).outcome?)));
        let wanted =
            judged.inspect(|(_, outcome)| *counts.of_mut(*outcome) += 1).filter(|(entry, outcome)| {
                query.outcome.is_none_or(|wanted| wanted == *outcome)
                    && query.after.as_ref() < Some(entry.edge())
            });
        let (listed, next) = page_of_unsorted(wanted, query.limit, |(entry, _)| entry.edge());
        let describe = |(entry, outcome): (Entry, _)| EdgeResult {
            edge: entry.edge().clone(),
            outcome,
            output: entry.output(target).map(str::to_owned),
        };
        let left = if partial { 0 } else { edges.count_departed(target, &mut counts) };
        let edges = listed.into_iter().map(describe).collect();
        Ok(Reply::Results(MessageResults { channel, number, counts, left, partial, edges, next }))
    }))
}
