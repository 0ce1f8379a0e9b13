//! A channel's writes on their way to the store, taken in order.
//!
//! One commit is in flight at a time. Meanwhile later writes are staged on top of it, and go out
//! together as the next commit. Every response, even a refusal, is held until the writes before it are durable,
//! since it may depend on them.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use deltafan_core::{TokenId, Version};

use super::history::{Summary, Trim};
use super::proposal::{Edit, MessageChange, NewVersion};
use super::receipts::KeyedCall;
use super::recovery::FleetContent;
use super::state::State;
use crate::machine::asking::{Operation, RequestId, Response, Writer};
use crate::machine::counting::ledger::{Snapshot, VersionCounts};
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
    /// Gives a locked channel the settings that it had before the lock.
    Unlock {
        id: RequestId,
        author: String,
    },
    /// Stores the counts of a version that was superseded before the ledger had been read.
    LateCounts(Version, Snapshot),
    /// A write that no caller asked for, such as a gate's decision or the deletion of expired messages.
    Internal,
}

impl Task {
    /// Whether it must wait for all earlier commits. History and the ledger know only what is durable, so a
    /// task that reads them must.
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
            Self::LateCounts(..) | Self::Internal => None,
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

/// A response that waits for a commit. `None` means that the caller gets the rollout as it stands after the commit.
pub(crate) type Owed = (RequestId, Option<Response>);

/// Edits that are committed together.
#[derive(Default)]
pub(super) struct Group {
    /// False if it holds only responses.
    pub(super) has_writes: bool,
    pub(super) batch: Batch,
    pub(super) versions: Vec<Summary>,
    pub(super) final_counts: Vec<(Version, VersionCounts)>,
    pub(super) messages: Vec<MessageChange>,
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

/// The writes of one channel that are not yet durable.
pub(super) struct Pipeline {
    queue: VecDeque<Task>,
    has_internal_write: bool,
    /// `Some` while a task is being drafted. It holds the task's caller, if it has one.
    drafting: Option<Option<Caller>>,
    /// The state after all that is staged.
    latest: State,
    staged: Group,
    committing: Option<Committing>,
}

impl Pipeline {
    pub(super) fn new(head: State) -> Self {
        Self {
            queue: VecDeque::new(),
            has_internal_write: false,
            drafting: None,
            latest: head,
            staged: Group::default(),
            committing: None,
        }
    }

    pub(super) fn latest(&self) -> &State {
        &self.latest
    }

    /// The writes that have had no response, apart from those being committed.
    pub(super) fn backlog(&self) -> usize {
        self.queue.len() + self.staged.responses.len()
    }

    /// Whether an internal write is waiting, or some task is being drafted.
    pub(super) fn is_occupied(&self) -> bool {
        self.has_internal_write || self.drafting.is_some()
    }

    pub(super) fn is_finished(&self) -> bool {
        self.queue.is_empty() && self.drafting.is_none() && self.is_quiet()
    }

    pub(super) fn push(&mut self, task: Task) {
        self.has_internal_write |= matches!(task, Task::Internal);
        self.queue.push_back(task);
    }

    /// The next task, if it may begin. While rows are being erased, only the internal writes that erase them may.
    pub(super) fn begin(&mut self) -> Option<Task> {
        let may_begin = |task: &Task| !self.latest.record.is_erasing || matches!(task, Task::Internal);
        let place = self.queue.iter().position(may_begin).filter(|_| self.drafting.is_none())?;
        if self.queue[place].needs_quiet() && !self.is_quiet() {
            return None;
        }
        let task = self.queue.remove(place)?;
        self.has_internal_write &= !matches!(task, Task::Internal);
        self.drafting = Some(task.caller());
        Some(task)
    }

    pub(super) fn caller(&self) -> Option<&Caller> {
        self.drafting.as_ref()?.as_ref()
    }

    /// Ends the task that has begun.
    pub(super) fn stage(&mut self, edit: Edit, response: Option<Response>) {
        let caller = self.drafting.take().flatten();
        let staged = &mut self.staged;
        let latest = &mut self.latest;
        staged.responses.extend(caller.map(|caller| (caller.id, response)));
        staged.has_writes |= edit.writes_something();
        staged.batch.append(edit.batch);
        staged.final_counts.extend(edit.final_counts);
        staged.messages.extend(edit.messages);
        if let Some(NewVersion { summary, edition }) = edit.version {
            staged.versions.push(summary);
            latest.before_rollout = Some(mem::replace(&mut latest.newest, Arc::new(edition)));
        }
        if let Some(record) = edit.record {
            latest.record = record;
        }
        if latest.record.live_rollout().is_none() {
            latest.before_rollout = None;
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
        self.latest = head;
        let staged = mem::take(&mut self.staged).responses.into_iter().map(|(id, _)| id);
        staged.chain(self.drafting.take().flatten().map(|caller| caller.id)).collect()
    }

    /// Drops the tasks that have not begun. Returns who waited for them.
    pub(super) fn clear_queue(&mut self) -> Vec<RequestId> {
        self.has_internal_write = false;
        self.queue.drain(..).filter_map(|task| Some(task.caller()?.id)).collect()
    }

    fn is_quiet(&self) -> bool {
        self.committing.is_none() && self.staged.is_empty()
    }
}
