//! The work that the center hands to whatever drives it.

use deltafan_link::Down;

use crate::machine::asking::{RequestId, Response};
use crate::machine::delivering::link::LinkId;
use crate::machine::running::job::Job;
use crate::new_event::NewEvent;
use crate::store::Batch;

/// Pairs a commit with its result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommitId(pub(crate) u64);

/// Something for the shell to do.
#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "boxing a message would cost each send an allocation")]
pub enum Output {
    /// Respond to a request. Each gets exactly one response, unless it was cancelled.
    Reply(RequestId, Response),
    /// Commit the batch, then call [`Center::handle_committed`](crate::machine::Center::handle_committed).
    /// Batches that are out together do not depend on each other.
    Commit(CommitId, Batch),
    /// Run the job, then call [`Center::handle_finished`](crate::machine::Center::handle_finished).
    Job(Job),
    /// Send a message to a relay. A link that cannot take it must be closed.
    Send(LinkId, Down),
    /// Close a link, for this reason. The center already counts it as ended.
    Close(LinkId, String),
    /// Store an event that belongs to no commit.
    Record(Box<NewEvent>),
    /// A slice of a sweep is done. Give the center the events that are waiting, and poll again.
    Yield,
}
