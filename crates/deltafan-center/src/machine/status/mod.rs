//! How far a version has got: the log says what was published, and the ledger who has it.

mod curves;
mod waits;

use deltafan_api::{Refusal, Status, StatusQuery};
use deltafan_core::ChannelName;

pub(crate) use self::curves::Curves;
pub(crate) use self::waits::{Waits, check_query};
use super::ledger::{Outcome, Selection, Snapshot, Target};
use super::log::Committed;
use super::work::Work;

/// One version and its edges, with all that is needed to say how they stand. Every view of a version starts here.
#[derive(Clone)]
pub(crate) struct View {
    channel: ChannelName,
    target: Target,
    edges: Snapshot,
    stored: Option<Outcome>,
}

impl View {
    pub(crate) fn new(log: &Committed, target: Target, edges: Snapshot) -> Self {
        let is_as_stored = edges.is_of_everyone() && target.message.is_none();
        let stored = log.history.outcome(target.version).filter(|_| is_as_stored).cloned();
        Self { channel: log.channel.clone(), target: edges.aim(target), edges, stored }
    }

    pub(crate) fn asked_for(log: &Committed, query: &StatusQuery, edges: Snapshot) -> Result<Self, Refusal> {
        let target = Target { of: query.of.unwrap_or_default(), ..log.known_target(query.version)? };
        Ok(Self::new(log, target, edges.narrowed(Selection::new(&query.label, &query.edge))))
    }

    pub(crate) fn is_light(&self) -> bool {
        self.edges.has_light_outcome(self.target)
    }

    /// What the ledger says, unless it has forgotten edges that failed. History has stored those.
    pub(crate) fn outcome(&self) -> Outcome {
        let outcome = self.edges.outcome(self.target);
        match &self.stored {
            Some(stored) if stored.counts.failed > outcome.counts.failed => stored.clone(),
            // An edge's past has room for only its newest reasons.
            Some(stored) if stored.counts.failed == outcome.counts.failed => {
                Outcome { reasons: stored.reasons.clone(), ..outcome }
            }
            _ => outcome,
        }
    }

    pub(crate) fn status(self) -> Work<Status> {
        let is_light = self.is_light();
        Work::new(move || self.describe(self.outcome())).light_if(is_light)
    }

    fn describe(&self, Outcome { counts, regions, reasons, rolled_back, messages, .. }: Outcome) -> Status {
        let Target { version, message, .. } = self.target;
        Status {
            channel: self.channel.clone(),
            version,
            counts,
            regions,
            reasons,
            rolled_back,
            number: message.map(|message| message.number),
            outcomes: message.map(|_| messages),
            absent: Vec::new(),
            reached: rolled_back.then_some(false),
        }
    }
}
