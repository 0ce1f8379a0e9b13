//! Gathering the edges that said the same thing into one line of a report.

use std::{collections::BTreeMap, sync::Arc};

use deltafan_core::{ChannelName, Position, Version, protocol::Answer};
use deltafan_link::{
    Accounted, Acked, Announcement, Audited, ChannelReport, Rejected, Slots, Unaudited, Unchecked, Withdrawn,
};

use super::slot::{Note, Slot};
use super::slot_results::ResultsLine;

type ByVersionAndText = BTreeMap<(Version, Option<Arc<str>>), Slots>;

/// One channel's part of a report, while it is being written.
pub(super) struct Draft {
    report: ChannelReport,
    withdrawn: BTreeMap<Version, Slots>,
    unchecked: BTreeMap<Position, Slots>,
    accounted: BTreeMap<ResultsLine, Slots>,
    acked: ByVersionAndText,
    rejected: ByVersionAndText,
    audited: BTreeMap<(u64, Position), Slots>,
    unaudited: BTreeMap<u64, Slots>,
}

impl Draft {
    pub(super) fn new(channel: ChannelName) -> Self {
        Self {
            report: ChannelReport::new(channel),
            withdrawn: BTreeMap::new(),
            unchecked: BTreeMap::new(),
            accounted: BTreeMap::new(),
            acked: BTreeMap::new(),
            rejected: BTreeMap::new(),
            audited: BTreeMap::new(),
            unaudited: BTreeMap::new(),
        }
    }

    /// Moves the slot's unreported changes into the draft.
    pub(super) fn add(&mut self, slot: &mut Slot) {
        let (number, online) = (slot.number, slot.is_online());
        if slot.announced.is_none() || (online && slot.announced == Some(false)) {
            self.report.announced.push(Announcement {
                slot: number,
                edge: slot.edge.clone(),
                labels: slot.labels.clone(),
                token: (!slot.token_is_bound).then(|| slot.token.clone()),
                presence: slot.presence,
                only_receives: slot.only_receives,
                release: slot.release.clone(),
                online,
            });
            slot.results.iter_mut().for_each(|results| results.repeat());
        }
        slot.announced = online.then_some(true);
        if !online {
            self.report.left.insert(number);
        }
        if slot.said_goodbye {
            self.report.goodbye.insert(number);
        }
        if let Some(results) = slot.results.as_mut().and_then(|results| results.take_due()) {
            self.accounted.entry(results).or_default().insert(number);
        }

        let answered = std::mem::take(&mut slot.unreported);
        if let Some(keep) = answered.keep {
            self.withdrawn.entry(keep).or_default().insert(number);
        }
        // A slot keeps the text of its newest answer of each kind.
        let newest = slot.unsettled.answers;
        for version in answered.answers.acks() {
            let result = slot.result.clone().filter(|_| version == newest.applied());
            self.acked.entry((version, result)).or_default().insert(number);
        }
        for version in answered.answers.nacks() {
            let reason = slot.reason.clone().filter(|_| version == newest.rejected());
            self.rejected.entry((version, reason)).or_default().insert(number);
        }
        for note in std::mem::take(&mut slot.notes) {
            self.add_note(note, number);
        }
    }

    /// How many announcements and sets of slots it has. Its cost to the center grows with these.
    pub(super) fn lines(&self) -> usize {
        self.report.announced.len()
            + self.withdrawn.len()
            + self.unchecked.len()
            + self.accounted.len()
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
                self.acked.entry((version, result.map(Into::into))).or_default()
            }
            Note::Answer(Answer::Nack { version, reason }) => {
                self.rejected.entry((version, Some(reason.into()))).or_default()
            }
            Note::Answer(Answer::Results { version, results }) => {
                self.accounted.entry(ResultsLine { version, results: *results, left_out: 0 }).or_default()
            }
            Note::Unchecked(position) => self.unchecked.entry(position).or_default(),
            Note::Audited(id, position) => self.audited.entry((id, position)).or_default(),
            Note::Unaudited(id) => self.unaudited.entry(id).or_default(),
            Note::Receiving => &mut self.report.receiving,
            Note::Superseded => &mut self.report.superseded,
        };
        slots.insert(number);
    }

    pub(super) fn finish(self) -> ChannelReport {
        let text = |text: Option<Arc<str>>| text.as_deref().map(str::to_owned);
        ChannelReport {
            withdrawn: lines(self.withdrawn, |keep, slots| Withdrawn { keep, slots }),
            unchecked: lines(self.unchecked, |position, slots| Unchecked { position, slots }),
            accounted: lines(self.accounted, |ResultsLine { version, results, left_out }, slots| Accounted {
                version,
                results,
                left_out,
                slots,
            }),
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
            unaudited: lines(self.unaudited, |id, slots| Unaudited { id, slots }),
            ..self.report
        }
    }
}

fn lines<Key, Line>(groups: BTreeMap<Key, Slots>, line: impl Fn(Key, Slots) -> Line) -> Vec<Line> {
    groups.into_iter().map(|(key, slots)| line(key, slots)).collect()
}
