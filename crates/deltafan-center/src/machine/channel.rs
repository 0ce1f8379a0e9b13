//! One channel. It passes events among its parts and the ledger, and runs them in the right order.

use std::time::Instant;

use deltafan_api::{AuditRequest, ErrorCode, Keep, Refusal, RetryQuery, Rollout, RolloutState, StatusQuery};
use deltafan_core::{Change, ChannelName, SignedPosition, Value, Version};
use deltafan_link::{ChannelReport, Down, Follow, Slots};

use crate::machine::asking::{Operation, Reply, RequestId};
use crate::machine::context::{Context, Held};
use crate::machine::counting::gauges::Footprint;
use crate::machine::counting::ledger::{
    ChannelContext, ChannelLedger, EntryId, Fate, Messages, Selection, Shard, Snapshot, Source, Target, Trust,
};
use crate::machine::counting::rollout::{self, Decision, Waves};
use crate::machine::counting::status::{self, Curves, Subject, View, Waits};
use crate::machine::delivering::audit::{AuditTerms, AuditWork, Audits};
use crate::machine::delivering::crossed_answers::CrossedAnswers;
use crate::machine::delivering::feed::{Feed, FeedContext};
use crate::machine::delivering::link::LinkId;
use crate::machine::delivering::redelivery::Redelivery;
use crate::machine::delivering::retry::Retry;
use crate::machine::delivering::version_ages::VersionAges;
use crate::machine::publishing::decisions::log_commit;
use crate::machine::publishing::fetch::Fetch;
use crate::machine::publishing::log::recovery::{bad_fetch, unlock};
use crate::machine::publishing::log::{Adopted, Drafting, Edit, Log, Safeguards, Step, StoredLog, Task};
use crate::machine::publishing::writes::{Drafter, Previous};
use crate::machine::running::job::ChannelWork;
use crate::machine::running::outbox::Outbox;
use crate::machine::running::time::earliest;
use crate::machine::running::work::{JobKind, Work};
use crate::new_event::{NewEvent, Pace};
use crate::store::StoreError;

/// There may be one for each device of a fleet, so what only a busy channel needs is boxed.
pub(super) struct Channel {
    log: Log,
    feed: Feed,
    redelivery: Redelivery,
    crossed_answers: Option<Box<CrossedAnswers>>,
    /// Present while a rollout is live, once the ledger is loaded.
    waves: Option<Box<Waves>>,
    audits: Audits,
    waits: Option<Box<Waits>>,
    /// The center's `--max-calls` bounds them.
    retries: Vec<Retry>,
    curves: Curves,
    /// Finds the newest version that is old enough for its ack rate to matter.
    version_ages: VersionAges,
    fetch: Option<Box<Fetch>>,
}

impl Channel {
    pub(super) fn new(stored: StoredLog, context: &Context) -> Self {
        let log = Log::new(stored.after(context.restore));
        let settings = &context.settings;
        let now = context.now;
        let (mut version_ages, mut redelivery) = (VersionAges::default(), Redelivery::default());
        for summary in log.durable().history.summaries() {
            let age = now.wall_ms().since(summary.published_at);
            version_ages.push(summary.position.version, settings.ack_rate_age.saturating_sub(age), now);
            version_ages.advance(now);
        }
        if log.is_stored() {
            redelivery.note_version(log.record().position.version, settings, now);
        }
        Self {
            log,
            feed: Feed::default(),
            redelivery,
            crossed_answers: None,
            waves: None,
            audits: Audits::default(),
            waits: None,
            retries: Vec::new(),
            curves: Curves::default(),
            version_ages,
            fetch: None,
        }
    }

    pub(super) fn name(&self) -> &ChannelName {
        &self.log.durable().channel
    }

    pub(super) fn log(&self) -> &Log {
        &self.log
    }

    pub(super) fn feed(&self) -> &Feed {
        &self.feed
    }

    pub(super) fn audits(&self) -> &Audits {
        &self.audits
    }

    pub(super) fn curves(&self) -> &Curves {
        &self.curves
    }

    /// Whether dropping the channel would lose nothing.
    pub(super) fn is_vacant(&self) -> bool {
        self.log.is_vacant() && self.feed.is_empty()
    }

    pub(super) fn enqueue(&mut self, task: Task) -> Result<(), Refusal> {
        self.log.enqueue(task)
    }

    /// Takes a relay's word for what it holds.
    pub(super) fn follow(&mut self, link: LinkId, follow: Follow, context: &mut Context) {
        let signed = follow.safeguards.as_deref();
        let safeguards = signed.and_then(|it| Safeguards::read(self.name(), it, &context.signer));
        if let Some(safeguards) = &safeguards {
            self.log.take_back(safeguards.clone());
        }
        self.with_feed(context, |feed, supply| feed.follow(link, follow, supply));
        if let Some(safeguards) = safeguards.filter(|_| self.feed.has_diverged(link)) {
            self.log.note_lost(safeguards);
        }
    }

    /// Does all that the channel's state and the time call for, or one slice of it. Calling it again does no harm.
    pub(super) fn advance(&mut self, context: &mut Context) {
        self.log.review_opening(&context.relays);
        self.with_feed(context, Feed::advance);
        if let Some(fetch) = self.fetch.take_if(|fetch| fetch.is_hopeless(&self.feed, context.now)) {
            context.respond_for(self.name(), fetch.caller(), Err(bad_fetch("did not arrive")));
        }
        self.redeliver(context);
        self.ask_about_crossed_answers(context);
        self.run_retries(context);
        self.run_waves(context);
        self.run_log(context);
        self.version_ages.advance(context.now);

        let edges = context.snapshot(self.name());
        self.run_audits(None, &edges, context);
        let log = self.log.durable();
        self.curves.sample(log, edges.entries(), context.now);
        let Some(waits) = &mut self.waits else { return };
        let ended =
            waits.take_ended(log, &edges, context.relays.are_returning(context.now.instant), context.now);
        self.waits.take_if(|waits| waits.is_empty());
        for (id, status) in ended.responses {
            context.respond_with(id, JobKind::Outcome, status.map(|status| Ok(Reply::new(status))));
        }
        ended
            .visit
            .into_iter()
            .for_each(|it| context.start(JobKind::Outcome, &log.channel, it.map(ChannelWork::Waited)));
    }

    /// Whether a pass over the edges is under way, so that the next turn is due at once.
    pub(super) fn is_busy(&self) -> bool {
        self.redelivery.is_busy()
            || !self.retries.is_empty()
            || self.audits.is_busy()
            || self.waves.as_deref().is_some_and(Waves::is_busy)
    }

    pub(super) fn next_deadline(&self, context: &Context) -> Option<Instant> {
        let internal_write = self.log.internal_write_deadline(
            self.wants_internal_write(context),
            &context.settings,
            context.now,
        );
        earliest([
            internal_write.filter(|_| context.listening.is_none()),
            self.feed.deadline(),
            self.redelivery.deadline(),
            self.crossed_answers.as_deref().and_then(CrossedAnswers::deadline),
            self.waves.as_deref().and_then(Waves::deadline),
            self.audits.deadline(),
            self.waits.as_deref().and_then(Waits::deadline),
            self.version_ages.deadline(),
            self.fetch.as_deref().map(Fetch::deadline),
        ])
    }

    pub(super) fn footprint(&self, context: &Context) -> Footprint {
        let (record, exists, aged) =
            (self.log.record(), self.log.durable().head.exists(), self.version_ages.aged());
        let channel_ledger = context.ledger.channel(self.name()).filter(|_| exists && !aged.is_zero());
        // An edge is up to date if it has that version or any later one, and has run the messages that still can be.
        let is_runnable = |messages: &Messages| messages.fate == Fate::Live;
        let target = || Target {
            messages: self.log.durable().target(aged).messages.filter(is_runnable),
            ..record.target(aged)
        };
        let counts = channel_ledger
            .map(|channel_ledger| channel_ledger.entries().counts(target()))
            .unwrap_or_default();
        let stored = self.log.is_stored();
        Footprint {
            token: if stored { record.creator.clone() } else { self.feed.asked_by().cloned() },
            stored,
            waiting_relays: if stored { 0 } else { self.feed.len() as u32 },
            exists,
            diverged: self.log.is_diverged(),
            locked: record.lock.is_some(),
            catching_up: self.log.is_catching_up(),
            // A relay is not ready until it has every public channel, and a diverged one is not sent.
            public: record.public && !self.log.is_diverged(),
            rolling_out: record.live_rollout().is_some(),
            behind: (counts.expected - counts.acked) as u32,
            ack_rate: counts.ack_rate.map(|percent| (percent * 100.0).round() as u16),
        }
    }

    pub(super) fn committed(&mut self, outcome: Result<(), StoreError>, context: &mut Context) {
        let Some(Adopted { before, versions }) = self.log.committed(outcome, context.now) else { return };
        let (record, settings, now) = (self.log.record(), &context.settings, context.now);
        log_commit(self.log.durable(), &before);
        context.totals.publishes += versions as u64;
        if versions > 0 {
            self.redelivery.note_version(record.position.version, settings, now);
            self.version_ages.push(record.position.version, settings.ack_rate_age, now);
            self.curves.begin(record.position.version, now);
        }
        if record.erased() != before.erased() {
            context.ledger.erase(self.name());
        }
        if record.rollout != before.rollout {
            self.waves = None;
            let is_rolled_back =
                record.rollout.as_ref().is_some_and(|it| it.state() == RolloutState::RolledBack);
            context.totals.rollouts_rolled_back += u64::from(is_rolled_back);
        }
        let has_new_settings =
            record.settings_changed_at != before.settings_changed_at || record.lock != before.lock;
        if versions > 0 || record.rollout != before.rollout || has_new_settings {
            self.feed.revise();
        }
        let is_recovered = record.recovered_at() != before.recovered_at();
        let is_newly_wanted =
            (record.kind.is_some() && before.kind.is_none()) || (record.public && !before.public);
        self.with_feed(context, |feed, supply| {
            if is_recovered {
                feed.restart_diverged(supply);
            }
            if is_newly_wanted {
                let links: Vec<_> = supply.relays.links().map(|(link, _)| link).collect();
                links.into_iter().for_each(|link| _ = feed.bring_up_to_date(link, supply));
            }
        });
    }

    pub(super) fn take_work(&mut self, work: ChannelWork, context: &mut Context) {
        match work {
            ChannelWork::Drafted { ticket, edit, passes_wave } => {
                // Sizing a wave takes a while in a large fleet, and nacks may have come meanwhile.
                self.run_waves(context);
                let is_overtaken = passes_wave && self.decision() != Some(&Decision::Pass);
                self.log.stage(ticket, if is_overtaken { Ok(Edit::default()) } else { *edit }, context.now);
            }
            ChannelWork::Prepared(link, prepared) => {
                self.with_feed(context, |feed, supply| feed.take_prepared(link, prepared, supply));
            }
            ChannelWork::Waited(ended) => {
                let edges = context
                    .ledger
                    .channel(self.name())
                    .map_or(0, |channel_ledger| channel_ledger.entries().len());
                let ended = self.waits.as_mut().map(|waits| waits.take_visit(ended, edges, context.now));
                ended
                    .into_iter()
                    .flatten()
                    .for_each(|(id, it)| context.outbox.respond(id, Ok(Reply::new(it))));
            }
            ChannelWork::Audit(done) => self.run_audits(Some(done), &context.snapshot(self.name()), context),
        }
    }

    /// Runs `act` on the feed, and sees to what that asks for.
    pub(super) fn with_feed<Made>(
        &mut self,
        context: &mut Context,
        act: impl FnOnce(&mut Feed, &mut FeedContext) -> Made,
    ) -> Made {
        let is_withheld = context.listening.is_some() || self.log.is_diverged() || self.log.is_catching_up();
        let Context { signer, packer, relays, outbox, now, .. } = context;
        let mut supply = FeedContext {
            log: self.log.durable(),
            signer,
            packer,
            relays,
            outbox,
            now: *now,
            is_withheld,
            jobs: Vec::new(),
            foreign: None,
        };
        let made = act(&mut self.feed, &mut supply);
        let FeedContext { jobs, foreign, .. } = supply;
        for (link, kind, work) in jobs {
            context.start(kind, self.name(), work.map(move |prepared| ChannelWork::Prepared(link, prepared)));
        }
        if let Some(foreign) = foreign {
            self.log.diverge(foreign);
        }
        made
    }

    /// Enters a report in the ledger, and tells the other parts what concerns them.
    pub(super) fn take_report(&mut self, source: Source, report: ChannelReport, context: &mut Context) {
        let shard = source.shard;
        let log = self.log.durable();
        let channel = &log.channel;
        let Context { ledger, relays, settings, now, .. } = &mut *context;
        // A relay with another history uses the same numbers for other content, and hands that down.
        let shares_history = !relays.upwards(shard.link).any(|link| self.feed.has_diverged(link));
        let trust = Trust {
            is_published: &|version| shares_history && log.head.record.has_published(version),
            is_diverged: self.log.is_diverged(),
        };
        // A new channel ledger then shares the memory of the channel's name.
        let mut report = ChannelReport { channel: channel.clone(), ..report };
        log.drop_foreign_acks(&mut report);
        let heard = ledger.take_report(
            report,
            source,
            &trust,
            &ChannelContext::new(log, relays.sites(), settings, *now),
        );

        if heard.may_be_pending && !log.head.version().is_zero() {
            self.redelivery.watch(settings, *now);
        }
        CrossedAnswers::note(&mut self.crossed_answers, log.head.version(), &heard.crossed, settings, *now);
        for (id, position, reporters) in heard.audited {
            self.audits.take_report(id, position, reporters);
        }
        self.audits.forget(&heard.removed);
        if let Some(channel_ledger) = context.ledger.channel(channel) {
            context.totals.probes += probe(channel, channel_ledger, &heard.to_probe, &mut context.outbox);
        }
        context.totals.acks += heard.acks;
        context.totals.nacks += heard.nacks;
        for (no_room, slots) in heard.refused {
            context.totals.edges_refused += slots.len();
            let (channel, reason) = (channel.clone(), no_room.reason());
            context.outbox.send(shard.link, Down::Refuse { channel, shard: shard.number, slots, reason });
        }
    }

    /// Takes the entries that a sweep has removed, since their ids may go to other edges.
    pub(super) fn note_removed(&mut self, removed: &[EntryId]) {
        self.audits.forget(removed);
    }

    /// Holds a status call until enough edges have acked, or that cannot be.
    pub(super) fn start_wait(
        &mut self,
        id: RequestId,
        query: &StatusQuery,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let deadline = context.now.after(status::check_query(query)?);
        let log = self.log.durable();
        let subject = Subject::of(query, log)?;
        let target = subject.target(log, context.snapshot(self.name()).entries())?;
        self.waits.get_or_insert_default().add(id, query, subject, target, deadline);
        context.held.insert(id, Held::By(self.name().clone()));
        Ok(())
    }

    pub(super) fn start_retry(&mut self, id: RequestId, query: &RetryQuery) {
        let (version, selection) =
            (self.log.record().position.version, Selection::new(&query.label, &query.edge));
        self.retries.push(Retry::new(id, self.name().clone(), version, selection));
    }

    pub(super) fn start_audit(&mut self, id: RequestId, request: &AuditRequest, context: &mut Context) {
        self.audits.start_for(id, request, context.serials.next(context.now), context.now);
        context.held.insert(id, Held::By(self.name().clone()));
    }

    pub(super) fn cancel(&mut self, id: RequestId) {
        self.waits.iter_mut().for_each(|waits| waits.cancel(id));
        self.audits.cancel(id);
    }

    pub(super) fn describe_rollout(&self, context: &Context) -> Work<Result<Rollout, Refusal>> {
        let (channel, edges) = (self.name().clone(), context.snapshot(self.name()));
        let Some(rollout) = self.log.record().rollout.clone() else {
            return Work::ready(Err(Refusal::new(
                ErrorCode::NotFound,
                format!("{channel} has never had a rollout"),
            )));
        };
        let log = self.log.durable();
        let view = View::new(log, log.target(rollout.version()), edges.clone());
        let outcome = Work::new(move || view.version_counts());
        let described =
            rollout::describe(channel, rollout, self.waves.as_deref(), edges, outcome, context.now);
        described.map(Ok)
    }

    pub(super) fn recover(
        &mut self,
        id: RequestId,
        author: String,
        keep: Keep,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        if keep == Keep::Settings {
            return self.log.enqueue(Task::Unlock { id, author });
        }
        self.log.latest_durable(&context.settings, context.now).check_diverged()?;
        if self.fetch.is_some() {
            return Err(Refusal::new(
                ErrorCode::Conflict,
                format!("a recovery of {} is under way already", self.name()),
            ));
        }
        if keep == Keep::Center {
            return self.log.enqueue(Task::Recover { id, author, fleet: None });
        }
        self.with_feed(context, Feed::advance);
        self.fetch = Some(Box::new(Fetch::start(
            self.name(),
            id,
            author,
            &self.feed,
            &mut context.outbox,
            context.now,
        )?));
        Ok(())
    }

    pub(super) fn fetched(
        &mut self,
        link: LinkId,
        signed: &SignedPosition,
        changes: Vec<Change<Value>>,
        context: &mut Context,
    ) {
        let Some(fetch) = self.fetch.take_if(|fetch| fetch.link() == link) else { return };
        let (id, task) = (fetch.caller(), fetch.finish(self.name(), signed, changes, &context.signer));
        if let Err(refusal) = task.and_then(|task| self.log.enqueue(task)) {
            context.respond_for(self.name(), id, Err(refusal));
        }
    }

    pub(super) fn unfetched(&mut self, link: LinkId, cause: &str, context: &mut Context) {
        if let Some(fetch) = self.fetch.take_if(|fetch| fetch.link() == link) {
            let message = format!("cannot fetch the fleet's large values of {}: {cause}", self.name());
            context.respond_for(self.name(), fetch.caller(), Err(Refusal::new(ErrorCode::Conflict, message)));
        }
    }

    fn decision(&self) -> Option<&Decision> {
        self.waves.as_ref()?.decision()
    }

    /// Whether a write is due that the log cannot draft by itself.
    fn wants_internal_write(&self, context: &Context) -> bool {
        self.decision().is_some() || (self.log.is_catching_up() && context.ledger.is_loaded())
    }

    fn run_log(&mut self, context: &mut Context) {
        if context.listening.is_some() {
            return;
        }
        while let Some(step) =
            self.log.next_step(self.wants_internal_write(context), &context.settings, context.now)
        {
            match step {
                Step::Draft(ticket, task) => {
                    let passes_wave =
                        matches!(*task, Task::Internal) && self.decision() == Some(&Decision::Pass);
                    let drafting =
                        self.draft(*task, context).unwrap_or_else(|refusal| Work::ready(Err(refusal)));
                    match drafting.run_if_light() {
                        Ok(edit) => self.log.stage(ticket, edit, context.now),
                        Err(work) => {
                            let done = move |edit| ChannelWork::Drafted {
                                ticket,
                                edit: Box::new(edit),
                                passes_wave,
                            };
                            context.start(JobKind::Write, self.name(), work.map(done));
                        }
                    }
                }
                Step::Commit(batch) => context.commit(Some(self.name().clone()), batch),
                Step::Respond(owed) => {
                    for (id, response) in owed {
                        match response {
                            Some(response) => context.respond_for(self.name(), id, response),
                            None => {
                                let rollout =
                                    self.describe_rollout(context).map(|rollout| rollout.map(Reply::new));
                                context.respond_with(id, JobKind::Outcome, rollout)
                            }
                        }
                    }
                }
            }
        }
    }

    fn draft(&self, task: Task, context: &mut Context) -> Result<Drafting, Refusal> {
        let drafter = Drafter {
            latest: self.log.latest(&context.settings, context.now),
            edges: context.snapshot(self.name()),
            blobs: &context.blobs,
            is_ledger_loaded: context.ledger.is_loaded(),
            relays_are_returning: context.relays.are_returning(context.now.instant),
        };
        if !drafter.is_ledger_loaded {
            // No edge can have failed a version after the first, since relays are not reporting yet.
            let versions = context.written_early.entry(self.name().clone()).or_default();
            if versions.is_empty() || matches!(task, Task::Write { write: Operation::Rollback(_), .. }) {
                versions.insert(drafter.latest.state.version());
            }
        }
        match (task, self.log.record().live_rollout().zip(self.decision())) {
            (Task::Write { writer, write, .. }, _) => drafter.write(writer, write),
            (Task::Recover { author, fleet, .. }, _) => drafter.recovery(author, fleet),
            (Task::LateOutcome(version, edges), _) => Ok(drafter.late_outcome(version, edges)),
            (Task::Unlock { .. }, _) => unlock(&drafter.latest),
            (Task::Internal, _) if self.log.is_catching_up() && drafter.is_ledger_loaded => {
                Ok(drafter.catch_up())
            }
            (Task::Internal, Some((rollout, decision))) => {
                drafter.decision(rollout.clone(), decision.clone())
            }
            (Task::Internal, None) => Ok(drafter.superseding(
                self.log.draft_internal_write(&context.settings, context.now)?,
                Previous::BuiltOn,
            )),
        }
    }

    fn redeliver(&mut self, context: &mut Context) {
        let Context { ledger, relays, outbox, totals, settings, now, .. } = context;
        if !self.redelivery.is_due(*now) {
            return;
        }
        let (channel, record) = (&self.log.durable().channel, self.log.record());
        let confirmed_by =
            |relay| relays.link_of(relay).map_or(Version::ZERO, |link| self.feed.confirmed_by(link));
        ledger.edit(channel, settings, *now, |channel_ledger| {
            let silent = self.redelivery.advance(record, channel_ledger.entries_mut(), confirmed_by, settings, *now);
            totals.probes += probe(channel, channel_ledger, &silent.to_probe, outbox);
            if let Some(example) = silent.given_up.first().and_then(|id| channel_ledger.entries().get(*id)) {
                let (edges, example) = (silent.given_up.len(), example.edge());
                tracing::warn!(%channel, edges, %example, "edges count as failed, having ignored every probe");
                let deed = format!("counts {example} as failed on {channel}, since it ignored every probe");
                let event = NewEvent::new("edges.unresponsive", deed).on(channel).with("edge", example);
                outbox.record(event.of_version(record.position.version).times(edges as u64).paced(Pace::FLEET));
            }
        });
    }

    fn ask_about_crossed_answers(&mut self, context: &mut Context) {
        let Context { ledger, outbox, totals, settings, now, .. } = context;
        let Some(crossed) = self.crossed_answers.as_mut().filter(|it| now.has_reached(it.deadline())) else {
            return;
        };
        let channel = &self.log.durable().channel;
        ledger.edit(channel, settings, *now, |channel_ledger| {
            let ids = crossed.withdraw_some(channel_ledger, settings, *now);
            totals.probes += probe(channel, channel_ledger, &ids, outbox);
        });
        self.crossed_answers.take_if(|crossed| crossed.deadline().is_none());
        self.redelivery.watch(settings, *now);
    }

    fn run_retries(&mut self, context: &mut Context) {
        let Context { ledger, outbox, settings, now, .. } = context;
        let Some(retry) = self.retries.first_mut() else { return };
        let advance = |channel_ledger: &mut ChannelLedger| {
            retry.advance(channel_ledger, settings.slice_edges, outbox, *now)
        };
        if !ledger.edit(&self.log.durable().channel, settings, *now, advance) {
            self.retries.remove(0);
            self.redelivery.watch(settings, *now);
        }
    }

    fn run_waves(&mut self, context: &mut Context) {
        if self.log.is_catching_up() {
            return self.waves = None;
        }
        let Context { ledger, relays, outbox, serials, totals, settings, now, .. } = context;
        let Some(rollout) = self.log.record().live_rollout().filter(|_| ledger.is_loaded()) else { return };
        let (channel, slice, now) = (&self.log.durable().channel, settings.slice_edges, *now);
        let waves = self.waves.get_or_insert_with(|| {
            self.redelivery.watch(settings, now);
            Box::new(Waves::new(rollout, now))
        });
        let terms = ChannelContext::new(self.log.durable(), relays.sites(), settings, now);
        ledger.edit(channel, settings, now, |channel_ledger| {
            channel_ledger.place(&waves.next_to_place(rollout, channel_ledger.entries(), slice), &terms);
            let send_mark = || serials.send_mark(relays, outbox, now);
            waves.judge(rollout, channel_ledger.entries(), relays.are_returning(now.instant), send_mark, now);
            totals.probes += probe(
                channel,
                channel_ledger,
                &waves.next_to_probe(rollout, channel_ledger.entries(), slice),
                outbox,
            );
        });
    }

    fn run_audits(&mut self, mut done: Option<AuditWork>, edges: &Snapshot, context: &mut Context) {
        let (log, is_diverged, mut jobs) = (self.log.durable(), self.log.is_diverged(), Vec::new());
        let Context { ledger, outbox, serials, settings, now, .. } = context;
        let channel_ledger = ledger.channel(&log.channel);
        let mut terms =
            AuditTerms { log, is_diverged, channel_ledger, edges, outbox, settings, now: *now, drifted: 0 };
        loop {
            if let Some(done) = done.take() {
                self.audits.take_work(done, &mut terms);
            }
            match self.audits.advance(|| serials.next(*now), &mut terms).map(Work::run_if_light) {
                Some(Ok(made)) => done = Some(made),
                Some(Err(work)) => jobs.push(work),
                None => break,
            }
        }
        context.totals.audit_drifted += terms.drifted;
        jobs.into_iter()
            .for_each(|work| context.start(JobKind::Read, &log.channel, work.map(ChannelWork::Audit)));
    }
}

/// Makes those of `ids` that are online answer again. Returns how many slots were asked.
fn probe(channel: &ChannelName, channel_ledger: &ChannelLedger, ids: &[EntryId], outbox: &mut Outbox) -> u64 {
    let send = |(shard, slots): (Shard, Slots)| {
        let probed = slots.len();
        outbox.send(shard.link, Down::Probe { channel: channel.clone(), shard: shard.number, slots });
        probed
    };
    channel_ledger.slots_of(ids).into_iter().map(send).sum()
}
