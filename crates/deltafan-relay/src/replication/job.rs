//! The part of replication whose cost grows with a channel's size, as work for any thread.

use std::sync::Arc;

use deltafan_core::{Changes, ChannelName, SignedPosition, UpdateKey};
use deltafan_link::{Lookup, LookupOutcome, Transfer, Up};

use super::{BadTransfer, ChannelView, Edition, HistoryLimits, view::MAX_UNPACKED_BYTES};

/// Pure work. Give the result of [`Job::run`] to [`Replication::handle_done`], unless the link has
/// ended meanwhile.
///
/// [`Replication::handle_done`]: super::Replication::handle_done
#[derive(Debug)]
pub struct Job(pub(super) Work);

#[derive(Debug)]
pub(super) enum Work {
    Take { held: Arc<ChannelView>, transfer: Transfer, keys: Arc<[UpdateKey]>, history: HistoryLimits },
    Rebuild { base: Option<Arc<Edition>>, lookup: Lookup, outcome: LookupOutcome },
    Export(Arc<Edition>),
}

/// The result of a [`Job`].
#[derive(Debug)]
pub struct Done(pub(super) Outcome);

#[derive(Debug)]
pub(super) enum Outcome {
    Taken { channel: ChannelName, was_snapshot: bool, view: Result<ChannelView, BadTransfer> },
    Rebuilt(Lookup, LookupResult),
    Exported(Up),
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
        // A few bytes of a pack may stand for any amount.
        let weigh = |changes: &Changes| changes.listed().map_or(usize::MAX / 2, |_| changes.size_bytes());
        match &self.0 {
            Work::Take { transfer, .. } => {
                weigh(&transfer.changes) + transfer.candidate.as_ref().map_or(0, |next| weigh(&next.changes))
            }
            Work::Rebuild { outcome, .. } => match outcome {
                LookupOutcome::Found { changes, .. } => weigh(changes),
                LookupOutcome::Gone | LookupOutcome::Foreign => 0,
            },
            Work::Export(edition) => edition.content.size_bytes(),
        }
    }

    /// Does the work.
    pub fn run(self) -> Done {
        Done(match self.0 {
            Work::Take { held, transfer, keys, history } => Outcome::Taken {
                channel: held.channel.clone(),
                was_snapshot: transfer.from.is_zero(),
                view: held.after(transfer, &keys, history),
            },
            Work::Rebuild { base, lookup, outcome } => Outcome::Rebuilt(lookup, rebuild(base, outcome)),
            Work::Export(edition) => Outcome::Exported(Up::Fetched {
                channel: edition.channel.clone(),
                position: edition.signed.clone(),
                changes: edition.content.snapshot(),
            }),
        })
    }
}

fn rebuild(base: Option<Arc<Edition>>, outcome: LookupOutcome) -> LookupResult {
    match (outcome, base) {
        (LookupOutcome::Foreign, _) => LookupResult::Foreign,
        (LookupOutcome::Found { position, changes }, Some(base)) => {
            let content = changes.unpack(&base.content, MAX_UNPACKED_BYTES).map(|it| base.content.apply(it));
            let Some(content) = content.ok().filter(|content| content.digest() == position.digest) else {
                return LookupResult::Gone;
            };
            let unsigned = SignedPosition::unsigned(position);
            LookupResult::Found(Arc::new(Edition::new(base.channel.clone(), unsigned, content, false)))
        }
        _ => LookupResult::Gone,
    }
}
