//! A channel's writes, taken in order.
//!
//! One commit is in flight at a time. Meanwhile later writes are staged on top of it, and go out
//! together as the next commit. Every answer waits for what it was based on, even a refusal.

use std::collections::VecDeque;

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::{Change, Position};

use super::commit::{Committing, Group};
use super::receipts::Claim;
use super::{Channel, Record, State};
use crate::machine::context::Context;
use crate::machine::{Answer, RequestId, Write, Writer};

/// The most unanswered writes to one channel.
const MAX_BACKLOG: usize = 10_000;

pub(crate) enum Task {
    Write {
        id: RequestId,
        writer: Writer,
        write: Write,
    },
    /// A recovery, with the fleet's content if that is to be kept.
    Recover {
        id: RequestId,
        author: String,
        fleet: Option<(Position, Vec<Change>)>,
    },
    /// Whatever the channel needs to write of its own accord.
    Chore,
}

impl Task {
    /// Whether it reads history or the ledger, which know only what is durable.
    fn needs_quiet(&self) -> bool {
        !matches!(self, Self::Write { write: Write::Publish(_) | Write::Message { .. }, .. })
    }
}

/// The request behind a write. The channel's own writes have none.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Asker {
    pub(crate) id: RequestId,
    pub(crate) claim: Option<Claim>,
}

/// An answer that waits for a commit.
pub(crate) enum Pending {
    Ready(Box<Answer>),
    /// The rollout as it will stand then.
    Rollout,
}

impl From<Answer> for Pending {
    fn from(answer: Answer) -> Self {
        Self::Ready(Box::new(answer))
    }
}

/// Exists only while there is a write to see through.
pub(super) struct Pipeline {
    pub(super) queue: VecDeque<Task>,
    pub(super) has_chore: bool,
    /// The ticket of the job that is drafting the next version, and who waits for it.
    pub(super) drafting: Option<(u64, Option<Asker>)>,
    /// The state after all that is staged.
    pub(super) tip: State,
    pub(super) staged: Group,
    pub(super) committing: Option<Committing>,
}

impl Pipeline {
    fn is_quiet(&self) -> bool {
        self.committing.is_none() && self.staged.is_empty()
    }

    fn next_task(&mut self) -> Option<Task> {
        let is_quiet = self.is_quiet();
        self.queue.pop_front_if(|task| self.drafting.is_none() && (is_quiet || !task.needs_quiet()))
    }
}

impl Channel {
    /// The state that the next write starts from.
    pub(crate) fn tip(&self) -> &State {
        self.pipeline.as_ref().map_or(&self.head, |pipeline| &pipeline.tip)
    }

    pub(super) fn pipeline(&mut self) -> &mut Pipeline {
        self.pipeline.get_or_insert_with(|| {
            Box::new(Pipeline {
                queue: VecDeque::new(),
                has_chore: false,
                drafting: None,
                tip: self.head.clone(),
                staged: Group::default(),
                committing: None,
            })
        })
    }

    pub(crate) fn enqueue(&mut self, task: Task) -> Result<(), Refusal> {
        let pipeline = self.pipeline();
        if pipeline.queue.len() + pipeline.staged.replies.len() >= MAX_BACKLOG {
            let message =
                format!("{MAX_BACKLOG} writes to {} are waiting already; try again shortly", self.name);
            return Err(Refusal::new(ErrorCode::Busy, message));
        }
        pipeline.queue.push_back(task);
        Ok(())
    }

    pub(super) fn run_pipeline(&mut self, context: &mut Context) {
        while let Some(pipeline) = &mut self.pipeline {
            if let Some(task) = pipeline.next_task() {
                self.begin(task, context);
            } else if pipeline.committing.is_none() && !pipeline.staged.is_empty() {
                self.commit_staged(context);
            } else {
                if pipeline.is_quiet() && pipeline.drafting.is_none() {
                    self.pipeline = None;
                }
                return;
            }
        }
    }

    fn begin(&mut self, task: Task, context: &mut Context) {
        let (asker, begun) = match task {
            Task::Write { id, writer, write } => {
                let asker = Asker { id, claim: writer.idempotency.as_ref().map(Claim::of) };
                (Some(asker), self.begin_write(asker, writer.author, write, context))
            }
            Task::Recover { id, author, fleet } => {
                let asker = Asker { id, claim: None };
                (Some(asker), self.begin_recovery(asker, author, fleet, context))
            }
            Task::Chore => (None, self.begin_chore(context)),
        };
        if let Err(refusal) = begun {
            self.refuse(asker, refusal, context);
        }
    }

    fn begin_write(
        &mut self,
        asker: Asker,
        author: String,
        write: Write,
        context: &mut Context,
    ) -> Result<(), Refusal> {
        if let Some(first) = asker.claim.and_then(|claim| self.receipts.first_answer(claim)) {
            self.stage_reply(Some(asker), first.into());
            return Ok(());
        }
        match write {
            Write::Publish(request) => self.begin_publish(asker, author, request, context),
            Write::Rollback(request) => self.begin_rollback(asker, author, request, context),
            Write::Message { body, ttl } => self.begin_message(asker, author, body, ttl, context),
            Write::Delete => self.begin_deletion(asker, author, context),
            Write::Settings(change) => self.change_settings(asker, change),
            Write::Promote(command) => self.promote(asker, &command, context),
            Write::Abort(command) => self.abort(asker, author, &command, context),
        }
    }

    pub(super) fn refuse(&mut self, asker: Option<Asker>, refusal: Refusal, context: &Context) {
        match asker {
            Some(_) => self.stage_reply(asker, Err(refusal).into()),
            None => self.rest_from_chores(context),
        }
    }

    pub(crate) fn stage_reply(&mut self, asker: Option<Asker>, pending: Pending) {
        self.pipeline().staged.replies.extend(asker.map(|asker| (asker.id, pending)));
    }

    /// Stages a change to the channel's record.
    pub(crate) fn stage_record(&mut self, record: Record) {
        let pipeline = self.pipeline();
        if record.live_rollout().is_none() {
            pipeline.tip.before_rollout = None;
        }
        pipeline.tip.record = record;
        pipeline.staged.has_writes = true;
    }
}
