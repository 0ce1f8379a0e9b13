//! Transfers that take a job to make. Followers with the same start share that job and its result.

use std::sync::Arc;

use super::Start;

/// Names one job, so that its result reaches only the followers that still wait for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(u32);

/// Issues tickets. It must outlive the jobs that carry them, or a late result could match a later ticket.
#[derive(Debug, Default)]
pub struct Tickets {
    last: u32,
}

impl Tickets {
    /// A ticket that no running job has.
    pub fn issue(&mut self) -> Ticket {
        self.last = self.last.wrapping_add(1);
        Ticket(self.last)
    }
}

#[derive(Debug)]
pub(super) struct SharedTransfer<Made> {
    start: Start,
    pub(super) ticket: Ticket,
    /// `None` until the job has ended.
    pub(super) made: Option<Arc<Made>>,
}

/// The transfers of a channel's newest offer that are made, or being made. `Made` is the sender's form of a transfer.
#[derive(Debug)]
pub struct SharedTransfers<Made>(Vec<SharedTransfer<Made>>);

impl<Made> Default for SharedTransfers<Made> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Made> SharedTransfers<Made> {
    /// Keeps a job's result for followers that ask while it is on its way to others. A result is ignored if its job
    /// began before the last [`Self::clear`].
    pub fn keep(&mut self, ticket: Ticket, made: &Arc<Made>) {
        if let Some(transfer) = self.0.iter_mut().find(|transfer| transfer.ticket == ticket) {
            transfer.made = Some(Arc::clone(made));
        }
    }

    /// Forgets every transfer. Call it when the offer changes, and to free the memory once no follower is being served.
    pub fn clear(&mut self) {
        self.0 = Vec::new();
    }

    pub(super) fn find(&self, start: Start) -> Option<&SharedTransfer<Made>> {
        self.0.iter().find(|transfer| transfer.start == start)
    }

    pub(super) fn begin(&mut self, start: Start, ticket: Ticket) {
        self.0.push(SharedTransfer { start, ticket, made: None });
    }
}
