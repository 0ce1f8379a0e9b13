//! An index of the exceptions in one channel. It tells whether a count can be made without visiting every
//! entry.

use rpds::RedBlackTreeMapSync;

use super::exceptions::{Exceptions, Numbers, SharedExceptions};
use crate::machine::counting::ledger::judging::target::Target;

/// A search visits at most this many stretches.
const MOST_VISITED: usize = 256;

/// A run of versions or messages for which an entry's exceptions change its judgement.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Stretch {
    numbers: Numbers,
    last: u64,
    first: u64,
    /// Where the same entry's previous stretch ends, or 0. This lets an entry count only once when several of
    /// its stretches fall within one target's messages.
    follows: u64,
    /// Whether the messages were gone before the edge first came.
    is_excused: bool,
}

/// How many entries have exceptions that affect a target.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Affected {
    /// Those that first came after the target's messages were gone, and so are not expected to have run them.
    pub(crate) excused: u64,
    pub(crate) others: u64,
}

/// How many entries have each stretch. A clone is a snapshot, and costs one pointer.
#[derive(Debug, Clone, Default)]
pub(crate) struct ExceptionIndex(RedBlackTreeMapSync<Stretch, u64>);

impl ExceptionIndex {
    /// Notes that this many entries have had their exceptions changed from `old` to `new`.
    pub(crate) fn replace(&mut self, old: &SharedExceptions, new: &SharedExceptions, entries: u64) {
        let old = old.as_deref().map(stretches).unwrap_or_default();
        let new = new.as_deref().map(stretches).unwrap_or_default();
        for stretch in new.iter().filter(|it| old.binary_search(it).is_err()) {
            self.0.insert_mut(*stretch, self.0.get(stretch).unwrap_or(&0) + entries);
        }
        for stretch in old.iter().filter(|it| new.binary_search(it).is_err()) {
            match self.0.get_mut(stretch) {
                Some(count) if *count > entries => *count -= entries,
                _ => {
                    self.0.remove_mut(stretch);
                }
            }
        }
    }

    /// `None` if it would take long to tell.
    pub(crate) fn affected_by(&self, target: Target) -> Option<Affected> {
        let (numbers, wanted) = match target.messages {
            Some(messages) => (Numbers::Messages, messages.first..=messages.last),
            None if target.is_superseded => (Numbers::Versions, target.version.get()..=target.version.get()),
            None => return Some(Affected::default()),
        };
        let start = Stretch { numbers, last: *wanted.start(), ..Stretch::default() };
        let mut reaching = self.0.range(start..).take_while(|(stretch, _)| stretch.numbers == numbers);
        let mut affected = Affected::default();
        for (stretch, entries) in reaching.by_ref().take(MOST_VISITED) {
            if stretch.first <= *wanted.end() && stretch.follows < *wanted.start() {
                let count = if stretch.is_excused { &mut affected.excused } else { &mut affected.others };
                *count += entries;
            }
        }
        reaching.next().is_none().then_some(affected)
    }

    /// Whether some entry's exceptions may affect `target`.
    pub(crate) fn may_have(&self, target: Target) -> bool {
        self.affected_by(target) != Some(Affected::default())
    }
}

/// The stretches of one entry's exceptions, in order.
fn stretches(exceptions: &Exceptions) -> Vec<Stretch> {
    let mut all: Vec<Stretch> = Vec::new();
    let mut add = |first: u64, last: u64, is_excused: bool| {
        if first <= last {
            let follows = all.last().map_or(0, |before| before.last);
            all.push(Stretch { numbers: exceptions.numbers(), last, first, follows, is_excused });
        }
    };
    for span in exceptions.telling_spans() {
        let last_excused = if exceptions.excuses(span, span.first) {
            exceptions.joined().min(span.last)
        } else {
            span.first - 1
        };
        add(span.first, last_excused, true);
        add(last_excused + 1, span.last, false);
    }
    all
}
