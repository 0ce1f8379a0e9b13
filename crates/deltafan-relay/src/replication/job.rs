//! The part of replication whose cost grows with a channel's size, as work for any thread.

use std::sync::Arc;

use deltafan_core::{Change, ChannelName, SignedPosition, UpdateKey};
use deltafan_link::{Recall, Recalled, Recollection, Transfer, Up};

use super::{BadTransfer, ChannelView, Edition, HistoryLimits};

/// Pure work. Give the result of [`Job::run`] to [`Replication::handle_done`], unless the link has
/// ended meanwhile.
///
/// [`Replication::handle_done`]: super::Replication::handle_done
#[derive(Debug)]
pub struct Job(pub(super) Work);

#[derive(Debug)]
pub(super) enum Work {
    Take { held: Arc<ChannelView>, transfer: Transfer, keys: Arc<[UpdateKey]>, history: HistoryLimits },
    Rebuild { base: Option<Arc<Edition>>, recalled: Recalled },
    Export(Arc<Edition>),
}

/// The result of a [`Job`].
#[derive(Debug)]
pub struct Done(pub(super) Outcome);

#[derive(Debug)]
pub(super) enum Outcome {
    Taken { channel: ChannelName, was_snapshot: bool, view: Result<ChannelView, BadTransfer> },
    Rebuilt(Recall, Verdict),
    Exported(Up),
}

/// What the center said of a version that an edge resumes from.
#[derive(Clone, Debug)]
pub enum Verdict {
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
        let weigh = |changes: &[Change]| changes.iter().map(Change::size_bytes).sum::<usize>();
        match &self.0 {
            Work::Take { transfer, .. } => {
                weigh(&transfer.changes) + transfer.candidate.as_ref().map_or(0, |next| weigh(&next.changes))
            }
            Work::Rebuild { recalled, .. } => match &recalled.outcome {
                Recollection::Found { changes, .. } => weigh(changes),
                Recollection::Gone | Recollection::Foreign => 0,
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
            Work::Rebuild { base, recalled } => {
                Outcome::Rebuilt(recalled.question, rebuild(base, recalled.outcome))
            }
            Work::Export(edition) => Outcome::Exported(Up::Fetched {
                channel: edition.channel.clone(),
                position: edition.signed.clone(),
                changes: edition.content.snapshot(),
            }),
        })
    }
}

fn rebuild(base: Option<Arc<Edition>>, recollection: Recollection) -> Verdict {
    match (recollection, base) {
        (Recollection::Foreign, _) => Verdict::Foreign,
        (Recollection::Found { position, changes }, Some(base)) => {
            let content = base.content.apply(changes);
            if content.digest() != position.digest {
                return Verdict::Gone;
            }
            let unsigned = SignedPosition { position, signatures: Vec::new() };
            Verdict::Found(Arc::new(Edition::new(base.channel.clone(), unsigned, content, false)))
        }
        _ => Verdict::Gone,
    }
}
