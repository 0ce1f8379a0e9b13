//! Who must confirm a version or a message, and who has. Every view of the edges asks here.

use deltafan_api::{Counts, EdgeState, Of};
use deltafan_core::Presence;
use deltafan_core::results::MessageOutcome;

use super::target::{Ending, Messages, Target};
use crate::machine::counting::ledger::entries::exceptions::{Exceptions, Verdict};
use crate::machine::counting::ledger::standing::{Contact, Standing};

/// How an edge stands with a target.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Judgement {
    pub(crate) state: EdgeState,
    /// Whether it is on the target's list.
    pub(crate) is_expected: bool,
    /// Whether it is on the list, and will not confirm however long one waits.
    pub(crate) is_hopeless: bool,
    /// `None` unless the target is a message.
    pub(crate) outcome: Option<MessageOutcome>,
    /// Whether its ack says only that it has received the version.
    pub(crate) only_receives: bool,
}

impl Judgement {
    const HELD: Self = Self { is_expected: false, ..Self::expected(EdgeState::Held) };
    pub(crate) const FAILED: Self = Self { is_hopeless: true, ..Self::expected(EdgeState::Failed) };

    pub(crate) const fn expected(state: EdgeState) -> Self {
        Self { state, is_expected: true, is_hopeless: false, outcome: None, only_receives: false }
    }

    /// Whether it is on the list, and has not confirmed.
    pub(crate) fn owes(self) -> bool {
        self.is_expected && self.state != EdgeState::Acked
    }

    /// Adds this many edges to `counts`. The caller must call [`Counts::summed`] afterwards.
    pub(crate) fn count(self, edges: u64, counts: &mut Counts) {
        let count = match self.state {
            EdgeState::Acked => &mut counts.acked,
            EdgeState::Failed => &mut counts.failed,
            EdgeState::Pending | EdgeState::Idle => &mut counts.pending,
            EdgeState::Offline => &mut counts.offline,
            EdgeState::Held => &mut counts.held,
        };
        *count += edges;
        if self.only_receives && self.state == EdgeState::Acked {
            counts.received += edges;
        }
        if self.is_expected {
            counts.expected += edges;
        }
    }

    fn with_outcome(self, outcome: MessageOutcome) -> Self {
        Self { outcome: Some(outcome), ..self }
    }
}

impl Standing {
    /// The judgement of an edge that has no exception for the target.
    pub(crate) fn judge(&self, target: Target) -> Judgement {
        judge(self, None, target)
    }

    pub(crate) fn state(&self, target: Target) -> EdgeState {
        self.judge(target).state
    }
}

pub(crate) fn judge(standing: &Standing, exceptions: Option<&Exceptions>, target: Target) -> Judgement {
    let judgement = match target.messages {
        Some(messages) => judge_messages(standing, exceptions, target, messages),
        None => judge_version(standing, exceptions, target),
    };
    // If two machines share an id, the ack of one proves nothing of the other. Gateway clients are exempt,
    // because those that cannot be told apart share an id by design.
    let is_in_doubt = judgement.state == EdgeState::Acked && standing.is_duplicate && !standing.only_receives;
    let state = if is_in_doubt { EdgeState::Pending } else { judgement.state };
    Judgement { state, only_receives: standing.only_receives, ..judgement }
}

/// An edge confirms a version by applying it, or a later one that still has its change.
fn judge_version(standing: &Standing, exceptions: Option<&Exceptions>, target: Target) -> Judgement {
    let applied = standing.answers.applied();
    match exceptions.and_then(|exceptions| exceptions.verdict_on(target)) {
        Some(Verdict::Applied) => Judgement::expected(EdgeState::Acked),
        Some(Verdict::Rejected) => Judgement::FAILED,
        Some(Verdict::Missed) => Judgement { is_hopeless: true, ..awaited(standing) },
        None if target.is_part_of(applied) => Judgement::expected(EdgeState::Acked),
        None if target.is_part_of(standing.failed()) => Judgement::FAILED,
        // The edge has acked the rollback or a later version. If it had been on the list, an exception would
        // say so.
        None if applied > target.version => Judgement::HELD,
        None => unanswered(standing, target),
    }
}

/// An edge confirms messages by running every one of them.
fn judge_messages(
    standing: &Standing,
    exceptions: Option<&Exceptions>,
    target: Target,
    messages: Messages,
) -> Judgement {
    if let Some(passed) = exceptions.and_then(|exceptions| exceptions.first_passed_over(messages)) {
        let is_excused = passed.is_from_before_it_came && !target.names_edges;
        let judgement = if is_excused { Judgement::HELD } else { Judgement::FAILED };
        return judgement.with_outcome(passed.span.outcome);
    }
    if standing.cursor.number >= messages.last {
        let has_all = messages.are_its_own || standing.answers.applied() >= target.version;
        let judgement =
            if has_all { Judgement::expected(EdgeState::Acked) } else { on_its_way(standing, target) };
        return judgement.with_outcome(MessageOutcome::Ran);
    }

    let judgement = on_its_way(standing, target);
    let is_stuck = judgement.state == EdgeState::Failed;
    let is_stuck_on_them =
        is_stuck && standing.ends_in_rejection() && standing.cursor.number + 1 >= messages.first;
    let outcome = match messages.ending {
        _ if is_stuck_on_them => MessageOutcome::Failed,
        None => MessageOutcome::Pending,
        // An edge that is not offline may have begun them in time, and still be running them.
        Some(Ending::Expired | Ending::Cancelled) if !standing.is_offline() && !is_stuck => {
            MessageOutcome::Pending
        }
        Some(Ending::Expired | Ending::Deleted) => MessageOutcome::Expired,
        Some(Ending::Cancelled) => MessageOutcome::Cancelled,
    };
    if judgement.is_expected && messages.ending == Some(Ending::Deleted) {
        return Judgement::FAILED.with_outcome(outcome);
    }
    let is_too_late = messages.ending.is_some() && outcome != MessageOutcome::Pending;
    Judgement { is_hopeless: judgement.is_expected && is_too_late, ..judgement.with_outcome(outcome) }
}

/// Judges an edge that has not reached the target's messages. One that is stuck on a message counts as
/// failed. It is not hopeless, because it tries again.
fn on_its_way(standing: &Standing, target: Target) -> Judgement {
    if standing.failed() >= target.version {
        Judgement::expected(EdgeState::Failed)
    } else {
        unanswered(standing, target)
    }
}

fn unanswered(standing: &Standing, target: Target) -> Judgement {
    if is_listed(standing, target) {
        awaited(standing)
    } else if standing.is_offline() {
        Judgement { state: EdgeState::Offline, ..Judgement::HELD }
    } else {
        Judgement::HELD
    }
}

fn awaited(standing: &Standing) -> Judgement {
    Judgement::expected(if standing.is_offline() { EdgeState::Offline } else { EdgeState::Pending })
}

/// Whether the edge must confirm the target. A version's list has every steady edge, and every other edge
/// that has been online since the version was published.
fn is_listed(standing: &Standing, target: Target) -> bool {
    if target.rolling_out && standing.place_in(target.version).is_none() {
        return false;
    }
    let counts_the_absent = target.of == Of::All;
    if target.names_edges && counts_the_absent {
        return true;
    }
    let was_there = target.version <= standing.listed_until;
    target.version >= standing.listed_from
        && match standing.contact {
            Contact::Online | Contact::Lost => true,
            Contact::Offline => was_there || (counts_the_absent && standing.presence == Presence::Steady),
            Contact::Retired => was_there && counts_the_absent,
        }
}
