//! A channel's answers: entering them in the ledger, and the rollout, waits and gauges that depend on them.

use deltafan_api::{ErrorCode, Refusal, Rollout, Status, StatusQuery};
use deltafan_core::Version;
use deltafan_link::{ChannelReport, Down};

use super::Channel;
use crate::machine::asking::{Reply, RequestId};
use crate::machine::context::{Context, Held};
use crate::machine::counting::gauges::Footprint;
use crate::machine::counting::ledger::{AuditReport, ChannelContext, Snapshot, Source, Target, Trust};
use crate::machine::counting::rollout::{self, Decision, Waves};
use crate::machine::counting::status::{self, Subject, View};
use crate::machine::delivering::crossed_answers::CrossedAnswers;
use crate::machine::running::job::ChannelWork;
use crate::machine::running::work::{JobKind, Work};

impl Channel {
    /// Enters a report in the ledger, and tells the other parts what concerns them.
    pub(in crate::machine) fn take_report(
        &mut self,
        source: Source,
        report: ChannelReport,
        context: &mut Context,
    ) {
        let shard = source.shard;
        let log = self.log.durable();
        let channel = &log.channel;
        let Context { ledger, relays, settings, now, .. } = &mut *context;
        // A relay with another history uses the same version numbers for other content, and so do the relays
        // below it. Their edges' answers must not count.
        let shares_history = !relays.upwards(shard.link).any(|link| self.feed.has_diverged(link));
        let trust = Trust {
            is_published: &|version| shares_history && log.head.record.has_published(version),
            is_diverged: self.log.is_diverged(),
        };
        // With the log's copy of the name, a new channel ledger shares its memory and keeps no second one.
        let mut report = ChannelReport { channel: channel.clone(), ..report };
        log.drop_foreign_acks(&mut report);
        let channel_context = ChannelContext::new(log, relays.sites(), settings, *now);
        let heard = ledger.take_report(report, source, &trust, &channel_context);

        if heard.may_be_pending && !log.head.version().is_zero() {
            self.redelivery.watch(settings, *now);
        }
        CrossedAnswers::note(&mut self.crossed_answers, log.head.version(), &heard.crossed, settings, *now);
        for AuditReport { id, position, reporters } in heard.audited {
            self.audits.take_report(id, position, reporters);
        }
        self.audits.forget(&heard.removed);
        if let Some(channel_ledger) = context.ledger.channel(channel) {
            context.totals.probes += channel_ledger.probe(&heard.to_probe, &mut context.outbox);
        }
        context.totals.acks += heard.acks;
        context.totals.nacks += heard.nacks;
        for (no_room, slots) in heard.refused {
            context.totals.edges_refused += slots.len();
            let refusal = Down::Refuse {
                channel: channel.clone(),
                shard: shard.number,
                slots,
                reason: no_room.reason(),
            };
            context.outbox.send(shard.link, refusal);
        }
    }

    /// Advances a live rollout by one slice: it places edges in waves, runs the gate, and probes for fresh acks.
    pub(super) fn run_waves(&mut self, context: &mut Context) {
        if self.log.is_catching_up() {
            self.waves = None;
            return;
        }
        let Context { ledger, relays, outbox, serials, totals, settings, now, .. } = context;
        let Some(rollout) = self.log.record().live_rollout() else { return };
        if !ledger.is_loaded() {
            return;
        }
        let channel = &self.log.durable().channel;
        let now = *now;
        let waves = self.waves.get_or_insert_with(|| {
            self.redelivery.watch(settings, now);
            Box::new(Waves::new(rollout, now))
        });
        let channel_context = ChannelContext::new(self.log.durable(), relays.sites(), settings, now);
        ledger.edit(channel, settings, now, |channel_ledger| {
            let to_place = waves.next_to_place(rollout, channel_ledger.entries(), settings.slice_edges);
            channel_ledger.place(&to_place, &channel_context);
            let send_mark = || serials.send_mark(relays, outbox, now);
            waves.judge(rollout, channel_ledger.entries(), relays.are_returning(now.instant), send_mark, now);
            let to_probe = waves.next_to_probe(rollout, channel_ledger.entries(), settings.slice_edges);
            totals.probes += channel_ledger.probe(&to_probe, outbox);
        });
    }

    /// What the rollout's gate has decided on the present wave, until the log has committed that.
    pub(super) fn gate_decision(&self) -> Option<&Decision> {
        self.waves.as_ref()?.decision()
    }

    pub(in crate::machine) fn describe_rollout(&self, context: &Context) -> Work<Result<Rollout, Refusal>> {
        let channel = self.name().clone();
        let Some(rollout) = self.log.record().rollout.clone() else {
            let message = format!("{channel} has never had a rollout");
            return Work::ready(Err(Refusal::new(ErrorCode::NotFound, message)));
        };
        let log = self.log.durable();
        let edges = context.snapshot(&channel);
        let view = View::new(log, log.target(rollout.version()), edges.clone());
        let counting = Work::new(move || view.version_counts());
        rollout::describe(channel, rollout, self.waves.as_deref(), edges, counting, context.now).map(Ok)
    }

    /// Holds a status request until enough edges have acked, or until that can no longer happen.
    pub(in crate::machine) fn start_wait(
        &mut self,
        id: RequestId,
        query: &StatusQuery,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        let timeout = status::check_query(query)?;
        let log = self.log.durable();
        let subject = Subject::of(query, log)?;
        let target = subject.target(log, context.snapshot(self.name()).entries())?;
        self.waits.get_or_insert_default().add(id, query, subject, target, context.now.after(timeout));
        context.held.insert(id, Held::By(self.name().clone()));
        Ok(())
    }

    /// Responds to the waits that have ended. Where only a visit to the edges can tell that, it starts a job.
    pub(super) fn end_waits(&mut self, edges: &Snapshot, context: &mut Context) {
        let Some(waits) = &mut self.waits else { return };
        let log = self.log.durable();
        let ended =
            waits.take_ended(log, edges, context.relays.are_returning(context.now.instant), context.now);
        self.waits.take_if(|waits| waits.is_empty());
        for (id, status) in ended.responses {
            context.respond_with(id, JobKind::Status, status.map(|status| Ok(Reply::new(status))));
        }
        if let Some(visit) = ended.visit {
            context.start(JobKind::Status, &log.channel, visit.map(ChannelWork::Waited));
        }
    }

    /// Responds to the waits that a visit to the edges has found to be over.
    pub(super) fn take_ended_waits(&mut self, ended: Vec<(RequestId, Status)>, context: &mut Context) {
        let edges =
            context.ledger.channel(self.name()).map_or(0, |channel_ledger| channel_ledger.entries().len());
        let Some(waits) = &mut self.waits else { return };
        for (id, status) in waits.take_visit(ended, edges, context.now) {
            context.outbox.respond(id, Ok(Reply::new(status)));
        }
    }

    /// What the channel adds to the center's gauges and limits.
    pub(in crate::machine) fn footprint(&self, context: &Context) -> Footprint {
        let record = self.log.record();
        let exists = self.log.durable().head.exists();
        let aged = self.version_ages.aged();
        let counts = match context.ledger.channel(self.name()) {
            Some(channel_ledger) if exists && !aged.is_zero() => {
                channel_ledger.entries().counts(self.gauge_target(aged))
            }
            _ => Default::default(),
        };
        let stored = self.log.is_stored();
        Footprint {
            token: if stored { record.creator.clone() } else { self.feed.asked_by().cloned() },
            stored,
            waiting_relays: if stored { 0 } else { self.feed.len() as u32 },
            exists,
            diverged: self.log.is_diverged(),
            locked: record.lock.is_some(),
            catching_up: self.log.is_catching_up(),
            // A relay is not ready until it has every public channel. A diverged one is never sent, so it must
            // not count as public.
            public: record.public && !self.log.is_diverged(),
            rolling_out: record.live_rollout().is_some(),
            behind: (counts.expected - counts.acked) as u32,
            ack_rate: counts.ack_rate.map(|percent| (percent * 100.0).round() as u16),
        }
    }

    /// For the gauges, an edge is up to date if it has `version` or any later one, and has run that version's
    /// messages unless they have expired or were cancelled.
    fn gauge_target(&self, version: Version) -> Target {
        let messages = self.log.durable().target(version).messages;
        Target {
            messages: messages.filter(|messages| messages.ending.is_none()),
            ..self.log.record().target(version)
        }
    }
}
