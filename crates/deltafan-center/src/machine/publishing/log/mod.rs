//! The log: one channel's versions, and the writes that add to them. Tasks go in; commits come out.
//!
//! The log orders writes and makes them durable. The functions in its modules say what each kind of
//! write changes. None of this knows of relays.

mod bookmarks;
mod committed;
pub(crate) mod configure;
pub(crate) mod deletion;
pub(crate) mod erasure;
mod events;
mod expiries;
mod fingerprints;
mod history;
mod loader;
pub(crate) mod messages;
mod numbering;
mod pipeline;
mod proposal;
pub(crate) mod publish;
mod receipts;
pub(crate) mod recovery;
mod rewind;
pub(crate) mod rollback;
mod safeguards;
mod state;
mod tip;
mod undone;
mod values;

use std::mem;
use std::time::{Duration, Instant};

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::Version;

pub(crate) use self::committed::{Committed, Origin, no_such_channel};
use self::expiries::{Expiries, ExpiryChange};
pub(crate) use self::history::{VersionRow, version_of};
pub(crate) use self::loader::{LogLoader, StoredLog};
use self::pipeline::{Committing, Pipeline};
pub(crate) use self::pipeline::{Owed, Task};
pub(crate) use self::proposal::{Drafting, Edit, Proposal, version_after};
use self::receipts::Receipts;
pub(crate) use self::rewind::Rewind;
pub(crate) use self::safeguards::Safeguards;
pub(crate) use self::state::{Edition, Record};
pub(crate) use self::tip::Tip;
pub(crate) use self::values::LargeValue;
use crate::machine::delivering::relays::Relays;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::{Now, WallMs, earliest};
use crate::new_event::NewEvent;
use crate::rows;
use crate::store::{Batch, StoreError, Table};

/// The most writes to one channel that may wait for a response.
const MAX_BACKLOG: usize = 10_000;
/// How long the channel makes no write of its own, after one has failed or has expired messages.
const REST: Duration = Duration::from_secs(1);

/// Pairs an edit with the task that it was drafted for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Ticket(u32);

/// What the log needs done next.
pub(crate) enum Step {
    /// Draft the task from [`Log::tip`], and give the result to [`Log::stage`].
    Draft(Ticket, Box<Task>),
    /// Commit the batch, and give the outcome to [`Log::committed`].
    Commit(Batch),
    Respond(Vec<Owed>),
}

/// What a commit has changed.
pub(crate) struct Adopted {
    pub(crate) before: Record,
    pub(crate) versions: usize,
}

pub(crate) struct Log {
    committed: Committed,
    /// Whether the store has its record.
    is_stored: bool,
    receipts: Receipts,
    expiries: Expiries,
    /// The highest version seen from another history, until a recovery.
    foreign: Option<Version>,
    /// The safeguards that relays have given back, while they may be news.
    returned: Option<Box<Safeguards>>,
    /// Those of them that came with another history, until a recovery.
    lost: Option<Box<Safeguards>>,
    /// There may be a channel for each device of a fleet, so this is boxed.
    pipeline: Option<Box<Pipeline>>,
    ticket: Ticket,
    /// Responses that are due. Those of a deletion wait here until its rows are erased.
    owed: Vec<Owed>,
    /// How many of the large tables the erasure has emptied.
    erased_tables: u8,
    rests_until: Option<Instant>,
}

impl Log {
    pub(crate) fn new(StoredLog { mut committed, is_stored, receipts, expiries }: StoredLog) -> Self {
        if committed.channel.as_str() == deltafan_core::ACCESS_KEYS_CHANNEL {
            (committed.head.record.secret, committed.head.record.public) = (true, false);
        }
        Self {
            foreign: committed.head.record.diverged,
            committed,
            is_stored,
            receipts,
            expiries,
            returned: None,
            lost: None,
            pipeline: None,
            ticket: Ticket::default(),
            owed: Vec::new(),
            erased_tables: 0,
            rests_until: None,
        }
    }

    pub(crate) fn durable(&self) -> &Committed {
        &self.committed
    }

    pub(crate) fn record(&self) -> &Record {
        &self.committed.head.record
    }

    pub(crate) fn tip<'a>(&'a self, settings: &'a Settings, now: Now) -> Tip<'a> {
        let state = self.pipeline.as_ref().map_or(&self.committed.head, |pipeline| pipeline.tip());
        Tip { state, ..self.durable_tip(settings, now) }
    }

    /// What a write would start from, if none were under way.
    pub(crate) fn durable_tip<'a>(&'a self, settings: &'a Settings, now: Now) -> Tip<'a> {
        let (committed, expiries, foreign, now) =
            (&self.committed, &self.expiries, self.foreign, now.wall_ms());
        Tip {
            channel: &committed.channel,
            state: &committed.head,
            committed,
            expiries,
            foreign,
            returned: self.returned.as_deref(),
            lost: self.lost.as_deref(),
            settings,
            now,
        }
    }

    pub(crate) fn is_stored(&self) -> bool {
        self.is_stored
    }

    pub(crate) fn is_diverged(&self) -> bool {
        self.foreign.is_some()
    }

    /// Whether dropping the log would lose nothing.
    pub(crate) fn is_vacant(&self) -> bool {
        !self.is_stored && self.pipeline.is_none() && !self.is_diverged()
    }

    /// Refuses new versions from now on. A chore stores the fact.
    pub(crate) fn diverge(&mut self, foreign: Version) {
        if self.foreign.is_none() {
            let (channel, newest) = (&self.committed.channel, self.committed.head.version());
            tracing::warn!(%channel, %foreign, %newest, "the channel has diverged, and waits for `deltafan recover`");
        }
        self.foreign = self.foreign.max(Some(foreign));
    }

    /// Takes the safeguards that a relay has given back.
    pub(crate) fn take_back(&mut self, safeguards: Safeguards) {
        safeguards.merge_into(&mut self.returned);
    }

    /// Tells those safeguards whether enough relays are back for them to open the channel.
    pub(crate) fn review_opening(&mut self, relays: &Relays) {
        if let Some(returned) = &mut self.returned {
            returned.review_opening(relays);
        }
    }

    /// Takes the safeguards of a version that the log lacks.
    pub(crate) fn note_lost(&mut self, safeguards: Safeguards) {
        safeguards.merge_into(&mut self.lost);
    }

    /// Whether the record has yet to take a decision that a restore has lost, or to pause a rollout.
    pub(crate) fn is_catching_up(&self) -> bool {
        let record = self.record();
        let is_news = |returned: &Safeguards| {
            returned.has_settings_for(record) || (returned.finishes_rollout_of(record) && !self.is_diverged())
        };
        record.must_pause || self.returned.as_deref().is_some_and(is_news)
    }

    /// Whether the log has values that the lost versions erased. A recovery erases them again.
    pub(crate) fn has_lost_an_erasure(&self) -> bool {
        self.lost.as_ref().is_some_and(|it| it.kept_from > self.record().oldest_kept())
    }

    pub(crate) fn enqueue(&mut self, task: Task) -> Result<(), Refusal> {
        if self.pipeline().backlog() >= MAX_BACKLOG {
            let message = format!(
                "{MAX_BACKLOG} writes to {} are waiting already; try again shortly",
                self.committed.channel
            );
            return Err(Refusal::new(ErrorCode::Busy, message));
        }
        if self.record().is_erasing {
            // The write waits for the erasure, so it should learn now whether the store works again.
            self.rests_until = None;
        }
        self.pipeline().push(task);
        Ok(())
    }

    /// When a write of the channel's own accord is due. `is_wanted` adds one that is not the log's own.
    ///
    /// Chores follow from the channel's state, so one that fails simply comes due again.
    pub(crate) fn chore_deadline(&self, is_wanted: bool, settings: &Settings, now: Now) -> Option<Instant> {
        // What is under way ends in a commit or a job, which gives the channel its next turn.
        if self.pipeline.as_ref().is_some_and(|pipeline| pipeline.is_occupied()) {
            return None;
        }
        let record = &self.tip(settings, now).state.record;
        let due = earliest([
            (is_wanted || record.is_erasing || self.foreign > record.diverged).then_some(now.instant),
            self.next_expiry().map(|at| now.instant_of(at)),
            self.receipts.sweep_at(settings).map(|at| now.instant_of(at)),
        ])?;
        Some(self.rests_until.map_or(due, |until| due.max(until)))
    }

    /// Call this until it gives nothing.
    pub(crate) fn next_step(&mut self, wants_chore: bool, settings: &Settings, now: Now) -> Option<Step> {
        if !self.owed.is_empty() && (!self.record().is_erasing || self.is_resting(now)) {
            return Some(Step::Respond(mem::take(&mut self.owed)));
        }
        if now.has_reached(self.chore_deadline(wants_chore, settings, now)) {
            self.pipeline().push(Task::Chore);
        }
        while let Some(task) = self.pipeline.as_mut().and_then(|pipeline| pipeline.begin()) {
            let call = self.pipeline().caller().and_then(|caller| caller.call);
            if let Some(call) = call
                && let Some(receipt) = self.receipts.find(call)
            {
                let response = receipt.response_to(call);
                self.pipeline().stage(Edit::default(), response);
            } else if matches!(task, Task::Chore) && self.is_resting(now) {
                self.pipeline().stage(Edit::default(), None);
            } else {
                self.ticket.0 = self.ticket.0.wrapping_add(1);
                return Some(Step::Draft(self.ticket, Box::new(task)));
            }
        }
        if let Some(mut group) = self.pipeline.as_mut().and_then(|pipeline| pipeline.take_staged()) {
            if !group.has_writes {
                return Some(Step::Respond(group.responses));
            }
            let (state, scope) = (self.pipeline().tip().clone(), self.committed.channel.as_str());
            let mut batch = mem::take(&mut group.batch);
            batch.put(Table::Channels, scope, [], rows::encode(&state.record));
            let trim =
                self.committed.history.plan_trim(&group.versions, state.record.oldest_kept(), settings);
            trim.write(scope, &state.record, &mut batch);
            let receipts = self.receipts.plan_trim(scope, &mut batch, settings, now.wall_ms());
            self.pipeline().start_commit(Committing { group, state, trim, receipts });
            return Some(Step::Commit(batch));
        }
        self.pipeline.take_if(|pipeline| pipeline.is_finished());
        if !self.is_catching_up() && self.record().lock.is_none() {
            self.returned = None;
        }
        if !self.is_diverged() {
            self.lost = None;
        }
        None
    }

    /// Drafts the most pressing of the log's own chores.
    pub(crate) fn draft_chore(&self, settings: &Settings, now: Now) -> Result<Drafting, Refusal> {
        if self.record().is_erasing {
            return Ok(deletion::erase_some(&self.tip(settings, now), self.erased_tables.into()));
        }
        if self.next_expiry().is_some_and(|at| at <= now.wall_ms()) {
            return messages::expire(&self.tip(settings, now));
        }
        // Any commit drops the idempotency keys that have run out.
        let has_stale_receipts = self.receipts.sweep_at(settings).is_some_and(|at| at <= now.wall_ms());
        let is_due = has_stale_receipts || self.foreign > self.record().diverged;
        let record = is_due.then(|| Record { diverged: self.foreign, ..self.record().clone() });
        Ok(Edit { record, ..Edit::default() }.ready())
    }

    /// Takes what a [`Step::Draft`] came to. It is dropped if a commit that it built on has failed since.
    pub(crate) fn stage(&mut self, ticket: Ticket, drafted: Result<Edit, Refusal>, now: Now) {
        let Some(pipeline) = self.pipeline.as_deref_mut().filter(|_| ticket == self.ticket) else { return };
        let mut edit = match drafted {
            Ok(edit) => edit,
            Err(refusal) => {
                let is_chore = pipeline.caller().is_none();
                pipeline.stage(Edit::default(), Some(Err(refusal.clone())));
                if is_chore {
                    self.rest(&refusal, now);
                }
                return;
            }
        };
        let (scope, tip) = (self.committed.channel.as_str(), &pipeline.tip().record);
        if tip.is_erasing && edit.batch.is_empty() {
            self.erased_tables += 1;
        }
        if matches!(&edit.messages, Some((_, Some(ExpiryChange::Remove(gone)))) if gone.len() < messages::EXPIRED_AT_ONCE)
        {
            // Else a steady flow of messages would be matched by as many versions that delete them.
            self.rests_until = Some(now.after(REST));
        }
        if let Some((version, outcome)) = &edit.outcome {
            edit.batch.put(Table::Outcomes, scope, rows::number_key(version.get()), rows::encode(outcome));
        }
        if let Some(caller) = pipeline.caller() {
            if let Some(call) = caller.call {
                self.receipts.stage(call, &mut edit, scope, now);
            }
            if !self.is_stored && tip.creator.is_none() && (edit.record.is_some() || !edit.batch.is_empty()) {
                edit.record.get_or_insert_with(|| tip.clone()).creator.clone_from(&caller.token);
            }
        }
        let (channel, actor) = (&self.committed.channel, pipeline.caller().map(|caller| &caller.actor));
        let mut told = edit.batch.take_events();
        told.extend(edit.record.iter().flat_map(|it| events::of_record(channel, tip, it, actor.is_some())));
        for event in told {
            edit.batch.record(actor.into_iter().fold(event.on(channel), NewEvent::by));
        }
        let response = edit.reply.take().map(Ok);
        pipeline.stage(edit, response);
    }

    /// Takes the outcome of a [`Step::Commit`].
    pub(crate) fn committed(&mut self, outcome: Result<(), StoreError>, now: Now) -> Option<Adopted> {
        let Committing { group, state, trim, receipts } = self.pipeline.as_mut()?.end_commit()?;
        if let Err(error) = outcome {
            let refusal =
                Refusal::new(ErrorCode::Unavailable, format!("nothing was changed, because {error}"));
            let head = self.committed.head.clone();
            let waiting =
                group.responses.into_iter().map(|(id, _)| id).chain(self.pipeline().go_back_to(head));
            self.owed.extend(waiting.map(|id| (id, Some(Err(refusal.clone())))));
            self.ticket.0 = self.ticket.0.wrapping_add(1);
            self.receipts.drop_staged();
            self.rest(&refusal, now);
            return None;
        }
        let (before, versions) = (mem::replace(&mut self.committed.head, state).record, group.versions.len());
        self.is_stored = true;
        self.receipts.adopt(receipts);
        for (numbered, change) in group.messages {
            self.committed.number(numbered, change.as_ref());
            change.into_iter().for_each(|change| self.expiries.adopt(change));
        }
        self.committed.history.adopt(group.versions, group.outcomes, &trim);
        self.owed.extend(group.responses);
        if self.record().recovered_at() != before.recovered_at() {
            self.foreign = self.foreign.filter(|foreign| *foreign >= self.record().recovered_at());
        }
        if self.record().is_erasing && !before.is_erasing {
            (self.erased_tables, self.rests_until) = (0, None);
        }
        Some(Adopted { before, versions })
    }

    fn pipeline(&mut self) -> &mut Pipeline {
        self.pipeline.get_or_insert_with(|| Box::new(Pipeline::new(self.committed.head.clone())))
    }

    /// When the next message expires. A diverged channel makes no version for that.
    fn next_expiry(&self) -> Option<WallMs> {
        self.expiries.soonest_first().next().filter(|_| !self.is_diverged()).map(|expiry| expiry.at)
    }

    fn is_resting(&self, now: Now) -> bool {
        self.rests_until > Some(now.instant)
    }

    /// Follows a failure of the store. Writes that wait for an erasure would otherwise wait as long as that lasts.
    fn rest(&mut self, refusal: &Refusal, now: Now) {
        self.rests_until = Some(now.after(REST));
        if self.record().is_erasing {
            let waiting = self.pipeline().clear_queue();
            self.owed.extend(waiting.into_iter().map(|id| (id, Some(Err(refusal.clone())))));
        }
    }
}
