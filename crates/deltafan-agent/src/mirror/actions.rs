//! What the mirror asks its caller to do, and what the caller replies.

use std::time::Instant;

use deltafan_client::{Digest, Manifest, Received};

use super::stack::{LayerId, Stack};
use super::way_back::WatchStep;

/// One piece of I/O. The agent may die before, during or after any of them.
#[derive(Clone, Debug)]
pub enum Action {
    /// Work on the directory, or on the agent's state beside it.
    Disk(DiskAction),
    /// Run one of the operator's commands for these versions.
    Run(Command, Stack),
    /// Subscribe to every layer. No [`Action::Channel`] comes before this.
    Subscribe,
    /// Use one layer's subscription.
    Channel(LayerId, ChannelAction),
    /// Do nothing until then.
    SleepUntil(Instant),
    /// End the agent with this error. The mirror must not be used again.
    Exit(String),
}

/// Work on the directory, or on the agent's state beside it.
#[derive(Clone, Debug)]
pub enum DiskAction {
    /// Fail if the directory holds files and none of them belongs to this stack, since they would be someone else's.
    RefuseIfReplaced(Stack),
    /// Find how the directory differs from this stack, and reply with [`Reply::Compared`]. [`Command::Check`] and
    /// [`Self::Stage`] then work on these files.
    Compare(Stack),
    /// Fail unless the directory holds this stack. Files that look untouched need not be read.
    Verify(Stack),
    /// As [`Self::Verify`], but read every file. The reason of a failure is a path that differs.
    VerifyEveryByte(Stack),
    /// Write the files that differ beside the directory. [`Self::Commit`] or [`Self::Undo`] must follow.
    Stage {
        /// While this flag is raised, the switch is *final*: a start after a crash finishes it, and does not undo it.
        final_flag: Option<String>,
    },
    /// Rename the staged files into the directory. After a failure, only some of them may be there.
    Switch,
    /// Keep the directory as it is, and drop the stage.
    Commit,
    /// Put back the files that the switch has replaced, and drop the stage. A start after a crash does this too, unless the
    /// switch was final.
    Undo,
    /// Remove the copy that `--check` runs on, which may hold erased values or take up space that is needed.
    DropChecked,
    /// Store a flag durably.
    RaiseFlag(String),
    /// Remove a flag.
    LowerFlag(String),
    /// Store the steps of the watch, or remove them if there are none.
    SaveWatch(Vec<WatchStep>),
}

/// One of the operator's commands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// `--check`, on a copy of the files that were last compared.
    Check,
    /// `--reload`.
    Reload,
    /// `--health`.
    Health,
}

/// A call of the method of the same name on a layer's [`Subscription`](deltafan_client::Subscription).
#[derive(Clone, Debug)]
pub enum ChannelAction {
    /// Fail with [`FailureKind::Withdrawn`] if a newer version takes back or replaces a change of the last update.
    SkipIfWithdrawn,
    /// Save the version in the local copy, and ack it. After a failure neither has happened.
    Ack(Received<Manifest>),
    /// Reject a version that was never acked.
    Nack { received: Received<Manifest>, reason: String },
    /// Send the ack of the applied version again.
    RepeatAck,
    /// Reject the applied version, and make `restored` the applied one. A failure means only that this was not saved.
    TakeBack { reason: String, restored: Option<Received<Manifest>> },
    /// Reject the applied version, and keep it. A failure means only that this was not saved.
    RejectApplied { reason: String },
    /// Store the earlier versions that the watch may have to go back to.
    KeepEarlier(Vec<Received<Manifest>>),
    /// Reply to the last audit with this digest.
    Report(Digest),
}

impl From<DiskAction> for Action {
    fn from(action: DiskAction) -> Self {
        Self::Disk(action)
    }
}

/// How an action has ended.
#[derive(Clone, Debug)]
pub enum Reply {
    Done,
    Compared(Comparison),
    Failed(Failure),
}

/// How the directory stands beside the files of a stack.
#[derive(Clone, Copy, Debug, Default)]
pub struct Comparison {
    /// The directory holds exactly those files.
    pub is_equal: bool,
    /// The directory holds no file at all, so a switch would replace nothing.
    pub is_directory_empty: bool,
}

/// Why an action or a task did not succeed.
#[derive(Clone, Debug)]
pub struct Failure {
    pub kind: FailureKind,
    /// The text for the log, and for a nack.
    pub reason: String,
}

/// The differences between failures that the mirror acts on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// The disk is at fault, so the same files may work later.
    Disk,
    /// `--check` has refused the files, and the service has seen nothing of them.
    Check,
    /// `--reload` was ended by a shutdown, which it may have caused itself.
    Interrupted,
    /// A newer version has withdrawn the update, which gets no answer.
    Withdrawn,
    /// The service is unwell, and the update is not to blame, because it changes no file or replaces one that was rolled back.
    Unwell,
    /// Anything else, such as a `--reload` that fails or a key that cannot be a file.
    Other,
}

impl Failure {
    /// A failure of this kind.
    pub fn new(kind: FailureKind, reason: impl Into<String>) -> Self {
        Self { kind, reason: reason.into() }
    }
}
