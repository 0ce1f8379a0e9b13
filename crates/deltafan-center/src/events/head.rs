//! What the store says of its events as a whole, and the cleanups that change it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::folds::Fold;
use super::types::family_of;
use crate::store::Batch;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Head {
    pub(super) newest: u64,
    /// Every event up to this cursor has been dropped.
    pub(super) dropped: u64,
    pub(super) size_bytes: u64,
    /// Only a store of an earlier release has any here. They now have rows of their own.
    pub(super) folds: Vec<Fold>,
    #[serde(default)]
    families: BTreeMap<String, Family>,
    /// Events up to this cursor were stored by a release that did not count families.
    #[serde(default)]
    pub(super) uncounted_through: Option<u64>,
    /// The cursor of the newest `history.erased`.
    #[serde(default)]
    pub(super) newest_erasure: u64,
    /// The erasures up to this cursor have left no [quote](super::quotes).
    #[serde(default)]
    pub(super) finished_erasure: u64,
}

/// The events whose types are the same before the dot.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
struct Family {
    size_bytes: u64,
    /// Its events up to this cursor have been dropped.
    dropped: u64,
}

/// Writes that drop events, or make them smaller.
#[derive(Debug, Clone)]
pub(super) struct Cleanup {
    pub(super) batch: Batch,
    pub(super) freed: Vec<Freed>,
    pub(super) achieves: Achievement,
}

/// The room that a cleanup gains from one event.
#[derive(Debug, Clone)]
pub(super) struct Freed {
    pub(super) cursor: u64,
    pub(super) kind: String,
    pub(super) size_bytes: u64,
}

#[derive(Debug, Clone)]
pub(super) enum Achievement {
    /// The events up to a cursor are gone: those of one family, or all.
    Dropped { family: Option<String>, through: u64 },
    /// Some quotes are gone, and more may follow.
    SomeQuotesErased,
    /// The erasure with this cursor, and each before it, has left no quote.
    QuotesErased(u64),
}

impl Head {
    pub(super) fn count(&mut self, kind: &str, size_bytes: u64) {
        self.size_bytes += size_bytes;
        self.families.entry(family_of(kind).to_owned()).or_default().size_bytes += size_bytes;
    }

    /// The newest cursor that a reader of these families may find missing.
    pub(super) fn dropped_of(&self, families: &[&str]) -> u64 {
        let known = families.iter().filter_map(|name| self.families.get(*name));
        known.map(|family| family.dropped).fold(self.dropped, u64::max)
    }

    /// The family that takes the most room. `None` if the uncounted events take more.
    pub(super) fn largest_family(&self) -> Option<&str> {
        let counted_bytes: u64 = self.families.values().map(|family| family.size_bytes).sum();
        let (name, largest) = self.families.iter().max_by_key(|(_, family)| family.size_bytes)?;
        (largest.size_bytes >= self.size_bytes.saturating_sub(counted_bytes)).then_some(name)
    }

    pub(super) fn apply(&mut self, cleanup: &Cleanup) {
        for freed in &cleanup.freed {
            self.size_bytes = self.size_bytes.saturating_sub(freed.size_bytes);
            if Some(freed.cursor) > self.uncounted_through
                && let Some(family) = self.families.get_mut(family_of(&freed.kind))
            {
                family.size_bytes = family.size_bytes.saturating_sub(freed.size_bytes);
            }
        }
        match &cleanup.achieves {
            Achievement::Dropped { family: None, through } => self.dropped = *through,
            Achievement::Dropped { family: Some(name), through } => {
                self.families.entry(name.clone()).or_default().dropped = *through;
            }
            Achievement::SomeQuotesErased => {}
            Achievement::QuotesErased(cursor) => self.finished_erasure = *cursor,
        }
    }
}
