//! Judging what a subscriber says that it holds.

use std::sync::Arc;

use deltafan_core::{
    Position, SignedPosition, UpdateKey, Version,
    protocol::{Answer, Subscribe},
};

use deltafan_link::Lookup;

use super::lookups::{LookupKey, LookupState};
use crate::replication::{ChannelView, Edition, LookupResult};

/// An edge repeats at most an ack and a nack after subscribing.
const MAX_WAITING_ANSWERS: usize = 4;

/// A subscription's starting point, until the relay has placed it in the channel's history.
#[derive(Debug)]
pub(super) struct ResumePoint {
    pub(super) subscribe: Subscribe,
    /// The position, once the center's signature for it has been checked.
    signed: Option<SignedPosition>,
    /// Answers count only once it is clear that they are about this history's content.
    pub(super) waiting_answers: Vec<Answer>,
    /// The code of the error last sent about it, which is not sent twice in a row.
    pub(super) told: &'static str,
    /// The center's reply, kept here so that it outlasts the channel's short memory of it.
    pub(super) result: Option<(LookupKey, LookupResult)>,
}

#[derive(Debug)]
pub(super) enum Placement {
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

impl ResumePoint {
    pub(super) fn new(subscribe: Subscribe) -> Self {
        Self { subscribe, signed: None, waiting_answers: Vec::new(), told: "", result: None }
    }

    pub(super) fn hold_back(&mut self, answer: Answer) {
        if self.waiting_answers.len() == MAX_WAITING_ANSWERS {
            self.waiting_answers.remove(0);
        }
        self.waiting_answers.push(answer);
    }

    /// The lookup whose reply places this point, if the relay's own history does not settle it.
    pub(super) fn question(&self, view: &ChannelView) -> LookupKey {
        let version = self.subscribe.version;
        let signed_digest = self.signed.as_ref().map(|signed| signed.position.digest);
        LookupKey { version, signed_digest, ahead: version > view.stable_version() }
    }

    /// `served` is the newest version that this subscriber may be sent.
    pub(super) fn place(
        &mut self,
        view: &ChannelView,
        served: Version,
        keys: &[UpdateKey],
        ask: impl FnOnce(Lookup) -> LookupState,
    ) -> Placement {
        let Subscribe { version, digest, snapshot, .. } = self.subscribe;
        if version.is_zero() {
            return Placement::HoldsNothingUsable;
        }
        let ahead = version > served;
        let by_edition = |edition: &Arc<Edition>| match digest {
            Some(digest) if digest != edition.position().digest => None,
            _ if !snapshot => Some(Placement::Holds(Arc::clone(edition))),
            _ if ahead => Some(Placement::Ahead { genuine: true }),
            _ => Some(Placement::HoldsNothingUsable),
        };
        let known = view.find(version);
        if let Some(placement) = known.and_then(by_edition) {
            return placement;
        }

        self.check_signature(keys);
        let (question, signed) = (self.question(view), self.signed.is_some());
        let could_have_delta =
            known.is_none() && !question.ahead && !snapshot && version >= view.erased_below;
        let reply = match &self.result {
            Some((answered, result)) if *answered == question => LookupState::Done(result.clone()),
            _ if signed || could_have_delta => ask(Lookup {
                channel: view.channel.clone(),
                version,
                signed: self.signed.clone(),
                base: view.stable_version(),
            }),
            _ => LookupState::Done(LookupResult::Gone),
        };
        match reply {
            _ if ahead => Placement::Ahead {
                genuine: known.is_none() && matches!(reply, LookupState::Done(LookupResult::Gone)),
            },
            LookupState::Pending => Placement::Undecided,
            LookupState::Done(LookupResult::Foreign) => Placement::Diverged,
            // Two signed digests for one version prove a divergence without the center. If the center
            // says that the edge's is right, it is this relay that must not overwrite it.
            _ if signed && version == served => Placement::Diverged,
            LookupState::Unreachable if signed && known.is_some() => Placement::Diverged,
            LookupState::Done(LookupResult::Found(edition)) => {
                by_edition(&edition).unwrap_or(Placement::HoldsWrongContent)
            }
            _ if known.is_some() => Placement::HoldsWrongContent,
            _ => Placement::HoldsNothingUsable,
        }
    }

    fn check_signature(&mut self, keys: &[UpdateKey]) {
        let Subscribe { channel, version, digest, sig, .. } = &mut self.subscribe;
        if let Some((digest, sig)) = digest.zip(sig.take()) {
            let position = Position { version: *version, digest };
            let signer = keys.iter().find(|key| key.verifies(channel, &position, &sig));
            self.signed = signer.map(|key| SignedPosition {
                signatures: vec![(*key, sig)],
                ..SignedPosition::unsigned(position)
            });
        }
    }
}
