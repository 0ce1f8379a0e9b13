//! The ledger: where each edge of each channel stands. Reports go in; counts, snapshots and slots come out.
//!
//! It knows nothing of content, rollouts or audits. No call here takes longer as the fleet grows: what
//! must visit many entries is a sweep, made in slices, or reads a [`Snapshot`] on another thread.

mod answers;
mod book;
mod books;
mod cohorts;
mod directory;
mod duplicates;
mod entries;
mod entry;
mod erasure;
mod failures;
mod gist;
mod loader;
mod paged;
mod pages;
mod past;
mod places;
mod progress;
mod report;
mod saver;
mod selection;
mod slots;
mod snapshot;
mod standing;
mod sweeps;
mod target;
mod unsaved;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use deltafan_api::{ErrorCode, ForgetRequest, Refusal};
use deltafan_core::results::StartingPoint;
use deltafan_core::{ChannelName, EdgeId};
use deltafan_link::ChannelReport;

pub(crate) use self::answers::{give_up, withdraw};
pub(crate) use self::book::Book;
use self::books::Books;
pub(crate) use self::directory::{Directory, beyond};
pub(crate) use self::duplicates::SharedIds;
pub(crate) use self::entries::{Entries, Pass};
pub(crate) use self::entry::{Entry, EntryId};
pub(crate) use self::erasure::Erased;
pub(crate) use self::gist::Gist;
pub(crate) use self::loader::Head;
pub use self::loader::{LedgerLoader, LoadedLedger};
pub(crate) use self::report::{Heard, MessageLog, ReportTerms};
use self::saver::Saver;
pub(crate) use self::selection::Selection;
pub(crate) use self::slots::Shard;
pub(crate) use self::snapshot::{Groups, MAX_EXAMPLES, Outcome, Snapshot};
pub(crate) use self::standing::{Contact, Standing};
pub(crate) use self::sweeps::SweepTerms;
use self::sweeps::Sweeps;
pub(crate) use self::target::{Fate, Judgement, Message, Target};
use super::link::LinkId;
use super::outbox::Outbox;
use super::relays::Relays;
use super::request::RequestId;
use super::settings::Settings;
use super::time::{Now, earliest};
use super::work::Work;
use crate::store::Batch;

/// The size of one link's slot tables together. A relay's own limits keep it far below.
const MAX_LINK_SLOTS: usize = 1 << 25;
/// How often to look for what has been away too long, as a part of `forget_after` and within these bounds.
const EXPIRY_CHECKS: u32 = 100;
const EXPIRY_PERIODS: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(60 * 60));

/// Where one link has slots.
#[derive(Debug, Default)]
struct LinkSlots {
    channels: BTreeSet<ChannelName>,
    size: usize,
}

#[derive(Debug, Default)]
pub(crate) struct Ledger {
    books: Books,
    sweeps: Sweeps,
    saver: Saver,
    links: BTreeMap<LinkId, LinkSlots>,
    /// When to look next for edges and relays that have been away too long. `None` until it is loaded.
    expiry_at: Option<Instant>,
}

impl Ledger {
    /// Until it is loaded, the ledger is empty, and must be given no report.
    pub(crate) fn is_loaded(&self) -> bool {
        self.expiry_at.is_some()
    }

    pub(crate) fn load(&mut self, loaded: LoadedLedger, settings: &Settings, now: Now) {
        (self.books, self.sweeps, self.expiry_at) = (loaded.books, loaded.sweeps, Some(now.instant));
        // The center may have stopped between an erasure and its sweep.
        self.sweeps.erase(None);
        self.save_soon(settings, now);
    }

    pub(crate) fn book(&self, channel: &ChannelName) -> Option<&Book> {
        self.books.get(channel)
    }

    pub(crate) fn directory(&self) -> &Directory {
        self.books.directory()
    }

    pub(crate) fn shared_ids(&self) -> &SharedIds {
        self.books.duplicates().confirmed()
    }

    pub(crate) fn snapshot(&self, channel: &ChannelName, relays: &Relays) -> Snapshot {
        let entries = self.book(channel).map(|book| book.entries().clone()).unwrap_or_default();
        Snapshot::new(entries, relays.sites().clone(), self.shared_ids().clone())
    }

    /// Lets another part read a channel's book, and note its probes and waves there.
    pub(crate) fn edit<Made>(
        &mut self,
        channel: &ChannelName,
        settings: &Settings,
        now: Now,
        change: impl FnOnce(&mut Book) -> Made,
    ) -> Made {
        let made = self.books.edit(channel, settings, now, |book, _| change(book));
        if self.books.has_unsaved() {
            self.save_soon(settings, now);
        }
        made
    }

    pub(crate) fn take_report(
        &mut self,
        shard: Shard,
        report: ChannelReport,
        terms: &ReportTerms,
        settings: &Settings,
        now: Now,
    ) -> Heard {
        let (channel, link) = (report.channel.clone(), self.links.entry(shard.link).or_default());
        self.books.edit(&channel, settings, now, |book, indexes| {
            let size_before = book.slots().size_of(shard.link);
            let heard = report::enter_report(book, shard, report, terms, indexes);
            let size = book.slots().size_of(shard.link);
            link.size = link.size + size - size_before;
            match (size_before, size) {
                (0, 1..) => link.channels.insert(channel.clone()),
                (1.., 0) => link.channels.remove(&channel),
                _ => false,
            };
            heard
        })
    }

    /// Whether a link has announced slots that no sound relay would have.
    pub(crate) fn has_too_many_slots(&self, link: LinkId) -> bool {
        self.links.get(&link).is_some_and(|link| link.size > MAX_LINK_SLOTS)
    }

    /// The link's edges stay pending until their relay returns, or they show up elsewhere.
    pub(crate) fn lose_link(&mut self, link: LinkId) {
        if let Some(slots) = self.links.remove(&link) {
            self.sweeps.release(link, slots.channels);
        }
    }

    /// Follows a relay's announcing all its edges.
    pub(crate) fn note_announced_all(&mut self) {
        self.sweeps.depart();
    }

    /// Follows a rise of what the channel has [`Erased`].
    pub(crate) fn erase(&mut self, channel: &ChannelName) {
        if self.is_loaded() {
            self.sweeps.erase(Some(channel.clone()));
        }
    }

    /// The response follows at the end of a sweep.
    pub(crate) fn forget(
        &mut self,
        id: RequestId,
        request: ForgetRequest,
        relays: &mut Relays,
    ) -> Result<(), Refusal> {
        match (request.edges.is_empty(), request.relay) {
            (false, None) => self.sweeps.forget_edges(id, request.edges, request.channel),
            (true, Some(name)) if request.channel.is_none() => {
                let unknown =
                    || Refusal::new(ErrorCode::NotFound, format!("the center knows no relay named {name}"));
                let relay = relays.named(&name).ok_or_else(unknown)?;
                if relays.link_of(relay).is_some() {
                    let message = format!("relay {name} is connected; stop it before forgetting it");
                    return Err(Refusal::new(ErrorCode::Conflict, message));
                }
                relays.begin_forgetting(relay);
                self.sweeps.forget(vec![relay], Some(id));
            }
            _ => {
                return Err(Refusal::new(
                    ErrorCode::BadRequest,
                    "give either \"edges\", perhaps with a \"channel\", or \"relay\"",
                ));
            }
        }
        Ok(())
    }

    /// Forgets those of a channel's entries that are not online.
    pub(crate) fn forget_entries(
        &mut self,
        channel: &ChannelName,
        ids: &[EntryId],
        settings: &Settings,
        now: Now,
    ) {
        if !ids.is_empty() {
            self.books.edit(channel, settings, now, |book, it| {
                ids.iter().for_each(|id| _ = book.forget_if_away(*id, it))
            });
            self.save_soon(settings, now);
        }
    }

    /// Where an edge that has no cursor is to start. `last_message` is the channel's newest.
    pub(crate) fn starting_point(
        &self,
        channel: &ChannelName,
        edge: &EdgeId,
        last_message: u64,
    ) -> StartingPoint {
        let entry =
            self.directory().entry_of(edge, channel).and_then(|id| self.book(channel)?.entries().get(id));
        let known =
            |entry: Entry| StartingPoint { cursor: entry.standing.cursor.number, joined: entry.joined() };
        entry.map_or(StartingPoint { cursor: 0, joined: last_message }, known)
    }

    /// Does one slice of whatever is under way or due. Returns false if there was nothing.
    pub(crate) fn step(&mut self, terms: &mut SweepTerms) -> bool {
        let (settings, now) = (terms.settings, terms.now);
        if now.has_reached(self.books.duplicates().next_review()) {
            self.books.duplicates_mut().review(settings.slice_edges, now.instant);
            return true;
        }
        if self.sweeps.is_empty() {
            if !now.has_reached(self.expiry_at) {
                return false;
            }
            let (shortest, longest) = EXPIRY_PERIODS;
            self.expiry_at =
                Some(now.after((settings.forget_after / EXPIRY_CHECKS).clamp(shortest, longest)));
            terms.relays.stop_expecting(now.instant);
            if terms.relays.are_returning(now.instant) {
                // Their edges' last contacts are from before the restart, however long the center was down.
                return true;
            }
            terms.relays.note_contact_with_all(now);
            let gone = terms.relays.away_for(settings.forget_after, now);
            gone.iter().for_each(|relay| terms.relays.begin_forgetting(*relay));
            self.sweeps.forget(gone, None);
        }
        let has_responded = self.sweeps.step(&mut self.books, terms);
        if self.sweeps.take_has_erased() {
            self.saver.clear_traces();
            self.save_soon(settings, now);
        }
        if has_responded {
            self.save_now(now);
        } else if self.books.has_unsaved() || !terms.relays.unsaved().is_empty() {
            self.save_soon(settings, now);
        }
        true
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest([self.expiry_at, self.saver.deadline(), self.books.duplicates().next_review()])
    }

    pub(crate) fn save_soon(&mut self, settings: &Settings, now: Now) {
        self.saver.schedule(now.after(settings.ledger_delay));
    }

    pub(crate) fn save_now(&mut self, now: Now) {
        self.saver.schedule(now.instant);
    }

    pub(crate) fn is_saved(&self) -> bool {
        self.saver.is_idle()
    }

    /// The next batch to commit, if one is due. Give its outcome to [`Ledger::committed`].
    pub(crate) fn next_batch(
        &mut self,
        relays: &mut Relays,
        outbox: &mut Outbox,
        settings: &Settings,
        now: Now,
    ) -> Option<Work<Batch>> {
        self.saver.next_batch(&mut self.books, relays, outbox, settings, now)
    }

    pub(crate) fn committed(&mut self, is_durable: bool, outbox: &mut Outbox, settings: &Settings, now: Now) {
        self.saver.committed(is_durable, &mut self.books, outbox, settings, now);
    }
}
