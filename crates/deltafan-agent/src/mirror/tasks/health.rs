//! Running `--health`: until there is a verdict before an ack, and now and then during the watch after it.

use super::go_back::GoBack;
use super::{Next, Task};
use crate::mirror::actions::{Action, Failure, FailureKind};
use crate::mirror::context::Context;
use crate::mirror::stack::Stack;
use crate::mirror::streak::{Streak, Verdict};

/// Runs `--health` until it passes, or has failed too often in a row.
pub(super) struct AwaitHealth {
    phase: Phase,
    stack: Stack,
    /// Tells the caller whether the files are to blame for a failure.
    failure_kind: FailureKind,
}

enum Phase {
    BeginWithPresentFiles,
    RanAtOnce,
    BeginAfterReload,
    RanAfterPause(Streak),
}

impl AwaitHealth {
    /// For a service that has just been reloaded. It gets one interval to react before the first run.
    pub(super) fn after_reload(stack: Stack) -> Self {
        Self { phase: Phase::BeginAfterReload, stack, failure_kind: FailureKind::Other }
    }

    /// For a service that has been given nothing new, so the first run does not wait. It also fails if the service may not
    /// have loaded the directory's files.
    pub(super) fn of_present_files(stack: Stack) -> Self {
        Self { phase: Phase::BeginWithPresentFiles, stack, failure_kind: FailureKind::Unwell }
    }

    fn run_after_pause(&mut self, context: &mut Context, streak: Streak) -> Next {
        context.actions.require([Action::SleepUntil(context.now + streak.pause())]);
        context.run_health(self.stack.clone());
        self.phase = Phase::RanAfterPause(streak);
        Next::Continue
    }
}

impl Task for AwaitHealth {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        match self.phase {
            Phase::BeginWithPresentFiles if context.flags.is_unsettled() => {
                let reason = "--reload failed for these files, so the service may be running others";
                Err(Failure::new(self.failure_kind, reason))
            }
            Phase::BeginWithPresentFiles => {
                context.run_health(self.stack.clone());
                self.phase = Phase::RanAtOnce;
                Ok(Next::Continue)
            }
            Phase::RanAtOnce if result.is_ok() => Ok(Next::Done),
            Phase::RanAtOnce | Phase::BeginAfterReload => match context.settings.health {
                Some(settings) => Ok(self.run_after_pause(context, Streak::new(settings))),
                None => Ok(Next::Done),
            },
            Phase::RanAfterPause(mut streak) => match streak.count(result) {
                Verdict::Well => Ok(Next::Done),
                Verdict::Undecided => Ok(self.run_after_pause(context, streak)),
                Verdict::Unwell(failure) => Err(Failure { kind: self.failure_kind, ..failure }),
            },
        }
    }
}

/// One run of `--health` for the watch, and for whatever waits until the service is well.
#[derive(Default)]
pub(in crate::mirror) enum WatchHealth {
    #[default]
    Begin,
    Ran,
    WentBack,
}

impl Task for WatchHealth {
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure> {
        match self {
            Self::Begin => {
                context.run_health(context.present());
                *self = Self::Ran;
                Ok(Next::Continue)
            }
            Self::Ran => match context.watch.count(result, context.now) {
                Verdict::Well => {
                    if context.watch.end_passed(context.now) {
                        context.save_watch();
                    }
                    context.release_what_waited();
                    Ok(Next::Done)
                }
                Verdict::Undecided => Ok(Next::Done),
                Verdict::Unwell(failure) => {
                    *self = Self::WentBack;
                    Ok(Next::call(GoBack::because(failure.reason)))
                }
            },
            Self::WentBack => Ok(Next::Done),
        }
    }
}
