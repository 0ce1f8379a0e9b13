//! Work that would stall the center: reading old rows, and hashing or comparing much content.

use std::fmt;

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::ChannelName;

use super::channel::Channel;
use super::context::Context;
use super::{Answer, RequestId};
use crate::store::{Row, Scan, StoreError};

/// The rows that a job asked for.
pub(crate) type Rows = Result<Vec<Row>, Refusal>;

type Sequel = Box<dyn FnOnce(&mut Channel, &mut Context) + Send>;

/// A pure computation, on content that the center no longer changes and perhaps on stored rows.
/// Jobs may run on any thread and finish in any order.
pub struct Job {
    scan: Option<Scan>,
    work: Box<dyn FnOnce(Rows) -> Finished + Send>,
}

/// The result of a [`Job`]. It means something only to the center that handed the job out.
pub struct Finished(pub(crate) Next);

pub(crate) enum Next {
    Reply(RequestId, Answer),
    Resume(ChannelName, Sequel),
}

impl Job {
    /// A job whose result is the answer to a request.
    pub(crate) fn answering(
        request: RequestId,
        scan: Option<Scan>,
        work: impl FnOnce(Rows) -> Answer + Send + 'static,
    ) -> Self {
        Self { scan, work: Box::new(move |rows| Finished(Next::Reply(request, work(rows)))) }
    }

    /// A job whose result goes to `sequel`, back on the center's thread.
    pub(crate) fn resuming<Made: Send + 'static>(
        channel: &ChannelName,
        scan: Option<Scan>,
        work: impl FnOnce(Rows) -> Made + Send + 'static,
        sequel: impl FnOnce(&mut Channel, Made, &mut Context) + Send + 'static,
    ) -> Self {
        let name = channel.clone();
        let work = move |rows| {
            let made = work(rows);
            Finished(Next::Resume(name, Box::new(move |channel, context| sequel(channel, made, context))))
        };
        Self { scan, work: Box::new(work) }
    }

    /// The rows to read first, if any. The limits on history bound their size.
    pub fn scan(&self) -> Option<Scan> {
        self.scan.clone()
    }

    /// Does the work, given every row of [`Job::scan`], or no rows if there was no scan.
    pub fn run(self, rows: Result<Vec<Row>, StoreError>) -> Finished {
        (self.work)(rows.map_err(|error| {
            Refusal::new(ErrorCode::Unavailable, format!("history cannot be read, so try again: {error}"))
        }))
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Job").field("scan", &self.scan).finish_non_exhaustive()
    }
}

impl fmt::Debug for Finished {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Finished").finish_non_exhaustive()
    }
}
