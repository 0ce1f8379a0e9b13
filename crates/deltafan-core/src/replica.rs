//! The edge's rule: which updates to take, and what to answer.

use crate::{
    BadPack, ChannelName, Content, Digest, Signature, UpdateKey, Version,
    limits::MAX_UPDATE_BYTES,
    protocol::{Answer, FromEdge, Subscribe, Update},
};

/// A version that an edge has received whole and checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Received {
    pub version: Version,
    pub content: Content,
    pub sig: Signature,
    /// This empty version deleted the channel.
    pub deleted: bool,
}

/// What the edge must do about an update.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Apply this, then call [`Replica::answer`]. A snapshot may repeat the edge's own version, to repair
    /// what it has applied.
    Apply(Received),
    /// Send [`Replica::last_answers`].
    Repeat,
    /// Send [`Replica::subscription`] again.
    Resubscribe,
    /// The center did not sign this. Nothing has changed; leave this relay.
    Forged,
    /// The version is empty, and lacks the center's signature of whether it deleted the channel. The
    /// relay is of an older release, or has removed it. Nothing has changed.
    UnsignedEmpty,
    /// The snapshot unpacks to more than [`MAX_UPDATE_BYTES`]. Nothing has changed.
    TooLarge,
}

/// One edge's copy of one channel. It tracks what was received, apart from what was applied.
#[derive(Clone, Debug)]
pub struct Replica {
    channel: ChannelName,
    received: Option<Received>,
    wants_snapshot: bool,
    /// The version whose ack took the place of a nack.
    overturned: Option<Version>,
    last_ack: Option<Answer>,
    /// It is dropped once this version or a later one is acked.
    last_nack: Option<Answer>,
    /// The calls of [`Replica::reminder`] since that nack.
    nack_age: u32,
}

impl Replica {
    /// A replica that starts from a local copy, or from nothing.
    pub fn new(channel: ChannelName, received: Option<Received>) -> Self {
        Self {
            channel,
            received,
            wants_snapshot: false,
            overturned: None,
            last_ack: None,
            last_nack: None,
            nack_age: 0,
        }
    }

    /// The channel that this follows.
    pub fn channel(&self) -> &ChannelName {
        &self.channel
    }

    /// The newest version received, whether or not it was applied.
    pub fn received(&self) -> Option<&Received> {
        self.received.as_ref()
    }

    /// The edge's own version.
    pub fn version(&self) -> Version {
        self.received.as_ref().map_or(Version::ZERO, |received| received.version)
    }

    /// What to pull with. Unlike a subscription, it withdraws nothing.
    pub fn position(&self) -> Subscribe {
        Subscribe {
            channel: self.channel.clone(),
            version: self.version(),
            digest: self.received.as_ref().map(|own| own.content.digest()),
            sig: self.received.as_ref().map(|own| own.sig),
            snapshot: self.wants_snapshot,
            withdraw: false,
        }
    }

    /// What to subscribe with. Send [`Self::last_answers`] after it.
    ///
    /// A nack that was taken back is withdrawn each time, since the relay that first heard of it may
    /// have died before it told the center.
    pub fn subscription(&self) -> Subscribe {
        Subscribe { withdraw: self.overturned == Some(self.version()), ..self.position() }
    }

    /// Applies the edge's rule to a whole update. `key` is that of the connection's token.
    pub fn receive(&mut self, update: Update, key: &UpdateKey) -> Step {
        let own = self.version();
        let snapshot = update.from.is_zero();
        let takes = if snapshot { update.version >= own } else { update.from == own && update.version > own };
        if !takes {
            return if update.version <= own { Step::Repeat } else { Step::Resubscribe };
        }
        if let Err(step) = self.check_signatures(&update, key) {
            return step;
        }
        let base =
            self.received.as_ref().filter(|_| !snapshot).map(|own| own.content.clone()).unwrap_or_default();
        let content = match update.changes.unpack(&base, MAX_UPDATE_BYTES) {
            Err(BadPack::TooLarge(_)) if snapshot => return Step::TooLarge,
            changes => changes.ok().map(|changes| base.apply(changes)),
        };
        let Some(content) = content.filter(|content| content.digest() == update.digest) else {
            self.wants_snapshot = true;
            return if snapshot { Step::Forged } else { Step::Resubscribe };
        };
        if update.version == own {
            // The earlier ack was of the copy that this snapshot replaces, so the application must ack again.
            self.last_ack.take_if(|ack| ack.version() == own);
        }
        let received =
            Received { version: update.version, content, sig: update.sig, deleted: update.deleted };
        self.received = Some(received.clone());
        self.wants_snapshot = false;
        Step::Apply(received)
    }

    /// `sig` does not cover `deleted`, so only an empty version may have it, and must prove it either way.
    fn check_signatures(&self, update: &Update, key: &UpdateKey) -> Result<(), Step> {
        if !key.verifies(&self.channel, &update.position(), &update.sig) {
            return Err(Step::Forged);
        }
        let is_genuine = if update.digest == Digest::EMPTY {
            let signature = update.empty_sig.ok_or(Step::UnsignedEmpty)?;
            key.verifies_empty(&self.channel, update.version, update.deleted, &signature)
        } else {
            !update.deleted
        };
        if is_genuine { Ok(()) } else { Err(Step::Forged) }
    }

    /// Records the application's answer, and gives the messages that carry it. An ack of a version
    /// that was nacked starts with a subscription, which withdraws the nack.
    pub fn answer(&mut self, answer: Answer) -> Vec<FromEdge> {
        let version = answer.version();
        let mut messages = Vec::new();
        let newer = |last: &Option<Answer>| last.as_ref().is_none_or(|last| last.version() <= version);
        if matches!(answer, Answer::Ack { .. }) {
            let moot_nack = self.last_nack.take_if(|nack| nack.version() <= version);
            if moot_nack.is_some_and(|nack| nack.version() == version) && version == self.version() {
                self.overturned = Some(version);
                messages.push(FromEdge::Subscribe(self.subscription()));
            }
            if newer(&self.last_ack) {
                self.last_ack = Some(answer.clone());
            }
        } else {
            self.last_ack.take_if(|ack| ack.version() == version);
            self.overturned.take_if(|overturned| *overturned == version);
            if newer(&self.last_nack) {
                (self.last_nack, self.nack_age) = (Some(answer.clone()), 0);
            }
        }
        messages.push(answer.into_message(self.channel.clone()));
        messages
    }

    /// Call this about once a minute. It gives a standing nack to send again, at doubling intervals.
    ///
    /// A lost ack leaves the edge pending, and is asked for. A lost nack may leave an ack standing.
    pub fn reminder(&mut self) -> Option<FromEdge> {
        self.nack_age = self.nack_age.saturating_add(1);
        let nack = self.last_nack.as_ref().filter(|_| self.nack_age.is_power_of_two())?;
        Some(nack.clone().into_message(self.channel.clone()))
    }

    /// The answers that stand: the last ack, and a nack that came after it.
    pub fn last_answers(&self) -> Vec<FromEdge> {
        let answers = [&self.last_ack, &self.last_nack].into_iter().flatten();
        answers.map(|answer| answer.clone().into_message(self.channel.clone())).collect()
    }
}
