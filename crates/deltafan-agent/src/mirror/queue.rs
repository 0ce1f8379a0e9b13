//! The actions that wait to be performed, and what a failure of each one means for the rest.

use std::collections::VecDeque;

use super::actions::Action;

/// What follows when an action fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OnFailure {
    /// Every action that is still queued is dropped, and the task is given the failure.
    TellTask,
    /// Only the rest of its batch is dropped, and the failure is logged.
    Log,
}

/// Actions that were queued by one call.
struct Batch {
    actions: VecDeque<Action>,
    on_failure: OnFailure,
}

#[derive(Default)]
pub(super) struct ActionQueue {
    batches: VecDeque<Batch>,
}

impl ActionQueue {
    /// Queues actions that the task cannot do without.
    pub(super) fn require(&mut self, actions: impl IntoIterator<Item = impl Into<Action>>) {
        self.push(actions, OnFailure::TellTask);
    }

    /// Queues actions after whose failure the task can go on.
    pub(super) fn attempt(&mut self, actions: impl IntoIterator<Item = impl Into<Action>>) {
        self.push(actions, OnFailure::Log);
    }

    fn push(&mut self, actions: impl IntoIterator<Item = impl Into<Action>>, on_failure: OnFailure) {
        self.batches.push_back(Batch { actions: actions.into_iter().map(Into::into).collect(), on_failure });
    }

    pub(super) fn first(&mut self) -> Option<&Action> {
        while self.batches.front()?.actions.is_empty() {
            self.batches.pop_front();
        }
        self.batches.front()?.actions.front()
    }

    /// Takes out the action that [`Self::first`] gave. Its batch stays, even if empty, for [`Self::abandon`].
    pub(super) fn pop(&mut self) -> Option<Action> {
        self.batches.front_mut()?.actions.pop_front()
    }

    /// Drops what must not follow a failure of the action that was just taken out.
    pub(super) fn abandon(&mut self) -> OnFailure {
        let on_failure = self.batches.pop_front().map_or(OnFailure::Log, |batch| batch.on_failure);
        if on_failure == OnFailure::TellTask {
            self.batches.clear();
        }
        on_failure
    }
}
