//! Reading the ledger from the store. This runs apart from the center, which publishes meanwhile.

use std::collections::BTreeMap;

use deltafan_core::{ChannelName, Version};

use super::books::Books;
use super::paged::PAGE_ROWS;
use super::pages::{read_page, share_a_page};
use super::standing::{Contact, Cursor, Standing};
use super::sweeps::Sweeps;
use super::unsaved::Unsaved;
use crate::machine::relays::RelayId;
use crate::machine::rows::{BadRow, LoadError};
use crate::machine::settings::Settings;
use crate::machine::time::{Now, WallMs};
use crate::store::{Row, Scan, Table};

/// The ledger as the store had it, with every edge that was online now behind a lost relay.
#[derive(Debug, Default)]
pub struct LoadedLedger {
    pub(super) books: Books,
    pub(super) sweeps: Sweeps,
}

/// Where a channel stood when the center was loaded.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Head {
    pub(crate) version: Version,
    pub(crate) last_message: u64,
    /// The newest message that was sent before the center kept results.
    pub(crate) untracked: u64,
}

impl Head {
    /// The two lanes are separate, so a backup's ledger may be ahead of its channels.
    fn confine(self, standing: &mut Standing) {
        standing.answers.withdraw_above(self.version);
        standing.gave_up = standing.gave_up.min(self.version);
        if let Contact::Offline { newest } = &mut standing.contact {
            *newest = self.version.min(*newest);
        }
        let (cursor, applied) = (&mut standing.cursor, standing.answers.applied());
        if cursor.version.is_zero() && !applied.is_zero() && self.untracked > 0 {
            // Format 1 has only the ack. Each later version has added one message at most.
            let number = self.last_message.saturating_sub(self.version.get() - applied.get());
            *cursor = Cursor { number: number.min(self.untracked), version: applied };
        }
        *cursor = Cursor {
            number: cursor.number.min(self.last_message),
            version: cursor.version.min(self.version),
        };
    }
}

/// Give [`LedgerLoader::add`] every row of [`LedgerLoader::scan`], in order, and the center the result.
#[derive(Debug)]
pub struct LedgerLoader {
    heads: BTreeMap<ChannelName, Head>,
    /// When each relay was last heard.
    contacts: BTreeMap<RelayId, WallMs>,
    settings: Settings,
    now: Now,
    /// The rows of the page that is being read.
    page: Vec<Row>,
    loaded: LoadedLedger,
}

impl LedgerLoader {
    pub(crate) fn new(
        heads: BTreeMap<ChannelName, Head>,
        contacts: BTreeMap<RelayId, WallMs>,
        settings: Settings,
        now: Now,
    ) -> Self {
        Self { heads, contacts, settings, now, page: Vec::new(), loaded: LoadedLedger::default() }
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
        let (head, now) = (self.heads.get(&channel).copied().unwrap_or_default(), self.now);
        let LoadedLedger { books, sweeps } = &mut self.loaded;
        books.edit(&channel, &self.settings, now, |book, indexes| {
            for mut entry in read_page(page, |profile| indexes.directory.share(profile), now.instant)? {
                let (number, stored) = (entry.id as usize / PAGE_ROWS, entry.standing);
                let standing = &mut entry.standing;
                let Some(relay_heard_at) = self.contacts.get(&standing.relay) else {
                    return Err(BadRow::damaged("an edge behind an unknown relay"));
                };
                head.confine(standing);
                if !standing.is_offline() {
                    standing.contact = Contact::Lost;
                    sweeps.note_lost(standing.relay, &channel);
                }
                if stored.is_online() {
                    entry.details.seen_at = entry.details.seen_at.max(*relay_heard_at);
                }
                // A crash between two batches can leave an edge on two pages.
                let is_needless = indexes.directory.entry_of(&entry.details.edge, &channel).is_some()
                    || (head.version.is_zero() && standing.contact != Contact::Lost);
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
