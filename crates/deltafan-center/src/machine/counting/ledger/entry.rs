//! An entry: what the ledger knows of one edge on one channel.

use std::sync::Arc;
use std::time::Instant;

use deltafan_api::EdgeState;
use deltafan_core::results::{MessageOutcome, Span};
use deltafan_core::{EdgeId, Labels, Profile, TokenId, Version};

use super::entries::exceptions::SharedExceptions;
use super::entries::failures::{Failure, Text};
use super::entries::progress::Progress;
use super::judging::judgement::{Judgement, judge};
use super::judging::target::{Ending, Target};
use super::standing::Standing;
use crate::machine::running::time::WallMs;

/// An entry's number within its channel. It is reused once the edge is forgotten.
pub(crate) type EntryId = u32;

/// The details that many entries have in common. Those entries point to one copy.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct SharedDetails {
    /// An edge has a profile on each channel, because each of its connections may give other labels. The two
    /// fields that decide counts, `presence` and `only_receives`, are copied into the entry's [`Standing`].
    pub(super) profile: Profile,
    /// The token whose limit the entry counts against. `None` if that token is bound to the edge.
    pub(super) token: Option<TokenId>,
}

/// The part of an entry that seldom changes.
#[derive(Debug, Clone)]
pub(crate) struct Details {
    pub(super) edge: EdgeId,
    pub(super) shared: Arc<SharedDetails>,
    /// When it last came online or stopped being so.
    pub(super) seen_at: WallMs,
    /// The version that it found when it first came.
    pub(super) since: Version,
    /// The reason of its newest nack.
    pub(super) reason: Text,
    pub(super) exceptions: SharedExceptions,
}

/// One entry, for reading.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub(crate) id: EntryId,
    pub(crate) standing: &'a Standing,
    pub(super) details: &'a Details,
    pub(super) progress: &'a Progress,
}

impl<'a> Entry<'a> {
    pub(crate) fn edge(&self) -> &'a EdgeId {
        &self.details.edge
    }

    pub(crate) fn profile(&self) -> &'a Profile {
        &self.details.shared.profile
    }

    pub(crate) fn labels(&self) -> &'a Labels {
        &self.profile().labels
    }

    pub(crate) fn seen_at(&self) -> WallMs {
        self.details.seen_at
    }

    pub(crate) fn acked_at(&self) -> Option<WallMs> {
        Some(self.progress.acked_at).filter(|at| *at != WallMs::default())
    }

    /// When an edge that is not online was last known to be there.
    pub(crate) fn last_contact(&self) -> WallMs {
        self.details.seen_at.max(self.progress.acked_at)
    }

    /// How many probes it has ignored.
    pub(crate) fn ignored_probes(&self) -> u8 {
        self.progress.tries
    }

    /// When it last came, made progress or was probed.
    pub(crate) fn quiet_since(&self) -> Instant {
        self.progress.quiet_since
    }

    /// The number of the channel's newest message when the center first saw the edge.
    pub(crate) fn joined(&self) -> u64 {
        self.details.exceptions.as_ref().map_or(0, |exceptions| exceptions.joined())
    }

    pub(crate) fn judge(&self, target: Target) -> Judgement {
        judge(self.standing, self.details.exceptions.as_deref(), target)
    }

    /// What it said with its ack, if it is in the state `acked`.
    pub(crate) fn result(&self, target: Target) -> Option<&'a str> {
        let said = if target.messages.is_some() {
            self.output(target)
        } else {
            self.progress.result.as_deref().map(String::as_str)
        };
        said.filter(|_| self.judge(target).state == EdgeState::Acked)
    }

    /// What the target's last message printed, or why it failed.
    pub(crate) fn output(&self, target: Target) -> Option<&'a str> {
        let number = target.messages?.last;
        match self.details.exceptions.as_ref().and_then(|exceptions| exceptions.span_for_message(number)) {
            Some(span) => span.output.as_deref(),
            None if self.judge(target).outcome == Some(MessageOutcome::Failed) => self.reason(target),
            None => None,
        }
    }

    /// Why it is in the state `failed`, if it is.
    pub(crate) fn reason(&self, target: Target) -> Option<&'a str> {
        if self.judge(target).state != EdgeState::Failed {
            return None;
        }
        let Some(span) = self.span_that_failed(target) else {
            let given =
                Failure::of(self.standing).and_then(|it| it.reason(target.version, &self.details.reason));
            let is_deleted = target.messages.is_some_and(|messages| messages.ending == Some(Ending::Deleted));
            return given.or(is_deleted.then_some("the channel was deleted before the message had run"));
        };
        Some(span.output.as_deref().unwrap_or(match span.outcome {
            MessageOutcome::Failed => "",
            MessageOutcome::Expired => "the message expired before it had run",
            MessageOutcome::Cancelled => "the message was cancelled before it had run",
            _ if target.messages.is_some() => "nobody knows whether the message ran to its end",
            _ => "the center no longer has this edge's answer",
        }))
    }

    fn span_that_failed(&self, target: Target) -> Option<&'a Span> {
        let exceptions = self.details.exceptions.as_ref()?;
        match target.messages {
            Some(messages) => exceptions.first_passed_over(messages).map(|passed| passed.span),
            None => exceptions.span_for_version(target),
        }
    }
}
