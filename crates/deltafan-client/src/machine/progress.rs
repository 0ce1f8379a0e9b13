//! What an edge stores of a message channel: how far it has come, what became of the messages, and which it has begun.

use deltafan_core::results::{MessageOutcome, Results, Room, Span, Spans};
use deltafan_core::{ChannelName, Version};
use serde::{Deserialize, Serialize};

/// Stored as a list, so new fields go last. Format 1 has the first four.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Progress {
    channel: ChannelName,
    cursor: u64,
    /// The version in which the cursor last moved.
    version: Version,
    result: Option<String>,
    #[serde(default)]
    spans: Option<Spans>,
    #[serde(default)]
    tries: Vec<Tries>,
    /// The cursor came from the center, so a relay that lags may have only earlier messages.
    #[serde(default)]
    is_borrowed: bool,
    /// Grows with each save, and tells the newer of two copies.
    #[serde(default)]
    serial: u64,
}

/// The messages from the cursor up to `last`, or the gap that they have left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Reach {
    pub(super) last: u64,
    pub(super) is_gap: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Tries {
    reach: Reach,
    unended: u32,
    failed: u32,
}

/// The earlier tries of one message or gap.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tried {
    /// Those that were begun, and whose end was never seen.
    pub(super) unended: u32,
    pub(super) failed: u32,
    /// The last message of the shortest batch that has failed.
    pub(super) failed_up_to: Option<u64>,
}

impl Progress {
    /// For an edge that has come as far as `cursor`, and remembers nothing of the way.
    pub(super) fn at(channel: ChannelName, cursor: u64, version: Version, result: Option<String>) -> Self {
        Self {
            channel,
            cursor,
            version,
            result,
            spans: None,
            tries: Vec::new(),
            is_borrowed: false,
            serial: 0,
        }
    }

    /// The one that was saved later.
    #[must_use]
    pub fn or_later(self, other: Option<Self>) -> Self {
        other.filter(|other| other.channel == self.channel && other.serial > self.serial).unwrap_or(self)
    }

    /// Grows with each save.
    pub(crate) fn serial(&self) -> u64 {
        self.serial
    }

    /// Whether no message has been begun or passed yet.
    pub(super) fn is_blank(&self) -> bool {
        self.cursor == 0 && self.tries.is_empty()
    }

    pub(super) fn channel(&self) -> &ChannelName {
        &self.channel
    }

    pub(super) fn cursor(&self) -> u64 {
        self.cursor
    }

    pub(super) fn version(&self) -> Version {
        self.version
    }

    pub(super) fn result(&self) -> Option<String> {
        self.result.clone()
    }

    pub(super) fn results(&self) -> Results {
        let spans = self.spans.clone().unwrap_or_else(|| {
            let mut spans = Spans::default();
            spans.set(Span::new(1..=self.cursor, MessageOutcome::Unknown));
            spans
        });
        Results { cursor: self.cursor, spans }
    }

    pub(super) fn next_save(&mut self) -> Self {
        self.serial += 1;
        self.clone()
    }

    /// Moves the cursor past `span`.
    pub(super) fn pass(&mut self, span: Span, version: Version) {
        let (mut spans, cursor) = (self.results().spans, span.last);
        if span.is_exception() || span.output.is_some() {
            spans.set(span);
            spans.trim(Room::ON_EDGE);
        }
        self.tries.retain(|tries| tries.reach.last > cursor);
        (self.cursor, self.version, self.spans, self.is_borrowed) = (cursor, version, Some(spans), false);
    }

    pub(super) fn set_result(&mut self, result: Option<&str>) {
        self.result = result.map(str::to_owned);
    }

    /// Passes messages on the center's word.
    pub(super) fn skip(&mut self, span: Span, version: Version) {
        self.pass(span, version);
        self.is_borrowed = true;
    }

    /// A center that was restored from a backup uses numbers again, and those must not be skipped.
    pub(super) fn follow_restore(&mut self, last: u64, version: Version) {
        self.is_borrowed &= last < self.cursor;
        if last < self.cursor && version > self.version && !self.is_borrowed {
            (self.spans, self.cursor) = (Some(self.results().up_to(last).spans), last);
            self.tries.clear();
        }
    }

    /// Of what comes next.
    pub(super) fn tried(&self, is_gap: bool) -> Tried {
        let own = || self.tries.iter().filter(|tries| tries.reach.is_gap == is_gap);
        Tried {
            unended: own().map(|tries| tries.unended).sum(),
            failed: own().map(|tries| tries.failed).fold(0, u32::saturating_add),
            failed_up_to: own().filter(|tries| tries.failed > 0).map(|tries| tries.reach.last).min(),
        }
    }

    /// The last message that may have been begun and not ended.
    pub(super) fn unended_up_to(&self) -> u64 {
        let unended = self.tries.iter().filter(|tries| !tries.reach.is_gap && tries.unended > 0);
        unended.map(|tries| tries.reach.last).max().unwrap_or(0)
    }

    /// The end of the shortest gap that was begun and not ended.
    pub(super) fn shortest_unended_gap(&self) -> u64 {
        let unended = self.tries.iter().filter(|tries| tries.reach.is_gap && tries.unended > 0);
        unended.map(|tries| tries.reach.last).min().unwrap_or(u64::MAX)
    }

    pub(super) fn begin(&mut self, reach: Reach) {
        self.tries_of(reach).unended += 1;
    }

    /// Takes back a [`Self::begin`], as far as the cursor has not passed it.
    pub(super) fn end(&mut self, reach: Reach) {
        self.tries
            .iter_mut()
            .filter(|it| it.reach == reach)
            .for_each(|it| it.unended = it.unended.saturating_sub(1));
        self.tries.retain(|tries| tries.unended > 0 || tries.failed > 0);
    }

    pub(super) fn fail(&mut self, reach: Reach) {
        let tries = self.tries_of(reach);
        tries.failed = tries.failed.saturating_add(1);
    }

    fn tries_of(&mut self, reach: Reach) -> &mut Tries {
        let place = self.tries.iter().position(|tries| tries.reach == reach).unwrap_or_else(|| {
            self.tries.push(Tries { reach, unended: 0, failed: 0 });
            self.tries.len() - 1
        });
        &mut self.tries[place]
    }
}
