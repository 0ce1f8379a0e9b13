//! Renaming the staged files into the directory.

use super::{Next, Task};
use crate::mirror::actions::{DiskAction, Failure, FailureKind};
use crate::mirror::context::Context;
use crate::mirror::stack::Stack;

/// Makes the switch that has been staged. Once a `final_flag` is raised, a start after a crash finishes the switch. The
/// caller must commit a final switch that has succeeded, and undo any that has failed.
pub(super) struct Switch {
    stack: Stack,
    final_flag: Option<String>,
    has_begun: bool,
}

impl Switch {
    pub(super) fn new(stack: Stack, final_flag: Option<String>) -> Self {
        Self { stack, final_flag, has_begun: false }
    }
}

impl Task for Switch {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        if !self.has_begun {
            result?;
            // A rollback that was heard of during the staging may undo the new files, or call for a final switch.
            let must_now_be_final =
                self.final_flag.is_none() && context.final_flag_for(&self.stack).is_some();
            if must_now_be_final || context.would_bring_back(&self.stack) {
                return Err(Failure::new(
                    FailureKind::Withdrawn,
                    "a rollback came while the files were staged",
                ));
            }
            self.has_begun = true;
            context.actions.require(self.final_flag.clone().map(DiskAction::RaiseFlag));
            context.actions.require([DiskAction::Switch]);
            return Ok(Next::Continue);
        }
        if let Some(flag) = self.final_flag.take() {
            match result {
                Ok(()) => context.actions.attempt(context.flags.forget_undone_before(&flag)),
                // The old files are about to be put back. The service has not seen the new ones whole.
                Err(_) => context.actions.attempt([DiskAction::LowerFlag(flag)]),
            }
        }
        result.map(|()| Next::Done)
    }
}
