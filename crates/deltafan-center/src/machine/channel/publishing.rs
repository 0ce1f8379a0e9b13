//! A channel's writes: drafting and committing them, and recovering from a divergence.

use std::time::Instant;

use deltafan_api::{ErrorCode, Keep, Refusal, RolloutState};
use deltafan_core::{Change, SignedPosition, Value};

use super::Channel;
use crate::machine::asking::{Operation, Reply, RequestId, Response};
use crate::machine::context::{Committer, Context};
use crate::machine::counting::rollout::Decision;
use crate::machine::delivering::feed::Feed;
use crate::machine::delivering::link::LinkId;
use crate::machine::publishing::decisions::log_commit;
use crate::machine::publishing::fetch::Fetch;
use crate::machine::publishing::log::recovery::{bad_fetch, unlock};
use crate::machine::publishing::log::{Adopted, Drafting, Edit, Step, Task, Ticket};
use crate::machine::publishing::writes::{Drafter, Previous};
use crate::machine::running::job::{ChannelWork, Drafted};
use crate::machine::running::work::{JobKind, Work};
use crate::store::StoreError;

impl Channel {
    pub(in crate::machine) fn enqueue(&mut self, task: Task) -> Result<(), Refusal> {
        self.log.enqueue(task)
    }

    /// Does all that the log asks for. A restored center writes nothing while it still listens to its relays.
    pub(super) fn run_log(&mut self, context: &mut Context) {
        if context.listening.is_some() {
            return;
        }
        while let Some(step) =
            self.log.next_step(self.wants_internal_write(context), &context.settings, context.now)
        {
            match step {
                Step::Draft(ticket, task) => self.start_draft(ticket, *task, context),
                Step::Commit(batch) => context.commit(Committer::Channel(self.name().clone()), batch),
                Step::Respond(owed) => {
                    for (id, response) in owed {
                        self.respond_to_write(id, response, context);
                    }
                }
            }
        }
    }

    pub(super) fn internal_write_deadline(&self, context: &Context) -> Option<Instant> {
        if context.listening.is_some() {
            return None;
        }
        self.log.internal_write_deadline(self.wants_internal_write(context), &context.settings, context.now)
    }

    /// Whether an internal write is due that the log cannot see by itself: a gate's decision, or the catching
    /// up after a restore.
    fn wants_internal_write(&self, context: &Context) -> bool {
        self.gate_decision().is_some() || (self.log.is_catching_up() && context.ledger.is_loaded())
    }

    /// Turns a task into an edit: at once if that is light work, and otherwise in a job.
    fn start_draft(&mut self, ticket: Ticket, task: Task, context: &mut Context) {
        let passes_wave = matches!(task, Task::Internal) && self.gate_decision() == Some(&Decision::Pass);
        let drafting = self.draft(task, context).unwrap_or_else(|refusal| Work::ready(Err(refusal)));
        match drafting.run_if_light() {
            Ok(edit) => self.log.stage(ticket, edit, context.now),
            Err(work) => {
                let done =
                    move |edit| ChannelWork::Drafted(Drafted { ticket, edit: Box::new(edit), passes_wave });
                context.start(JobKind::Write, self.name(), work.map(done));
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
            // The counts of the version that this write replaces are stored later, once the ledger is read.
            // Relays are not reporting yet, so no edge can have failed a version that was published since the
            // start. Only the first version to be replaced is therefore noted, and any that is rolled back.
            let versions = context.written_early.entry(self.name().clone()).or_default();
            if versions.is_empty() || matches!(task, Task::Write { write: Operation::Rollback(_), .. }) {
                versions.insert(drafter.latest.state.version());
            }
        }
        match task {
            Task::Write { writer, write, .. } => drafter.write(writer, write),
            Task::Recover { author, fleet, .. } => drafter.recovery(author, fleet),
            Task::LateCounts(version, edges) => Ok(drafter.late_counts(version, edges)),
            Task::Unlock { .. } => unlock(&drafter.latest),
            Task::Internal if self.log.is_catching_up() && drafter.is_ledger_loaded => Ok(drafter.catch_up()),
            Task::Internal => match self.log.record().live_rollout().zip(self.gate_decision()) {
                Some((rollout, decision)) => drafter.decision(rollout.clone(), decision.clone()),
                None => Ok(drafter.superseding(
                    self.log.draft_internal_write(&context.settings, context.now)?,
                    Previous::BuiltOn,
                )),
            },
        }
    }

    pub(super) fn take_drafted(&mut self, drafted: Drafted, context: &mut Context) {
        // Sizing a wave takes a while in a large fleet, and nacks may have come meanwhile. If the gate no longer
        // passes the wave, the edit is dropped.
        self.run_waves(context);
        let is_overtaken = drafted.passes_wave && self.gate_decision() != Some(&Decision::Pass);
        let edit = if is_overtaken { Ok(Edit::default()) } else { *drafted.edit };
        self.log.stage(drafted.ticket, edit, context.now);
    }

    /// A write that has no `response` of its own steered the rollout, and gets that as it now stands.
    fn respond_to_write(&self, id: RequestId, response: Option<Response>, context: &mut Context) {
        match response {
            Some(response) => context.respond_for(self.name(), id, response),
            None => {
                let rollout = self.describe_rollout(context).map(|rollout| rollout.map(Reply::new));
                context.respond_with(id, JobKind::Status, rollout);
            }
        }
    }

    /// Takes the result of the log's commit, and tells the other parts what has changed.
    pub(in crate::machine) fn take_commit(&mut self, result: Result<(), StoreError>, context: &mut Context) {
        let Some(Adopted { before, versions }) = self.log.committed(result, context.now) else { return };
        let record = self.log.record();
        let now = context.now;
        log_commit(self.log.durable(), &before);
        context.totals.publishes += versions as u64;
        if versions > 0 {
            let newest = record.position.version;
            self.redelivery.note_version(newest, &context.settings, now);
            self.version_ages.push(newest, context.settings.ack_rate_age, now);
            self.curves.begin(newest, now);
        }
        if record.erased() != before.erased() {
            context.ledger.erase(self.name());
        }
        let has_rollout_changed = record.rollout != before.rollout;
        if has_rollout_changed {
            self.waves = None;
            if record.rollout.as_ref().is_some_and(|rollout| rollout.state() == RolloutState::RolledBack) {
                context.totals.rollouts_rolled_back += 1;
            }
        }
        let has_new_settings =
            record.settings_changed_at != before.settings_changed_at || record.lock != before.lock;
        if versions > 0 || has_rollout_changed || has_new_settings {
            self.feed.revise();
        }

        let is_recovered = record.recovered_at() != before.recovered_at();
        // Relays that do not follow the channel may want it now, because it has become public, or is new and
        // matches their `--warm`.
        let is_newly_wanted =
            (record.kind.is_some() && before.kind.is_none()) || (record.public && !before.public);
        self.with_feed(context, |feed, feed_context| {
            if is_recovered {
                feed.restart_diverged(feed_context);
            }
            if is_newly_wanted {
                let links: Vec<LinkId> = feed_context.relays.links().map(|(link, _)| link).collect();
                for link in links {
                    _ = feed.bring_up_to_date(link, feed_context);
                }
            }
        });
    }

    /// Starts to end the channel's divergence or its lock.
    pub(in crate::machine) fn recover(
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
            let message = format!("a recovery of {} is under way already", self.name());
            return Err(Refusal::new(ErrorCode::Conflict, message));
        }
        if keep == Keep::Center {
            return self.log.enqueue(Task::Recover { id, author, fleet: None });
        }
        self.with_feed(context, Feed::advance);
        let fetch = Fetch::start(self.name(), id, author, &self.feed, &mut context.outbox, context.now)?;
        self.fetch = Some(Box::new(fetch));
        Ok(())
    }

    /// Takes the fleet's content, which a recovery has asked the relay on `link` for.
    pub(in crate::machine) fn take_fetched(
        &mut self,
        link: LinkId,
        signed: &SignedPosition,
        changes: Vec<Change<Value>>,
        context: &mut Context,
    ) {
        let Some(fetch) = self.fetch.take_if(|fetch| fetch.link() == link) else { return };
        let caller = fetch.caller();
        let task = fetch.finish(self.name(), signed, changes, &context.signer);
        if let Err(refusal) = task.and_then(|task| self.log.enqueue(task)) {
            context.respond_for(self.name(), caller, Err(refusal));
        }
    }

    /// Refuses a recovery whose blobs could not be fetched from the relay on `link`.
    pub(in crate::machine) fn fail_fetch(&mut self, link: LinkId, cause: &str, context: &mut Context) {
        if let Some(fetch) = self.fetch.take_if(|fetch| fetch.link() == link) {
            let message = format!("cannot fetch the fleet's large values of {}: {cause}", self.name());
            context.respond_for(self.name(), fetch.caller(), Err(Refusal::new(ErrorCode::Conflict, message)));
        }
    }

    pub(super) fn end_hopeless_fetch(&mut self, context: &mut Context) {
        if let Some(fetch) = self.fetch.take_if(|fetch| fetch.is_hopeless(&self.feed, context.now)) {
            context.respond_for(self.name(), fetch.caller(), Err(bad_fetch("did not arrive")));
        }
    }
}
