//! What an edge made of single versions or messages, where its newest answers no longer tell.
//!
//! Most entries have no past, and those that failed together share one. On a channel of keys the numbers are
//! versions: `Failed` was rejected, and of a version that was rolled back, `Ran` was applied and `Pending` never answered.

use std::sync::Arc;

use deltafan_api::EdgeState;
use deltafan_core::results::{MessageOutcome, Room, Span, Spans};
use rpds::RedBlackTreeMapSync;
use serde::{Deserialize, Serialize};

use super::target::{Judgement, Target};

/// Older reasons are in the outcomes that history stores.
const ROOM_FOR_VERSIONS: Room = Room { output_bytes: 6 * 1024, ..Room::ON_SERVER };
/// A search of [`Exceptions`] visits at most this many stretches.
const MOST_VISITED: usize = 256;

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Past {
    /// Whether the numbers are those of messages. A channel may change its kind after a deletion.
    of_messages: bool,
    /// The newest message when the center first saw the edge. It is not to blame for missing those.
    joined: u64,
    spans: Spans,
}

pub(super) type SharedPast = Option<Arc<Past>>;

impl Past {
    pub(super) fn joining_at(joined: u64) -> SharedPast {
        (joined > 0).then(|| Arc::new(Self { of_messages: true, joined, spans: Spans::default() }))
    }

    pub(super) fn joined(&self) -> u64 {
        self.joined
    }

    pub(super) fn is_of_messages(&self) -> bool {
        self.of_messages
    }

    /// `past` after `change`, which also gets [`Past::joined`].
    pub(super) fn changed(
        past: &SharedPast,
        of_messages: bool,
        change: impl FnOnce(&mut Spans, u64),
    ) -> SharedPast {
        let same_kind = past.as_deref().filter(|past| past.of_messages == of_messages);
        let mut next = same_kind.cloned().unwrap_or(Self { of_messages, ..Self::default() });
        change(&mut next.spans, next.joined);
        next.spans.trim(if of_messages { Room::ON_SERVER } else { ROOM_FOR_VERSIONS });
        (next.joined > 0 || next.spans != Spans::default()).then(|| Arc::new(next))
    }

    pub(super) fn span_for(&self, target: Target) -> Option<&Span> {
        let (of_messages, number) = number_of(target)?;
        self.spans.get(number).filter(|_| of_messages == self.of_messages)
    }

    /// Corrects what the edge's standing says.
    pub(super) fn judge(&self, target: Target, by_standing: Judgement, is_gone: bool) -> Judgement {
        let Some(span) = self.span_for(target) else { return by_standing };
        let state = match (target.message, span.outcome) {
            (Some(_), MessageOutcome::Ran) => return by_standing,
            (Some(message), _) if !target.names_edges && self.excuses(span, message.number) => {
                EdgeState::Held
            }
            (None, MessageOutcome::Ran | MessageOutcome::Pending) if is_gone => EdgeState::Offline,
            (None, MessageOutcome::Ran) => EdgeState::Acked,
            (None, MessageOutcome::Pending) => EdgeState::Pending,
            _ => EdgeState::Failed,
        };
        let is_expected = !matches!(state, EdgeState::Held | EdgeState::Offline);
        Judgement { state, is_expected, outcome: target.message.map(|_| span.outcome), ..by_standing }
    }

    /// An output shows that the edge did try.
    fn excuses(&self, span: &Span, number: u64) -> bool {
        let is_passed = matches!(span.outcome, MessageOutcome::Expired | MessageOutcome::Cancelled);
        number <= self.joined && is_passed && span.output.is_none()
    }

    /// The numbers for which it changes a judgement, in order.
    fn stretches(&self) -> Vec<Stretch> {
        let stretch =
            |first, last, is_excused| Stretch { of_messages: self.of_messages, last, first, is_excused };
        let split = |span: &Span| {
            let excused =
                if self.excuses(span, span.first) { self.joined.min(span.last) } else { span.first - 1 };
            [stretch(span.first, excused, true), stretch(excused + 1, span.last, false)]
        };
        let telling = self.spans.iter().filter(|span| span.is_exception() || !self.of_messages);
        telling.flat_map(split).filter(|stretch| stretch.first <= stretch.last).collect()
    }
}

/// Whether it is a message's, and the number under which pasts know `target`. `None` if they cannot matter.
fn number_of(target: Target) -> Option<(bool, u64)> {
    let as_a_version = target.is_superseded.then_some((false, target.version.get()));
    target.message.map(|message| (true, message.number)).or(as_a_version)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Stretch {
    of_messages: bool,
    last: u64,
    first: u64,
    is_excused: bool,
}

/// How many entries of a book have each stretch in their pasts. It spares most counts a visit to them.
#[derive(Debug, Clone, Default)]
pub(super) struct Exceptions(RedBlackTreeMapSync<Stretch, u64>);

impl Exceptions {
    /// Notes that `entries` have gone from one past to another.
    pub(super) fn replace(&mut self, old: &SharedPast, new: &SharedPast, entries: u64) {
        let [old, new] = [old, new].map(|past| past.as_deref().map(Past::stretches).unwrap_or_default());
        for stretch in new.iter().filter(|it| old.binary_search(it).is_err()) {
            self.0.insert_mut(*stretch, self.0.get(stretch).unwrap_or(&0) + entries);
        }
        for stretch in old.iter().filter(|it| new.binary_search(it).is_err()) {
            match self.0.get_mut(stretch) {
                Some(count) if *count > entries => *count -= entries,
                _ => _ = self.0.remove_mut(stretch),
            }
        }
    }

    /// The entries whose past bears on `target`: those that are not excused, and those that are.
    /// `None` if that would take long to tell.
    pub(super) fn count(&self, target: Target) -> Option<[u64; 2]> {
        let Some((of_messages, number)) = number_of(target) else { return Some([0; 2]) };
        let first = Stretch { of_messages, last: number, first: 0, is_excused: false };
        let mut reaching = self.0.range(first..).take_while(|(it, _)| it.of_messages == of_messages);
        let mut counts = [0; 2];
        for (stretch, entries) in reaching.by_ref().take(MOST_VISITED).filter(|(it, _)| it.first <= number) {
            counts[usize::from(stretch.is_excused)] += entries;
        }
        reaching.next().is_none().then_some(counts)
    }

    /// Whether some entry's past may bear on `target`.
    pub(super) fn may_have(&self, target: Target) -> bool {
        self.count(target) != Some([0; 2])
    }
}
