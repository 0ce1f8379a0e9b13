//! What a channel's ledger keeps of edges whose entries are gone. Without this, removing an entry would
//! silently take an edge off the lists of versions that it never confirmed.

use std::collections::{BTreeMap, BTreeSet};

use deltafan_api::EdgeState;
use deltafan_core::results::MessageOutcome;
use deltafan_core::{Labels, Region, Version};
use serde::{Deserialize, Serialize};

use super::exceptions::Numbers;
use crate::machine::counting::ledger::channel_log::ChannelContext;
use crate::machine::counting::ledger::entry::Entry;
use crate::machine::counting::ledger::judging::judgement::Judgement;
use crate::machine::counting::ledger::judging::selection::Selection;
use crate::machine::counting::ledger::judging::target::Target;
use crate::machine::counting::ledger::standing::WavePlace;

/// When there are more records than this, the older half is merged and loses its detail.
const MAX_RECORDS: usize = 1024;
/// Longer labels are not kept, which bounds a record's size.
const MAX_LABEL_BYTES: usize = 256;

/// Why an entry goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    /// An operator has forgotten the edge, or it was ephemeral and said goodbye. This takes it off every
    /// list.
    Left,
    /// It has been away for long. It stays on the lists of all that it has not confirmed.
    Timer,
}

/// How an edge that is gone counts for a version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Remains {
    Left,
    Unconfirmed,
    Failed,
}

impl Remains {
    /// `None` for an edge that is off the list.
    pub(crate) fn judgement(self, target: Target) -> Option<Judgement> {
        let (state, outcome) = match self {
            Self::Left => return None,
            Self::Unconfirmed => (EdgeState::Offline, MessageOutcome::Unknown),
            Self::Failed => (EdgeState::Failed, MessageOutcome::Failed),
        };
        Some(Judgement { state, outcome: target.messages.map(|_| outcome), ..Judgement::FAILED })
    }
}

/// How a departed edge counts for the versions from `first` to `last`. Records sort by `last`, so that a
/// count of a new version visits few of them.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(crate) last: Version,
    first: Version,
    pub(crate) remains: Remains,
    pub(crate) region: Region,
    /// `None` if they are no longer known.
    labels: Option<Labels>,
}

impl Record {
    fn is_selected(&self, selection: &Selection) -> bool {
        match &self.labels {
            Some(labels) => selection.has_labels(labels),
            // With its labels gone, the edge may be one of the selected. If it has not confirmed, it must
            // keep their wait from passing.
            None => selection.is_everyone() || self.remains != Remains::Left,
        }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Departed {
    /// Each record, with the number of edges that have it.
    records: BTreeMap<Record, u64>,
    /// Up to this version the lists are no longer known, since records had to make room.
    unknown_up_to: Version,
    /// The version of the newest rollout that edges have left, and how many have left each wave's list. It is
    /// stored as a pair.
    waves: (Version, BTreeMap<u8, u64>),
}

impl Departed {
    pub(crate) fn unknown_up_to(&self) -> Version {
        self.unknown_up_to
    }

    pub(crate) fn left_wave(&self, version: Version, wave: u8) -> u64 {
        let (rollout, left) = &self.waves;
        left.get(&wave).copied().filter(|_| *rollout == version).unwrap_or(0)
    }

    /// The records that bear on `version`, each with its number of edges.
    pub(crate) fn of(&self, version: Version, selection: &Selection) -> impl Iterator<Item = (&Record, u64)> {
        // Records have no ids, so they do not count when a caller names edges. A named edge without an entry
        // counts as away instead.
        let newer = self.records.iter().rev().take_while(move |(record, _)| record.last >= version);
        newer
            .filter(move |(record, _)| record.first <= version)
            .filter(|(record, _)| !selection.names_edges() && record.is_selected(selection))
            .map(|(record, edges)| (record, *edges))
    }

    /// Takes what is to be kept of one entry.
    pub(crate) fn add(&mut self, records: Vec<Record>, place: Option<WavePlace>) {
        for record in records {
            *self.records.entry(record).or_default() += 1;
        }
        let (rollout, left) = &mut self.waves;
        if let Some(place) = place.filter(|place| place.is_listed && place.version >= *rollout) {
            if place.version > *rollout {
                *rollout = place.version;
                left.clear();
            }
            *left.entry(place.wave).or_default() += 1;
        }
        if self.records.len() > MAX_RECORDS {
            self.make_room();
        }
    }

    /// Merges old records by dropping their labels, and then drops the oldest.
    ///
    /// This may lower the count of `left` for old versions. But it never hides an edge that has not
    /// confirmed: if such a record must go, its versions can no longer be asked about.
    fn make_room(&mut self) {
        let older: Vec<_> = std::iter::from_fn(|| self.records.pop_first()).take(MAX_RECORDS / 2).collect();
        for (record, edges) in older {
            let first = if record.remains == Remains::Left { record.last } else { record.first };
            *self.records.entry(Record { first, labels: None, ..record }).or_default() += edges;
        }
        while self.records.len() > MAX_RECORDS * 3 / 4 {
            if let Some((oldest, _)) = self.records.pop_first()
                && oldest.remains != Remains::Left
            {
                self.unknown_up_to = self.unknown_up_to.max(oldest.last);
            }
        }
    }
}

/// The records to keep if the entry is removed now. They say how the edge counts for each version that lists
/// it.
pub(crate) fn records_of(entry: Entry, cause: Cause, context: &ChannelContext) -> Vec<Record> {
    let region = &context.sites[entry.standing.relay].region;
    let labels = Some(entry.labels()).filter(|labels| labels.as_str().len() <= MAX_LABEL_BYTES);
    let starts = turning_points(entry, context);
    let lasts = starts.iter().skip(1).map(|next| next.previous()).chain([context.head.version]);

    let mut records: Vec<Record> = Vec::new();
    for (first, last) in starts.iter().copied().zip(lasts) {
        let judgement = entry.judge(context.log.target(first));
        let remains = match judgement.state {
            _ if !judgement.is_expected => continue,
            _ if cause == Cause::Left => Remains::Left,
            EdgeState::Acked => Remains::Left,
            EdgeState::Failed => Remains::Failed,
            _ => Remains::Unconfirmed,
        };
        match records.last_mut() {
            Some(before) if before.remains == remains && before.last == first.previous() => {
                before.last = last
            }
            _ => {
                records.push(Record { last, first, remains, region: region.clone(), labels: labels.cloned() })
            }
        }
    }
    records
}

/// The versions at which the edge's judgement may differ from that of the version before, since the edge
/// first came. Between two of them, one judgement stands for all.
fn turning_points(entry: Entry, context: &ChannelContext) -> BTreeSet<Version> {
    let standing = entry.standing;
    let since = entry.details.since.max(1.into());
    let mut starts = BTreeSet::from([since, context.head.version]);
    let mut ends =
        vec![standing.answers.applied(), standing.failed(), standing.listed_until, standing.cursor.version];

    for undone in context.log.undone().iter().rev().take_while(|undone| undone.last >= since) {
        starts.insert(undone.first);
        ends.push(undone.last);
    }
    if let Some(exceptions) = &entry.details.exceptions {
        let version_of = |number: u64| match exceptions.numbers() {
            Numbers::Versions => Version::new(number),
            Numbers::Messages => context.log.messages()?.first_reaching(number),
        };
        for span in exceptions.telling_spans() {
            starts.extend(version_of(span.first));
            // A version that sends no message is judged by the last message before it. So a span's effect
            // lasts until the next message is sent.
            starts.extend(version_of(span.last + 1));
        }
        starts.extend(version_of(exceptions.joined() + 1));
    }
    if let Some(messages) = context.log.messages() {
        starts.extend(messages.first_reaching(standing.cursor.number + 1));
    }
    starts.extend(ends.into_iter().filter_map(|end| end.checked_add(1)));
    starts.retain(|start| (since..=context.head.version).contains(start));
    starts
}
