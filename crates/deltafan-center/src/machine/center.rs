//! The center as its driver sees it: events in, outputs out.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use deltafan_api::RelayInfo;
use deltafan_core::{ChannelName, SigningKey, Version};
use deltafan_link::{Down, Fallback, Follow, Hello, Report, Up};
use deltafan_server::quota::Full;

use crate::machine::asking::inbox::Inbox;
use crate::machine::asking::{AnyRequest, RequestId};
use crate::machine::channels::Channels;
use crate::machine::context::Context;
use crate::machine::counting::gauges::Gauges;
use crate::machine::counting::ledger::{ChannelLog, LoadedLedger, Shard, Source, SweepContext, Unpublished};
use crate::machine::delivering::channel_sweeps::ChannelSweeps;
use crate::machine::delivering::feed::{Feed, FeedContext, fallback};
use crate::machine::delivering::link::{Admitted, LinkId};
use crate::machine::publishing::log::Task;
use crate::machine::running::job::{Finished, Job, Made};
use crate::machine::running::output::{CommitId, Output};
use crate::machine::running::settings::at_limit;
use crate::machine::running::time::{Now, earliest};
use crate::machine::running::work::JobKind;
use crate::store::StoreError;

const LONGEST_SLEEP: Duration = Duration::from_secs(60 * 60);

/// The active center's state. A [`Loader`](crate::machine::Loader) makes one from the store's rows.
///
/// After any number of `handle_*` calls, call [`Center::poll`] until it gives nothing, and then
/// wait for the next event or for [`Center::next_deadline`].
pub struct Center {
    channels: Channels,
    context: Context,
    inbox: Inbox,
    sweeps: ChannelSweeps,
    owes_yield: bool,
    /// Whether some channel is locked, and most relays are back.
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
        context.relays.links().for_each(|(link, _)| context.outbox.send(link, Down::Announce));
        for (name, versions) in mem::take(&mut context.written_early) {
            for version in versions {
                let task = Task::LateOutcome(version, context.snapshot(&name));
                // A channel with so many writes waiting has long since trimmed that version from its history.
                _ = self.channels.edit(&name, context, |channel, _| channel.enqueue(task));
            }
        }
        self.sweeps.touch_all();
    }

    /// Takes a relay whose token is good, and which has been sent its welcome.
    pub fn handle_relay_up(&mut self, link: LinkId, hello: &Hello, admitted: Admitted, now: Now) {
        let relays = &self.context.relays;
        if let Err(reason) = relays.check_name(&hello.name, &admitted) {
            return self.context.push(Output::Close(link, reason));
        }
        if let Some(old) = relays.named(&hello.name).and_then(|relay| relays.link_of(relay)) {
            self.close(
                old,
                "another relay joined under the same name; each needs its own --name".into(),
                now,
            );
        }
        let context = &mut self.context;
        context.now = now;
        if let Err(reason) = context.relays.connect(link, hello, admitted, context.settings.max_relays, now) {
            return context.push(Output::Close(link, reason));
        }
        context.serials.repeat_mark(link, &mut context.outbox);
        if context.ledger.is_loaded() {
            context.outbox.send(link, Down::Announce);
        }
        context.ledger.save_soon(&context.settings, now);
    }

    /// Takes the end of a link, which ends those below it. Its edges stay pending until the relay returns or they
    /// show up elsewhere.
    pub fn handle_relay_down(&mut self, id: LinkId, now: Now) {
        for child in self.context.relays.link(id).map(|link| link.children().clone()).unwrap_or_default() {
            self.close(child, "the center has lost this relay's parent".into(), now);
        }
        let context = &mut self.context;
        context.now = now;
        let Some(link) = context.relays.disconnect(id, context.totals.publishes, now) else { return };
        self.sweeps.end_link(id, link.into_followed());
        context.ledger.lose_link(id);
        context.ledger.save_soon(&context.settings, now);
    }

    /// Ends a recovery whose blobs the shell could not fetch from the relay on `link`.
    pub fn handle_unfetched(&mut self, link: LinkId, channel: &ChannelName, cause: &str, now: Now) {
        self.context.now = now;
        self.channels.edit(channel, &mut self.context, |it, context| it.unfetched(link, cause, context));
    }

    /// Takes a relay's message. Those about tokens and routes are for the driver, and are ignored here.
    pub fn handle_relay_message(&mut self, link: LinkId, message: Up, now: Now) {
        self.context.now = now;
        let Some(relay) = self.context.relays.relay_on(link) else { return };
        if !self.context.relays.link(link).is_some_and(|link| link.limit().allows(&message)) {
            return;
        }
        match message {
            Up::Follow(follow) => {
                let name = follow.channel.clone();
                self.sweeps.note_heard(link, &name);
                match self.check_room(link, &follow) {
                    Ok(()) => self.channels.edit(&name, &mut self.context, |channel, context| {
                        channel.follow(link, follow, context)
                    }),
                    Err(full) => {
                        let reason = at_limit(full, "channels")
                            + " that edges wait for, and nothing is published here";
                        self.context.outbox.send(link, Down::Decline { channel: name, reason });
                    }
                }
            }
            Up::Unfollow(name) => {
                self.sweeps.note_heard(link, &name);
                self.with_feed(&name, |feed, supply| feed.unfollow(link, supply));
            }
            Up::Lookup(lookup) => {
                self.with_feed(&lookup.channel.clone(), |feed, supply| feed.look_up(link, lookup, supply))
            }
            Up::Fetched { channel, position, changes } => {
                self.channels.edit(&channel, &mut self.context, |it, context| {
                    it.fetched(link, &position, changes, context)
                });
            }
            Up::Locate { request, channel, edge } => {
                let last = self.channels.get(&channel).map_or(0, |it| it.log().record().last_message);
                let ledger = &self.context.ledger;
                let point = ledger.is_loaded().then(|| ledger.starting_point(&channel, &edge, last));
                self.context.outbox.send(link, Down::Located { request, point });
            }
            Up::Newest { request, channel, edge, labels } => {
                let region = &self.context.relays.sites()[relay].region;
                let version = self.channels.get(&channel).map_or(Version::ZERO, |it| {
                    let (record, newest) = (it.log().record(), it.log().record().position.version);
                    let is_held = record
                        .live_rollout()
                        .is_some_and(|it| !it.admission().admits(&channel, newest, &edge, &labels, region));
                    if is_held { record.stable().version } else { newest }
                });
                self.context.outbox.send(link, Down::Newest { request, version });
            }
            Up::FallBack { request, channel, rejected, base } => {
                self.fall_back(link, request, &channel, (base, rejected))
            }
            Up::Refused(refusal) => {
                self.context.lockouts.note(refusal, self.context.relays.sites()[relay].clone(), now.wall_ms())
            }
            Up::Report(report) if self.context.ledger.is_loaded() => self.take_report(link, report),
            Up::Report(_) | Up::Hello(_) | Up::Via(_) | Up::Left | Up::Renew { .. } | Up::Revoked(_) => {}
        }
    }

    /// Takes the outcome of an [`Output::Commit`].
    ///
    /// Any error is taken to mean that nothing was written. After an error that leaves this in
    /// doubt, or that ends the center's term, drop the center and load another instead.
    pub fn handle_committed(&mut self, commit: CommitId, outcome: Result<(), StoreError>, now: Now) {
        let context = &mut self.context;
        context.now = now;
        match context.end_commit(commit) {
            Some(Some(name)) => {
                self.channels.edit(&name, context, |channel, context| channel.committed(outcome, context))
            }
            Some(None) => {
                context.ledger.committed(outcome.is_ok(), &mut context.outbox, &context.settings, now)
            }
            None => {}
        }
    }

    /// Takes the result of an [`Output::Job`].
    pub fn handle_finished(&mut self, finished: Finished, now: Now) {
        let context = &mut self.context;
        context.now = now;
        match *finished.0 {
            // What a cancelled job gives may be cut short.
            Made::Response(id, response) if context.held.contains_key(&id) => {
                context.outbox.respond(id, response)
            }
            Made::Response(..) => {}
            Made::LedgerBatch(batch) => context.commit(None, batch),
            Made::For(name, work) => {
                self.channels.edit(&name, context, |channel, context| channel.take_work(work, context))
            }
        }
    }

    /// Signs with `keys`, oldest first, from now on, and sends every relay the new signatures.
    /// Tell the relays to trust a new key first.
    pub fn set_signing_keys(&mut self, keys: Vec<SigningKey>) {
        self.context.signer.replace_keys(keys);
        self.context.relays.links().for_each(|(link, _)| self.sweeps.start(link));
    }

    /// The next thing to do. This also acts on every deadline that has passed.
    ///
    /// What events have made due comes first. Sweeps follow, with an [`Output::Yield`] after each slice.
    pub fn poll(&mut self, now: Now) -> Option<Output> {
        self.context.now = now;
        let Context { listening, ledger, relays, .. } = &mut self.context;
        self.may_unlock = self.may_unlock && relays.are_most_back();
        if now.has_reached(relays.restore_deadline()) {
            relays.end_wait_after_restore();
            ledger.save_now(now);
        }
        if listening.take_if(|it| ledger.is_loaded() && it.is_over(relays, now)).is_some() {
            self.sweeps.touch_all();
        }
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
        let end_of_listening =
            self.context.listening.and_then(|it| it.deadline(&self.context.relays, self.context.now));
        let deadlines = [
            self.channels.next_alarm(),
            self.context.ledger.deadline(),
            self.inbox.deadline(),
            end_of_listening,
            self.context.relays.restore_deadline(),
        ];
        earliest(deadlines).unwrap_or_else(|| self.context.now.after(LONGEST_SLEEP))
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

    /// Does one slice of each kind of work that nobody's publish may wait for. Returns false if there was none.
    fn sweep(&mut self) -> bool {
        let (channels, context) = (&mut self.channels, &mut self.context);
        let has_woken = channels.wake(context.settings.slice_channels().div_ceil(4), context.now.instant);
        let has_locked_channels = !channels.overview().locked().is_empty();
        let could_unlock = self.may_unlock;
        self.may_unlock = has_locked_channels && (could_unlock || context.relays.are_most_back());
        if self.may_unlock && !could_unlock {
            self.sweeps.touch_all();
        }
        let has_stepped = self.inbox.step(channels, context) | self.sweeps.step(channels, context);

        let Context { ledger, relays, outbox, serials, settings, now, .. } = context;
        let log_of = |name: &ChannelName| -> &dyn ChannelLog {
            match channels.get(name) {
                Some(channel) => channel.log().durable(),
                None => &Unpublished,
            }
        };
        let mut terms = SweepContext {
            relays,
            outbox,
            serials,
            settings,
            now: *now,
            has_locked_channels,
            log_of: &log_of,
            changed: Vec::new(),
        };
        let has_swept = ledger.step(&mut terms);
        for (name, removed) in terms.changed {
            channels.take_sweep(name, &removed);
        }
        if let Some(batch) = ledger.next_batch(relays, outbox, settings, *now) {
            context.push(Output::Job(Job::new(JobKind::Ledger, batch.map(Made::LedgerBatch))));
            return true;
        }
        has_woken || has_stepped || has_swept
    }

    fn with_feed(&mut self, name: &ChannelName, act: impl FnOnce(&mut Feed, &mut FeedContext)) {
        self.channels.edit(name, &mut self.context, |channel, context| channel.with_feed(context, act));
    }

    fn fall_back(
        &mut self,
        link: LinkId,
        request: u64,
        name: &ChannelName,
        (base, rejected): (Version, Version),
    ) {
        let (is_loaded, edges) = (self.context.ledger.is_loaded(), self.context.snapshot(name));
        self.with_feed(name, |feed, supply| {
            let fallback = match fallback::choose(supply.log, edges.entries(), rejected) {
                _ if !is_loaded || feed.has_diverged(link) => Fallback::Unavailable,
                Some(version) => return fallback::send(link, request, base, version, supply),
                None => Fallback::None,
            };
            supply.outbox.send(link, Down::FellBack { request, fallback });
        });
    }

    fn take_report(&mut self, link: LinkId, report: Report) {
        let context = &mut self.context;
        let Some((relay, has_just_announced_all)) = context.relays.note_report(link, &report, context.now)
        else {
            return;
        };
        let source = Source {
            shard: Shard { link, relay, number: report.shard },
            mark: context.serials.checked_mark(report.mark),
            is_draining: report.draining,
            is_catching_up: has_just_announced_all || !context.relays.has_announced_all(relay),
        };
        let limit = context.relays.link(link).map(|link| link.limit().clone()).unwrap_or_default();
        for part in report.channels.into_iter().filter(|part| limit.covers(&part.channel)) {
            let name = part.channel.clone();
            let is_published = |name: &ChannelName| {
                self.channels.get(name).is_some_and(|it| !it.log().durable().head.version().is_zero())
            };
            if !part.announced.is_empty() && !is_published(&name) {
                context.ledger.review_awaited_names(&part, is_published);
            }
            self.channels.edit(&name, context, |channel, context| channel.take_report(source, part, context));
            if context.ledger.has_too_many_slots(link) {
                let now = context.now;
                return self.close(
                    link,
                    "the relay has announced far more slots than it has edges".into(),
                    now,
                );
            }
        }
        context.ledger.save_soon(&context.settings, context.now);

        if has_just_announced_all {
            let mut public = Arc::clone(self.channels.overview().public());
            if !deltafan_core::is_default(&limit) {
                Arc::make_mut(&mut public).retain(|channel| limit.covers(channel));
            }
            context.ledger.note_announced_all(relay);
            context.outbox.send(link, Down::Public(Arc::clone(&public)));
            if !public.is_empty() || context.relays.link(link).is_some_and(|link| link.keeps_any_warm()) {
                self.sweeps.start(link);
            }
        }
    }

    /// Whether a relay may follow a name. Only one that is no channel can be refused.
    fn check_room(&self, link: LinkId, follow: &Follow) -> Result<(), Full> {
        let (Context { settings, signer, .. }, channel) = (&self.context, self.channels.get(&follow.channel));
        if channel.is_some_and(|it| it.log().is_stored() || it.feed().is_followed_by(link)) {
            return Ok(());
        }
        let token = channel.and_then(|it| it.feed().asked_by()).or(follow.token.as_ref());
        let room = self.channels.overview().awaited().check(token, 1, settings.max_channels);
        // A position that the center signed and no longer has is a divergence, which it must hear of.
        room.or_else(|full| {
            follow.stable.iter().any(|it| signer.has_signed(&follow.channel, it)).then_some(()).ok_or(full)
        })
    }

    fn close(&mut self, link: LinkId, reason: String, now: Now) {
        self.handle_relay_down(link, now);
        self.context.push(Output::Close(link, reason));
    }
}
