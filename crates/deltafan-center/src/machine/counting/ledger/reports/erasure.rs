//! Removing reasons, results and outputs from the ledger when their versions or messages are erased.
//!
//! These texts may quote the erased values. The answers themselves stay, so no count changes.

use deltafan_core::Version;
use deltafan_link::ChannelReport;

use crate::machine::counting::ledger::entries::Entries;
use crate::machine::counting::ledger::entries::exceptions::{Exceptions, Numbers};
use crate::machine::counting::ledger::entry::EntryId;

/// What a channel has erased.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Erased {
    pub(crate) versions_below: Version,
    pub(crate) messages_up_to: u64,
}

impl Erased {
    /// Removes the texts from a report, since an answer to an erased version may still come at any later
    /// time.
    pub(crate) fn apply_to_report(self, report: &mut ChannelReport) {
        for acked in report.acked.iter_mut().filter(|it| it.version < self.versions_below) {
            acked.result = None;
        }
        for rejected in report.rejected.iter_mut().filter(|it| it.version < self.versions_below) {
            rejected.reason.clear();
        }
        for line in report.gave_results.iter_mut().filter(|_| self.messages_up_to > 0) {
            line.results.spans = line.results.spans.with_outputs_above(self.messages_up_to);
        }
    }

    pub(crate) fn apply_to_entries(self, entries: &mut Entries, ids: &[EntryId]) {
        let quoting = entries.shift(
            ids,
            |_| {},
            |progress, standing, _| {
                progress.result.take_if(|_| standing.answers.applied() < self.versions_below);
                standing.answers.rejected() < self.versions_below
            },
        );
        let quoting: Vec<_> = quoting.into_iter().map(|it| it.id).collect();
        entries.set_reason(&quoting, &None);
        erase_outputs(entries, ids, Numbers::Versions, self.versions_below.previous().get());
        erase_outputs(entries, ids, Numbers::Messages, self.messages_up_to);
    }
}

fn erase_outputs(entries: &mut Entries, ids: &[EntryId], numbers: Numbers, up_to: u64) {
    let numbers_of = |id: EntryId| entries.get(id)?.details.exceptions.as_deref().map(Exceptions::numbers);
    let alike: Vec<_> =
        ids.iter().filter(|id| numbers_of(**id) == Some(numbers)).map(|id| (*id, ())).collect();
    entries.change_exceptions(alike, numbers, |spans, ()| *spans = spans.with_outputs_above(up_to));
}
