//! Finding out where in the channel's history a subscriber's starting position lies, and so how the
//! subscriber continues.

use std::sync::Arc;

use deltafan_core::{
    Position, SignedPosition, UpdateKey, Version,
    protocol::{Answer, Subscribe},
};

use deltafan_link::Lookup;

use super::lookups::{LookupKey, LookupState};
use crate::replication::{ChannelView, Edition, LookupResult};

/// An edge repeats at most an ack, its results and a nack after subscribing.
const MAX_WAITING_ANSWERS: usize = 4;

/// A subscription's starting point, until the relay has placed it in the channel's history.
#[derive(Debug)]
pub(super) struct ResumePoint {
    pub(super) subscribe: Subscribe,
    /// The position, once the center's signature for it has been checked.
    signed: Option<SignedPosition>,
    /// The answers that have come meanwhile. They count only once it is clear that the edge's content is from
    /// this history.
    pub(super) waiting_answers: Vec<Answer>,
    /// The code of the last error that the subscriber was sent about this position, so that it is not sent
    /// twice in a row.
    pub(super) told: &'static str,
    /// The center's reply to a lookup. It is kept here because the audience soon forgets it.
    pub(super) reply: Option<(LookupKey, LookupResult)>,
}

#[derive(Debug)]
pub(super) enum Placement {
    /// The center has been asked, and has not replied yet.
    Undecided,
    /// The subscriber holds this, and continues by deltas.
    Holds(Arc<Edition>),
    /// It needs a snapshot.
    HoldsNothingUsable,
    /// It needs a snapshot, and its answers were about other content.
    HoldsWrongContent,
    /// It keeps what it has until the relay passes it. `genuine` is false while its position may be from
    /// another history, and its answers then do not count.
    Ahead { genuine: bool },
    /// It keeps what it has until an operator has chosen.
    Diverged,
}

impl ResumePoint {
    pub(super) fn new(subscribe: Subscribe) -> Self {
        Self { subscribe, signed: None, waiting_answers: Vec::new(), told: "", reply: None }
    }

    pub(super) fn hold_answer(&mut self, answer: Answer) {
        if self.waiting_answers.len() == MAX_WAITING_ANSWERS {
            self.waiting_answers.remove(0);
        }
        self.waiting_answers.push(answer);
    }

    /// The key of the lookup that decides about this position, where the relay's own history cannot.
    pub(super) fn key(&self, view: &ChannelView) -> LookupKey {
        let version = self.subscribe.version;
        let signed_digest = self.signed.as_ref().map(|signed| signed.position.digest);
        LookupKey { version, signed_digest, ahead: version > view.stable_version() }
    }

    /// Decides how the subscriber continues, and calls `ask` only if the center can add to what the relay
    /// knows. `served` is the newest version that this subscriber may be sent.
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
        // The placement for a subscriber whose version is that of `edition`, or `None` if its digest differs.
        let by_edition = |edition: &Arc<Edition>| match digest {
            Some(digest) if digest != edition.position().digest => None,
            // A subscriber that only names the candidate must not be told its digest.
            _ if ahead && (snapshot || digest.is_none()) => Some(Placement::Ahead { genuine: true }),
            _ if snapshot => Some(Placement::HoldsNothingUsable),
            _ => Some(Placement::Holds(Arc::clone(edition))),
        };
        let known = view.find(version);
        if let Some(placement) = known.and_then(by_edition) {
            return placement;
        }

        self.check_signature(keys);
        let key = self.key(view);
        let signed = self.signed.is_some();
        let could_have_delta = known.is_none() && !key.ahead && !snapshot && version >= view.erased_below;
        let reply = match &self.reply {
            Some((replied_to, result)) if *replied_to == key => LookupState::Done(result.clone()),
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
            // Two signed digests for one version prove a divergence, even without the center. The same holds
            // if the center says that the edge's digest is right: this relay is then the wrong one, and must
            // not overwrite the edge.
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

#[cfg(test)]
mod tests {
    use deltafan_core::Signature;

    use super::*;
    use crate::replication::samples::{channel, key, signed, view};

    /// What an edge gives beside its version.
    #[derive(Clone, Copy, Debug)]
    enum Gives {
        Nothing,
        /// The digest of this version's content.
        Digest(u32),
        /// That digest, with the center's signature for it at the edge's version.
        Signed(u32),
        /// That digest, with a wrong signature.
        Forged(u32),
    }
    use Gives::*;

    /// Places an edge on a relay that holds versions 4 and 5. `center` is `None` where it must not be asked.
    fn place(version: u32, gives: Gives, snapshot: bool, center: Option<LookupState>) -> String {
        let digest = |content| Some(signed(version, content).position.digest);
        let (digest, sig) = match gives {
            Nothing => (None, None),
            Digest(content) => (digest(content), None),
            Signed(content) => (digest(content), signed(version, content).signature_by(&key().update_key())),
            Forged(content) => (digest(content), Some(Signature::from_bytes([7; 64]))),
        };
        let subscribe =
            Subscribe { channel: channel(), version: version.into(), digest, sig, snapshot, withdraw: false };
        let mut center = center;
        let placement =
            ResumePoint::new(subscribe).place(&view(5), 5.into(), &[key().update_key()], |lookup| {
                let signed = if let Signed(content) = gives { Some(signed(version, content)) } else { None };
                assert_eq!(
                    lookup,
                    Lookup { channel: channel(), version: version.into(), signed, base: 5.into() }
                );
                center.take().expect("the center was asked without need")
            });
        assert!(center.is_none(), "the center was not asked about {version} with {gives:?}");
        match placement {
            Placement::Holds(edition) => format!("Holds({})", edition.version()),
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn the_relay_places_an_edge_by_itself_where_the_center_could_add_nothing() {
        for (version, gives, snapshot, expected) in [
            (0, Nothing, false, "HoldsNothingUsable"),
            (5, Signed(5), false, "Holds(5)"),
            (4, Digest(4), false, "Holds(4)"),
            (4, Nothing, false, "Holds(4)"),
            (4, Signed(4), true, "HoldsNothingUsable"),
            (2, Digest(2), true, "HoldsNothingUsable"),
            (4, Digest(9), false, "HoldsWrongContent"),
            (5, Forged(9), false, "HoldsWrongContent"),
            (9, Digest(9), false, "Ahead { genuine: true }"),
            (9, Forged(9), false, "Ahead { genuine: true }"),
        ] {
            assert_eq!(place(version, gives, snapshot, None), expected, "{version} {gives:?} {snapshot}");
        }
    }

    #[test]
    fn an_old_or_conflicting_position_is_placed_by_the_centers_reply() {
        use LookupState::{Done, Pending, Unreachable};
        let gone = || Done(LookupResult::Gone);
        let foreign = || Done(LookupResult::Foreign);
        let found = |version| Done(LookupResult::Found(view(version).stable.clone().unwrap()));
        for (version, gives, center, expected) in [
            (2, Signed(2), Pending, "Undecided"),
            (2, Signed(2), found(2), "Holds(2)"),
            (2, Nothing, found(2), "Holds(2)"),
            (2, Forged(9), found(2), "HoldsWrongContent"),
            (2, Signed(2), gone(), "HoldsNothingUsable"),
            (2, Signed(2), Unreachable, "HoldsNothingUsable"),
            (2, Signed(9), foreign(), "Diverged"),
            (4, Signed(9), Pending, "Undecided"),
            (4, Signed(9), gone(), "HoldsWrongContent"),
            (4, Signed(9), Unreachable, "Diverged"),
            (5, Signed(9), gone(), "Diverged"),
            (9, Signed(9), gone(), "Ahead { genuine: true }"),
            (9, Signed(9), Pending, "Ahead { genuine: false }"),
            (9, Signed(9), foreign(), "Ahead { genuine: false }"),
        ] {
            let case = format!("{version} {gives:?} {center:?}");
            assert_eq!(place(version, gives, false, Some(center)), expected, "{case}");
        }
    }
}
