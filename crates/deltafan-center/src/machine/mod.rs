//! Everything that the center decides, as one state machine.
//!
//! Events go in through the `handle_*` methods of [`Center`], and work comes out of
//! [`Center::poll`]. There is no I/O, clock or randomness here, and equal events give equal output,
//! so a simulation can replay it. It knows nothing of tokens, leases or HTTP.
//!
//! A version takes this path: `channel` stages it and has it committed, `replication` sends it to
//! the relays, `ledger` counts the answers, `status` reports them, and `rollout` acts on them.

mod audit;
mod channel;
mod context;
mod dispatch;
mod forget;
mod gauges;
mod job;
mod ledger;
mod link;
mod listing;
mod load;
mod output;
mod relays;
mod replication;
mod request;
mod rollout;
mod rows;
mod save;
mod settings;
mod status;
#[cfg(test)]
mod tests;
mod time;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use deltafan_core::{ChannelName, SigningKey};

use self::channel::Channel;
use self::context::Context;
use self::gauges::Census;
pub use self::gauges::{Gauges, Totals};
use self::job::Next;
pub use self::job::{Finished, Job};
pub use self::load::{LoadError, Loader};
pub use self::output::{CommitId, LinkId, Output};
pub use self::request::{Answer, Idempotency, Read, Reply, Request, RequestId, Scope, Write, Writer};
use self::save::Saver;
pub use self::settings::Settings;
pub use self::time::Now;
use crate::store::StoreError;

const NEXT_TURN_GAP: Duration = Duration::from_millis(1);

/// The active center's state. A [`Loader`] makes one from the store's rows.
///
/// After any number of `handle_*` calls, call [`Center::poll`] until it gives nothing, and then
/// wait for the next event or for [`Center::next_deadline`].
pub struct Center {
    channels: BTreeMap<ChannelName, Box<Channel>>,
    context: Context,
    /// Channels that an event has touched since they last took their turn.
    touched: BTreeSet<ChannelName>,
    /// Each channel's earliest deadline.
    alarms: BTreeSet<(Instant, ChannelName)>,
    census: Census,
    saver: Saver,
    /// When to look for relays that have been away too long.
    tidy_at: Instant,
}

impl Center {
    /// Takes the outcome of an [`Output::Commit`].
    ///
    /// Any error is taken to mean that nothing was written. After an error that leaves this in
    /// doubt, or that ends the center's term, drop the center and load another instead.
    pub fn handle_committed(&mut self, commit: CommitId, outcome: Result<(), StoreError>, now: Now) {
        self.context.now = now;
        match self.context.commits.remove(&commit) {
            Some(name) => self.with_channel(&name, |channel, context| channel.committed(outcome, context)),
            None => self.ledger_saved(commit, outcome),
        }
    }

    /// Takes the result of an [`Output::Job`].
    pub fn handle_finished(&mut self, finished: Finished, now: Now) {
        self.context.now = now;
        match finished.0 {
            Next::Reply(request, answer) => self.context.reply(request, answer),
            Next::Resume(name, sequel) => self.with_channel(&name, sequel),
        }
    }

    /// Signs with `keys`, oldest first, from now on, and sends every relay the new signatures.
    /// Tell the relays to trust a new key first.
    pub fn set_signing_keys(&mut self, keys: Vec<SigningKey>) {
        self.context.signing_keys = keys;
        for (name, channel) in &mut self.channels {
            channel.followers.withdraw_offer();
            self.touched.insert(name.clone());
        }
    }

    /// The next thing to do. This also acts on every deadline that has passed.
    pub fn poll(&mut self, now: Now) -> Option<Output> {
        self.context.now = now;
        loop {
            if let Some(output) = self.context.outputs.pop_front() {
                return Some(output);
            }
            if let Some(name) = self.touched.pop_first().or_else(|| self.pop_alarm()) {
                self.take_turn(&name);
            } else if self.tidy_at <= now.instant {
                self.tidy();
            } else if now.has_reached(self.saver.deadline()) {
                self.save_ledger();
            } else {
                return None;
            }
        }
    }

    /// When to [`poll`](Center::poll) again if nothing else happens.
    pub fn next_deadline(&self) -> Instant {
        let alarm = self.alarms.first().map(|(at, _)| *at);
        [alarm, self.saver.deadline()].into_iter().flatten().fold(self.tidy_at, Instant::min)
    }

    fn pop_alarm(&mut self) -> Option<ChannelName> {
        self.alarms.first().filter(|(at, _)| *at <= self.context.now.instant)?;
        self.alarms.pop_first().map(|(_, name)| name)
    }

    /// Runs `act` on a channel, which need not have been published, and queues its turn.
    fn with_channel<Made>(
        &mut self,
        name: &ChannelName,
        act: impl FnOnce(&mut Channel, &mut Context) -> Made,
    ) -> Made {
        let context = &mut self.context;
        let channel =
            self.channels.entry(name.clone()).or_insert_with(|| Box::new(Channel::new(name.clone())));
        self.touched.insert(channel.name.clone());
        act(channel, context)
    }

    /// Lets a channel act on what has happened to it, and brings the center's indexes up to date.
    fn take_turn(&mut self, name: &ChannelName) {
        let Some(channel) = self.channels.get_mut(name) else { return };
        channel.advance(&mut self.context);

        let footprint = channel.current_footprint();
        let before = std::mem::replace(&mut channel.footprint, footprint);
        self.census.replace(name, before, footprint);
        if (footprint.exists && !before.exists) || (footprint.public && !before.public) {
            channel.push_to_interested_relays(&mut self.context);
        }
        if channel.ledger.has_unsaved_pages() {
            self.saver.note_channel(name, &self.context);
        }

        if let Some(at) = channel.alarm.take() {
            self.alarms.remove(&(at, name.clone()));
        }
        if channel.is_vacant() && !self.saver.is_writing(name) {
            self.channels.remove(name);
        } else if let Some(at) = channel.next_deadline(&self.context) {
            // A turn may make more work due, and that must not keep one `poll` going for ever.
            let at = at.max(self.context.now.after(NEXT_TURN_GAP));
            channel.alarm = Some(at);
            self.alarms.insert((at, name.clone()));
        }
    }
}
