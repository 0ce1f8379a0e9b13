//! Reading the ledger from the store. This runs apart from the center, which publishes meanwhile.

use std::collections::BTreeMap;

use deltafan_core::{ChannelName, Version};

use super::books::Books;
use super::paged::PAGE_ROWS;
use super::pages::{read_page, share_a_page};
use super::standing::Presence;
use super::sweeps::Sweeps;
use super::unsaved::Unsaved;
use crate::machine::relays::Sites;
use crate::machine::rows::{BadRow, LoadError};
use crate::machine::settings::Settings;
use crate::machine::time::Now;
use crate::store::{Row, Scan, Table};

/// The ledger as the store had it, with every edge that was online now behind a lost relay.
#[derive(Debug, Default)]
pub struct LoadedLedger {
    pub(super) books: Books,
    pub(super) sweeps: Sweeps,
}

/// Give [`LedgerLoader::add`] every row of [`LedgerLoader::scan`], in order, and the center the result.
#[derive(Debug)]
pub struct LedgerLoader {
    /// Each channel's newest version when the center was loaded.
    newest: BTreeMap<ChannelName, Version>,
    sites: Sites,
    settings: Settings,
    now: Now,
    /// The rows of the page that is being read.
    page: Vec<Row>,
    loaded: LoadedLedger,
}

impl LedgerLoader {
    pub(crate) fn new(
        newest: BTreeMap<ChannelName, Version>,
        sites: Sites,
        settings: Settings,
        now: Now,
    ) -> Self {
        Self { newest, sites, settings, now, page: Vec::new(), loaded: LoadedLedger::default() }
    }

    /// The rows to read.
    pub fn scan(&self) -> Scan {
        Scan::table(Table::Ledger)
    }

    /// Takes the next row.
    pub fn add(&mut self, row: Row) -> Result<(), LoadError> {
        if self.page.first().is_some_and(|first| !share_a_page(first, &row)) {
            self.end_page()?;
        }
        self.page.push(row);
        Ok(())
    }

    /// For [`Center::handle_ledger_loaded`](crate::machine::Center::handle_ledger_loaded).
    pub fn finish(mut self) -> Result<LoadedLedger, LoadError> {
        self.end_page().map(|()| self.loaded)
    }

    fn end_page(&mut self) -> Result<(), LoadError> {
        let page = std::mem::take(&mut self.page);
        let Some(first) = page.first() else { return Ok(()) };
        self.restore(&first.scope, &page).map_err(|fault| LoadError::new(Table::Ledger, &first.scope, &fault))
    }

    fn restore(&mut self, scope: &str, page: &[Row]) -> Result<(), BadRow> {
        let channel: ChannelName = scope.parse().map_err(BadRow::damaged)?;
        let (newest, now) = (self.newest.get(&channel).copied().unwrap_or_default(), self.now);
        let LoadedLedger { books, sweeps } = &mut self.loaded;
        books.edit(&channel, &self.settings, now, |book, indexes| {
            for mut entry in read_page(page, |profile| indexes.directory.share(profile), now.instant)? {
                let (number, stored) = (entry.id as usize / PAGE_ROWS, entry.standing);
                let standing = &mut entry.standing;
                if !self.sites.contains(standing.relay) {
                    return Err(BadRow::damaged("an edge behind an unknown relay"));
                }
                // The two lanes are separate, so a backup's ledger may be ahead of its channels.
                standing.answers.withdraw_above(newest);
                standing.gave_up = standing.gave_up.min(newest);
                match &mut standing.presence {
                    Presence::Offline { newest: own } => *own = newest.min(*own),
                    presence => {
                        *presence = Presence::Lost;
                        sweeps.note_lost(standing.relay, &channel);
                    }
                }
                if stored.is_online() {
                    entry.details.seen_at = now.wall_ms();
                }
                // A crash between two batches can leave an edge on two pages.
                let is_needless = indexes.directory.entry_of(&entry.details.edge, &channel).is_some()
                    || (newest.is_zero() && standing.presence != Presence::Lost);
                if is_needless {
                    book.entries_mut().mark_unsaved(number, Unsaved::Everything);
                } else {
                    book.entries_mut().mark_unsaved(number, Unsaved::between(&stored, standing));
                    book.restore(entry, indexes.directory);
                }
            }
            Ok(())
        })
    }
}
