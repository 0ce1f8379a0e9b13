//! Putting files back that have passed before, with no `--check`.

use tracing::warn;

use super::reload::Settle;
use super::{Next, Task};
use crate::mirror::actions::{DiskAction, Failure};
use crate::mirror::context::Context;
use crate::mirror::stack::Stack;

/// Makes the directory equal to a stack. If that changes any file, the directory is left unsettled.
pub(super) struct Restore {
    phase: RestorePhase,
    stack: Stack,
}

enum RestorePhase {
    Begin,
    Compared,
    Switched,
    Committed,
}

impl Restore {
    pub(super) fn to(stack: Stack) -> Self {
        Self { phase: RestorePhase::Begin, stack }
    }
}

impl Task for Restore {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        if let Err(failure) = result {
            if matches!(self.phase, RestorePhase::Switched) {
                context.actions.attempt([DiskAction::Undo]);
            }
            let reason = format!("cannot restore the last good content: {}", failure.reason);
            return Err(Failure { reason, ..failure });
        }
        match self.phase {
            RestorePhase::Begin => {
                context.actions.require([DiskAction::Compare(self.stack.clone())]);
                self.phase = RestorePhase::Compared;
            }
            RestorePhase::Compared if context.comparison.is_equal => return Ok(Next::Done),
            RestorePhase::Compared => {
                context.actions.require([DiskAction::Stage, context.flags.unsettle(), DiskAction::Switch]);
                self.phase = RestorePhase::Switched;
            }
            RestorePhase::Switched => {
                context.actions.require([DiskAction::Commit]);
                self.phase = RestorePhase::Committed;
            }
            RestorePhase::Committed => return Ok(Next::Done),
        }
        Ok(Next::Continue)
    }
}

/// Brings both the directory and the service back to the applied versions. It only logs a failure.
#[derive(Default)]
pub(super) enum Repair {
    #[default]
    Begin,
    Restored,
    Settled,
}

impl Task for Repair {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        match (&self, result) {
            (Self::Begin, _) => {
                *self = Self::Restored;
                let applied = context.layers.applied();
                Ok(if context.flags.is_held(&applied) {
                    Next::call(Restore::to(applied))
                } else {
                    Next::Continue
                })
            }
            (Self::Restored, Ok(())) => {
                *self = Self::Settled;
                Ok(Next::call(Settle::default()))
            }
            (Self::Restored, Err(failure)) => {
                warn!("{}", failure.reason);
                Ok(Next::Done)
            }
            (Self::Settled, _) => Ok(Next::Done),
        }
    }
}
