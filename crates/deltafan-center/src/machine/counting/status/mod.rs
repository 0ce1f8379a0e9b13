//! How far a version has got: the log says what was published, and the ledger who has it.

mod curves;
mod failures;
mod waits;

use deltafan_api::{ErrorCode, Of, Refusal, Status, StatusQuery};
use deltafan_core::{ChannelName, Version};

pub(crate) use self::curves::Curves;
use self::failures::restore_failures;
pub(crate) use self::waits::{Waits, check_query};
use crate::machine::counting::ledger::{Entries, Prospect, Selection, Snapshot, Target, VersionCounts};
use crate::machine::publishing::log::Committed;
use crate::machine::running::work::Work;

/// What a caller asks about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    Version(Version),
    /// One message by its number, whichever others were sent with it.
    Message(u64),
}

impl Subject {
    pub(crate) fn of(query: &StatusQuery, log: &Committed) -> Result<Self, Refusal> {
        match (query.version, query.number) {
            (Some(_), Some(_)) => {
                Err(Refusal::new(ErrorCode::BadRequest, "give either a version or a number"))
            }
            (None, Some(number)) => Ok(Self::Message(number)),
            (version, None) => Ok(Self::Version(version.unwrap_or(log.head.version()))),
        }
    }

    /// What to judge the edges by. It is refused once the center could no longer tell who had to confirm.
    pub(crate) fn target(self, log: &Committed, entries: &Entries) -> Result<Target, Refusal> {
        let target = match self {
            Self::Version(version) => log.known_target(Some(version))?,
            Self::Message(number) => log.target_of_recent_message(number)?,
        };
        if entries.knows_list_of(target.version) {
            return Ok(target);
        }
        let message = format!(
            "the center no longer knows who had to confirm version {} of {}",
            target.version, log.channel
        );
        Err(Refusal::new(ErrorCode::VersionGone, message))
    }
}

/// One version and its edges, with all that is needed to say how they stand. Every view of a version starts
/// here.
#[derive(Clone)]
pub(crate) struct View {
    channel: ChannelName,
    target: Target,
    edges: Snapshot,
    /// The counts that history stored for the version when the next one was published.
    stored: Option<VersionCounts>,
}

impl View {
    pub(crate) fn new(log: &Committed, target: Target, edges: Snapshot) -> Self {
        let is_as_stored = edges.is_of_everyone() && target.messages.is_none();
        let stored = log.history.final_counts_of(target.version).filter(|_| is_as_stored).cloned();
        Self { channel: log.channel.clone(), target: edges.aim(target), edges, stored }
    }

    pub(crate) fn asked_for(log: &Committed, query: &StatusQuery, edges: Snapshot) -> Result<Self, Refusal> {
        let target = Subject::of(query, log)?.target(log, edges.entries())?;
        let of = query.of.unwrap_or(Of::All);
        Ok(Self::new(log, Target { of, ..target }, edges.narrowed(Selection::new(&query.label, &query.edge))))
    }

    /// Whether counting is quick enough to do without a job.
    pub(crate) fn is_light(&self) -> bool {
        self.edges.is_light_to_count(self.target)
    }

    pub(crate) fn version_counts(&self) -> VersionCounts {
        let mut counted = self.edges.version_counts(self.target);
        let Some(stored) = self.stored.as_ref().filter(|it| it.counts.failed >= counted.counts.failed) else {
            return counted;
        };
        let restored = restore_failures(&mut counted.counts, &stored.counts);
        restored.spread(&mut counted.regions, &stored.regions);
        // The stored reasons are more complete. The ledger keeps only an edge's newest reasons, and none of
        // an edge that is gone.
        VersionCounts { reasons: stored.reasons.clone(), ..counted }
    }

    pub(crate) fn status(self) -> Work<Status> {
        let is_light = self.is_light();
        Work::new(move || self.describe()).light_if(is_light)
    }

    /// The counts of [`View::version_counts`], without the work of finding reasons.
    fn prospect(&self) -> Prospect {
        let mut prospect = self.edges.prospect(self.target);
        if let Some(stored) = &self.stored {
            prospect.hopeless += restore_failures(&mut prospect.counts, &stored.counts).edges();
        }
        prospect
    }

    fn describe(&self) -> Status {
        let VersionCounts { counts, regions, reasons, rolled_back, messages, .. } = self.version_counts();
        Status {
            channel: self.channel.clone(),
            version: self.target.version,
            counts,
            regions,
            reasons,
            rolled_back,
            number: self.target.messages.map(|messages| messages.last),
            outcomes: self.target.messages.map(|_| messages),
            absent: Vec::new(),
            reached: rolled_back.then_some(false),
        }
    }
}
