//! Writing the ledger behind.
//!
//! A *round* starts once changes have had a moment to gather. It writes every page that was unsaved
//! then, in batches that are encoded by jobs, and at its end tells the relays which reports are settled.
//! Responses that show an edge which the store does not have yet wait for that round too.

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
use crate::machine::delivering::relays::{RelayId, Relays};
use crate::machine::running::outbox::Outbox;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::{Now, earliest};
use crate::machine::running::work::Work;
use crate::store::{Batch, Table};

/// A store that takes this long over one batch counts as failing, so that no response waits for it without end.
const LONGEST_WRITE: Duration = Duration::from_secs(30);

#[derive(Debug)]
struct Round {
    channels: BTreeSet<ChannelName>,
    /// Where to go on in the first of `channels`.
    next_page: usize,
    changed_relays: BTreeSet<RelayId>,
    /// Their rows go in the last batch, after every page that named them.
    forgotten_relays: BTreeSet<RelayId>,
    /// The notes of edges that were forgotten, which go in the last batch too.
    forgotten_edges: Batch,
    /// Whether the last batch also takes what was overwritten out of the store's log.
    clears_traces: bool,
    /// The newest report of each shard that the round covers.
    reports: BTreeMap<(LinkId, u32), u64>,
    /// The pages of the batch in flight, if there is one.
    writing: Option<Vec<(ChannelName, usize, Unsaved)>>,
    /// The channels whose new entries it writes.
    with_new_entries: BTreeSet<ChannelName>,
    /// The responses that go out at its end.
    held: Held,
}

/// The center's `--max-calls` and `--max-waits` bound them.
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

/// What becomes of a held response while the store fails. Operators then need the counts more than ever,
/// but a forget must not seem to be done.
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

    /// Has the next round leave nothing in the store's files of what it and earlier ones overwrote.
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

    /// Keeps a response until the entries of `channel`, or of all channels, are durable. Gives it back if they are.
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
                let ((unsaved, reports), channels) = (relays.take_unsaved(), ledgers.take_unsaved());
                let (changed_relays, forgotten_relays) =
                    unsaved.iter().partition(|id| relays.sites().contains(**id));
                self.round = Some(Round {
                    channels,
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
            self.is_resting = false;
        }
        let round = self.round.as_mut().filter(|round| round.writing.is_none() && !self.is_resting)?;

        let (mut pages, mut visits) = (Vec::new(), 0..settings.slice_edges.div_ceil(4));
        while let Some(channel) = visits.next().and(round.channels.first().cloned()) {
            let first = round.next_page;
            match ledgers.edit(&channel, |ledger, _| ledger.entries_mut().take_unsaved_page(first)) {
                Some((number, unsaved)) => {
                    round.next_page = number + 1;
                    pages.push((channel, number, unsaved));
                }
                None => (_, round.next_page) = (round.channels.pop_first(), 0),
            }
        }

        // A page may name a relay that has joined since the round began.
        let joined = relays.unsaved().iter().filter(|_| !pages.is_empty());
        let present = round.changed_relays.iter().chain(joined).filter(|id| relays.sites().contains(**id));
        let forgotten = round.forgotten_relays.iter().filter(|_| round.channels.is_empty());
        let mut batch = Batch::new();
        present.chain(forgotten).for_each(|id| relays.write(*id, &mut batch));
        if round.channels.is_empty() {
            batch.append(round.forgotten_edges.clone());
        }
        if round.clears_traces && round.channels.is_empty() {
            // Any erasure does that, and no channel has this name.
            batch.erase_scope(Table::Ledger, "");
        }
        if batch.is_empty() && pages.is_empty() && round.channels.is_empty() {
            self.end_round(outbox);
            return self.next_batch(ledgers, relays, outbox, settings, now);
        }
        let snapshot =
            |(name, _, _): &(ChannelName, _, _)| ledgers.get(name).map(|ledger| ledger.entries().clone());
        let snapshots: Vec<_> = pages.iter().map(snapshot).collect();
        round.writing = Some(pages.clone());
        self.stalls_at = Some(now.after(LONGEST_WRITE));
        Some(Work::new(move || {
            let mut with_departed_written = None;
            for ((channel, number, unsaved), entries) in pages.into_iter().zip(snapshots) {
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

    /// Takes the outcome of the batch in flight.
    pub(crate) fn committed(
        &mut self,
        is_durable: bool,
        ledgers: &mut ChannelLedgers,
        outbox: &mut Outbox,
        settings: &Settings,
        now: Now,
    ) {
        let Some((pages, round)) = self.round.as_mut().and_then(|round| Some((round.writing.take()?, round)))
        else {
            return;
        };
        self.stalls_at = None;
        self.has_stalled = false;
        if is_durable {
            if round.channels.is_empty() {
                self.end_round(outbox);
            }
            return;
        }
        for (channel, number, unsaved) in pages {
            ledgers.edit(&channel, |ledger, _| ledger.entries_mut().mark_unsaved(number, unsaved));
            round.channels.insert(channel);
        }
        round.next_page = 0;
        self.release_without_the_store();
        self.due_at = Some(now.after(settings.ledger_delay));
        self.is_resting = true;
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
