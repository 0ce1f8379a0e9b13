//! Which messages each recent version had.
//!
//! Versions in a row that send one message each are kept together as a *run*, so a busy channel costs a few runs a second.

use std::collections::VecDeque;
use std::ops::Range;

use deltafan_core::Version;
use deltafan_core::results::{MessageOutcome, Room, Span, Spans};
use rangemap::RangeSet;

use super::history::make_room_for_one;

/// This covers the default history, and half an hour of a full channel that takes 1,000 messages a second.
const MAX_RUNS: usize = 1280;
/// A run remembers this many ranges of messages that it dropped. Any others seem to have gone earlier.
const MAX_DROPPED: usize = 16;

/// What one version says of messages.
#[derive(Debug, Clone, Copy)]
pub(super) struct Numbered {
    pub(super) version: Version,
    /// Its newest message, or 0 if it has none.
    pub(super) last: u64,
    /// Whether it sent that message, and perhaps others with it.
    pub(super) is_send: bool,
    /// How many it sent. Zero also if the store does not say.
    pub(super) sent: u64,
}

impl Numbered {
    /// The first message that it sent, or else its newest.
    pub(super) fn first(&self) -> u64 {
        self.last.saturating_sub(self.sent.saturating_sub(1))
    }
}

#[derive(Debug)]
struct Run {
    first: Numbered,
    /// Its newest version. After a restore, the next run does not begin with the number after it.
    until: Version,
    /// The messages that its first version took out.
    dropped: Box<[Range<u64>]>,
}

#[derive(Debug, Default)]
pub(super) struct Numbering {
    runs: VecDeque<Run>,
    newest: Version,
    /// The messages of the newest version.
    live: RangeSet<u64>,
}

impl Numbering {
    pub(super) fn push(&mut self, mut numbered: Numbered, dropped: impl IntoIterator<Item = u64>) {
        // A cancelled message is dropped again when it would have expired.
        let dropped = dropped.into_iter().filter(|number| self.live.contains(number));
        let dropped: RangeSet<u64> = dropped.map(|number| number..number + 1).collect();
        for numbers in dropped.iter() {
            self.live.remove(numbers.clone());
        }
        let before = self.of(numbered.version.previous()).filter(|before| before.version == self.newest);
        if numbered.is_send && numbered.sent == 0 {
            // Formats 1 and 2 do not store the count, so work it out from the version before.
            let last_before = before.map(|before| before.last).or((numbered.version.get() == 1).then_some(0));
            numbered.sent = last_before.map_or(1, |last| numbered.last.saturating_sub(last));
        }
        let goes_on = before
            .is_some_and(|before| before.is_send && numbered.is_send && before.last + 1 == numbered.last);
        self.newest = numbered.version;
        if !goes_on || !dropped.is_empty() {
            if self.runs.len() == MAX_RUNS {
                self.runs.pop_front();
            }
            make_room_for_one(&mut self.runs);
            let dropped = dropped.into_iter().take(MAX_DROPPED).collect();
            self.runs.push_back(Run { first: numbered, until: numbered.version, dropped });
        } else if let Some(run) = self.runs.back_mut() {
            run.until = numbered.version;
        }
    }

    pub(super) fn add_live(&mut self, number: u64) {
        self.live.insert(number..number + 1);
    }

    pub(super) fn set_live(&mut self, numbers: impl Iterator<Item = u64>) {
        self.live = numbers.map(|number| number..number + 1).collect();
    }

    pub(super) fn of(&self, version: Version) -> Option<Numbered> {
        let place = self.runs.partition_point(|run| run.first.version <= version).checked_sub(1)?;
        let Run { first, until, .. } = self.runs[place];
        // A skipped version has what the one before it had.
        let published = version.min(until);
        let sent_since = if first.is_send { published.get() - first.version.get() } else { 0 };
        let sent = if sent_since > 0 { 1 } else { first.sent };
        (version <= self.newest).then_some(Numbered { version, last: first.last + sent_since, sent, ..first })
    }

    /// The version that sent message `number`, if that is recent.
    pub(super) fn version_of(&self, number: u64) -> Option<Version> {
        let first = self.runs.iter().rfind(|run| run.first.is_send && run.first.first() <= number)?.first;
        let found = self.of(first.version.checked_add(number.saturating_sub(first.last))?)?;
        (found.is_send && (found.first()..=found.last).contains(&number)).then_some(found.version)
    }

    /// The first known version whose newest message is `number` or a later one.
    pub(super) fn first_reaching(&self, number: u64) -> Option<Version> {
        let after_a_skip =
            || self.runs.iter().find(|run| run.first.last >= number).map(|run| run.first.version);
        self.version_of(number).or_else(after_a_skip)
    }

    /// Whether the newest version has any message above `after`, up to `last`.
    pub(super) fn has_live(&self, after: u64, last: u64) -> bool {
        after < last && self.live.overlaps(&(after + 1..last + 1))
    }

    /// The first of these messages that the newest version does not have.
    pub(super) fn first_gone(&self, first: u64, last: u64) -> Option<u64> {
        self.live.gaps(&(first..last + 1)).next().map(|gap| gap.start)
    }

    /// The messages above `number` that had been sent by `version`, and that it did not have.
    pub(super) fn gone_from(&self, version: Version, number: u64) -> Spans {
        let mut spans = Spans::default();
        let last = self.of(version).map_or(0, |numbered| numbered.last);
        let numbers = number + 1..last.max(number) + 1;
        let mut gaps = self.live.gaps(&numbers);
        for gap in gaps.by_ref().take(Room::ON_EDGE.spans) {
            spans.set(Span::new(gap.start..=gap.end - 1, MessageOutcome::Expired));
        }
        if let Some(gap) = gaps.next() {
            spans.set(Span::new(gap.start..=last, MessageOutcome::Unknown));
        }
        // `version` still had the messages that later versions dropped.
        let later = self.runs.iter().rev().take_while(|run| run.first.version > version);
        for had in later.flat_map(|run| &run.dropped) {
            spans.clear(had.start..=had.end - 1);
        }
        spans
    }
}
