//! The entries that have failed a version, grouped so that a status finds its reasons without visiting them.

use std::sync::Arc;

use deltafan_core::Version;
use deltafan_link::Slots as EntryIds;
use rpds::RedBlackTreeMapSync;

use crate::machine::counting::ledger::standing::Standing;

pub(crate) const GAVE_UP: &str = "redelivery gave up: the edge never answered";

/// A reason or a result. A `String` behind the pointer keeps the pointer to one word.
pub(crate) type Text = Option<Arc<String>>;

/// The versions that an edge has failed: those above `applied`, up to `newest`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Failure {
    newest: Version,
    applied: Version,
    /// Up to this it has given a reason. Above it, redelivery has given up.
    rejected: Version,
}

impl Failure {
    pub(crate) fn of(standing: &Standing) -> Option<Self> {
        let (applied, rejected) = (standing.answers.applied(), standing.answers.rejected());
        let newest = rejected.max(standing.gave_up);
        (newest > applied).then_some(Self { newest, applied, rejected })
    }

    /// Why an edge failed `version`, given the reason of its last nack. `None` if it did not fail it.
    pub(crate) fn reason(self, version: Version, given: &Text) -> Option<&str> {
        if version <= self.applied || version > self.newest {
            None
        } else if version <= self.rejected {
            Some(given.as_deref().map_or("", String::as_str))
        } else {
            Some(GAVE_UP)
        }
    }
}

/// How an entry has failed and the reason that it gave, or `None` if it has not.
pub(crate) type Group = Option<(Failure, Text)>;

/// A copy is a snapshot, and costs one pointer.
#[derive(Debug, Clone, Default)]
pub(crate) struct Failures(RedBlackTreeMapSync<(Failure, Text), EntryIds>);

impl Failures {
    /// Moves each entry from one group to another. Neighbours that move alike share one search.
    pub(crate) fn regroup(&mut self, moves: &[(u32, Group, Group)]) {
        for run in moves.chunk_by(|left, right| (&left.1, &left.2) == (&right.1, &right.2)) {
            let ((_, from, to), ids) = (&run[0], run.iter().map(|(id, ..)| *id));
            if let Some(from) = from
                && let Some(members) = self.0.get_mut(from)
            {
                ids.clone().for_each(|id| _ = members.remove(id));
                if members.is_empty() {
                    self.0.remove_mut(from);
                }
            }
            if let Some(to) = to {
                match self.0.get_mut(to) {
                    Some(members) => members.extend(ids),
                    None => self.0.insert_mut(to.clone(), ids.collect()),
                }
            }
        }
    }

    /// The groups that have failed `version` or a later one, each with its reason if it failed `version`.
    pub(crate) fn of(&self, version: Version) -> impl Iterator<Item = (Option<&str>, &EntryIds)> {
        let first = (Failure { newest: version, ..Failure::default() }, None);
        self.0.range(first..).map(move |((failure, given), ids)| (failure.reason(version, given), ids))
    }
}
