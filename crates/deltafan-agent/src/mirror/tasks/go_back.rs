//! Going back: the newest watched version has made the service unwell, so its ack is taken back.

use tracing::warn;

use super::reload::Settle;
use super::restore::Restore;
use super::{Next, Task};
use crate::mirror::actions::Failure;
use crate::mirror::context::Context;
use crate::mirror::stack::Stack;

/// Rejects the newest watched version, and restores what that has replaced. It only logs a failure.
pub(super) struct GoBack {
    phase: Phase,
    reason: String,
    /// What the failed version has replaced.
    earlier: Stack,
    /// Whether nothing so far has kept `earlier` from returning.
    can_return: bool,
}

enum Phase {
    Begin,
    Flagged,
    Restored,
    Settled,
}

impl GoBack {
    pub(super) fn because(reason: String) -> Self {
        Self { phase: Phase::Begin, reason, earlier: Stack::default(), can_return: false }
    }

    /// If the earlier stack has not returned, the layers that differ from it are left with nothing applied.
    fn take_back(&mut self, context: &mut Context) -> Next {
        context.is_outdated = !self.can_return;
        for id in self.earlier.differing_from(&context.layers.applied()) {
            let restored = self.earlier.get(id).filter(|_| self.can_return).cloned();
            context.take_back(id, &self.reason, restored);
        }
        context.save_watch();
        if context.layers.applied().has_base() {
            self.phase = Phase::Settled;
            Next::call(Settle::default())
        } else {
            context.actions.attempt([context.flags.unsettle_by_first_files()]);
            Next::Done
        }
    }
}

impl Task for GoBack {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        if let Err(failure) = result {
            warn!("{}", failure.reason);
            self.can_return = false;
        }
        match self.phase {
            Phase::Begin => {
                context.bar_rolled_back_steps(&context.layers.applied());
                let Some(replaced) = context.watch.fail_newest(context.now) else { return Ok(Next::Done) };
                if replaced.is_rolled_back {
                    // The failed files stay, because the only others are those that a rollback undid.
                    for id in replaced.stack.differing_from(&context.layers.applied()) {
                        context.reject_applied(id, &self.reason);
                    }
                    context.save_watch();
                    return Ok(Next::Done);
                }
                self.earlier = replaced.stack;
                self.can_return = replaced.can_return;
                if !self.can_return {
                    return Ok(self.take_back(context));
                }
                context.actions.require(context.flags.hold(&self.earlier));
                self.phase = Phase::Flagged;
                Ok(Next::Continue)
            }
            // The files are restored even if their flag could not be stored, as may happen on a full disk.
            Phase::Flagged => {
                self.phase = Phase::Restored;
                Ok(Next::call(Restore::to(self.earlier.clone())))
            }
            Phase::Restored => Ok(self.take_back(context)),
            Phase::Settled => Ok(Next::Done),
        }
    }
}
