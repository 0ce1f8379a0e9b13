//! The part of replication whose cost grows with a channel's size, as work for any thread.

use std::sync::Arc;

use deltafan_blobs::FetchedBlobs;
use deltafan_core::{Changes, SignedPosition, UpdateKey, patience::Patience};
use deltafan_link::{ChildId, Down, Lookup, LookupOutcome, Transfer, Up, feed::Ticket};

use super::{
    ChannelView, Edition, HistoryLimits,
    bad_transfer::Untaken,
    children::{Rewind, TransferPlan},
    view::MAX_UNPACKED_BYTES,
};

/// Work without I/O or effects. Give the result of [`Job::run`] to [`Replication::handle_done`], unless a link has
/// begun or ended meanwhile.
///
/// [`Replication::handle_done`]: super::Replication::handle_done
#[derive(Debug)]
pub struct Job(pub(super) Work);

#[derive(Debug)]
pub(super) enum Work {
    /// Apply a transfer to the record that the relay holds, and check the result.
    Take { held: Arc<ChannelView>, arrival: Box<Arrival>, keys: Arc<[UpdateKey]>, history: HistoryLimits },
    /// Rebuild an old version from the center's reply to a lookup.
    Rebuild { base: Option<Arc<Edition>>, lookup: Lookup, reply: LookupOutcome },
    /// List the whole of an edition, for a center that is recovering.
    Export(Arc<Edition>),
    /// Make a transfer for the children that wait for this ticket.
    MakeTransfer { ticket: Ticket, plan: TransferPlan },
    /// Reply to a child's lookup.
    Rewind(ChildId, Rewind),
}

/// A transfer, and what has been fetched for it so far.
#[derive(Debug)]
pub(super) struct Arrival {
    pub(super) transfer: Transfer,
    pub(super) fetched_blobs: FetchedBlobs,
    /// Whether the sender no longer waits for this transfer to be confirmed, and so may have a newer version.
    pub(super) is_outdated: bool,
    /// Decides whether a newer transfer may interrupt this one's download.
    pub(super) patience: Patience,
}

/// The result of a [`Job`].
#[derive(Debug)]
pub struct Done(pub(super) JobResult);

#[derive(Debug)]
pub(super) enum JobResult {
    Taken(Box<Arrival>, Result<ChannelView, Untaken>),
    Rebuilt(Lookup, LookupResult),
    Exported(Up),
    TransferMade(Ticket, Box<Transfer>),
    Rewound(ChildId, Box<Down>),
}

/// What the center said of a version that an edge resumes from.
#[derive(Clone, Debug)]
pub enum LookupResult {
    /// The version, to start a delta from.
    Found(Arc<Edition>),
    /// Nothing is wrong, but its content cannot be had.
    Gone,
    /// It is from another history.
    Foreign,
}

impl Job {
    /// Roughly the bytes that the job will go through.
    pub fn size_bytes(&self) -> usize {
        // A few bytes of a pack may unpack to any amount, so a pack always counts as large. Two of them can still be
        // added up.
        let weigh = |changes: &Changes| changes.listed().map_or(usize::MAX / 2, |_| changes.size_bytes());
        match &self.0 {
            Work::Take { arrival, .. } => {
                let transfer = &arrival.transfer;
                weigh(&transfer.changes) + transfer.candidate.as_ref().map_or(0, |next| weigh(&next.changes))
            }
            Work::Rebuild { reply, .. } => match reply {
                LookupOutcome::Found { changes, .. } => weigh(changes),
                LookupOutcome::Gone | LookupOutcome::Foreign => 0,
            },
            Work::Export(edition) => edition.content.memory_bytes(),
            Work::MakeTransfer { plan, .. } => plan.size_bytes(),
            Work::Rewind(_, rewind) => rewind.size_bytes(),
        }
    }

    /// Does the work.
    pub fn run(self) -> Done {
        Done(match self.0 {
            Work::Take { held, arrival, keys, history } => {
                let view = held.after(&arrival.transfer, &arrival.fetched_blobs, &keys, history);
                JobResult::Taken(arrival, view)
            }
            Work::Rebuild { base, lookup, reply } => JobResult::Rebuilt(lookup, rebuild(base, reply)),
            Work::MakeTransfer { ticket, plan } => {
                JobResult::TransferMade(ticket, Box::new(plan.into_transfer()))
            }
            Work::Rewind(child, rewind) => JobResult::Rewound(child, Box::new(rewind.into_reply())),
            Work::Export(edition) => JobResult::Exported(Up::Fetched {
                channel: edition.channel.clone(),
                position: edition.signed.clone(),
                changes: edition.content.snapshot(),
            }),
        })
    }
}

fn rebuild(base: Option<Arc<Edition>>, reply: LookupOutcome) -> LookupResult {
    match (reply, base) {
        (LookupOutcome::Foreign, _) => LookupResult::Foreign,
        (LookupOutcome::Found { position, changes }, Some(base)) => {
            let Ok(content) = changes.apply_names(&base.content, position.digest, MAX_UNPACKED_BYTES) else {
                return LookupResult::Gone;
            };
            let unsigned = SignedPosition::unsigned(position);
            LookupResult::Found(Arc::new(Edition::new(base.channel.clone(), unsigned, content, false)))
        }
        _ => LookupResult::Gone,
    }
}
