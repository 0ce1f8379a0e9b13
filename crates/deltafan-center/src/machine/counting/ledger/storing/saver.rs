//! Writing the ledger to the store, a little after it has changed.
//!
//! A *round* starts once changes have had a moment to gather. It writes every page that was unsaved at its
//! start, in batches that jobs encode. At its end it tells the relays which of their reports are settled.
//!
//! A response that shows an edge which the store does not have yet is held until that round ends.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use deltafan_api::{ErrorCode, Forgotten, Refusal};
use deltafan_core::ChannelName;
use deltafan_link::Down;

use super::pages::{write_departed, write_page};
use super::unsaved::Unsaved;
use crate::machine::asking::{RequestId, Response};
use crate::machine::counting::ledger::channel_ledgers::ChannelLedgers;
use crate::machine::delivering::link::LinkId;
use crate::machine::delivering::relays::{RelayId, Relays, UnsavedRelays};
use crate::machine::running::outbox::Outbox;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::{Now, earliest};
use crate::machine::running::work::Work;
use crate::store::{Batch, Table};

/// A store that takes this long over one batch counts as failing, so that no response waits for it without
/// end.
const LONGEST_WRITE: Duration = Duration::from_secs(30);
/// To pick one page for a batch costs about as much of a slice as to visit this many entries.
const ENTRIES_PER_PAGE_STEP: usize = 4;

/// A page that a batch writes.
#[derive(Debug, Clone)]
struct PageWrite {
    channel: ChannelName,
    number: usize,
    unsaved: Unsaved,
}

#[derive(Debug)]
struct Round {
    /// The channels that may still have pages to write.
    channels: BTreeSet<ChannelName>,
    /// Where to go on in the first of `channels`.
    next_page: usize,
    changed_relays: BTreeSet<RelayId>,
    /// These relays' rows are deleted in the last batch, once no stored page names them any more.
    forgotten_relays: BTreeSet<RelayId>,
    /// The notes of edges that were forgotten, which go in the last batch too.
    forgotten_edges: Batch,
    /// Whether the last batch also clears the store's own log of the data that was overwritten.
    clears_traces: bool,
    /// The newest report of each shard that the round covers.
    reports: BTreeMap<(LinkId, u32), u64>,
    /// The pages of the batch in flight, if there is one.
    writing: Option<Vec<PageWrite>>,
    /// The channels whose new entries it writes.
    with_new_entries: BTreeSet<ChannelName>,
    /// The responses that go out at its end.
    held: Held,
}

impl Round {
    /// Takes the pages for the next batch, in at most `steps` steps. A step finds a page or finishes a
    /// channel.
    fn take_pages(&mut self, ledgers: &mut ChannelLedgers, steps: usize) -> Vec<PageWrite> {
        let mut pages = Vec::new();
        for _ in 0..steps {
            let Some(channel) = self.channels.first().cloned() else { break };
            match ledgers.edit(&channel, |ledger, _| ledger.entries_mut().take_unsaved_page(self.next_page)) {
                Some((number, unsaved)) => {
                    self.next_page = number + 1;
                    pages.push(PageWrite { channel, number, unsaved });
                }
                None => {
                    self.channels.pop_first();
                    self.next_page = 0;
                }
            }
        }
        pages
    }

    /// The rows that go in one batch with `pages`: those of relays, and in the last batch those of forgotten
    /// edges.
    fn rows_beside(&self, pages: &[PageWrite], relays: &Relays) -> Batch {
        let mut batch = Batch::new();
        // A page may name a relay that has joined since the round began.
        let joined = relays.unsaved().iter().filter(|_| !pages.is_empty());
        for id in self.changed_relays.iter().chain(joined).filter(|id| relays.sites().contains(**id)) {
            relays.write(*id, &mut batch);
        }
        let is_last_batch = self.channels.is_empty();
        if is_last_batch {
            for id in &self.forgotten_relays {
                relays.write(*id, &mut batch);
            }
            batch.append(self.forgotten_edges.clone());
            if self.clears_traces {
                // Erasing any scope clears the traces. No channel has the empty name, so this deletes
                // nothing.
                batch.erase_scope(Table::Ledger, "");
            }
        }
        batch
    }
}

/// Responses that wait for the store. The center's `--max-calls` and `--max-waits` bound their number.
type Held = BTreeMap<RequestId, Response>;

#[derive(Debug, Default)]
pub(crate) struct Saver {
    /// When the next round starts, or the present one tries again.
    due_at: Option<Instant>,
    round: Option<Round>,
    /// A batch has failed, and the next waits for `due_at`.
    is_resting: bool,
    /// When the batch in flight will have taken too long.
    stalls_at: Option<Instant>,
    has_stalled: bool,
    is_to_clear_traces: bool,
    /// The responses that go out at the end of the next round.
    held: Held,
    /// Those whose round is over.
    released: Held,
}

/// The response to give while the store is failing. Counts are passed on, because operators then need them
/// more than ever. But a `forget` must not seem to have been done.
fn without_the_store(response: Response) -> Response {
    if response.as_ref().is_ok_and(|reply| reply.body::<Forgotten>().is_none()) {
        return response;
    }
    let message = "the center cannot write its ledger, so a restart could bring these edges back; \
                   repeat the call once its store works again";
    Err(Refusal::new(ErrorCode::OutcomeUnknown, message))
}

impl Saver {
    /// Makes sure that a round starts by `at`.
    pub(crate) fn schedule(&mut self, at: Instant) {
        self.due_at = Some(self.due_at.map_or(at, |due| due.min(at)));
    }

    /// Makes the next round clear the store's files of everything that it and earlier rounds have
    /// overwritten.
    pub(crate) fn clear_traces(&mut self) {
        self.is_to_clear_traces = true;
    }

    /// Keeps a response until all that the ledger has now is durable.
    pub(crate) fn hold(&mut self, id: RequestId, response: Response, now: Now) {
        if self.is_store_failing() {
            self.released.insert(id, without_the_store(response));
        } else {
            self.held.insert(id, response);
            self.schedule(now.instant);
        }
    }

    /// Keeps a response until the entries of `channel`, or of all channels, are durable. Gives it back if
    /// they are.
    pub(crate) fn hold_for_new_entries(
        &mut self,
        id: RequestId,
        response: Response,
        channel: Option<&ChannelName>,
        ledgers: &ChannelLedgers,
        now: Now,
    ) -> Option<Response> {
        let is_among = |channels: &BTreeSet<ChannelName>| match channel {
            Some(channel) => channels.contains(channel),
            None => !channels.is_empty(),
        };
        if self.is_store_failing() {
            return Some(response);
        }
        if is_among(&ledgers.indexes.with_new_entries) {
            self.hold(id, response, now);
        } else if let Some(round) = self.round.as_mut().filter(|round| is_among(&round.with_new_entries)) {
            round.held.insert(id, response);
        } else {
            return Some(response);
        }
        None
    }

    pub(crate) fn next_released(&mut self) -> Option<(RequestId, Response)> {
        self.released.pop_first()
    }

    /// Drops the response to a read whose caller has gone.
    pub(crate) fn cancel(&mut self, id: RequestId) {
        self.held.remove(&id);
        if let Some(round) = &mut self.round {
            round.held.remove(&id);
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.due_at.is_none() && self.round.is_none()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        earliest([self.next_try_at(), self.stalls_at])
    }

    /// The next batch to encode and commit, if one is due.
    pub(crate) fn next_batch(
        &mut self,
        ledgers: &mut ChannelLedgers,
        relays: &mut Relays,
        outbox: &mut Outbox,
        settings: &Settings,
        now: Now,
    ) -> Option<Work<Batch>> {
        if self.stalls_at.take_if(|at| *at <= now.instant).is_some() {
            self.has_stalled = true;
            self.release_without_the_store();
        }
        if now.has_reached(self.next_try_at()) {
            if self.round.is_none() {
                self.begin_round(ledgers, relays);
            }
            self.is_resting = false;
        }
        let round = self.round.as_mut().filter(|round| round.writing.is_none() && !self.is_resting)?;

        let pages = round.take_pages(ledgers, settings.slice_edges.div_ceil(ENTRIES_PER_PAGE_STEP));
        let mut batch = round.rows_beside(&pages, relays);
        if batch.is_empty() && pages.is_empty() && round.channels.is_empty() {
            self.end_round(outbox);
            return self.next_batch(ledgers, relays, outbox, settings, now);
        }
        let snapshot = |page: &PageWrite| ledgers.get(&page.channel).map(|ledger| ledger.entries().clone());
        let snapshots: Vec<_> = pages.iter().map(snapshot).collect();
        round.writing = Some(pages.clone());
        self.stalls_at = Some(now.after(LONGEST_WRITE));
        Some(Work::new(move || {
            let mut with_departed_written = None;
            for (PageWrite { channel, number, unsaved }, entries) in pages.into_iter().zip(snapshots) {
                let entries = entries.unwrap_or_default();
                write_page(&entries, number, unsaved, channel.as_str(), &mut batch);
                if unsaved == Unsaved::Everything && with_departed_written.as_ref() != Some(&channel) {
                    write_departed(&entries, channel.as_str(), &mut batch);
                    with_departed_written = Some(channel);
                }
            }
            batch
        }))
    }

    /// Notes whether the batch in flight was committed. If it was not, its pages are written again later.
    pub(crate) fn committed(
        &mut self,
        is_durable: bool,
        ledgers: &mut ChannelLedgers,
        outbox: &mut Outbox,
        settings: &Settings,
        now: Now,
    ) {
        let Some(round) = &mut self.round else { return };
        let Some(pages) = round.writing.take() else { return };
        self.stalls_at = None;
        self.has_stalled = false;
        if is_durable {
            if round.channels.is_empty() {
                self.end_round(outbox);
            }
            return;
        }
        for PageWrite { channel, number, unsaved } in pages {
            ledgers.edit(&channel, |ledger, _| ledger.entries_mut().mark_unsaved(number, unsaved));
            round.channels.insert(channel);
        }
        round.next_page = 0;
        self.release_without_the_store();
        self.due_at = Some(now.after(settings.ledger_delay));
        self.is_resting = true;
    }

    fn begin_round(&mut self, ledgers: &mut ChannelLedgers, relays: &mut Relays) {
        let UnsavedRelays { relays: unsaved_relays, reports } = relays.take_unsaved();
        let (changed_relays, forgotten_relays) =
            unsaved_relays.iter().partition(|id| relays.sites().contains(**id));
        self.round = Some(Round {
            channels: ledgers.take_unsaved(),
            next_page: 0,
            changed_relays,
            forgotten_relays,
            forgotten_edges: ledgers.indexes.forgotten.take_unsaved(),
            clears_traces: std::mem::take(&mut self.is_to_clear_traces),
            reports,
            writing: None,
            with_new_entries: std::mem::take(&mut ledgers.indexes.with_new_entries),
            held: std::mem::take(&mut self.held),
        });
        self.due_at = None;
    }

    fn is_store_failing(&self) -> bool {
        self.is_resting || self.has_stalled
    }

    fn next_try_at(&self) -> Option<Instant> {
        self.due_at.filter(|_| self.round.is_none() || self.is_resting)
    }

    fn release_without_the_store(&mut self) {
        let mut held = std::mem::take(&mut self.held);
        if let Some(round) = &mut self.round {
            held.append(&mut round.held);
        }
        self.released.extend(held.into_iter().map(|(id, response)| (id, without_the_store(response))));
    }

    fn end_round(&mut self, outbox: &mut Outbox) {
        let Some(mut round) = self.round.take() else { return };
        self.released.append(&mut round.held);
        for ((link, shard), sequence) in round.reports {
            outbox.send(link, Down::Settled { shard, sequence });
        }
    }
}
