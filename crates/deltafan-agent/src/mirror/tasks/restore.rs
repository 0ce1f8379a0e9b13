//! Putting files back that have passed before, with no `--check`.

use tracing::warn;

use super::reload::Settle;
use super::switch::Switch;
use super::{Next, Task};
use crate::mirror::actions::{DiskAction, Failure, FailureKind};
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
                context.finish_switch();
                context.actions.require([DiskAction::Compare(self.stack.clone())]);
                self.phase = RestorePhase::Compared;
            }
            RestorePhase::Compared if context.comparison.is_equal => return Ok(Next::Done),
            RestorePhase::Compared => {
                let final_flag = context.final_flag_for(&self.stack);
                context.actions.require([DiskAction::Stage { final_flag: final_flag.clone() }]);
                context.actions.require([context.flags.unsettle()]);
                self.phase = RestorePhase::Switched;
                return Ok(Next::call(Switch::new(self.stack.clone(), final_flag)));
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

/// Brings both the directory and the service back to the applied versions. It only logs a failure, and if the disk was at
/// fault it is tried again later.
#[derive(Default)]
pub(in crate::mirror) enum Repair {
    #[default]
    Begin,
    Restored,
    Settled,
}

impl Task for Repair {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        let applied = context.layers.applied();
        match (&self, result) {
            (Self::Begin, _) => {
                *self = Self::Restored;
                if context.holds_applied() {
                    return Ok(Next::call(Restore::to(applied)));
                }
                // The applied versions were rolled back or never checked together, so the files that are there have to stay.
                context.finish_switch();
                Ok(Next::Continue)
            }
            (Self::Restored, Ok(())) => {
                context.repair_retry.cancel();
                *self = Self::Settled;
                Ok(if context.has_only_first_files() { Next::Done } else { Next::call(Settle::default()) })
            }
            (Self::Restored, Err(failure)) => {
                warn!("{}", failure.reason);
                if failure.kind == FailureKind::Disk {
                    context.repair_retry.note_failure(context.now);
                }
                Ok(Next::Done)
            }
            (Self::Settled, _) => Ok(Next::Done),
        }
    }
}
