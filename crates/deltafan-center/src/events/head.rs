//! What the store says of its events as a whole, and the cleanups that change it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::folds::Fold;
use super::types::family_of;
use crate::store::Batch;

/// The one row that sums up all events. The names of its fields are part of the stored format.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Head {
    /// The cursor of the newest event.
    pub(super) newest: u64,
    /// Every event up to this cursor has been dropped.
    pub(super) dropped: u64,
    pub(super) size_bytes: u64,
    /// Open folds, as a store of an earlier release holds them. This release gives each fold a row instead.
    pub(super) folds: Vec<Fold>,
    #[serde(default)]
    families: BTreeMap<String, Family>,
    /// Events up to this cursor were stored by a release that did not count families.
    #[serde(default)]
    pub(super) uncounted_through: Option<u64>,
    /// The cursor of the newest `history.erased`.
    #[serde(default)]
    pub(super) newest_erasure: u64,
    /// The [quotes](super::quotes) are gone for every erasure up to this cursor.
    #[serde(default)]
    pub(super) finished_erasure: u64,
}

/// The events whose types have the same word before the dot, such as all of `rollout.*`.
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
    pub(super) effect: Effect,
}

/// The room that a cleanup gains from one event.
#[derive(Debug, Clone)]
pub(super) struct Freed {
    pub(super) cursor: u64,
    pub(super) kind: String,
    pub(super) size_bytes: u64,
}

/// What a cleanup changes in the [`Head`], besides sizes.
#[derive(Debug, Clone)]
pub(super) enum Effect {
    /// The events up to a cursor are gone: those of one family, or all.
    Dropped { family: Option<String>, through: u64 },
    /// Some quotes are gone, and more may follow.
    SomeQuotesErased,
    /// The quotes are gone for the erasure with this cursor, and for each before it.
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
            let was_counted = self.uncounted_through.is_none_or(|through| freed.cursor > through);
            if was_counted && let Some(family) = self.families.get_mut(family_of(&freed.kind)) {
                family.size_bytes = family.size_bytes.saturating_sub(freed.size_bytes);
            }
        }
        match &cleanup.effect {
            Effect::Dropped { family: None, through } => self.dropped = *through,
            Effect::Dropped { family: Some(name), through } => {
                self.families.entry(name.clone()).or_default().dropped = *through;
            }
            Effect::SomeQuotesErased => {}
            Effect::QuotesErased(cursor) => self.finished_erasure = *cursor,
        }
    }
}
