//! What an edge stores of a message channel: how far it has come, what became of the messages, and which it has begun.

use deltafan_core::cursor::Due;
use deltafan_core::results::{MessageOutcome, Results, Room, Span, Spans};
use deltafan_core::{ChannelName, Version};
use serde::{Deserialize, Serialize};

/// An edge's progress through a message channel. It is stored as a list, so new fields go last. Format 1 has only the
/// first four.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Progress {
    channel: ChannelName,
    /// The last message that is dealt with.
    cursor: u64,
    /// The version in which the cursor last moved.
    version: Version,
    /// The output of the last message, which acks carry as their result.
    result: Option<String>,
    /// `None` if nothing is known of what became of the messages up to the cursor.
    #[serde(default)]
    spans: Option<Spans>,
    /// What has been begun, or has failed, beyond the cursor.
    #[serde(default)]
    tries: Vec<Tries>,
    /// Whether the cursor came from the center. A relay that lags may then have only earlier messages.
    #[serde(default)]
    is_borrowed: bool,
    /// Grows with each save, and tells the newer of two copies.
    #[serde(default)]
    serial: u64,
}

/// What is tried together: the messages after the cursor up to `last`, or the *gap* that they have left by expiring or
/// being cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Reach {
    pub(super) last: u64,
    pub(super) is_gap: bool,
}

impl Reach {
    pub(super) fn new(last: u64, kind: Kind) -> Self {
        Self { last, is_gap: kind == Kind::Gap }
    }

    pub(super) fn kind(self) -> Kind {
        if self.is_gap { Kind::Gap } else { Kind::Messages }
    }
}

/// Whether the application is given messages to run, or is told of a gap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Messages,
    Gap,
}

impl Kind {
    pub(super) fn of(due: &Due) -> Self {
        if matches!(due, Due::Missed { .. }) { Self::Gap } else { Self::Messages }
    }
}

/// The tries of one reach. See [`Tried`] for the counts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Tries {
    reach: Reach,
    unended: u32,
    failed: u32,
}

/// The earlier tries of one message or gap.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tried {
    /// How many tries were begun, and never seen to end.
    pub(super) unended: u32,
    /// How many tries have failed.
    pub(super) failed: u32,
    /// The last message of the shortest batch that has failed.
    pub(super) failed_up_to: Option<u64>,
}

impl Progress {
    /// The progress of an edge that has come as far as `cursor`, and does not know what became of those messages.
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

    /// Gives whichever of the two was saved later.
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

    /// Gives the copy to store, with a new serial.
    pub(super) fn next_save(&mut self) -> Self {
        self.serial += 1;
        self.clone()
    }

    /// Moves the cursor past `span`.
    pub(super) fn pass(&mut self, span: Span, version: Version) {
        let mut spans = self.results().spans;
        let cursor = span.last;
        if span.is_exception() || span.output.is_some() {
            spans.set(span);
            spans.trim(Room::ON_EDGE);
        }
        self.tries.retain(|tries| tries.reach.last > cursor);
        self.cursor = cursor;
        self.version = version;
        self.spans = Some(spans);
        self.is_borrowed = false;
    }

    pub(super) fn set_result(&mut self, result: Option<&str>) {
        self.result = result.map(str::to_owned);
    }

    /// Moves the cursor past messages that the center, and not the edge's own record, says are dealt with.
    pub(super) fn skip(&mut self, span: Span, version: Version) {
        self.pass(span, version);
        self.is_borrowed = true;
    }

    /// Moves the cursor back if a later version's newest message, `last`, is before it. A center that was restored from
    /// a backup uses numbers again, and those messages must not be skipped.
    pub(super) fn follow_restore(&mut self, last: u64, version: Version) {
        self.is_borrowed &= last < self.cursor;
        if last < self.cursor && version > self.version && !self.is_borrowed {
            self.spans = Some(self.results().up_to(last).spans);
            self.cursor = last;
            self.tries.clear();
        }
    }

    /// The earlier tries of the message, or of the gap, that comes after the cursor.
    pub(super) fn tried(&self, kind: Kind) -> Tried {
        let own = || self.tries.iter().filter(|tries| tries.reach.kind() == kind);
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
        for tries in self.tries.iter_mut().filter(|tries| tries.reach == reach) {
            tries.unended = tries.unended.saturating_sub(1);
        }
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
