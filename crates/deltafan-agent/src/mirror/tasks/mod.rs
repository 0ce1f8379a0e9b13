//! The mirror's procedures. Each is a *task*: a small state machine, whose `Phase` names what it has last waited for.
//!
//! A task queues some actions, or calls another task, and is advanced again with the result. Only one task is under way
//! at a time, so nothing else changes the context between two of its phases.
//!
//! | task | begins when | calls |
//! | --- | --- | --- |
//! | [`Start`] | the agent starts | `Restore`, `Settle`, `AwaitHealth` |
//! | [`Choose`] | any input has come | `Install` for each choice, until one works |
//! | `Install` | | `Switch`, `Reload`, `AwaitHealth`, and `Repair` after a failure |
//! | [`WatchHealth`] | `--health` is due | `GoBack` |
//! | [`Recheck`], [`Probe`] | an ack is wanted again | `Repair`, `AwaitHealth`, `GoBack` |
//! | [`Audit`] | the center audits | `Repair` |
//! | [`Repair`] | the disk has refused an earlier repair | `Restore`, `Settle` |

mod answers;
mod audit;
mod choose;
mod go_back;
mod health;
mod install;
mod reload;
mod restore;
mod start;
mod switch;

pub(super) use self::answers::{Probe, Recheck};
pub(super) use self::audit::Audit;
pub(super) use self::choose::Choose;
pub(super) use self::health::WatchHealth;
pub(super) use self::restore::Repair;
pub(super) use self::start::Start;
use super::actions::Failure;
use super::context::Context;

pub(super) trait Task: Send {
    /// Takes the next step. `result` is that of the required actions or the inner task that this one has waited for, and
    /// is `Ok` if there were none.
    ///
    /// An error ends the task, and goes to the task that called it. If there is none, the agent exits.
    fn advance(&mut self, context: &mut Context, result: Result<(), Failure>) -> Result<Next, Failure>;
}

/// What happens once the actions that a task has queued are performed.
pub(super) enum Next {
    /// The task is advanced again.
    Continue,
    /// This inner task runs to its end, and then the task is advanced again.
    Call(Box<dyn Task>),
    /// The task has succeeded.
    Done,
}

impl Next {
    fn call(task: impl Task + 'static) -> Self {
        Self::Call(Box::new(task))
    }
}
