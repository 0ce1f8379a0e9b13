//! Taking reasons, results and outputs out of the ledger, once what they speak of is erased.
//!
//! They may quote its values. The answers themselves stay, so no count changes.

use deltafan_core::Version;
use deltafan_link::ChannelReport;

use super::entries::Entries;
use super::entry::EntryId;
use super::past::Past;

/// What a channel has erased.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Erased {
    pub(crate) versions_below: Version,
    pub(crate) messages_up_to: u64,
}

impl Erased {
    /// Answers to an erased version may come at any time later.
    pub(super) fn apply_to_report(self, report: &mut ChannelReport) {
        for acked in report.acked.iter_mut().filter(|it| it.version < self.versions_below) {
            acked.result = None;
        }
        for rejected in report.rejected.iter_mut().filter(|it| it.version < self.versions_below) {
            rejected.reason.clear();
        }
        for line in report.accounted.iter_mut().filter(|_| self.messages_up_to > 0) {
            line.results.spans = line.results.spans.with_outputs_above(self.messages_up_to);
        }
    }

    pub(super) fn apply_to_entries(self, entries: &mut Entries, ids: &[EntryId]) {
        let quoting = entries.shift(
            ids,
            |_| {},
            |progress, standing, _| {
                progress.result.take_if(|_| standing.answers.applied() < self.versions_below);
                standing.answers.rejected() < self.versions_below
            },
        );
        entries.set_reason(&quoting.into_iter().map(|(id, _)| id).collect::<Vec<_>>(), &None);
        for (of_messages, up_to) in
            [(false, self.versions_below.previous().get()), (true, self.messages_up_to)]
        {
            let kind_of = |id: &EntryId| entries.get(*id)?.details.past.as_deref().map(Past::is_of_messages);
            let alike: Vec<_> =
                ids.iter().filter(|id| kind_of(id) == Some(of_messages)).map(|id| (*id, ())).collect();
            entries.change_pasts(alike, of_messages, |spans, _, ()| *spans = spans.with_outputs_above(up_to));
        }
    }
}
