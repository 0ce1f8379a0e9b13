//! The center as its shell sees it: events go in, and outputs come out. `relays.rs` takes the events of links.

mod relays;

use std::mem;
use std::time::{Duration, Instant};

use deltafan_api::RelayInfo;
use deltafan_core::{ChannelName, SigningKey};
use deltafan_link::Down;

use crate::machine::asking::inbox::Inbox;
use crate::machine::asking::{AnyRequest, RequestId};
use crate::machine::channels::Channels;
use crate::machine::context::{Committer, Context};
use crate::machine::counting::gauges::Gauges;
use crate::machine::counting::ledger::{ChannelLog, LoadedLedger, SweepContext, Unpublished};
use crate::machine::delivering::channel_sweeps::ChannelSweeps;
use crate::machine::publishing::log::Task;
use crate::machine::running::job::{Finished, Job, Made};
use crate::machine::running::output::{CommitId, Output};
use crate::machine::running::time::{Now, earliest};
use crate::machine::running::work::JobKind;
use crate::store::StoreError;

/// How far off the next deadline is when nothing is due.
const LONGEST_SLEEP: Duration = Duration::from_secs(60 * 60);
/// A channel whose deadline has passed may do a slice of its own work, so a slice wakes this many times fewer
/// channels than a sweep visits.
const WAKE_SLICE_DIVISOR: usize = 4;

/// The active center's state. A [`Loader`](crate::machine::Loader) makes one from the store's rows.
///
/// After any number of `handle_*` calls, call [`Center::poll`] until it gives nothing, and then
/// wait for the next event or for [`Center::next_deadline`].
pub struct Center {
    channels: Channels,
    context: Context,
    inbox: Inbox,
    sweeps: ChannelSweeps,
    /// Whether a slice has been done since the last [`Output::Yield`].
    owes_yield: bool,
    /// Whether some channel is locked after a restore, and most relays are back.
    may_unlock: bool,
}

impl Center {
    pub(super) fn new(channels: Channels, context: Context) -> Self {
        Self {
            channels,
            context,
            inbox: Inbox::default(),
            sweeps: ChannelSweeps::default(),
            owes_yield: false,
            may_unlock: false,
        }
    }

    /// Takes a request. Its response comes out of [`Center::poll`], at once or later.
    pub fn handle_request(&mut self, id: RequestId, request: impl Into<AnyRequest>, now: Now) {
        self.context.now = now;
        self.inbox.take(id, request.into(), &mut self.channels, &mut self.context);
    }

    /// Ends a read whose caller has gone. A write runs to its end, and still gets a response.
    pub fn cancel(&mut self, id: RequestId) {
        self.inbox.cancel(id, &mut self.channels, &mut self.context);
    }

    /// Takes the ledger. Until now the center has published, but has counted nothing and asked for no reports.
    pub fn handle_ledger_loaded(&mut self, ledger: LoadedLedger, now: Now) {
        let context = &mut self.context;
        context.now = now;
        context.ledger.load(ledger, &context.settings, now);
        if context.ledger.has_forgotten_lately() {
            context.serials.send_mark(&context.relays, &mut context.outbox, now);
        }
        context.relays.expect_returns(now);
        for (link, _) in context.relays.links() {
            context.outbox.send(link, Down::Announce);
        }
        for (name, versions) in mem::take(&mut context.written_early) {
            for version in versions {
                let task = Task::LateCounts(version, context.snapshot(&name));
                // This fails only if the log's queue is full. So many writes will trim the version from
                // history anyway.
                _ = self.channels.edit(&name, context, |channel, _| channel.enqueue(task));
            }
        }
        self.sweeps.touch_all();
    }

    /// Takes the result of an [`Output::Commit`].
    ///
    /// Any error is taken to mean that nothing was written. After an error that leaves this in
    /// doubt, or that ends the center's term, drop the center and load another instead.
    pub fn handle_committed(&mut self, commit: CommitId, result: Result<(), StoreError>, now: Now) {
        let context = &mut self.context;
        context.now = now;
        match context.end_commit(commit) {
            Some(Committer::Channel(name)) => {
                self.channels.edit(&name, context, |channel, context| channel.take_commit(result, context));
            }
            Some(Committer::Ledger) => {
                context.ledger.committed(result.is_ok(), &mut context.outbox, &context.settings, now);
            }
            None => {}
        }
    }

    /// Takes the result of an [`Output::Job`].
    pub fn handle_finished(&mut self, finished: Finished, now: Now) {
        let context = &mut self.context;
        context.now = now;
        match *finished.0 {
            Made::Response(id, response) => {
                // A request that is no longer held was cancelled, and its job may have stopped halfway.
                if context.held.contains_key(&id) {
                    context.outbox.respond(id, response);
                }
            }
            Made::LedgerBatch(batch) => context.commit(Committer::Ledger, batch),
            Made::For(name, work) => {
                self.channels.edit(&name, context, |channel, context| channel.take_work(work, context));
            }
        }
    }

    /// Signs with `keys`, oldest first, from now on, and sends every relay the new signatures.
    /// Tell the relays to trust a new key first.
    pub fn set_signing_keys(&mut self, keys: Vec<SigningKey>) {
        self.context.signer.replace_keys(keys);
        for (link, _) in self.context.relays.links() {
            self.sweeps.start(link);
        }
    }

    /// The next thing to do. This also acts on every deadline that has passed.
    ///
    /// What events have made due comes first. Sweeps follow, with an [`Output::Yield`] after each slice.
    pub fn poll(&mut self, now: Now) -> Option<Output> {
        self.context.now = now;
        self.review_restore(now);
        loop {
            if let Some(output) = self.context.next_output() {
                return Some(output);
            }
            if self.channels.take_turn(&mut self.context) {
                continue;
            }
            if mem::take(&mut self.owes_yield) {
                return Some(Output::Yield);
            }
            self.owes_yield = self.sweep();
            if !self.owes_yield {
                return self.context.next_output();
            }
        }
    }

    /// When to [`poll`](Center::poll) again if nothing else happens.
    pub fn next_deadline(&self) -> Instant {
        let Context { listening, ledger, relays, now, .. } = &self.context;
        let deadlines = [
            self.channels.next_alarm(),
            ledger.deadline(),
            self.inbox.deadline(),
            listening.and_then(|listening| listening.deadline(relays, *now)),
            relays.restore_deadline(),
        ];
        earliest(deadlines).unwrap_or_else(|| now.after(LONGEST_SLEEP))
    }

    /// Whether the center is still learning from its relays what a restore has lost, as of the last [`Center::poll`].
    pub fn is_catching_up(&self) -> bool {
        self.context.listening.is_some() || self.channels.overview().is_any_catching_up()
    }

    /// Writes the ledger without its usual delay, as before a shutdown.
    pub fn flush(&mut self, now: Now) {
        self.context.relays.note_contact_with_all(now);
        self.context.ledger.save_now(now);
    }

    /// Whether the store has all that the center has heard, as of the last [`Center::poll`].
    pub fn is_saved(&self) -> bool {
        self.context.ledger.is_saved() && !self.context.has_commits()
    }

    /// The figures as of the last [`Center::poll`].
    pub fn gauges(&self) -> Gauges {
        let Context { ledger, totals, settings, .. } = &self.context;
        self.channels.overview().gauges(ledger, *totals, settings.ack_rate_floor_percent)
    }

    /// Every relay that the center remembers, by name.
    pub fn relays(&self, now: Now) -> Vec<RelayInfo> {
        let Context { relays, ledger, totals, .. } = &self.context;
        relays.describe(|relay| ledger.directory().behind(relay), totals.publishes, now)
    }

    #[cfg(test)]
    pub(super) fn channels(&self) -> &Channels {
        &self.channels
    }

    /// Ends a restored center's waits for its relays, once they are back or have had their time.
    fn review_restore(&mut self, now: Now) {
        let Context { listening, ledger, relays, .. } = &mut self.context;
        self.may_unlock = self.may_unlock && relays.are_most_back();
        if now.has_reached(relays.restore_deadline()) {
            relays.end_wait_after_restore();
            ledger.save_now(now);
        }
        if listening.is_some_and(|listening| ledger.is_loaded() && listening.is_over(relays, now)) {
            *listening = None;
            self.sweeps.touch_all();
        }
    }

    /// Does one slice of each kind of work that must not hold up a publish. Returns false if there was none.
    fn sweep(&mut self) -> bool {
        let most_woken = self.context.settings.slice_channels().div_ceil(WAKE_SLICE_DIVISOR);
        let has_woken = self.channels.wake(most_woken, self.context.now.instant);

        // When most relays are back after a restore, every locked channel gets a turn in which to unlock.
        let has_locked_channels = !self.channels.overview().locked().is_empty();
        let could_unlock = self.may_unlock;
        self.may_unlock = has_locked_channels && (could_unlock || self.context.relays.are_most_back());
        if self.may_unlock && !could_unlock {
            self.sweeps.touch_all();
        }

        let has_served = self.inbox.step(&mut self.channels, &mut self.context);
        let has_swept_channels = self.sweeps.step(&mut self.channels, &mut self.context);

        let Context { ledger, relays, outbox, serials, settings, now, totals, .. } = &mut self.context;
        let log_of = |name: &ChannelName| -> &dyn ChannelLog {
            match self.channels.get(name) {
                Some(channel) => channel.log().durable(),
                None => &Unpublished,
            }
        };
        let mut sweep_context = SweepContext {
            relays,
            outbox,
            serials,
            settings,
            now: *now,
            has_locked_channels,
            probes: &mut totals.probes,
            log_of: &log_of,
            changed: Vec::new(),
        };
        let has_swept_ledger = ledger.step(&mut sweep_context);
        for (name, removed) in sweep_context.changed {
            self.channels.take_sweep(name, &removed);
        }

        if let Some(batch) = ledger.next_batch(relays, outbox, settings, *now) {
            self.context.push(Output::Job(Job::new(JobKind::Ledger, batch.map(Made::LedgerBatch))));
            return true;
        }
        has_woken || has_served || has_swept_channels || has_swept_ledger
    }
}
