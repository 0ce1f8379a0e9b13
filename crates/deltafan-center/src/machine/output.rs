//! The work that the center hands to whatever drives it.

use deltafan_link::Down;

use super::{Answer, Job, RequestId};
use crate::store::Batch;

/// One connection from a relay. The caller picks it, and never uses one twice.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkId(pub u64);

/// Pairs a commit with its outcome.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommitId(pub(crate) u64);

/// Something to do.
#[derive(Debug)]
pub enum Output {
    /// Answer a request. Each gets exactly one answer, unless it was cancelled.
    Reply(RequestId, Answer),
    /// Commit the batch, then call [`Center::handle_committed`](super::Center::handle_committed).
    /// Batches that are out together do not depend on each other.
    Commit(CommitId, Batch),
    /// Run the job, then call [`Center::handle_finished`](super::Center::handle_finished).
    Job(Job),
    /// Send a message to a relay. A link that cannot take it must be closed.
    Send(LinkId, Down),
    /// Close a link, because its relay has connected again. The center has already let go of it.
    Close(LinkId),
}
