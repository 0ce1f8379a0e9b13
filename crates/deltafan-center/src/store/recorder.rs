//! How events get into the same commit as the changes that they describe.

use super::Batch;
use crate::new_event::NewEvent;

/// Turns the events of batches into rows. It sees the main lane's commits one at a time, which puts events in order.
pub(crate) trait Recorder: Send + Sync {
    /// Returns the writes to add to the commit that has these events.
    fn stage(&self, events: Vec<NewEvent>) -> Batch;

    /// Learns how the commit ended that was staged last.
    fn settle(&self, result: CommitResult);

    /// Whether any event that came without a batch has yet to be stored.
    fn has_waiting(&self) -> bool;
}

/// How a commit ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CommitResult {
    Durable,
    Failed,
}
