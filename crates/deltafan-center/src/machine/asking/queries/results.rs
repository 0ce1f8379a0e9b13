//! What became of one message, edge by edge.

use deltafan_api::{EdgeResult, MessageCounts, MessageResults, ResultsQuery};

use crate::machine::asking::paging::{Page, page_of_unsorted};
use crate::machine::asking::read::{ChannelNeed, Prepared, Read, ReadNeeds};
use crate::machine::asking::reply::{ReplyBody, ShownEdges};
use crate::machine::asking::request::LedgerNeed;
use crate::machine::counting::ledger::{Selection, Snapshot};
use crate::machine::counting::status::Subject;
use crate::machine::publishing::log::Committed;
use crate::machine::running::work::Work;

impl Read<MessageResults> {
    /// Gives the outcome and the output on each edge of the message with this number.
    pub fn results(number: u64, query: ResultsQuery) -> Self {
        let needs =
            ReadNeeds { ledger: LedgerNeed::Needed, channel: ChannelNeed::HasVersion, shows_values: false };
        Self::new(needs, move |channel, context| {
            list_results(channel.log().durable(), number, query, context.snapshot(channel.name()))
        })
    }
}

impl ReplyBody for MessageResults {
    fn shown_edges(&self) -> ShownEdges<'_> {
        ShownEdges::Of(&self.channel)
    }
}

fn list_results(
    log: &Committed,
    number: u64,
    query: ResultsQuery,
    edges: Snapshot,
) -> Prepared<MessageResults> {
    let channel = log.channel.clone();
    let target = log.target_of_message(number)?;
    let edges = edges.narrowed(Selection::new(&query.label, &query.edge));
    let target = edges.aim(target);
    // The ledger knows which edges have left only for the versions whose lists it still has.
    let knows_list = Subject::Message(number).target(log, edges.entries()).is_ok();
    let partial = !knows_list && edges.may_lack_departed();
    Ok(Work::new(move || {
        // One pass both counts every selected edge and picks those for the page.
        let mut counts = MessageCounts::default();
        let wanted = edges.selected().filter_map(|entry| {
            let outcome = entry.judge(target).outcome?;
            *counts.of_mut(outcome) += 1;
            let is_wanted = query.outcome.is_none_or(|wanted| wanted == outcome)
                && query.after.as_ref() < Some(entry.edge());
            is_wanted.then_some((entry, outcome))
        });
        let Page { rows, next } = page_of_unsorted(wanted, query.limit, |(entry, _)| entry.edge());
        let mut listed = Vec::with_capacity(rows.len());
        for (entry, outcome) in rows {
            let output = entry.output(target).map(str::to_owned);
            listed.push(EdgeResult { edge: entry.edge().clone(), outcome, output });
        }
        let left = if partial { 0 } else { edges.count_departed(target, &mut counts) };
        Ok(MessageResults { channel, number, counts, left, partial, edges: listed, next })
    }))
}
