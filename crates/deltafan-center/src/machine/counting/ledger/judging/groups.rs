//! Counting edges by something that they have in common, such as a reason or a label.

use std::collections::HashMap;
use std::hash::Hash;

use deltafan_core::EdgeId;

use crate::machine::asking::paging::smallest;

/// The most edges named as examples of a group.
pub(crate) const MAX_EXAMPLES: usize = 5;

/// The edges that have one key.
pub(crate) struct Group<Key> {
    pub(crate) key: Key,
    pub(crate) count: u64,
    pub(crate) examples: Vec<EdgeId>,
}

#[derive(Default)]
struct Members<'a> {
    count: u64,
    examples: Vec<&'a EdgeId>,
}

/// Groups that are being counted.
pub(crate) struct Groups<'a, Key>(HashMap<Key, Members<'a>>);

impl<Key> Default for Groups<'_, Key> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<'a, Key: Ord + Hash> Groups<'a, Key> {
    /// Adds `count` edges to a group. Only the first few of `edges` are read, to serve as examples.
    pub(crate) fn add(&mut self, key: Key, count: u64, edges: impl IntoIterator<Item = &'a EdgeId>) {
        let members = self.0.entry(key).or_default();
        members.count += count;
        let room = MAX_EXAMPLES - members.examples.len();
        members.examples.extend(edges.into_iter().take(room));
    }

    /// The number of groups.
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    /// The number of edges in all groups.
    pub(super) fn edges(&self) -> u64 {
        self.0.values().map(|members| members.count).sum()
    }

    /// The largest groups, largest first. Groups of equal size come in the order of their keys.
    pub(crate) fn largest(self, most: usize) -> impl Iterator<Item = Group<Key>> {
        let largest = smallest(self.0.into_iter(), most, |(left_key, left), (right_key, right)| {
            right.count.cmp(&left.count).then_with(|| left_key.cmp(right_key))
        });
        largest.into_iter().map(|(key, members)| Group {
            key,
            count: members.count,
            examples: members.examples.into_iter().cloned().collect(),
        })
    }
}
