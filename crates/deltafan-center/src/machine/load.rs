//! Rebuilding the center from the store's rows.

use std::collections::{BTreeMap, VecDeque};

use deltafan_core::{Change, ChannelName, Content, SigningKey};

use super::channel::{Channel, Edition, Rewind, read_value_row};
use super::context::Context;
use super::ledger::PageReader;
use super::rows::{self, BadRow};
use super::{Center, Now, Settings};
use crate::store::{Row, Scan, Table};

/// The tables that are read whole. Each may refer to those before it.
const TABLES: [Table; 8] = [
    Table::Channels,
    Table::Values,
    Table::Versions,
    Table::Outcomes,
    Table::Idempotency,
    Table::Expiries,
    Table::Relays,
    Table::Ledger,
];

/// The store's rows are not a state that this release can start from.
#[derive(Debug, thiserror::Error)]
#[error("the store's {table:?} of {scope:?} cannot be used: {fault}")]
pub struct LoadError {
    table: Table,
    scope: String,
    fault: String,
}

impl LoadError {
    fn new(table: Table, scope: &str, fault: &BadRow) -> Self {
        Self { table, scope: scope.to_owned(), fault: fault.to_string() }
    }
}

enum Step {
    Table(Table),
    /// The content that the edges outside a channel's rollout stay on, and the rows read for it.
    Stable(ChannelName, Rewind, Vec<Row>),
}

/// Makes a [`Center`]: give [`Loader::add`] every row of each [`Loader::next_scan`], in order.
pub struct Loader {
    channels: BTreeMap<ChannelName, Box<Channel>>,
    context: Context,
    current: Option<Step>,
    remaining: VecDeque<Step>,
    /// The values read so far of one channel.
    values: Option<(String, Vec<Change>)>,
    pages: PageReader,
}

impl Loader {
    /// `signing_keys` are the active ones, oldest first.
    pub fn new(settings: Settings, signing_keys: Vec<SigningKey>, now: Now) -> Self {
        Self {
            channels: BTreeMap::new(),
            context: Context::new(settings, signing_keys, now),
            current: None,
            remaining: TABLES.into_iter().map(Step::Table).collect(),
            values: None,
            pages: PageReader::default(),
        }
    }

    /// Ends the scan before, and gives the next. After `None`, call [`Loader::finish`].
    pub fn next_scan(&mut self) -> Result<Option<Scan>, LoadError> {
        match self.current.take() {
            Some(Step::Table(Table::Values)) => self.check_contents()?,
            Some(Step::Table(Table::Versions)) => self.plan_stable_contents()?,
            Some(Step::Stable(name, rewind, found)) => self.set_stable_content(&name, &rewind, &found)?,
            _ => {}
        }
        self.current = self.remaining.pop_front();
        Ok(match &self.current {
            Some(Step::Table(table)) => Some(Scan::table(*table)),
            Some(Step::Stable(_, rewind, _)) => rewind.scan(),
            None => None,
        })
    }

    /// Takes the next row of the present scan.
    pub fn add(&mut self, row: Row) -> Result<(), LoadError> {
        match &mut self.current {
            Some(Step::Table(table)) => {
                let (table, scope) = (*table, row.scope.clone());
                self.read(table, row).map_err(|fault| LoadError::new(table, &scope, &fault))
            }
            Some(Step::Stable(_, _, found)) => {
                found.push(row);
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// The center, with every edge that was online now behind a lost relay.
    pub fn finish(self, now: Now) -> Result<Center, LoadError> {
        let Self { mut channels, mut context, remaining, .. } = self;
        if let Some(Step::Table(table)) = remaining.front() {
            return Err(LoadError::new(*table, "", &BadRow::damaged("it was not read")));
        }
        context.now = now;
        context.relays.expect_returns(now);
        for channel in channels.values_mut() {
            channel.resume(&mut context);
        }
        Ok(Center {
            touched: channels.keys().cloned().collect(),
            channels,
            context,
            alarms: Default::default(),
            census: Default::default(),
            saver: Default::default(),
            tidy_at: now.instant,
        })
    }

    fn read(&mut self, table: Table, row: Row) -> Result<(), BadRow> {
        if table == Table::Relays {
            return self.context.relays.load(&row, self.context.now);
        }
        // Edges may follow a channel that nobody has published.
        if matches!(table, Table::Channels | Table::Ledger) && !self.channels.contains_key(row.scope.as_str())
        {
            let name: ChannelName = row.scope.parse().map_err(BadRow::damaged)?;
            self.channels.insert(name.clone(), Box::new(Channel::new(name)));
        }
        if table == Table::Values && self.values.as_ref().is_some_and(|(scope, _)| *scope != row.scope) {
            self.end_values();
        }
        let channel = self.channels.get_mut(row.scope.as_str());
        let channel = channel.ok_or_else(|| BadRow::damaged("the channel has no record"))?;
        match table {
            Table::Channels => {
                channel.head.record = rows::decode(&row.value)?;
                (channel.is_stored, channel.foreign) = (true, channel.head.record.diverged);
            }
            Table::Values => {
                let (_, changes) = self.values.get_or_insert_with(|| (row.scope.clone(), Vec::new()));
                changes.push(read_value_row(row)?);
            }
            Table::Versions => channel.history.load_version(&row)?,
            Table::Outcomes => channel.history.load_outcome(&row)?,
            Table::Idempotency => channel.receipts.load(&row)?,
            Table::Expiries => channel.expiries.load(&row)?,
            _ => self.pages.read(
                &row,
                &channel.name,
                channel.head.version(),
                &mut channel.ledger,
                &mut self.context,
            )?,
        }
        Ok(())
    }

    fn end_values(&mut self) {
        if let Some((scope, changes)) = self.values.take()
            && let Some(channel) = self.channels.get_mut(scope.as_str())
        {
            channel.head.newest.content = Content::from_changes(changes);
        }
    }

    fn check_contents(&mut self) -> Result<(), LoadError> {
        self.end_values();
        for (name, channel) in &self.channels {
            if channel.head.newest.content.digest() != channel.head.record.position.digest {
                let fault = BadRow::damaged("they do not match the channel's digest");
                return Err(LoadError::new(Table::Values, name.as_str(), &fault));
            }
        }
        Ok(())
    }

    fn plan_stable_contents(&mut self) -> Result<(), LoadError> {
        for (name, channel) in &self.channels {
            let Some(rollout) = channel.head.record.live_rollout() else { continue };
            let rewind = channel.rewind_to(rollout.stable.version).map_err(|refusal| {
                LoadError::new(Table::Versions, name.as_str(), &BadRow::damaged(refusal))
            })?;
            self.remaining.push_back(Step::Stable(name.clone(), rewind, Vec::new()));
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
        let content = rewind.content(found).map_err(damaged)?;
        if let Some(channel) = self.channels.get_mut(name) {
            channel.head.newest.churn = content.diff(&channel.head.newest.content).len() as u64;
            channel.head.before_rollout = Some(Edition { content, churn: 0 });
        }
        Ok(())
    }
}

impl Channel {
    /// Restarts the clocks of a channel whose rows have all been read.
    fn resume(&mut self, context: &mut Context) {
        let (now, needed_age) = (context.now, context.settings.ack_rate_age);
        for entry in self.history.entries() {
            let age = now.wall_ms().since(entry.published_at);
            self.aging.push(entry.position.version, needed_age.saturating_sub(age), now);
            self.aging.advance(now);
        }
        self.ledger.finish_loading(context);
        self.redelivery.note_version(self.head.version(), context);
        self.take_up_rollout(None, context);
    }
}
