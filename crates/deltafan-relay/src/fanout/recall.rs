//! Questions to the center about versions that edges resume from, each asked once.

use std::time::{Duration, Instant};

use deltafan_core::{Digest, Version};
use deltafan_link::Recall;

use crate::replication::Verdict;

/// The most questions about one channel that are open or remembered.
const MAX_QUESTIONS: usize = 32;
/// After this long without an answer, the edge gets what it would with the center away.
pub(super) const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Question {
    pub(super) version: Version,
    pub(super) signed_digest: Option<Digest>,
    /// The answer to an edge that is ahead has no content, so it does not do for later.
    pub(super) ahead: bool,
}

impl From<&Recall> for Question {
    fn from(recall: &Recall) -> Self {
        Self {
            version: recall.version,
            signed_digest: recall.signed_digest,
            ahead: recall.version > recall.base,
        }
    }
}

#[derive(Clone, Debug)]
pub(super) enum Reply {
    Awaited,
    Unreachable,
    Given(Verdict),
}

/// One channel's questions.
#[derive(Debug, Default)]
pub(super) struct Recalls(Vec<(Question, Reply, Instant)>);

impl Recalls {
    pub(super) fn reply_to(&self, question: Question) -> Option<&Reply> {
        self.0.iter().find_map(|(asked, reply, _)| (*asked == question).then_some(reply))
    }

    /// Notes that `question` is being asked. Returns false if it must wait for room.
    pub(super) fn open(&mut self, question: Question, now: Instant) -> bool {
        if self.0.len() >= MAX_QUESTIONS {
            self.0.retain(|(_, reply, _)| matches!(reply, Reply::Awaited));
        }
        let has_room = self.0.len() < MAX_QUESTIONS;
        if has_room {
            self.0.push((question, Reply::Awaited, now + PATIENCE));
        }
        has_room
    }

    pub(super) fn answer(&mut self, question: Question, verdict: &Verdict) {
        if let Some((_, reply, _)) = self.0.iter_mut().find(|(asked, ..)| *asked == question) {
            *reply = Reply::Given(verdict.clone());
        }
    }

    /// Forgets old answers, and gives up on old questions. Returns whether it gave up on any.
    pub(super) fn expire(&mut self, now: Instant) -> bool {
        self.0.retain(|(_, reply, expires)| *expires > now || matches!(reply, Reply::Awaited));
        let mut gave_up = false;
        for (_, reply, expires) in self.0.iter_mut().filter(|(.., expires)| *expires <= now) {
            (*reply, *expires, gave_up) = (Reply::Unreachable, now + PATIENCE, true);
        }
        self.0.shrink_to_fit();
        gave_up
    }

    /// A recovery shows as a new version, and ends every divergence.
    pub(super) fn forget_foreign(&mut self) {
        self.0.retain(|(_, reply, _)| !matches!(reply, Reply::Given(Verdict::Foreign)));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
