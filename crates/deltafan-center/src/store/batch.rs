//! Writes that happen together or not at all.

use bytes::Bytes;

use super::{Lane, Table};
use crate::new_event::NewEvent;

/// One change to the rows.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Write {
    /// Adds a row, or replaces its value.
    Put { table: Table, scope: String, key: Vec<u8>, value: Bytes },
    /// Removes a row, if it is there.
    Delete { table: Table, scope: String, key: Vec<u8> },
    /// Removes the rows of a scope with `from <= key < until`.
    DeleteRange { table: Table, scope: String, from: Vec<u8>, until: Vec<u8> },
    /// Removes every row of a scope. On SQLite their values also leave the files, just after the commit.
    EraseScope { table: Table, scope: String },
}

impl Write {
    /// The table that it changes.
    pub fn table(&self) -> Table {
        match self {
            Self::Put { table, .. }
            | Self::Delete { table, .. }
            | Self::DeleteRange { table, .. }
            | Self::EraseScope { table, .. } => *table,
        }
    }

    fn size_bytes(&self) -> usize {
        match self {
            Self::Put { scope, key, value, .. } => scope.len() + key.len() + value.len(),
            Self::Delete { scope, key, .. } => scope.len() + key.len(),
            Self::DeleteRange { scope, from, until, .. } => scope.len() + from.len() + until.len(),
            Self::EraseScope { scope, .. } => scope.len(),
        }
    }
}

/// Writes applied atomically and in order. All must be to tables of one [`Lane`].
///
/// A scope and a key together may take up to 2 KiB, which is what PostgreSQL can index.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Batch {
    writes: Vec<Write>,
    events: Vec<NewEvent>,
}

impl Batch {
    /// A batch that changes nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// See [`Write::Put`].
    pub fn put(&mut self, table: Table, scope: &str, key: impl Into<Vec<u8>>, value: impl Into<Bytes>) {
        self.writes.push(Write::Put { table, scope: scope.into(), key: key.into(), value: value.into() });
    }

    /// See [`Write::Delete`].
    pub fn delete(&mut self, table: Table, scope: &str, key: impl Into<Vec<u8>>) {
        self.writes.push(Write::Delete { table, scope: scope.into(), key: key.into() });
    }

    /// See [`Write::DeleteRange`].
    pub fn delete_range(
        &mut self,
        table: Table,
        scope: &str,
        from: impl Into<Vec<u8>>,
        until: impl Into<Vec<u8>>,
    ) {
        self.writes.push(Write::DeleteRange {
            table,
            scope: scope.into(),
            from: from.into(),
            until: until.into(),
        });
    }

    /// See [`Write::EraseScope`].
    pub fn erase_scope(&mut self, table: Table, scope: &str) {
        self.writes.push(Write::EraseScope { table, scope: scope.into() });
    }

    /// Adds the writes of `later` after these.
    pub fn append(&mut self, mut later: Self) {
        self.events.append(&mut later.events);
        if self.is_empty() { self.writes = later.writes } else { self.writes.append(&mut later.writes) }
    }

    /// Adds an event, which is stored if and only if the writes are. The writes must be to the main lane.
    pub(crate) fn record(&mut self, event: NewEvent) {
        self.events.push(event);
    }

    pub(crate) fn take_events(&mut self) -> Vec<NewEvent> {
        std::mem::take(&mut self.events)
    }

    /// The writes, in order.
    pub fn writes(&self) -> &[Write] {
        &self.writes
    }

    pub(super) fn into_writes(self) -> Vec<Write> {
        self.writes
    }

    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        self.writes.is_empty()
    }

    /// The bytes of all its scopes, keys and values.
    pub fn size_bytes(&self) -> usize {
        self.writes.iter().map(Write::size_bytes).sum()
    }

    /// The lane of its tables, or `None` if it mixes lanes and so cannot be atomic.
    pub fn lane(&self) -> Option<Lane> {
        let lane_of_events = (!self.events.is_empty()).then_some(Lane::Main);
        let mut lanes = self.writes.iter().map(|write| Lane::of(write.table())).chain(lane_of_events);
        let first = lanes.next().unwrap_or(Lane::Main);
        lanes.all(|lane| lane == first).then_some(first)
    }
}
