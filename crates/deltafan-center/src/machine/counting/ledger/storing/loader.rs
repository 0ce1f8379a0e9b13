//! Reading the ledger from the store. This runs beside the center's task, which can publish meanwhile.

use std::collections::BTreeMap;

use deltafan_core::ChannelName;

use super::pages::{StoredEntry, read_departed, read_page, share_a_page};
use super::unsaved::Unsaved;
use crate::machine::counting::ledger::channel_ledger::ChannelLedger;
use crate::machine::counting::ledger::channel_ledgers::ChannelLedgers;
use crate::machine::counting::ledger::channel_log::Head;
use crate::machine::counting::ledger::entries::paged::PAGE_ROWS;
use crate::machine::counting::ledger::entry::Entry;
use crate::machine::counting::ledger::indexes::Indexes;
use crate::machine::counting::ledger::indexes::forgotten;
use crate::machine::counting::ledger::reports::wave_places::place_of;
use crate::machine::counting::ledger::standing::{Contact, Cursor, Standing};
use crate::machine::delivering::relays::{RelayId, Sites};
use crate::machine::running::time::{Now, WallMs};
use crate::rows::{BadRow, LoadError};
use crate::store::{Row, Scan, Table};

/// The ledger as the store had it. Every edge that was online is now marked as behind a lost relay.
#[derive(Debug, Default)]
pub struct LoadedLedger {
    pub(crate) ledgers: ChannelLedgers,
}

/// How things stood when the center was loaded.
#[derive(Debug)]
pub(crate) struct Start {
    pub(crate) heads: BTreeMap<ChannelName, Head>,
    pub(crate) sites: Sites,
    /// When each relay was last heard.
    pub(crate) contacts: BTreeMap<RelayId, WallMs>,
    pub(crate) now: Now,
}

/// Builds the ledger from its rows. Give [`LedgerLoader::add`] every row of [`LedgerLoader::scan`] in order,
/// and then call [`LedgerLoader::finish`].
#[derive(Debug)]
pub struct LedgerLoader {
    start: Start,
    /// The rows of the page that is being read.
    page: Vec<Row>,
    loaded: LoadedLedger,
}

impl LedgerLoader {
    pub(crate) fn new(start: Start) -> Self {
        Self { start, page: Vec::new(), loaded: LoadedLedger::default() }
    }

    /// The rows to read.
    pub fn scan(&self) -> Scan {
        Scan::table(Table::Ledger)
    }

    /// Takes the next row.
    pub fn add(&mut self, row: Row) -> Result<(), LoadError> {
        if row.scope == forgotten::SCOPE {
            let loaded = self.loaded.ledgers.indexes.forgotten.load(&row, self.start.now.instant);
            return loaded.map_err(|fault| LoadError::new(Table::Ledger, &row.scope, &fault));
        }
        if self.page.first().is_some_and(|first| !share_a_page(first, &row)) {
            self.end_page()?;
        }
        self.page.push(row);
        Ok(())
    }

    /// Returns the ledger, for
    /// [`Center::handle_ledger_loaded`](crate::machine::Center::handle_ledger_loaded).
    pub fn finish(mut self) -> Result<LoadedLedger, LoadError> {
        self.end_page().map(|()| self.loaded)
    }

    fn end_page(&mut self) -> Result<(), LoadError> {
        let page = std::mem::take(&mut self.page);
        let Some(first) = page.first() else { return Ok(()) };
        self.restore(first, &page).map_err(|fault| LoadError::new(Table::Ledger, &first.scope, &fault))
    }

    fn restore(&mut self, first: &Row, page: &[Row]) -> Result<(), BadRow> {
        let channel: ChannelName = first.scope.parse().map_err(BadRow::damaged)?;
        let start = &self.start;
        let head = start.heads.get(&channel).cloned().unwrap_or_default();
        self.loaded.ledgers.edit(&channel, |ledger, indexes| {
            if let Some(departed) = read_departed(first)? {
                *ledger.entries_mut().departed_mut() = departed;
                return Ok(());
            }
            for entry in read_page(page, |details| indexes.directory.share(details), start.now.instant)? {
                restore_entry(entry, ledger, indexes, &head, start)?;
            }
            Ok(())
        })
    }
}

fn restore_entry(
    mut entry: StoredEntry,
    ledger: &mut ChannelLedger,
    indexes: &mut Indexes,
    head: &Head,
    start: &Start,
) -> Result<(), BadRow> {
    let page = entry.id as usize / PAGE_ROWS;
    let stored = entry.standing;
    let Some(relay_heard_at) = start.contacts.get(&stored.relay) else {
        return Err(BadRow::damaged("an edge behind an unknown relay"));
    };
    // A crash between two batches can leave an edge on two pages.
    if indexes.directory.entry_of(&entry.details.edge, ledger.channel()).is_some() {
        ledger.entries_mut().mark_unsaved(page, Unsaved::Everything);
        return Ok(());
    }

    confine(&mut entry.standing, head);
    entry.standing.other_relays.retain(|other| start.sites.contains(other.id()));
    if stored.is_online() {
        // A wave may have opened, with this edge on its list, since the page was written.
        let view = Entry {
            id: entry.id,
            standing: &entry.standing,
            details: &entry.details,
            progress: &entry.progress,
        };
        entry.standing.place = place_of(ledger.channel(), view, head, &start.sites).or(entry.standing.place);
        entry.standing.contact = Contact::Lost;
        entry.standing.said_goodbye = false;
        entry.details.seen_at = entry.details.seen_at.max(*relay_heard_at);
    }
    ledger.entries_mut().mark_unsaved(page, Unsaved::between(&stored, &entry.standing));
    ledger.restore(entry, head.version, indexes);
    Ok(())
}

/// Cuts a standing back to the versions and messages that its channel has. The ledger and the channels are
/// written separately, so a backup's ledger may be ahead of its channels.
fn confine(standing: &mut Standing, head: &Head) {
    standing.answers.withdraw_above(head.version);
    standing.gave_up = standing.gave_up.min(head.version);
    standing.listed_from = standing.listed_from.min(head.version);
    standing.listed_until = standing.listed_until.min(head.version);
    standing.place = standing.place.filter(|place| place.version <= head.version);

    let applied = standing.answers.applied();
    let cursor = &mut standing.cursor;
    if cursor.version.is_zero() && !applied.is_zero() && head.untracked > 0 {
        // Format 1 stored the ack but no cursor. Each later version has added at most one message, which
        // gives a lower bound for the cursor.
        let number = head.last_message.saturating_sub(head.version.get() - applied.get());
        *cursor = Cursor { number: number.min(head.untracked), version: applied };
    }
    cursor.number = cursor.number.min(head.last_message);
    cursor.version = cursor.version.min(head.version);
}
