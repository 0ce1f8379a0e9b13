//! When each message of a channel expires.

use std::collections::BTreeSet;

use crate::machine::rows::{self, BadRow};
use crate::machine::time::WallMs;
use crate::store::{Batch, Row, Table};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Expiry {
    pub(super) at: WallMs,
    pub(super) number: u64,
}

/// What a version does to the expiries.
#[derive(Debug)]
pub(super) enum ExpiryChange {
    Add(Expiry),
    Remove(Vec<Expiry>),
    Replace(BTreeSet<Expiry>),
}

impl ExpiryChange {
    pub(super) fn write(&self, scope: &str, batch: &mut Batch) {
        let put = |batch: &mut Batch, expiry: &Expiry| {
            batch.put(Table::Expiries, scope, rows::number_key(expiry.number), rows::encode(&expiry.at));
        };
        match self {
            Self::Add(expiry) => put(batch, expiry),
            Self::Remove(gone) => {
                gone.iter()
                    .for_each(|expiry| batch.delete(Table::Expiries, scope, rows::number_key(expiry.number)));
            }
            Self::Replace(all) => {
                batch.delete_range(Table::Expiries, scope, [], rows::number_key(u64::MAX));
                all.iter().for_each(|expiry| put(batch, expiry));
            }
        }
    }
}

/// The durable messages, soonest to expire first.
#[derive(Debug, Default)]
pub(super) struct Expiries(BTreeSet<Expiry>);

impl Expiries {
    pub(super) fn load(&mut self, row: &Row) -> Result<(), BadRow> {
        self.0.insert(Expiry { at: rows::decode(&row.value)?, number: rows::key_number(&row.key)? });
        Ok(())
    }

    pub(super) fn adopt(&mut self, change: ExpiryChange) {
        match change {
            ExpiryChange::Add(expiry) => drop(self.0.insert(expiry)),
            ExpiryChange::Remove(gone) => gone.iter().for_each(|expiry| _ = self.0.remove(expiry)),
            ExpiryChange::Replace(all) => {
                crate::blocking::drop_elsewhere(std::mem::replace(&mut self.0, all))
            }
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Expiry> {
        self.0.iter().copied()
    }
}
