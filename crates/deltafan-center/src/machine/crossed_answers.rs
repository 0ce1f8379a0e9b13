//! Asking again when an ack and a nack of one version have come through different relays.
//!
//! Their order is then not known. The nack counts at first, as that is the safe side. Once answers that were on their way
//! have had time to arrive, both are withdrawn and the edge is probed, so that its newest word stands.

use std::collections::BTreeSet;
use std::time::Instant;

use deltafan_core::Version;

use super::ledger::{Entries, EntryId, withdraw};
use super::settings::Settings;
use super::time::Now;

/// Each entry is there at most once.
#[derive(Debug)]
pub(crate) struct CrossedAnswers {
    version: Version,
    entries: BTreeSet<EntryId>,
    /// `None` once the asking has begun.
    ask_at: Option<Instant>,
}

impl CrossedAnswers {
    /// Adds `ids`, whose answers to the newest `version` have crossed.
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
        let ask_at = Some(now.after(settings.redeliver_after));
        all.take_if(|earlier| earlier.version != version);
        let all = all.get_or_insert_with(|| Box::new(Self { version, entries: BTreeSet::new(), ask_at }));
        all.entries.extend(ids);
        all.ask_at = ask_at;
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.ask_at
    }

    pub(crate) fn is_due(&self, now: Now) -> bool {
        self.ask_at.is_none_or(|at| at <= now.instant)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Withdraws the answers of one slice of the edges, and gives those to probe. An edge that is away keeps its nack.
    pub(crate) fn withdraw_some(&mut self, entries: &mut Entries, slice: usize, now: Now) -> Vec<EntryId> {
        self.ask_at = None;
        let mut ids: Vec<_> = std::iter::from_fn(|| self.entries.pop_first()).take(slice).collect();
        ids.retain(|id| {
            let standing = entries.get(*id).map(|entry| entry.standing);
            standing
                .is_some_and(|it| it.is_online() && it.answered() == self.version && it.ends_in_rejection())
        });
        withdraw(entries, &ids, self.version.previous(), now);
        ids
    }
}
