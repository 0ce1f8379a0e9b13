//! The entries that have failed a version, grouped so that a status finds its reasons without visiting them.

use std::sync::Arc;

use deltafan_core::Version;
use deltafan_link::Slots as EntryIds;
use rpds::RedBlackTreeMapSync;

use crate::machine::counting::ledger::entry::EntryId;
use crate::machine::counting::ledger::standing::Standing;

pub(crate) const GAVE_UP: &str = "redelivery gave up: the edge never answered";

/// A reason or a result. It is not an `Arc<str>`, because that pointer would take two words in every entry.
pub(crate) type Text = Option<Arc<String>>;

/// The versions that an edge has failed: those above `applied`, up to `newest`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Failure {
    newest: Version,
    applied: Version,
    /// The edge has rejected the versions up to this one. For those above it, redelivery gave up.
    rejected: Version,
}

impl Failure {
    pub(crate) fn of(standing: &Standing) -> Option<Self> {
        let applied = standing.answers.applied();
        let rejected = standing.answers.rejected();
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

/// The group of an entry with this standing, whose newest nack had `reason`.
pub(super) fn group(standing: &Standing, reason: &Text) -> Group {
    Failure::of(standing).map(|failure| (failure, reason.clone()))
}

/// An entry that moves from one group to another.
pub(super) struct Regrouping {
    pub(super) id: EntryId,
    pub(super) from: Group,
    pub(super) to: Group,
}

/// The entries in each group. A clone is a snapshot, and costs one pointer.
#[derive(Debug, Clone, Default)]
pub(crate) struct Failures(RedBlackTreeMapSync<(Failure, Text), EntryIds>);

impl Failures {
    /// Moves each entry from one group to another. Neighbours that move alike share one search.
    pub(super) fn regroup(&mut self, moves: &[Regrouping]) {
        for run in moves.chunk_by(|left, right| left.from == right.from && left.to == right.to) {
            let Regrouping { from, to, .. } = &run[0];
            let ids = run.iter().map(|moved| moved.id);
            if let Some(from) = from
                && let Some(members) = self.0.get_mut(from)
            {
                for id in ids.clone() {
                    members.remove(id);
                }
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
