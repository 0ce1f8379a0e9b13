//! An entry's exceptions: what its edge made of single versions or messages, where its newest answers no
//! longer tell.
//!
//! For example, an ack of version 7 hides that the edge rejected version 6, and a cursor hides that a message
//! failed. Most entries have no exceptions, and entries with equal ones share a copy.

use std::ops::RangeInclusive;
use std::sync::Arc;

use deltafan_core::Version;
use deltafan_core::results::{MessageOutcome, Room, Span, Spans};
use serde::{Deserialize, Serialize};

use crate::machine::counting::ledger::judging::target::{Messages, Target};

/// How much of an edge's reasons is kept. Older reasons are in the counts that history stores for each
/// version.
const ROOM_FOR_VERSIONS: Room = Room { output_bytes: 6 * 1024, ..Room::ON_SERVER };

/// What the numbers in an entry's exceptions stand for. A channel may change its kind after a deletion.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Numbers {
    #[default]
    Versions,
    Messages,
}

/// What an edge made of a version that a later ack hides.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Verdict {
    /// It had the version's change in service, before that was rolled back.
    Applied,
    Rejected,
    /// It was on the list, and had not answered when the version was rolled back.
    Missed,
}

/// Verdicts are kept in the same spans as the outcomes of messages. Only these two functions know how.
impl Verdict {
    pub(crate) fn on(self, versions: RangeInclusive<Version>) -> Span {
        let outcome = match self {
            Self::Applied => MessageOutcome::Ran,
            Self::Rejected => MessageOutcome::Failed,
            Self::Missed => MessageOutcome::Pending,
        };
        Span::new(versions.start().get()..=versions.end().get(), outcome)
    }

    fn of(span: &Span) -> Self {
        match span.outcome {
            MessageOutcome::Ran => Self::Applied,
            MessageOutcome::Pending => Self::Missed,
            // Spans that had to be joined to save room count as rejected too.
            _ => Self::Rejected,
        }
    }
}

/// Messages that an edge has passed without running them.
pub(crate) struct PassedOver<'a> {
    pub(crate) span: &'a Span,
    /// The messages were gone before the edge first came, or it chose to start after them. So they do not
    /// count against it.
    pub(crate) is_from_before_it_came: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Exceptions {
    of_messages: bool,
    /// The newest message when the center first saw the edge.
    joined: u64,
    spans: Spans,
}

pub(crate) type SharedExceptions = Option<Arc<Exceptions>>;

impl Exceptions {
    /// The exceptions of a new edge on a message channel, whose newest message is `joined`.
    pub(crate) fn joining_at(joined: u64) -> SharedExceptions {
        (joined > 0).then(|| Arc::new(Self { of_messages: true, joined, spans: Spans::default() }))
    }

    pub(crate) fn joined(&self) -> u64 {
        self.joined
    }

    pub(crate) fn numbers(&self) -> Numbers {
        if self.of_messages { Numbers::Messages } else { Numbers::Versions }
    }

    /// A changed copy of `exceptions`. If they were about the other kind of numbers, it starts from none.
    pub(crate) fn changed(
        exceptions: &SharedExceptions,
        numbers: Numbers,
        change: impl FnOnce(&mut Spans),
    ) -> SharedExceptions {
        let of_messages = numbers == Numbers::Messages;
        let same_kind = exceptions.as_deref().filter(|exceptions| exceptions.numbers() == numbers);
        let mut next = same_kind.cloned().unwrap_or(Self { of_messages, ..Self::default() });
        change(&mut next.spans);
        next.spans.trim(if of_messages { Room::ON_SERVER } else { ROOM_FOR_VERSIONS });
        (next.joined > 0 || next.spans != Spans::default()).then(|| Arc::new(next))
    }

    pub(crate) fn verdict_on(&self, target: Target) -> Option<Verdict> {
        self.span_for_version(target).map(Verdict::of)
    }

    /// The span for a version that is superseded. For the newest version only the standing counts, because
    /// the edge may have taken back its answer to that one.
    pub(crate) fn span_for_version(&self, target: Target) -> Option<&Span> {
        self.spans.get(target.version.get()).filter(|_| target.is_superseded && !self.of_messages)
    }

    /// The span of one message, which has its output.
    pub(crate) fn span_for_message(&self, number: u64) -> Option<&Span> {
        self.spans.get(number).filter(|_| self.of_messages)
    }

    /// The first of `messages` that the edge has passed without running it, if there is one.
    pub(crate) fn first_passed_over(&self, messages: Messages) -> Option<PassedOver<'_>> {
        let overlaps = |span: &&Span| span.first <= messages.last && messages.first <= span.last;
        let span = self.telling_spans().find(overlaps).filter(|_| self.of_messages)?;
        Some(PassedOver { span, is_from_before_it_came: self.excuses(span, span.first.max(messages.first)) })
    }

    /// The spans that change a judgement, in order. A span of messages that ran does not, since the cursor
    /// already says so.
    pub(crate) fn telling_spans(&self) -> impl Iterator<Item = &Span> {
        self.spans.iter().filter(|span| span.is_exception() || !self.of_messages)
    }

    /// Whether message `number` of `span` was gone before the edge came. If the span has an output, the edge
    /// did try it.
    pub(crate) fn excuses(&self, span: &Span, number: u64) -> bool {
        let was_skipped = matches!(span.outcome, MessageOutcome::Expired | MessageOutcome::Cancelled);
        number <= self.joined && was_skipped && span.output.is_none()
    }
}

/// Adds `span` where `spans` say nothing yet.
pub(crate) fn fill_in(spans: &mut Spans, span: Span) {
    let overlaps = |own: &&Span| own.first <= span.last && span.first <= own.last;
    let earlier: Vec<Span> = spans.iter().filter(overlaps).cloned().collect();
    spans.set(span);
    for own in earlier {
        spans.set(own);
    }
}
