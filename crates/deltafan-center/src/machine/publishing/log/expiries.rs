//! When each message of a channel expires.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use crate::machine::running::time::WallMs;
use crate::rows::{self, BadRow};
use crate::store::{Batch, Row, Table};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Expiry {
    pub(super) at: WallMs,
    pub(super) number: u64,
}

/// What a version does to the expiries.
#[derive(Debug)]
pub(super) enum ExpiryChange {
    /// New messages are sent, and the `evicted` ones make room for them.
    Add {
        numbers: RangeInclusive<u64>,
        expires_at: WallMs,
        evicted: Vec<u64>,
    },
    Remove(Vec<u64>),
    /// A cancelled message keeps its expiry, which later deletes the key that marks it as cancelled.
    Cancel(u64),
    Replace(Box<Expiries>),
}

impl ExpiryChange {
    /// The messages that it takes out, unless it replaces all.
    pub(super) fn dropped(&self) -> &[u64] {
        match self {
            Self::Add { evicted: gone, .. } | Self::Remove(gone) => gone,
            Self::Cancel(number) => std::slice::from_ref(number),
            Self::Replace(_) => &[],
        }
    }

    /// How many messages the channel has after this change, if it had `before`.
    pub(super) fn count_after(&self, before: usize) -> usize {
        match self {
            Self::Add { numbers, evicted, .. } => {
                (before + numbers.clone().count()).saturating_sub(evicted.len())
            }
            Self::Remove(gone) => before.saturating_sub(gone.len()),
            Self::Cancel(_) => before,
            Self::Replace(all) => all.len(),
        }
    }

    pub(super) fn write(&self, scope: &str, batch: &mut Batch) {
        let put = |batch: &mut Batch, expiry: Expiry| {
            batch.put(Table::Expiries, scope, rows::number_key(expiry.number), rows::encode(&expiry.at));
        };
        match self {
            Self::Cancel(_) => return,
            Self::Add { numbers, expires_at, .. } => {
                for number in numbers.clone() {
                    put(batch, Expiry { at: *expires_at, number });
                }
            }
            Self::Remove(_) => {}
            Self::Replace(all) => {
                batch.delete_range(Table::Expiries, scope, [], rows::number_key(u64::MAX));
                for expiry in all.soonest_first() {
                    put(batch, expiry);
                }
            }
        }
        for number in self.dropped() {
            batch.delete(Table::Expiries, scope, rows::number_key(*number));
        }
    }
}

/// The durable messages, cancelled ones included.
#[derive(Debug, Default)]
pub(super) struct Expiries {
    by_time: BTreeSet<Expiry>,
    by_number: BTreeMap<u64, WallMs>,
}

pub(super) static NO_EXPIRIES: Expiries = Expiries { by_time: BTreeSet::new(), by_number: BTreeMap::new() };

impl FromIterator<Expiry> for Expiries {
    fn from_iter<All: IntoIterator<Item = Expiry>>(all: All) -> Self {
        let mut expiries = Self::default();
        for expiry in all {
            expiries.insert(expiry);
        }
        expiries
    }
}

impl Expiries {
    pub(super) fn load(&mut self, row: &Row) -> Result<(), BadRow> {
        self.insert(Expiry { at: rows::decode(&row.value)?, number: rows::key_number(&row.key)? });
        Ok(())
    }

    pub(super) fn adopt(&mut self, change: ExpiryChange) {
        let gone = match change {
            ExpiryChange::Cancel(_) => return,
            ExpiryChange::Replace(all) => {
                return crate::blocking::drop_elsewhere(std::mem::replace(self, *all));
            }
            ExpiryChange::Remove(gone) => gone,
            ExpiryChange::Add { numbers, expires_at, evicted } => {
                for number in numbers {
                    self.insert(Expiry { at: expires_at, number });
                }
                evicted
            }
        };
        for number in gone {
            if let Some(at) = self.by_number.remove(&number) {
                self.by_time.remove(&Expiry { at, number });
            }
        }
    }

    pub(super) fn len(&self) -> usize {
        self.by_number.len()
    }

    pub(super) fn soonest_first(&self) -> impl Iterator<Item = Expiry> {
        self.by_time.iter().copied()
    }

    pub(super) fn oldest_first(&self) -> impl Iterator<Item = u64> {
        self.by_number.keys().copied()
    }

    fn insert(&mut self, expiry: Expiry) {
        self.by_time.insert(expiry);
        self.by_number.insert(expiry.number, expiry.at);
    }
}
