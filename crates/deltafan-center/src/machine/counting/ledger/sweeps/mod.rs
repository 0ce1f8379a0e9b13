//! Sweeps: changes to many entries. Each is made a slice at a time, so that reports never wait long.
//!
//! Sweeps run in the order in which they were started. So the slots of a link that has ended are freed before
//! a later sweep decides which of its relay's edges have left.

pub(super) mod ageing;
pub(super) mod forgetting;
pub(super) mod visit;

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use deltafan_core::ChannelName;

use self::forgetting::Forgetting;
use self::visit::Visit;
use super::channel_ledgers::ChannelLedgers;
use super::channel_log::{ChannelContext, ChannelLog};
use super::entry::EntryId;
use crate::machine::asking::{RequestId, Response};
use crate::machine::delivering::link::LinkId;
use crate::machine::delivering::relays::Relays;
use crate::machine::running::outbox::Outbox;
use crate::machine::running::serials::Serials;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::Now;

/// How soon a sweep that waits for a report looks again.
const PAUSE: Duration = Duration::from_millis(20);

/// What a sweep reads and changes, besides the channels' ledgers.
pub(crate) struct SweepContext<'a> {
    pub(crate) relays: &'a mut Relays,
    pub(crate) outbox: &'a mut Outbox,
    pub(crate) serials: &'a mut Serials,
    pub(crate) settings: &'a Settings,
    pub(crate) now: Now,
    pub(crate) has_locked_channels: bool,
    /// The center's count of the probes that it has sent.
    pub(crate) probes: &'a mut u64,
    pub(crate) log_of: &'a dyn Fn(&ChannelName) -> &'a dyn ChannelLog,
    /// The sweep adds the channels whose counts may have changed, each with the entries that it has removed
    /// there.
    pub(crate) changed: Vec<(ChannelName, Vec<EntryId>)>,
}

impl<'a> SweepContext<'a> {
    pub(super) fn for_channel(&self, channel: &ChannelName) -> ChannelContext<'a> {
        ChannelContext::new((self.log_of)(channel), self.relays.sites(), self.settings, self.now)
    }
}

/// What a sweep does next.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Next {
    GoesOn,
    /// It steps aside until more reports have come.
    Waits,
    Ended,
}

/// What is left of a slice, in entries.
pub(crate) struct Budget(usize);

impl Budget {
    pub(super) fn left(&self) -> usize {
        self.0
    }

    pub(super) fn spend(&mut self, entries: usize) {
        self.0 = self.0.saturating_sub(entries);
    }
}

#[derive(Debug)]
pub(super) enum Sweep {
    /// Frees the slots of a link that has ended. Its edges become lost and not offline, because they may
    /// still be running.
    Release {
        link: LinkId,
        channels: BTreeSet<ChannelName>,
    },
    Visit(Visit),
    Forget(Forgetting),
}

/// What the end of a sweep calls for.
#[derive(Debug, Default)]
pub(super) struct Ended {
    pub(super) response: Option<(RequestId, Response)>,
    /// Whether it has erased texts, of which the store's files must then keep no trace.
    pub(super) has_erased: bool,
}

/// The sweeps that are under way. The center's `--max-calls` bounds the number that callers have asked for.
#[derive(Debug, Default)]
pub(super) struct Sweeps {
    queue: VecDeque<Sweep>,
    waiting: VecDeque<(Instant, Sweep)>,
}

impl Sweeps {
    pub(super) fn push(&mut self, sweep: Sweep) {
        self.queue.push_back(sweep);
    }

    /// Whether there is one that can go on now.
    pub(super) fn has_work(&self, now: Now) -> bool {
        !self.queue.is_empty() || now.has_reached(self.deadline())
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.waiting.front().map(|(until, _)| *until)
    }

    /// Does one slice.
    pub(super) fn step(&mut self, ledgers: &mut ChannelLedgers, context: &mut SweepContext) -> Ended {
        let now = context.now;
        if let Some((_, sweep)) = self.waiting.pop_front_if(|(until, _)| *until <= now.instant) {
            self.queue.push_back(sweep);
        }
        let Some(mut sweep) = self.queue.pop_front() else { return Ended::default() };
        let mut budget = Budget(context.settings.slice_edges);
        let mut next = Next::GoesOn;
        while next == Next::GoesOn && budget.left() > 0 {
            next = match &mut sweep {
                Sweep::Release { link, channels } => release(*link, channels, ledgers, &mut budget, context),
                Sweep::Visit(visit) => visit.advance(ledgers, &mut budget, context),
                Sweep::Forget(forgetting) => forgetting.advance(ledgers, context),
            };
            // Each step has a fixed cost too, so that a slice visits only so many channels.
            budget.spend(context.settings.slice_edges / context.settings.slice_channels());
        }
        match (next, sweep) {
            (Next::GoesOn, sweep) => self.queue.push_front(sweep),
            (Next::Waits, sweep) => self.waiting.push_back((now.after(PAUSE), sweep)),
            (Next::Ended, Sweep::Release { .. }) => {}
            (Next::Ended, Sweep::Visit(visit)) => {
                return Ended { has_erased: visit.has_erased(), response: visit.end(ledgers, context) };
            }
            (Next::Ended, Sweep::Forget(forgetting)) => {
                return Ended { response: Some(forgetting.into_response()), has_erased: false };
            }
        }
        Ended::default()
    }
}

/// Frees some of the slots that `link` had in the first of `channels`.
fn release(
    link: LinkId,
    channels: &mut BTreeSet<ChannelName>,
    ledgers: &mut ChannelLedgers,
    budget: &mut Budget,
    context: &mut SweepContext,
) -> Next {
    let Some(channel) = channels.first().cloned() else { return Next::Ended };
    let channel_context = context.for_channel(&channel);
    let slice = budget.left();
    let removed = ledgers.edit(&channel, |ledger, indexes| {
        let release_one = || ledger.release_one(link, indexes, &channel_context);
        let released: Vec<_> = std::iter::from_fn(release_one).take(slice).collect();
        if released.len() < slice {
            channels.pop_first();
        }
        budget.spend(released.len());
        *context.probes += ledger.probe(&ledger.online_with_a_lost_relay(&released), context.outbox);
        ledger.remove_leavers(&released, indexes, &channel_context)
    });
    context.changed.push((channel, removed));
    Next::GoesOn
}
