//! What a slot keeps of its edge's results.
//!
//! An edge repeats its exceptions in every ack. They go up once on each link, so that edges with different
//! pasts still share a line of a report.

use deltafan_core::{
    Version,
    results::{Results, Room},
};

/// What one line of a report says of its edges.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ResultsLine {
    pub(super) version: Version,
    pub(super) results: Results,
    /// See [`Accounted::left_out`](deltafan_link::Accounted::left_out).
    pub(super) left_out: u64,
}

#[derive(Debug, Default)]
pub(super) struct SlotResults {
    version: Version,
    results: Results,
    /// The spans up to this number have gone up on this link.
    reported: u64,
    is_due: bool,
}

impl SlotResults {
    pub(super) fn add(&mut self, version: Version, heard: &Results) {
        // An output that is repeated may have been lost the first time.
        let first_output = heard.spans.iter().find(|span| span.output.is_some());
        self.reported = first_output.map_or(self.reported, |span| self.reported.min(span.last - 1));
        self.results.merge(heard, Room::ON_SERVER);
        (self.version, self.is_due) = (self.version.max(version), true);
    }

    /// What the next report must say, if anything.
    pub(super) fn take_due(&mut self) -> Option<ResultsLine> {
        std::mem::take(&mut self.is_due).then(|| {
            let reported = std::mem::replace(&mut self.reported, self.results.cursor);
            ResultsLine { version: self.version, results: self.results.above(reported), left_out: reported }
        })
    }

    /// Follows an announcement or a probe, since the center may lack what it was told before.
    pub(super) fn repeat(&mut self) {
        (self.reported, self.is_due) = (0, true);
    }

    /// The center has made all of it durable.
    pub(super) fn drop_outputs(&mut self) {
        self.results.spans = self.results.spans.with_outputs_above(self.reported);
    }
}
