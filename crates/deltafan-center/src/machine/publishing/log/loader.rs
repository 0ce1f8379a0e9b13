//! Rebuilding every channel's log from the store's rows.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use deltafan_api::ChannelKind;
use deltafan_core::{Change, ChannelName, Manifest, Value};

use super::committed::Committed;
use super::expiries::Expiries;
use super::receipts::Receipts;
use super::rewind::Rewind;
use super::state::Edition;
use super::values::read_value_row;
use crate::machine::publishing::restore::RestoreMark;
use crate::rows::{self, BadRow, LoadError};
use crate::store::{Row, Scan, Table};

/// The tables that are read whole. Each may refer to those before it.
const TABLES: [Table; 6] =
    [Table::Channels, Table::Values, Table::Versions, Table::Outcomes, Table::Idempotency, Table::Expiries];

/// What a log starts from.
pub(crate) struct StoredLog {
    pub(super) committed: Committed,
    pub(super) is_stored: bool,
    pub(super) receipts: Receipts,
    pub(super) expiries: Expiries,
}

impl StoredLog {
    /// For a channel of which the store knows nothing.
    pub(crate) fn empty(channel: ChannelName) -> Self {
        let committed =
            Committed { channel, head: Default::default(), history: Default::default(), numbering: None };
        Self { committed, is_stored: false, receipts: Receipts::default(), expiries: Expiries::default() }
    }

    /// Applies the store's last restore, which locks a channel that is from the backup.
    pub(crate) fn after(mut self, restore: RestoreMark) -> Self {
        self.committed.head.record.take_restore(restore.floor);
        self
    }
}

enum Reading {
    Table(Table),
    /// The stable version of a channel that is in a rollout, with the undo rows that have been read to rebuild it.
    Stable(ChannelName, Rewind, Vec<Row>),
}

pub(crate) struct LogLoader {
    logs: BTreeMap<ChannelName, Box<StoredLog>>,
    current: Option<Reading>,
    remaining: VecDeque<Reading>,
    /// The channel whose values are being read, and those that have been read so far.
    values: Option<(String, Vec<Change<Value>>)>,
}

impl LogLoader {
    pub(crate) fn new() -> Self {
        let remaining = TABLES.into_iter().map(Reading::Table).collect();
        Self { logs: BTreeMap::new(), current: None, remaining, values: None }
    }

    /// Ends the scan before, and gives the next.
    pub(crate) fn next_scan(&mut self) -> Result<Option<Scan>, LoadError> {
        match self.current.take() {
            Some(Reading::Table(Table::Values)) => self.check_contents()?,
            Some(Reading::Table(Table::Versions)) => self.plan_stable_contents()?,
            Some(Reading::Stable(name, rewind, found)) => self.set_stable_content(&name, &rewind, &found)?,
            _ => {}
        }
        self.current = self.remaining.pop_front();
        Ok(match &self.current {
            Some(Reading::Table(table)) => Some(Scan::table(*table)),
            Some(Reading::Stable(_, rewind, _)) => rewind.scan(),
            None => None,
        })
    }

    pub(crate) fn add(&mut self, row: Row) -> Result<(), LoadError> {
        match &mut self.current {
            Some(Reading::Table(table)) => {
                let table = *table;
                let scope = row.scope.clone();
                return self.read(table, row).map_err(|fault| LoadError::new(table, &scope, &fault));
            }
            Some(Reading::Stable(_, _, found)) => found.push(row),
            None => {}
        }
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<impl Iterator<Item = StoredLog>, LoadError> {
        match self.remaining.front() {
            Some(Reading::Table(table)) => {
                Err(LoadError::new(*table, "", &BadRow::damaged("it was not read")))
            }
            _ => Ok(self.logs.into_values().map(|mut log| {
                log.committed.finish_reading(&log.expiries);
                Arc::make_mut(&mut log.committed.head.newest).messages = log.expiries.len();
                *log
            })),
        }
    }

    fn read(&mut self, table: Table, row: Row) -> Result<(), BadRow> {
        if table == Table::Channels {
            let name: ChannelName = row.scope.parse().map_err(BadRow::damaged)?;
            let mut log = StoredLog { is_stored: true, ..StoredLog::empty(name.clone()) };
            log.committed.head.record = rows::decode(&row.value)?;
            self.logs.insert(name, Box::new(log));
            return Ok(());
        }
        if table == Table::Values && self.values.as_ref().is_some_and(|(scope, _)| *scope != row.scope) {
            self.end_values();
        }
        let log = self.logs.get_mut(row.scope.as_str());
        let log = log.ok_or_else(|| BadRow::damaged("the channel has no record"))?;
        match table {
            Table::Versions => {
                if let Some(numbered) = log.committed.history.load_version(&row)? {
                    log.committed.number(numbered, None);
                }
                Ok(())
            }
            Table::Outcomes => log.committed.history.load_final_counts(&row),
            Table::Idempotency => log.receipts.load(&row),
            _ if log.committed.head.record.is_erasing => Ok(()),
            // On any other kind of channel nothing would ever remove an expiry, so it would stay due for ever.
            Table::Expiries if log.committed.head.record.kind != Some(ChannelKind::Messages) => Ok(()),
            Table::Expiries => log.expiries.load(&row),
            _ => {
                let (_, changes) = self.values.get_or_insert_with(|| (row.scope.clone(), Vec::new()));
                read_value_row(row).map(|change| changes.push(change))
            }
        }
    }

    fn end_values(&mut self) {
        if let Some((scope, changes)) = self.values.take()
            && let Some(log) = self.logs.get_mut(scope.as_str())
        {
            log.committed.head.newest =
                Arc::new(Edition { content: Manifest::from_changes(changes), churn: 0, messages: 0 });
        }
    }

    fn check_contents(&mut self) -> Result<(), LoadError> {
        self.end_values();
        for (name, log) in &self.logs {
            let head = &log.committed.head;
            if head.newest.content.digest() != head.record.position.digest {
                let fault = BadRow::damaged("they do not match the channel's digest");
                return Err(LoadError::new(Table::Values, name.as_str(), &fault));
            }
            if head.record.kind.is_none() && !head.newest.content.is_empty() {
                let fault = BadRow::damaged("the channel has values, and no kind");
                return Err(LoadError::new(Table::Channels, name.as_str(), &fault));
            }
        }
        Ok(())
    }

    fn plan_stable_contents(&mut self) -> Result<(), LoadError> {
        for (name, log) in &self.logs {
            let Some(rollout) = log.committed.head.record.live_rollout() else { continue };
            let damaged = |refusal| LoadError::new(Table::Versions, name.as_str(), &BadRow::damaged(refusal));
            // History must have both the candidate and the stable version, or the rollout could never be taken back.
            log.committed.rewind_to(log.committed.head.version()).map_err(damaged)?;
            let rewind = log.committed.rewind_to(rollout.stable().version).map_err(damaged)?;
            self.remaining.push_back(Reading::Stable(name.clone(), rewind, Vec::new()));
        }
        Ok(())
    }

    fn set_stable_content(
        &mut self,
        name: &ChannelName,
        rewind: &Rewind,
        found: &[Row],
    ) -> Result<(), LoadError> {
        let damaged = |refusal| LoadError::new(Table::History, name.as_str(), &BadRow::damaged(refusal));
        let stable = rewind.content(found).map_err(damaged)?;
        if let Some(head) = self.logs.get_mut(name).map(|log| &mut log.committed.head) {
            let content = head.newest.content.clone();
            head.newest =
                Arc::new(Edition { churn: stable.diff(&content).len() as u64, content, messages: 0 });
            head.before_rollout = Some(Arc::new(Edition { content: stable, churn: 0, messages: 0 }));
        }
        Ok(())
    }
}
