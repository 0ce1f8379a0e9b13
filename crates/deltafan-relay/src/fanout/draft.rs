//! Gathering the edges that said the same thing into one line of a report.

use std::{collections::BTreeMap, sync::Arc};

use deltafan_core::{ChannelName, Position, Version, protocol::Answer};
use deltafan_link::{Acked, Audited, ChannelReport, Joined, Rejected, Slots, Withdrawn};

use super::seat::{Note, Seat};

type ByVersionAndText = BTreeMap<(Version, Option<Arc<str>>), Slots>;

/// One channel's part of a report, while it is being written.
pub(super) struct Draft {
    report: ChannelReport,
    withdrawn: BTreeMap<Version, Slots>,
    acked: ByVersionAndText,
    rejected: ByVersionAndText,
    audited: BTreeMap<(u64, Position), Slots>,
}

impl Draft {
    pub(super) fn new(channel: ChannelName) -> Self {
        Self {
            report: ChannelReport::new(channel),
            withdrawn: BTreeMap::new(),
            acked: BTreeMap::new(),
            rejected: BTreeMap::new(),
            audited: BTreeMap::new(),
        }
    }

    /// Moves the seat's news into the draft.
    pub(super) fn add(&mut self, seat: &mut Seat) {
        let (slot, online) = (seat.slot, seat.is_online());
        if seat.announced.is_none() || (online && seat.announced == Some(false)) {
            self.report.joined.push(Joined {
                slot,
                edge: seat.edge.clone(),
                labels: seat.labels.clone(),
                online,
            });
        }
        seat.announced = online.then_some(true);
        if !online {
            self.report.left.insert(slot);
        }

        let said = std::mem::take(&mut seat.unreported);
        if let Some(keep) = said.keep {
            self.withdrawn.entry(keep).or_default().insert(slot);
        }
        // A seat keeps the text of its newest answer of each kind.
        let newest = seat.unsettled.answers;
        for version in said.answers.acks() {
            let result = seat.result.clone().filter(|_| version == newest.applied());
            self.acked.entry((version, result)).or_default().insert(slot);
        }
        for version in said.answers.nacks() {
            let reason = seat.reason.clone().filter(|_| version == newest.rejected());
            self.rejected.entry((version, reason)).or_default().insert(slot);
        }
        for note in std::mem::take(&mut seat.notes) {
            self.slots_for(note).insert(slot);
        }
    }

    fn slots_for(&mut self, note: Note) -> &mut Slots {
        match note {
            Note::Answer(Answer::Ack { version, result }) => {
                self.acked.entry((version, result.map(Into::into))).or_default()
            }
            Note::Answer(Answer::Nack { version, reason }) => {
                self.rejected.entry((version, Some(reason.into()))).or_default()
            }
            Note::Audited(id, position) => self.audited.entry((id, position)).or_default(),
            Note::Receiving => &mut self.report.receiving,
            Note::Superseded => &mut self.report.superseded,
        }
    }

    pub(super) fn finish(self) -> ChannelReport {
        let text = |text: Option<Arc<str>>| text.as_deref().map(str::to_owned);
        ChannelReport {
            withdrawn: lines(self.withdrawn, |keep, slots| Withdrawn { keep, slots }),
            acked: lines(self.acked, |(version, result), slots| Acked {
                version,
                result: text(result),
                slots,
            }),
            rejected: lines(self.rejected, |(version, reason), slots| Rejected {
                version,
                reason: text(reason).unwrap_or_default(),
                slots,
            }),
            audited: lines(self.audited, |(id, Position { version, digest }), slots| Audited {
                id,
                version,
                digest,
                slots,
            }),
            ..self.report
        }
    }
}

fn lines<Said, Line>(groups: BTreeMap<Said, Slots>, line: impl Fn(Said, Slots) -> Line) -> Vec<Line> {
    groups.into_iter().map(|(said, slots)| line(said, slots)).collect()
}
