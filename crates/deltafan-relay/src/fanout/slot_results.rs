//! What a slot keeps of its edge's results on a message channel: the cursor and the spans.
//!
//! An edge repeats its spans in every ack, but the relay reports each span only once on a link. So edges
//! whose older spans differ can still share a line of a report.

use deltafan_core::{
    Version,
    results::{Results, Room},
};

/// The results that one line of a report gives for all of its edges.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ResultsLine {
    pub(super) version: Version,
    pub(super) results: Results,
    /// See [`GaveResults::left_out`](deltafan_link::GaveResults::left_out).
    pub(super) left_out: u64,
}

#[derive(Debug, Default)]
pub(super) struct SlotResults {
    version: Version,
    results: Results,
    /// The spans up to this message number have been reported on this link.
    reported: u64,
    /// Whether the next report must include these results.
    is_due: bool,
}

impl SlotResults {
    pub(super) fn add(&mut self, version: Version, heard: &Results) {
        // If the edge repeats an output, it may have been lost the first time, so it is reported again.
        if let Some(span) = heard.spans.iter().find(|span| span.output.is_some()) {
            self.reported = self.reported.min(span.last - 1);
        }
        self.results.merge(heard, Room::ON_SERVER);
        self.version = self.version.max(version);
        self.is_due = true;
    }

    /// What the next report must say, if anything.
    pub(super) fn take_due(&mut self) -> Option<ResultsLine> {
        if !std::mem::take(&mut self.is_due) {
            return None;
        }
        let left_out = std::mem::replace(&mut self.reported, self.results.cursor);
        Some(ResultsLine { version: self.version, results: self.results.above(left_out), left_out })
    }

    /// Has all spans reported again. After an announcement or a probe, the center may lack what it was told
    /// before.
    pub(super) fn repeat(&mut self) {
        self.reported = 0;
        self.is_due = true;
    }

    /// Frees the outputs that have been reported. Call it once the center has made those reports durable.
    pub(super) fn drop_outputs(&mut self) {
        self.results.spans = self.results.spans.with_outputs_above(self.reported);
    }
}
