//! Having the service load the directory's files.

use tracing::warn;

use super::{Next, Task};
use crate::mirror::actions::{Action, Command, DiskAction, Failure, FailureKind};
use crate::mirror::context::Context;
use crate::mirror::interrupted_reloads::StackName;
use crate::mirror::stack::Stack;

/// Runs `--reload` under a flag, so that a run whose end the agent never sees is counted.
pub(super) struct Reload {
    stack: Stack,
    /// `None` until the command has begun.
    flag: Option<String>,
}

impl Reload {
    pub(super) fn new(stack: Stack) -> Self {
        Self { stack, flag: None }
    }

    fn begin(&mut self, context: &mut Context) -> Result<Next, Failure> {
        if !context.settings.has_reload {
            return Ok(Next::Done);
        }
        let blamed = context.last_tried.clone().unwrap_or_else(|| StackName::of(&self.stack));
        let Some(flag) = blamed.next_flag(&context.flags) else {
            let version = blamed.versions();
            let reason = format!("--reload is not run, since it was interrupted twice for version {version}");
            return Err(Failure::new(FailureKind::Other, reason));
        };
        // A full disk must not keep the service from loading the last good content.
        context.actions.attempt([DiskAction::RaiseFlag(flag.clone())]);
        context.actions.require([Action::Run(Command::Reload, self.stack.clone())]);
        self.flag = Some(flag);
        Ok(Next::Continue)
    }
}

impl Task for Reload {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        let Some(flag) = self.flag.take() else { return self.begin(context) };
        let was_interrupted = result.as_ref().is_err_and(|failure| failure.kind == FailureKind::Interrupted);
        if !was_interrupted {
            context.actions.attempt([DiskAction::LowerFlag(flag)]);
        }
        result.map(|()| Next::Done)
    }
}

/// Has the service load the last good content again, if it may have loaded something else. A failure is only logged. The
/// directory then stays unsettled, so the next update or the next start reloads.
#[derive(Default)]
pub(super) enum Settle {
    #[default]
    Begin,
    FinishedSwitch,
    Reloaded,
}

impl Task for Settle {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        match (&self, result) {
            (Self::Begin, _) if !context.flags.is_unsettled() => {}
            (Self::Begin, _) => {
                context.finish_switch();
                *self = Self::FinishedSwitch;
                return Ok(Next::Continue);
            }
            (Self::FinishedSwitch, Ok(())) => {
                *self = Self::Reloaded;
                return Ok(Next::call(Reload::new(context.present())));
            }
            (Self::Reloaded, Ok(())) => context.actions.attempt(context.flags.settle()),
            (Self::FinishedSwitch | Self::Reloaded, Err(failure)) => {
                warn!(reason = ?failure.reason, "the service did not load the last good content");
            }
        }
        Ok(Next::Done)
    }
}
