//! Gathering the edges that said the same thing into one line of a report.

use std::{collections::BTreeMap, sync::Arc};

use deltafan_core::{ChannelName, Position, Version, protocol::Answer};
use deltafan_link::{
    Acked, Announcement, Audited, ChannelReport, GaveResults, Rejected, Slots, Unaudited, Unchecked,
    Withdrawn,
};

use super::slot::{Note, Slot};
use super::slot_results::ResultsLine;

/// What the edges of one line of acks or nacks have said.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct AnswerLine {
    version: Version,
    /// The result of an ack, or the reason of a nack.
    text: Option<Arc<str>>,
}

impl AnswerLine {
    fn owned_text(&self) -> Option<String> {
        self.text.as_deref().map(str::to_owned)
    }
}

/// What the edges of one line have reported for an audit.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct AuditLine {
    id: u64,
    position: Position,
}

/// One channel's part of a report, while it is being written.
pub(super) struct Draft {
    report: ChannelReport,
    withdrawn: BTreeMap<Version, Slots>,
    unchecked: BTreeMap<Position, Slots>,
    gave_results: BTreeMap<ResultsLine, Slots>,
    acked: BTreeMap<AnswerLine, Slots>,
    rejected: BTreeMap<AnswerLine, Slots>,
    audited: BTreeMap<AuditLine, Slots>,
    unaudited: BTreeMap<u64, Slots>,
}

impl Draft {
    pub(super) fn new(channel: ChannelName) -> Self {
        Self {
            report: ChannelReport::new(channel),
            withdrawn: BTreeMap::new(),
            unchecked: BTreeMap::new(),
            gave_results: BTreeMap::new(),
            acked: BTreeMap::new(),
            rejected: BTreeMap::new(),
            audited: BTreeMap::new(),
            unaudited: BTreeMap::new(),
        }
    }

    /// Moves the slot's unreported changes into the draft.
    pub(super) fn add(&mut self, slot: &mut Slot) {
        let number = slot.number;
        let online = slot.is_online();
        if !slot.is_announced {
            self.report.announced.push(Announcement {
                slot: number,
                edge: slot.edge.clone(),
                profile: slot.profile.clone(),
                has_subscribed: slot.has_subscribed,
                token: (!slot.token_is_bound).then(|| slot.token.clone()),
                online,
            });
            if let Some(results) = &mut slot.results {
                results.repeat();
            }
        }
        // The center frees the slot of an edge that is not online, so any later news must announce it again.
        slot.is_announced = online;
        if !online {
            self.report.left.insert(number);
        }
        if slot.said_goodbye {
            self.report.goodbye.insert(number);
        }
        if let Some(results) = slot.results.as_mut().and_then(|results| results.take_due()) {
            self.gave_results.entry(results).or_default().insert(number);
        }

        self.add_answers(slot);
        for note in std::mem::take(&mut slot.notes) {
            self.add_note(note, number);
        }
    }

    fn add_answers(&mut self, slot: &mut Slot) {
        let number = slot.number;
        let answered = std::mem::take(&mut slot.unreported);
        if let Some(keep) = answered.keep {
            self.withdrawn.entry(keep).or_default().insert(number);
        }
        // A slot keeps only the result of its newest ack and the reason of its newest nack.
        let newest = slot.unsettled.answers;
        for version in answered.answers.acks() {
            let result = slot.result.clone().filter(|_| version == newest.applied());
            self.acked.entry(AnswerLine { version, text: result }).or_default().insert(number);
        }
        for version in answered.answers.nacks() {
            let reason = slot.reason.clone().filter(|_| version == newest.rejected());
            self.rejected.entry(AnswerLine { version, text: reason }).or_default().insert(number);
        }
    }

    /// How many announcements and sets of slots it has. Its cost to the center grows with these.
    pub(super) fn lines(&self) -> usize {
        self.report.announced.len()
            + self.withdrawn.len()
            + self.unchecked.len()
            + self.gave_results.len()
            + self.acked.len()
            + self.rejected.len()
            + self.audited.len()
            + self.unaudited.len()
    }

    fn add_note(&mut self, note: Note, number: u32) {
        let slots = match note {
            Note::Answer(Answer::Ack { version, result, results, .. }) => {
                if let Some(results) = results {
                    self.add_note(Note::Answer(Answer::Results { version, results }), number);
                }
                self.acked.entry(AnswerLine { version, text: result.map(Into::into) }).or_default()
            }
            Note::Answer(Answer::Nack { version, reason }) => {
                self.rejected.entry(AnswerLine { version, text: Some(reason.into()) }).or_default()
            }
            Note::Answer(Answer::Results { version, results }) => {
                self.gave_results.entry(ResultsLine { version, results: *results, left_out: 0 }).or_default()
            }
            Note::Unchecked(position) => self.unchecked.entry(position).or_default(),
            Note::Audited { id, position } => self.audited.entry(AuditLine { id, position }).or_default(),
            Note::Unaudited(id) => self.unaudited.entry(id).or_default(),
            Note::Receiving => &mut self.report.receiving,
            Note::Superseded => &mut self.report.superseded,
        };
        slots.insert(number);
    }

    pub(super) fn finish(self) -> ChannelReport {
        ChannelReport {
            withdrawn: lines(self.withdrawn, |keep, slots| Withdrawn { keep, slots }),
            unchecked: lines(self.unchecked, |position, slots| Unchecked { position, slots }),
            gave_results: lines(self.gave_results, |line, slots| GaveResults {
                version: line.version,
                results: line.results,
                left_out: line.left_out,
                slots,
            }),
            acked: lines(self.acked, |line, slots| Acked {
                version: line.version,
                result: line.owned_text(),
                slots,
            }),
            rejected: lines(self.rejected, |line, slots| Rejected {
                version: line.version,
                reason: line.owned_text().unwrap_or_default(),
                slots,
            }),
            audited: lines(self.audited, |line, slots| Audited {
                id: line.id,
                version: line.position.version,
                digest: line.position.digest,
                slots,
            }),
            unaudited: lines(self.unaudited, |id, slots| Unaudited { id, slots }),
            ..self.report
        }
    }
}

fn lines<Key, Line>(groups: BTreeMap<Key, Slots>, line: impl Fn(Key, Slots) -> Line) -> Vec<Line> {
    groups.into_iter().map(|(key, slots)| line(key, slots)).collect()
}
