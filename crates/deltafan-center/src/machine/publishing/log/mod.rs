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
mod latest;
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
mod undone;
mod values;

use std::mem;
use std::time::{Duration, Instant};

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::Version;

pub(crate) use self::committed::{Committed, Origin, no_such_channel};
use self::expiries::{Expiries, NO_EXPIRIES};
pub(crate) use self::history::{VersionRow, version_of};
pub(crate) use self::latest::Latest;
pub(crate) use self::loader::{LogLoader, StoredLog};
use self::pipeline::{Committing, Group, Pipeline};
pub(crate) use self::pipeline::{Owed, Task};
use self::proposal::MessageChange;
pub(crate) use self::proposal::{Drafting, Edit, Proposal, version_after};
use self::receipts::Receipts;
pub(crate) use self::rewind::Rewind;
pub(crate) use self::safeguards::Safeguards;
pub(crate) use self::state::{Edition, Record};
pub(crate) use self::values::LargeValue;
use crate::machine::delivering::relays::Relays;
use crate::machine::running::settings::Settings;
use crate::machine::running::time::{Now, WallMs, earliest};
use crate::rows;
use crate::store::{Batch, StoreError, Table};

/// The most writes to one channel that may wait for a response.
const MAX_BACKLOG: usize = 10_000;
/// How long the channel makes no internal write, after one has failed or has deleted expired messages.
const REST: Duration = Duration::from_secs(1);

/// Pairs an edit with the task that it was drafted for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Ticket(u32);

impl Ticket {
    fn next(self) -> Self {
        Self(self.0.wrapping_add(1))
    }
}

/// What the log needs done next.
pub(crate) enum Step {
    /// Draft the task from [`Log::latest`], and give the result to [`Log::stage`].
    Draft(Ticket, Box<Task>),
    /// Commit the batch, and give the result to [`Log::committed`].
    Commit(Batch),
    Respond(Vec<Owed>),
}

/// What a commit has changed.
pub(crate) struct Adopted {
    /// The channel's record before the commit.
    pub(crate) before: Record,
    /// How many versions the commit has added.
    pub(crate) versions: usize,
}

pub(crate) struct Log {
    committed: Committed,
    /// Whether the store has the channel's record.
    is_stored: bool,
    receipts: Receipts,
    /// `None` until the channel has a message.
    expiries: Option<Box<Expiries>>,
    /// The highest version seen from another history, until a recovery.
    foreign: Option<Version>,
    /// The safeguards that relays have given back. They are kept while the record may still have to take them.
    returned: Option<Box<Safeguards>>,
    /// The safeguards that came with another history. They are kept until a recovery.
    lost: Option<Box<Safeguards>>,
    /// `None` while no write is under way. It is boxed because a fleet may have an idle channel for each device.
    pipeline: Option<Box<Pipeline>>,
    ticket: Ticket,
    /// Responses that are due. Those of a deletion wait here until its rows are erased.
    owed: Vec<Owed>,
    /// While a deleted channel's rows are being erased, how many of the large tables are empty already.
    erased_tables: u8,
    rests_until: Option<Instant>,
}

impl Log {
    pub(crate) fn new(stored: StoredLog) -> Self {
        let StoredLog { mut committed, is_stored, receipts, expiries } = stored;
        if committed.channel.as_str() == deltafan_core::ACCESS_KEYS_CHANNEL {
            committed.head.record.secret = true;
            committed.head.record.public = false;
        }
        Self {
            foreign: committed.head.record.diverged,
            committed,
            is_stored,
            receipts,
            expiries: (expiries.len() > 0).then(|| Box::new(expiries)),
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

    pub(crate) fn latest<'a>(&'a self, settings: &'a Settings, now: Now) -> Latest<'a> {
        let state = self.pipeline.as_ref().map_or(&self.committed.head, |pipeline| pipeline.latest());
        Latest { state, ..self.latest_durable(settings, now) }
    }

    /// What a write would start from, if none were under way.
    pub(crate) fn latest_durable<'a>(&'a self, settings: &'a Settings, now: Now) -> Latest<'a> {
        Latest {
            channel: &self.committed.channel,
            state: &self.committed.head,
            committed: &self.committed,
            expiries: self.expiries(),
            foreign: self.foreign,
            returned: self.returned.as_deref(),
            lost: self.lost.as_deref(),
            settings,
            now: now.wall_ms(),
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

    /// Refuses new versions from now on. An internal write stores that the channel has diverged.
    pub(crate) fn diverge(&mut self, foreign: Version) {
        if self.foreign.is_none() {
            let channel = &self.committed.channel;
            let newest = self.committed.head.version();
            tracing::warn!(%channel, %foreign, %newest, "the channel has diverged, and waits for `deltafan recover`");
        }
        self.foreign = self.foreign.max(Some(foreign));
    }

    /// Takes the safeguards that a relay has given back.
    pub(crate) fn take_back(&mut self, safeguards: Safeguards) {
        safeguards.merge_into(&mut self.returned);
    }

    /// Tells the returned safeguards whether enough relays are back for them to make the channel public.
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
        self.lost.as_ref().is_some_and(|lost| lost.kept_from > self.record().oldest_kept())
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
            // This write must wait for the erasure, so stop resting and try the store again at once.
            self.rests_until = None;
        }
        self.pipeline().push(task);
        Ok(())
    }

    /// When the next internal write is due. `is_wanted` is true if another part of the channel needs one now.
    ///
    /// Internal writes follow from the channel's state, so one that fails simply comes due again.
    pub(crate) fn internal_write_deadline(
        &self,
        is_wanted: bool,
        settings: &Settings,
        now: Now,
    ) -> Option<Instant> {
        // A busy pipeline needs no deadline: its commit or job will end, and give the channel its next turn.
        if self.pipeline.as_ref().is_some_and(|pipeline| pipeline.is_occupied()) {
            return None;
        }
        let record = &self.latest(settings, now).state.record;
        let due = earliest([
            (is_wanted || record.is_erasing || self.foreign > record.diverged).then_some(now.instant),
            self.next_expiry().map(|at| now.instant_of(at)),
            self.receipts.sweep_at(settings).map(|at| now.instant_of(at)),
        ])?;
        Some(self.rests_until.map_or(due, |until| due.max(until)))
    }

    /// What to do next. Call this until it returns `None`.
    pub(crate) fn next_step(
        &mut self,
        wants_internal_write: bool,
        settings: &Settings,
        now: Now,
    ) -> Option<Step> {
        if !self.owed.is_empty() && (!self.record().is_erasing || self.is_resting(now)) {
            return Some(Step::Respond(mem::take(&mut self.owed)));
        }
        if now.has_reached(self.internal_write_deadline(wants_internal_write, settings, now)) {
            self.pipeline().push(Task::Internal);
        }
        if let Some(task) = self.next_task_to_draft(now) {
            self.ticket = self.ticket.next();
            return Some(Step::Draft(self.ticket, Box::new(task)));
        }
        if let Some(group) = self.pipeline.as_mut().and_then(|pipeline| pipeline.take_staged()) {
            if !group.has_writes {
                return Some(Step::Respond(group.responses));
            }
            return Some(Step::Commit(self.start_commit(group, settings, now)));
        }
        self.drop_what_is_done();
        None
    }

    /// Drafts the most pressing of the log's internal writes.
    pub(crate) fn draft_internal_write(&self, settings: &Settings, now: Now) -> Result<Drafting, Refusal> {
        if self.record().is_erasing {
            return Ok(deletion::erase_some(&self.latest(settings, now), self.erased_tables.into()));
        }
        if self.next_expiry().is_some_and(|at| at <= now.wall_ms()) {
            return messages::expire(&self.latest(settings, now));
        }
        // Every commit drops the idempotency keys that have run out, so writing the record again is enough.
        let has_stale_receipts = self.receipts.sweep_at(settings).is_some_and(|at| at <= now.wall_ms());
        let is_due = has_stale_receipts || self.foreign > self.record().diverged;
        let record = is_due.then(|| Record { diverged: self.foreign, ..self.record().clone() });
        Ok(Edit { record, ..Edit::default() }.ready())
    }

    /// Takes the result of a [`Step::Draft`]. The result is dropped if it was built on a commit that has failed since.
    pub(crate) fn stage(&mut self, ticket: Ticket, drafted: Result<Edit, Refusal>, now: Now) {
        let Some(pipeline) = self.pipeline.as_deref_mut().filter(|_| ticket == self.ticket) else { return };
        let mut edit = match drafted {
            Ok(edit) => edit,
            Err(refusal) => {
                let is_internal = pipeline.caller().is_none();
                pipeline.stage(Edit::default(), Some(Err(refusal.clone())));
                if is_internal {
                    self.rest(&refusal, now);
                }
                return;
            }
        };
        let channel = &self.committed.channel;
        let scope = channel.as_str();
        let before = &pipeline.latest().record;
        if before.is_erasing && edit.batch.is_empty() {
            self.erased_tables += 1;
        }
        if edit.deletes_the_last_expired_messages() {
            // Without a rest, a steady flow of messages would be matched by as many versions that delete them.
            self.rests_until = Some(now.after(REST));
        }
        if let Some((version, counts)) = &edit.final_counts {
            edit.batch.put(Table::Outcomes, scope, rows::number_key(version.get()), rows::encode(counts));
        }
        if let Some(caller) = pipeline.caller() {
            if let Some(call) = caller.call {
                self.receipts.stage(call, &mut edit, scope, now);
            }
            let creates_the_channel = !self.is_stored && before.creator.is_none() && edit.writes_something();
            if creates_the_channel {
                edit.record.get_or_insert_with(|| before.clone()).creator.clone_from(&caller.token);
            }
        }
        let actor = pipeline.caller().map(|caller| &caller.actor);
        events::complete(&mut edit, channel, before, actor);
        let response = edit.reply.take().map(Ok);
        pipeline.stage(edit, response);
    }

    /// Takes the result of a [`Step::Commit`].
    pub(crate) fn committed(&mut self, result: Result<(), StoreError>, now: Now) -> Option<Adopted> {
        let committing = self.pipeline.as_mut()?.end_commit()?;
        match result {
            Ok(()) => Some(self.adopt(committing)),
            Err(error) => {
                self.abandon(committing.group, &error, now);
                None
            }
        }
    }

    /// Begins tasks until one needs drafting. A repeated call gets its first reply again, and needs none.
    fn next_task_to_draft(&mut self, now: Now) -> Option<Task> {
        loop {
            let task = self.pipeline.as_mut()?.begin()?;
            let call = self.pipeline().caller().and_then(|caller| caller.call);
            if let Some(call) = call
                && let Some(receipt) = self.receipts.find(call)
            {
                let response = receipt.response_to(call);
                self.pipeline().stage(Edit::default(), response);
            } else if matches!(task, Task::Internal) && self.is_resting(now) {
                self.pipeline().stage(Edit::default(), None);
            } else {
                return Some(task);
            }
        }
    }

    /// Adds the channel's record to the group's rows, and the deletion of old versions and receipts.
    fn start_commit(&mut self, mut group: Group, settings: &Settings, now: Now) -> Batch {
        let state = self.pipeline().latest().clone();
        let scope = self.committed.channel.as_str();
        let mut batch = mem::take(&mut group.batch);
        batch.put(Table::Channels, scope, [], rows::encode(&state.record));
        let trim = self.committed.history.plan_trim(&group.versions, state.record.oldest_kept(), settings);
        trim.write(scope, &state.record, &mut batch);
        let receipts = self.receipts.plan_trim(scope, &mut batch, settings, now.wall_ms());
        self.pipeline().start_commit(Committing { group, state, trim, receipts });
        batch
    }

    /// Makes a commit that has succeeded a part of the durable state.
    fn adopt(&mut self, committing: Committing) -> Adopted {
        let Committing { group, state, trim, receipts } = committing;
        let before = mem::replace(&mut self.committed.head, state).record;
        let versions = group.versions.len();
        self.is_stored = true;
        self.receipts.adopt(receipts);
        for MessageChange { numbered, expiries } in group.messages {
            self.committed.number(numbered, expiries.as_ref());
            if let Some(change) = expiries {
                self.expiries.get_or_insert_default().adopt(change);
            }
        }
        self.committed.history.adopt(group.versions, group.final_counts, &trim);
        self.owed.extend(group.responses);
        if self.record().recovered_at() != before.recovered_at() {
            self.foreign = self.foreign.filter(|foreign| *foreign >= self.record().recovered_at());
        }
        if self.record().is_erasing && !before.is_erasing {
            self.erased_tables = 0;
            self.rests_until = None;
        }
        Adopted { before, versions }
    }

    /// Refuses the writes of a commit that has failed, and all that were built on it.
    fn abandon(&mut self, group: Group, error: &StoreError, now: Now) {
        let refusal = Refusal::new(ErrorCode::Unavailable, format!("nothing was changed, because {error}"));
        let head = self.committed.head.clone();
        let built_on_it = self.pipeline().go_back_to(head);
        let callers = group.responses.into_iter().map(|(id, _)| id).chain(built_on_it);
        self.owed.extend(callers.map(|id| (id, Some(Err(refusal.clone())))));
        self.ticket = self.ticket.next();
        self.receipts.drop_staged();
        self.rest(&refusal, now);
    }

    /// Frees the memory that an idle channel does not need.
    fn drop_what_is_done(&mut self) {
        self.pipeline.take_if(|pipeline| pipeline.is_finished());
        if !self.is_catching_up() && self.record().lock.is_none() {
            self.returned = None;
        }
        if !self.is_diverged() {
            self.lost = None;
        }
    }

    fn pipeline(&mut self) -> &mut Pipeline {
        self.pipeline.get_or_insert_with(|| Box::new(Pipeline::new(self.committed.head.clone())))
    }

    /// When the next message expires. `None` on a diverged channel, which may make no version to delete it.
    fn next_expiry(&self) -> Option<WallMs> {
        self.expiries().soonest_first().next().filter(|_| !self.is_diverged()).map(|expiry| expiry.at)
    }

    fn expiries(&self) -> &Expiries {
        self.expiries.as_deref().unwrap_or(&NO_EXPIRIES)
    }

    fn is_resting(&self, now: Now) -> bool {
        self.rests_until > Some(now.instant)
    }

    /// Pauses internal writes after a failure of the store. Writes that are queued behind an erasure are refused,
    /// since they would otherwise wait for as long as the store fails.
    fn rest(&mut self, refusal: &Refusal, now: Now) {
        self.rests_until = Some(now.after(REST));
        if self.record().is_erasing {
            let waiting = self.pipeline().clear_queue();
            self.owed.extend(waiting.into_iter().map(|id| (id, Some(Err(refusal.clone())))));
        }
    }
}
