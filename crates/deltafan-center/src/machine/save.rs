//! Writing the ledger behind: one batch at a time, after news has had a moment to gather.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Instant;

use deltafan_core::ChannelName;
use deltafan_link::Down;

use super::context::Context;
use super::ledger::UnsavedPages;
use super::relays::RelayId;
use super::{Center, CommitId, LinkId, Now, Output};
use crate::store::{Batch, StoreError};

#[derive(Debug, Default)]
pub(crate) struct Saver {
    channels: BTreeSet<ChannelName>,
    due_at: Option<Instant>,
    writing: Option<Writing>,
}

/// What the batch in flight holds, to settle it or to mark it unsaved again.
#[derive(Debug)]
struct Writing {
    commit: CommitId,
    pages: BTreeMap<ChannelName, UnsavedPages>,
    relays: BTreeSet<RelayId>,
    reports: Vec<(LinkId, u32, u64)>,
}

impl Saver {
    pub(crate) fn schedule(&mut self, context: &Context) {
        self.due_at.get_or_insert(context.now.after(context.settings.ledger_delay));
    }

    pub(crate) fn note_channel(&mut self, name: &ChannelName, context: &Context) {
        self.channels.insert(name.clone());
        self.schedule(context);
    }

    pub(crate) fn is_writing(&self, name: &ChannelName) -> bool {
        self.writing.as_ref().is_some_and(|writing| writing.pages.contains_key(name))
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.due_at.filter(|_| self.writing.is_none())
    }
}

impl Center {
    /// Writes the ledger without its usual delay, as before a shutdown.
    pub fn flush(&mut self, now: Now) {
        self.saver.due_at = Some(now.instant);
    }

    /// Whether the store has all that the center has heard, as of the last [`Center::poll`].
    pub fn is_saved(&self) -> bool {
        self.saver.due_at.is_none() && self.saver.writing.is_none() && self.context.commits.is_empty()
    }

    pub(super) fn save_ledger(&mut self) {
        self.saver.due_at = None;
        let mut batch = Batch::new();
        let mut pages = BTreeMap::new();
        for name in mem::take(&mut self.saver.channels) {
            if let Some(channel) = self.channels.get_mut(&name) {
                let written = channel.ledger.write_pages(&name, &mut batch);
                pages.insert(name, written);
            }
        }
        let known = &mut self.context.relays;
        let relays = mem::take(&mut known.unsaved);
        relays.iter().for_each(|relay| known.write(*relay, &mut batch));

        let mut reports = Vec::new();
        for (link, relay) in known.by_link.clone() {
            let unsettled = known[relay].link.as_mut().map(|link| mem::take(&mut link.unsettled));
            reports.extend(unsettled.into_iter().flatten().map(|(shard, sequence)| (link, shard, sequence)));
        }
        if batch.is_empty() {
            self.settle(reports);
        } else {
            self.saver.writing = Some(Writing { commit: self.context.commit(batch), pages, relays, reports });
        }
    }

    pub(super) fn ledger_saved(&mut self, commit: CommitId, outcome: Result<(), StoreError>) {
        let Some(writing) = self.saver.writing.take_if(|writing| writing.commit == commit) else { return };
        if outcome.is_ok() {
            // A channel that nobody needs was kept only in case its pages had to be written again.
            let is_vacant = |name: &ChannelName| self.channels.get(name).is_some_and(|it| it.is_vacant());
            self.touched.extend(writing.pages.into_keys().filter(is_vacant));
            return self.settle(writing.reports);
        }

        for (name, pages) in writing.pages {
            self.with_channel(&name, |channel, _| channel.ledger.mark_unsaved(&pages));
        }
        let relays = &mut self.context.relays;
        relays.unsaved.extend(writing.relays);
        for (link, shard, sequence) in writing.reports {
            if let Some(&relay) = relays.by_link.get(&link)
                && let Some(link) = &mut relays[relay].link
            {
                link.unsettled.entry(shard).or_insert(sequence);
            }
        }
        self.saver.due_at = Some(self.context.now.after(self.context.settings.ledger_delay));
    }

    fn settle(&mut self, reports: Vec<(LinkId, u32, u64)>) {
        for (link, shard, sequence) in reports {
            if self.context.relays.by_link.contains_key(&link) {
                self.context.outputs.push_back(Output::Send(link, Down::Settled { shard, sequence }));
            }
        }
    }
}
