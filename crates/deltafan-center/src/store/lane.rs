//! The store's two lanes, and the tables that are written on each.

use std::ops::Index;

use super::Table;

/// One of the store's two writers. They work independently, so that saving the ledger never delays a publish.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    /// The writes that callers wait for.
    Main,
    /// The writes that are made in the background.
    Ledger,
}

impl Lane {
    /// The lane that a table is written on.
    pub fn of(table: Table) -> Self {
        Self::of_table_number(table.number())
    }

    pub(super) fn of_table_number(number: u8) -> Self {
        if number < Table::Ledger.number() { Self::Main } else { Self::Ledger }
    }

    /// The lane's number in PostgreSQL. It is part of the stored format.
    pub(super) fn number(self) -> i16 {
        match self {
            Self::Main => 0,
            Self::Ledger => 1,
        }
    }
}

/// One value for each lane.
#[derive(Clone)]
pub(super) struct ByLane<Value> {
    pub(super) main: Value,
    pub(super) ledger: Value,
}

impl<Value> ByLane<Value> {
    pub(super) fn from_fn(mut make: impl FnMut(Lane) -> Value) -> Self {
        Self { main: make(Lane::Main), ledger: make(Lane::Ledger) }
    }
}

impl<Value> Index<Lane> for ByLane<Value> {
    type Output = Value;

    fn index(&self, lane: Lane) -> &Value {
        match lane {
            Lane::Main => &self.main,
            Lane::Ledger => &self.ledger,
        }
    }
}
