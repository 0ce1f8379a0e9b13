//! An index of the pasts in one channel ledger. It tells whether a count can do without a visit to every entry.

use rpds::RedBlackTreeMapSync;

use super::exceptions::{Exceptions, Numbers, SharedExceptions};
use crate::machine::counting::ledger::judging::target::Target;

/// A search visits at most this many stretches.
const MOST_VISITED: usize = 256;

/// Numbers in a row for which a past changes the judgement.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Stretch {
    numbers: Numbers,
    last: u64,
    first: u64,
    /// Where the stretch before it in the same past ends, or 0. By this an entry counts once for a batch.
    follows: u64,
    is_excused: bool,
}

/// The entries whose pasts bear on a target.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Affected {
    /// Those that came after its messages.
    pub(crate) excused: u64,
    pub(crate) others: u64,
}

/// How many entries have each stretch. A copy is a snapshot, and costs one pointer.
#[derive(Debug, Clone, Default)]
pub(crate) struct ExceptionIndex(RedBlackTreeMapSync<Stretch, u64>);

impl ExceptionIndex {
    /// Notes that `entries` have gone from one past to another.
    pub(crate) fn replace(&mut self, old: &SharedExceptions, new: &SharedExceptions, entries: u64) {
        let old = old.as_deref().map(stretches).unwrap_or_default();
        let new = new.as_deref().map(stretches).unwrap_or_default();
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

    /// `None` if it would take long to tell.
    pub(crate) fn affected_by(&self, target: Target) -> Option<Affected> {
        let (numbers, first, last) = match target.messages {
            Some(messages) => (Numbers::Messages, messages.first, messages.last),
            None if target.is_superseded => (Numbers::Versions, target.version.get(), target.version.get()),
            None => return Some(Affected::default()),
        };
        let start = Stretch { numbers, last: first, ..Stretch::default() };
        let mut reaching = self.0.range(start..).take_while(|(stretch, _)| stretch.numbers == numbers);
        let mut affected = Affected::default();
        for (stretch, entries) in reaching.by_ref().take(MOST_VISITED) {
            if stretch.first <= last && stretch.follows < first {
                *(if stretch.is_excused { &mut affected.excused } else { &mut affected.others }) += entries;
            }
        }
        reaching.next().is_none().then_some(affected)
    }

    /// Whether some entry's past may bear on `target`.
    pub(crate) fn may_have(&self, target: Target) -> bool {
        self.affected_by(target) != Some(Affected::default())
    }
}

/// In order.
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
