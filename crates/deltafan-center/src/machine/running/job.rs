//! Work that the center hands out, so that it holds up no publish and no report.

use std::fmt;

use deltafan_api::{ErrorCode, Refusal};
use deltafan_core::ChannelName;
use tokio_util::sync::CancellationToken;

use crate::machine::asking::{RequestId, Response};
use crate::machine::delivering::audit::AuditWork;
use crate::machine::delivering::feed::Prepared;
use crate::machine::delivering::link::LinkId;
use crate::machine::publishing::log::{Edit, Ticket};
use crate::machine::running::work::{JobKind, Work};
use crate::store::{Batch, Row, Scan, StoreError};

/// A pure computation, on state that the center no longer changes and perhaps on stored rows.
/// Jobs may run on any thread and finish in any order.
pub struct Job {
    kind: JobKind,
    request: Option<RequestId>,
    work: Work<Made>,
    cancel: CancellationToken,
}

/// The result of a [`Job`]. It means something only to the center that handed the job out.
pub struct Finished(pub(crate) Box<Made>);

/// What a job has made, and for whom.
pub(crate) enum Made {
    Response(RequestId, Response),
    LedgerBatch(Batch),
    For(ChannelName, ChannelWork),
}

/// What a job has made for one of a channel's parts.
pub(crate) enum ChannelWork {
    Drafted(Drafted),
    /// What the feed is to send on this link.
    Prepared(LinkId, Prepared),
    Audit(AuditWork),
    /// The waits that a visit to the edges has found to be over.
    Waited(Vec<(RequestId, deltafan_api::Status)>),
}

/// The edit that a job has made of one of the log's tasks.
pub(crate) struct Drafted {
    pub(crate) ticket: Ticket,
    pub(crate) edit: Box<Result<Edit, Refusal>>,
    /// Whether the edit passes a rollout's wave. It is then staged only if the gate still agrees.
    pub(crate) passes_wave: bool,
}

impl Job {
    pub(crate) fn new(kind: JobKind, work: Work<Made>) -> Self {
        Self { kind, request: None, work, cancel: CancellationToken::new() }
    }

    pub(crate) fn responding(id: RequestId, kind: JobKind, work: Work<Response>) -> Self {
        Self { request: Some(id), ..Self::new(kind, work.map(move |response| Made::Response(id, response))) }
    }

    /// The request whose response it makes, if any.
    pub fn request(&self) -> Option<RequestId> {
        self.request
    }

    /// Which threads it should run on.
    pub fn kind(&self) -> JobKind {
        self.kind
    }

    /// A token that is cancelled when the job's caller leaves. The job may then be dropped, at any point.
    pub fn cancellation(&self) -> CancellationToken {
        self.cancel.clone()
    }

    /// The rows to read first, if any. The limits on history bound their size.
    pub fn scan(&self) -> Option<Scan> {
        self.work.scan().cloned()
    }

    /// Does the work, given every row of [`Job::scan`], or no rows if there was no scan.
    pub fn run(self, rows: Result<Vec<Row>, StoreError>) -> Finished {
        let unreadable = |error| {
            Refusal::new(ErrorCode::Unavailable, format!("history cannot be read, so try again: {error}"))
        };
        Finished(Box::new(self.work.run(rows.map_err(unreadable), &self.cancel)))
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Job")
            .field("kind", &self.kind)
            .field("scan", &self.work.scan())
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Finished {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Finished").finish_non_exhaustive()
    }
}
