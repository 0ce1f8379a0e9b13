//! Judging what a subscriber says that it holds.

use std::sync::Arc;

use deltafan_core::{
    Digest, Position, UpdateKey, Version,
    protocol::{Answer, Subscribe},
};

use super::recall::{Question, Reply};
use crate::replication::{ChannelView, Edition, Verdict};

/// An edge repeats at most an ack and a nack after subscribing.
const MAX_WAITING_ANSWERS: usize = 4;

/// A subscription's starting point, until the relay has placed it in the channel's history.
#[derive(Debug)]
pub(super) struct Claim {
    pub(super) subscribe: Subscribe,
    /// The digest, once the center's signature for it has been checked.
    signed_digest: Option<Digest>,
    /// Answers count only once it is clear that they are about this history's content.
    pub(super) waiting_answers: Vec<Answer>,
    /// The code of the error last sent about it, which is not sent twice in a row.
    pub(super) told: &'static str,
    /// What the center said, kept here so that it outlasts the channel's short memory of it.
    pub(super) verdict: Option<(Question, Verdict)>,
}

#[derive(Debug)]
pub(super) enum Judgement {
    /// The center has been asked.
    Undecided,
    /// The subscriber holds this, and continues by deltas.
    Holds(Arc<Edition>),
    /// It needs a snapshot.
    HoldsNothingUsable,
    /// It needs a snapshot, and its answers were about other content.
    HoldsWrongContent,
    /// It keeps what it has until the relay passes it.
    Ahead { genuine: bool },
    /// It keeps what it has until an operator has chosen.
    Diverged,
}

impl Claim {
    pub(super) fn new(subscribe: Subscribe) -> Self {
        Self { subscribe, signed_digest: None, waiting_answers: Vec::new(), told: "", verdict: None }
    }

    pub(super) fn hold_back(&mut self, answer: Answer) {
        if self.waiting_answers.len() == MAX_WAITING_ANSWERS {
            self.waiting_answers.remove(0);
        }
        self.waiting_answers.push(answer);
    }

    /// The question whose answer this claim can use, if the relay's own history does not settle it.
    pub(super) fn question(&self, view: &ChannelView) -> Question {
        let version = self.subscribe.version;
        Question { version, signed_digest: self.signed_digest, ahead: version > view.stable_version() }
    }

    /// `served` is the newest version that this subscriber may be sent.
    pub(super) fn judge(
        &mut self,
        view: &ChannelView,
        served: Version,
        keys: &[UpdateKey],
        ask: impl FnOnce(Question) -> Reply,
    ) -> Judgement {
        let Subscribe { version, digest, snapshot, .. } = self.subscribe;
        if version.is_zero() {
            return Judgement::HoldsNothingUsable;
        }
        let ahead = version > served;
        let by_edition = |edition: &Arc<Edition>| match digest {
            Some(digest) if digest != edition.position().digest => None,
            _ if !snapshot => Some(Judgement::Holds(Arc::clone(edition))),
            _ if ahead => Some(Judgement::Ahead { genuine: true }),
            _ => Some(Judgement::HoldsNothingUsable),
        };
        let known = view.find(version);
        if let Some(judgement) = known.and_then(by_edition) {
            return judgement;
        }

        self.check_signature(keys);
        let (question, signed) = (self.question(view), self.signed_digest.is_some());
        let could_have_delta =
            known.is_none() && !question.ahead && !snapshot && version >= view.erased_below;
        let reply = match &self.verdict {
            Some((answered, verdict)) if *answered == question => Reply::Given(verdict.clone()),
            _ if signed || could_have_delta => ask(question),
            _ => Reply::Given(Verdict::Gone),
        };
        match reply {
            _ if ahead => {
                Judgement::Ahead { genuine: known.is_none() && matches!(reply, Reply::Given(Verdict::Gone)) }
            }
            Reply::Awaited => Judgement::Undecided,
            Reply::Given(Verdict::Foreign) => Judgement::Diverged,
            // Two signed digests for one version prove a divergence without the center. If the center
            // says that the edge's is right, it is this relay that must not overwrite it.
            _ if signed && version == served => Judgement::Diverged,
            Reply::Unreachable if signed && known.is_some() => Judgement::Diverged,
            Reply::Given(Verdict::Found(edition)) => {
                by_edition(&edition).unwrap_or(Judgement::HoldsWrongContent)
            }
            _ if known.is_some() => Judgement::HoldsWrongContent,
            _ => Judgement::HoldsNothingUsable,
        }
    }

    fn check_signature(&mut self, keys: &[UpdateKey]) {
        let Subscribe { channel, version, digest, sig, .. } = &mut self.subscribe;
        if let Some((digest, sig)) = digest.zip(sig.take()) {
            let position = Position { version: *version, digest };
            self.signed_digest =
                keys.iter().any(|key| key.verifies(channel, &position, &sig)).then_some(digest);
        }
    }
}
