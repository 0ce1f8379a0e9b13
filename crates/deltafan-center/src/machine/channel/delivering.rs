//! Getting a channel's versions out: its feed to the relays, and the probes, retries and audits of its edges.

use deltafan_api::{AuditRequest, RetryQuery};
use deltafan_core::Version;
use deltafan_link::Follow;

use super::Channel;
use crate::machine::asking::RequestId;
use crate::machine::context::{Context, Held};
use crate::machine::counting::ledger::{EntryId, Selection, Snapshot};
use crate::machine::delivering::audit::{AuditTerms, AuditWork};
use crate::machine::delivering::feed::{Feed, FeedContext};
use crate::machine::delivering::link::LinkId;
use crate::machine::delivering::retry::Retry;
use crate::machine::publishing::log::Safeguards;
use crate::machine::running::job::ChannelWork;
use crate::machine::running::work::JobKind;
use crate::new_event::{NewEvent, Pace};

impl Channel {
    /// Takes a relay's statement of what it holds, with the safeguards that it has kept for the center.
    pub(in crate::machine) fn follow(&mut self, link: LinkId, follow: Follow, context: &mut Context) {
        let signed = follow.safeguards.as_deref();
        let safeguards = signed.and_then(|signed| Safeguards::read(self.name(), signed, &context.signer));
        if let Some(safeguards) = &safeguards {
            self.log.take_back(safeguards.clone());
        }
        self.with_feed(context, |feed, feed_context| feed.follow(link, follow, feed_context));
        if let Some(safeguards) = safeguards
            && self.feed.has_diverged(link)
        {
            self.log.note_lost(safeguards);
        }
    }

    /// Runs `act` on the feed. It then starts the jobs that the feed asks for, and tells the log of a divergence
    /// that the feed has found.
    pub(in crate::machine) fn with_feed<Made>(
        &mut self,
        context: &mut Context,
        act: impl FnOnce(&mut Feed, &mut FeedContext) -> Made,
    ) -> Made {
        let is_withheld = context.listening.is_some() || self.log.is_diverged() || self.log.is_catching_up();
        let Context { signer, packer, relays, outbox, now, .. } = context;
        let mut feed_context = FeedContext {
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
        let made = act(&mut self.feed, &mut feed_context);
        let FeedContext { jobs, foreign, .. } = feed_context;
        for (link, kind, work) in jobs {
            context.start(kind, self.name(), work.map(move |prepared| ChannelWork::Prepared(link, prepared)));
        }
        if let Some(foreign) = foreign {
            self.log.diverge(foreign);
        }
        made
    }

    /// Probes the edges that stay pending, and gives up on those that have ignored every probe.
    pub(super) fn redeliver(&mut self, context: &mut Context) {
        let Context { ledger, relays, outbox, totals, settings, now, .. } = context;
        if !self.redelivery.is_due(*now) {
            return;
        }
        let channel = &self.log.durable().channel;
        let record = self.log.record();
        let confirmed_by =
            |relay| relays.link_of(relay).map_or(Version::ZERO, |link| self.feed.confirmed_by(link));
        ledger.edit(channel, settings, *now, |channel_ledger| {
            let silent = self.redelivery.advance(record, channel_ledger.entries_mut(), confirmed_by, settings, *now);
            totals.probes += channel_ledger.probe(&silent.to_probe, outbox);
            if let Some(example) = silent.given_up.first().and_then(|id| channel_ledger.entries().get(*id)) {
                let edges = silent.given_up.len();
                let example = example.edge();
                tracing::warn!(%channel, edges, %example, "edges count as failed, having ignored every probe");
                let text = format!("counts {example} as failed on {channel}, since it ignored every probe");
                let event = NewEvent::new("edges.unresponsive", text).on(channel).with("edge", example);
                let event = event.of_version(record.position.version).times(edges as u64);
                outbox.record(event.paced(Pace::FLEET));
            }
        });
    }

    pub(super) fn ask_about_crossed_answers(&mut self, context: &mut Context) {
        let Context { ledger, outbox, totals, settings, now, .. } = context;
        let Some(crossed) = &mut self.crossed_answers else { return };
        if !now.has_reached(crossed.deadline()) {
            return;
        }
        let channel = &self.log.durable().channel;
        ledger.edit(channel, settings, *now, |channel_ledger| {
            let ids = crossed.withdraw_some(channel_ledger, settings, *now);
            totals.probes += channel_ledger.probe(&ids, outbox);
        });
        self.crossed_answers.take_if(|crossed| crossed.deadline().is_none());
        self.redelivery.watch(settings, *now);
    }

    /// Queues a retry of the newest version. The request gets its reply when the retry has been through all edges.
    pub(in crate::machine) fn start_retry(&mut self, id: RequestId, query: &RetryQuery) {
        let version = self.log.record().position.version;
        let selection = Selection::new(&query.label, &query.edge);
        self.retries.push(Retry::new(id, self.name().clone(), version, selection));
    }

    /// Does one slice of the oldest retry.
    pub(super) fn run_retries(&mut self, context: &mut Context) {
        let Context { ledger, outbox, settings, now, .. } = context;
        let Some(retry) = self.retries.first_mut() else { return };
        let has_more = ledger.edit(&self.log.durable().channel, settings, *now, |channel_ledger| {
            retry.advance(channel_ledger, settings.slice_edges, outbox, *now)
        });
        if !has_more {
            self.retries.remove(0);
            self.redelivery.watch(settings, *now);
        }
    }

    /// Starts an audit, and holds the request until that ends.
    pub(in crate::machine) fn start_audit(
        &mut self,
        id: RequestId,
        request: &AuditRequest,
        context: &mut Context,
    ) {
        self.audits.start_for(id, request, context.serials.next(context.now), context.now);
        context.held.insert(id, Held::By(self.name().clone()));
    }

    /// Gives the audits the work that is `done`, if any, and advances them until they need a job or more reports.
    pub(super) fn run_audits(&mut self, done: Option<AuditWork>, edges: &Snapshot, context: &mut Context) {
        let log = self.log.durable();
        let Context { ledger, outbox, serials, settings, now, .. } = context;
        let mut terms = AuditTerms {
            log,
            is_diverged: self.log.is_diverged(),
            channel_ledger: ledger.channel(&log.channel),
            edges,
            outbox,
            settings,
            now: *now,
            drifted: 0,
        };
        if let Some(done) = done {
            self.audits.take_work(done, &mut terms);
        }
        let mut jobs = Vec::new();
        while let Some(work) = self.audits.advance(|| serials.next(*now), &mut terms) {
            match work.run_if_light() {
                Ok(done) => self.audits.take_work(done, &mut terms),
                Err(work) => jobs.push(work),
            }
        }
        context.totals.audit_drifted += terms.drifted;
        for work in jobs {
            context.start(JobKind::Read, &log.channel, work.map(ChannelWork::Audit));
        }
    }

    /// Takes the entries that a sweep has removed. An audit must drop their ids, which may go to other edges.
    pub(in crate::machine) fn note_removed(&mut self, removed: &[EntryId]) {
        self.audits.forget(removed);
    }
}
