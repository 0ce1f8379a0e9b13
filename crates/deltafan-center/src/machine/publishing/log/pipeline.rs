//! A channel's writes on their way to the store, taken in order.
//!
//! One commit is in flight at a time. Meanwhile later writes are staged on top of it, and go out
//! together as the next commit. Every response waits for what it was based on, even a refusal.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use deltafan_core::{TokenId, Version};

use super::expiries::ExpiryChange;
use super::history::{Summary, Trim};
use super::numbering::Numbered;
use super::proposal::Edit;
use super::receipts::KeyedCall;
use super::recovery::FleetContent;
use super::state::State;
use crate::machine::asking::{Operation, RequestId, Response, Writer};
use crate::machine::counting::ledger::{Outcome, Snapshot};
use crate::new_event::Actor;
use crate::store::Batch;

#[expect(clippy::large_enum_variant, reason = "nearly every task is a write")]
pub(crate) enum Task {
    Write {
        id: RequestId,
        writer: Writer,
        write: Operation,
    },
    /// A recovery, with the fleet's content if that is to be kept.
    Recover {
        id: RequestId,
        author: String,
        fleet: Option<FleetContent>,
    },
    /// Takes a locked channel's settings from before the lock as right.
    Unlock {
        id: RequestId,
        author: String,
    },
    /// Stores the outcome of a version that was superseded before the ledger had been read.
    LateOutcome(Version, Snapshot),
    /// Whatever the channel needs to write of its own accord.
    Chore,
}

impl Task {
    /// Whether it reads history or the ledger, which know only what is durable.
    fn needs_quiet(&self) -> bool {
        !matches!(self, Self::Write { write: Operation::Publish(_) | Operation::Messages { .. }, .. })
    }

    pub(super) fn caller(&self) -> Option<Caller> {
        match self {
            Self::Write { id, writer, .. } => {
                let call = writer.idempotency.as_ref().map(KeyedCall::of);
                Some(Caller { id: *id, call, token: writer.token.clone(), actor: writer.actor() })
            }
            Self::Recover { id, author, .. } | Self::Unlock { id, author } => {
                let actor = Actor { name: author.clone(), id: None };
                Some(Caller { id: *id, call: None, token: None, actor })
            }
            Self::LateOutcome(..) | Self::Chore => None,
        }
    }
}

/// The request behind a write.
pub(super) struct Caller {
    pub(super) id: RequestId,
    pub(super) call: Option<KeyedCall>,
    pub(super) token: Option<TokenId>,
    pub(super) actor: Actor,
}

/// A response that waits for a commit. `None` stands for the rollout as it will be then.
pub(crate) type Owed = (RequestId, Option<Response>);

/// Edits that are committed together.
#[derive(Default)]
pub(super) struct Group {
    /// False if it holds only responses.
    pub(super) has_writes: bool,
    pub(super) batch: Batch,
    pub(super) versions: Vec<Summary>,
    pub(super) outcomes: Vec<(Version, Outcome)>,
    pub(super) messages: Vec<(Numbered, Option<ExpiryChange>)>,
    pub(super) responses: Vec<Owed>,
}

impl Group {
    fn is_empty(&self) -> bool {
        !self.has_writes && self.responses.is_empty()
    }
}

/// The commit in flight, and what the log becomes if it succeeds.
pub(super) struct Committing {
    pub(super) group: Group,
    pub(super) state: State,
    pub(super) trim: Trim,
    /// The numbers of the receipts that the store then holds.
    pub(super) receipts: Range<u64>,
}

/// Exists only while there is a write to see through.
pub(super) struct Pipeline {
    queue: VecDeque<Task>,
    has_chore: bool,
    /// While a task is being drafted: who waits for it.
    drafting: Option<Option<Caller>>,
    /// The state after all that is staged.
    tip: State,
    staged: Group,
    committing: Option<Committing>,
}

impl Pipeline {
    pub(super) fn new(head: State) -> Self {
        Self {
            queue: VecDeque::new(),
            has_chore: false,
            drafting: None,
            tip: head,
            staged: Group::default(),
            committing: None,
        }
    }

    pub(super) fn tip(&self) -> &State {
        &self.tip
    }

    /// The writes that have had no response, apart from those being committed.
    pub(super) fn backlog(&self) -> usize {
        self.queue.len() + self.staged.responses.len()
    }

    /// Whether a chore is waiting, or some task is being drafted.
    pub(super) fn is_occupied(&self) -> bool {
        self.has_chore || self.drafting.is_some()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.queue.is_empty() && self.drafting.is_none() && self.is_quiet()
    }

    pub(super) fn push(&mut self, task: Task) {
        self.has_chore |= matches!(task, Task::Chore);
        self.queue.push_back(task);
    }

    /// The next task, if it may begin. While rows are being erased, only the chores that do so may.
    pub(super) fn begin(&mut self) -> Option<Task> {
        let may_begin = |task: &Task| !self.tip.record.is_erasing || matches!(task, Task::Chore);
        let place = self.queue.iter().position(may_begin).filter(|_| self.drafting.is_none())?;
        if self.queue[place].needs_quiet() && !self.is_quiet() {
            return None;
        }
        let task = self.queue.remove(place)?;
        self.has_chore &= !matches!(task, Task::Chore);
        self.drafting = Some(task.caller());
        Some(task)
    }

    pub(super) fn caller(&self) -> Option<&Caller> {
        self.drafting.as_ref()?.as_ref()
    }

    /// Ends the task that has begun.
    pub(super) fn stage(&mut self, edit: Edit, response: Option<Response>) {
        let caller = self.drafting.take().flatten();
        let (staged, tip) = (&mut self.staged, &mut self.tip);
        staged.responses.extend(caller.map(|caller| (caller.id, response)));
        staged.has_writes |= edit.record.is_some() || !edit.batch.is_empty();
        staged.batch.append(edit.batch);
        staged.outcomes.extend(edit.outcome);
        staged.messages.extend(edit.messages);
        if let Some((summary, edition)) = edit.version {
            staged.versions.push(summary);
            tip.before_rollout = Some(mem::replace(&mut tip.newest, Arc::new(edition)));
        }
        if let Some(record) = edit.record {
            tip.record = record;
        }
        if tip.record.live_rollout().is_none() {
            tip.before_rollout = None;
        }
    }

    /// What is staged, unless a commit is in flight.
    pub(super) fn take_staged(&mut self) -> Option<Group> {
        (self.committing.is_none() && !self.staged.is_empty()).then(|| mem::take(&mut self.staged))
    }

    pub(super) fn start_commit(&mut self, committing: Committing) {
        self.committing = Some(committing);
    }

    pub(super) fn end_commit(&mut self) -> Option<Committing> {
        self.committing.take()
    }

    /// Drops all that was built on a commit that failed. Returns who waited for it.
    pub(super) fn go_back_to(&mut self, head: State) -> Vec<RequestId> {
        self.tip = head;
        let staged = mem::take(&mut self.staged).responses.into_iter().map(|(id, _)| id);
        staged.chain(self.drafting.take().flatten().map(|caller| caller.id)).collect()
    }

    /// Drops the tasks that have not begun. Returns who waited for them.
    pub(super) fn clear_queue(&mut self) -> Vec<RequestId> {
        self.has_chore = false;
        self.queue.drain(..).filter_map(|task| Some(task.caller()?.id)).collect()
    }

    fn is_quiet(&self) -> bool {
        self.committing.is_none() && self.staged.is_empty()
    }
}
