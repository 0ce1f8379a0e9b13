//! A limit on how many names one edge may wait for, under which nothing is published yet.
//!
//! The entry on such a name stays after the edge has left, so that the first version will list the edge.
//! Without a limit, one edge could fill the ledger with made-up names.

use std::collections::{BTreeMap, BTreeSet};

use deltafan_core::{ChannelName, EdgeId};

/// The most names that are no channel, on which one edge may have entries.
pub(crate) const MAX_AWAITED_NAMES: usize = 256;
/// An edge's first few entries are not tracked, so that a fleet of devices with a name each costs nothing
/// here.
const UNTRACKED: usize = 8;

/// For each edge with many entries, the names that were no channel when it came.
#[derive(Debug, Default)]
pub(crate) struct AwaitedNames(BTreeMap<EdgeId, BTreeSet<ChannelName>>);

impl AwaitedNames {
    pub(crate) fn has_room(&self, edge: &EdgeId) -> bool {
        self.0.get(edge).is_none_or(|names| names.len() < MAX_AWAITED_NAMES - UNTRACKED)
    }

    /// If the edge is at its limit, stops counting the names that have become channels.
    pub(crate) fn drop_published(&mut self, edge: &EdgeId, is_published: impl Fn(&ChannelName) -> bool) {
        if !self.has_room(edge) {
            self.retain(edge, |name| !is_published(name));
        }
    }

    /// Counts a name against the edge. `entries` is how many entries the edge has, with this one.
    pub(crate) fn add(&mut self, edge: &EdgeId, name: &ChannelName, entries: usize) {
        if entries > UNTRACKED {
            self.0.entry(edge.clone()).or_default().insert(name.clone());
        }
    }

    pub(crate) fn remove(&mut self, edge: &EdgeId, name: &ChannelName) {
        self.retain(edge, |own| own != name);
    }

    fn retain(&mut self, edge: &EdgeId, keeps: impl Fn(&ChannelName) -> bool) {
        let Some(names) = self.0.get_mut(edge) else { return };
        names.retain(keeps);
        if names.is_empty() {
            self.0.remove(edge);
        }
    }
}
