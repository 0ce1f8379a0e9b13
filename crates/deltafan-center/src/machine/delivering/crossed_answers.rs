//! Asking again when an ack and a nack of one version have come through different relays.
//!
//! Their order is then unknown. The nack counts at first, because that is the safer guess. Once answers that were on
//! their way have had time to arrive, both are withdrawn and the edge is probed, so that its next answer decides.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use deltafan_core::Version;

use crate::machine::counting::ledger::{ChannelLedger, EntryId, withdraw};
use crate::machine::running::settings::Settings;
use crate::machine::running::time::Now;

#[derive(Debug)]
pub(crate) struct CrossedAnswers {
    version: Version,
    /// When each entry is to be asked, soonest first.
    queue: VecDeque<(Instant, EntryId)>,
    /// The entries that are in `queue`. An entry keeps its place there if its answers cross again.
    queued: BTreeSet<EntryId>,
}

impl CrossedAnswers {
    /// Adds the entries `ids`, whose answers to the newest `version` have crossed. `all` is the channel's record of
    /// such entries. It is made when first needed, and starts afresh with each version.
    pub(crate) fn note(
        all: &mut Option<Box<Self>>,
        version: Version,
        ids: &[EntryId],
        settings: &Settings,
        now: Now,
    ) {
        if ids.is_empty() {
            return;
        }
        all.take_if(|earlier| earlier.version != version);
        let empty = || Box::new(Self { version, queue: VecDeque::new(), queued: BTreeSet::new() });
        let all = all.get_or_insert_with(empty);
        for id in ids {
            all.ask_later(*id, settings, now);
        }
    }

    /// `None` if nobody is left to ask.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.queue.front().map(|(at, _)| *at)
    }

    /// Withdraws the answers of one slice of the edges that are due, and returns the entries to probe.
    ///
    /// An edge that is away keeps its nack. So does an id for as long as two machines may be using it, since its
    /// answers would only cross again.
    pub(crate) fn withdraw_some(
        &mut self,
        channel_ledger: &mut ChannelLedger,
        settings: &Settings,
        now: Now,
    ) -> Vec<EntryId> {
        let mut to_probe = Vec::new();
        for _ in 0..settings.slice_edges {
            let Some((_, id)) = self.queue.pop_front_if(|(at, _)| *at <= now.instant) else { break };
            self.queued.remove(&id);
            let Some(standing) = channel_ledger.entries().get(id).map(|entry| entry.standing) else {
                continue;
            };
            let has_rejected = standing.answered() == self.version && standing.ends_in_rejection();
            if !has_rejected || !standing.is_online() {
                continue;
            }
            if standing.is_duplicate || channel_ledger.is_on_two_relays(id) {
                self.ask_later(id, settings, now);
            } else {
                to_probe.push(id);
            }
        }
        withdraw(channel_ledger.entries_mut(), &to_probe, self.version.previous(), now);
        to_probe
    }

    fn ask_later(&mut self, id: EntryId, settings: &Settings, now: Now) {
        if self.queued.insert(id) {
            self.queue.push_back((now.after(settings.redeliver_after), id));
        }
    }
}
