//! The edge's rule: which updates to take, and what to answer.

use crate::{
    BadPack, ChannelName, Content, Digest, Manifest, Position, Signature, UpdateKey, Version,
    limits::MAX_UPDATE_BYTES,
    pack::{Fetched, Receiver, Unapplied, Want},
    protocol::{Answer, FromEdge, Subscribe, Update},
    results::Results,
};

/// A version that an edge has received whole and checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Received<Held = Content> {
    pub version: Version,
    pub content: Held,
    pub sig: Signature,
    /// This empty version deleted the channel.
    pub deleted: bool,
}

impl<Held: Clone> Received<Held> {
    /// The same version, with its content as another type. `None` if that type cannot hold blobs, and there are some.
    pub fn convert<Other: TryFrom<Held>>(&self) -> Option<Received<Other>> {
        let content = self.content.clone().try_into().ok()?;
        Some(Received { version: self.version, content, sig: self.sig, deleted: self.deleted })
    }

    /// The same version, in the form that could also hold blobs.
    pub fn to_general(&self) -> Received<Manifest>
    where
        Held: Into<Manifest>,
    {
        Received {
            version: self.version,
            content: self.content.clone().into(),
            sig: self.sig,
            deleted: self.deleted,
        }
    }
}

/// An update that waits for its blobs.
#[derive(Clone, Debug)]
struct Unfinished {
    update: Update,
    fetched: Fetched,
    wants: Vec<Want>,
    /// The newest position that a relay has offered since.
    newest: (Position, Signature),
}

/// What the edge must do about an update.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Apply this, then call [`Replica::answer`]. A snapshot may repeat the edge's own version, to repair
    /// what it has applied.
    Apply(Received<Manifest>),
    /// Fetch [`Replica::wants`], and give them to [`Replica::take_fetched`].
    Fetch,
    /// The edge is still fetching for an earlier update. If this was a probe, say so to the relay.
    StillFetching { is_probe: bool },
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
    received: Option<Received<Manifest>>,
    /// The content before that, to which a rollback returns without a download.
    previous: Option<Manifest>,
    unfinished: Option<Box<Unfinished>>,
    wants_snapshot: bool,
    /// The version whose ack took the place of a nack.
    overturned: Option<Version>,
    last_ack: Option<Answer>,
    /// It is dropped once this version or a later one is acked.
    last_nack: Option<Answer>,
    /// The calls of [`Replica::reminder`] since that nack.
    nack_age: u32,
    /// Whether the message that caused that nack is past. The nack is then kept only to be withdrawn.
    is_nack_outdated: bool,
    /// The newest account of the messages, with the version that it was given in.
    results: Option<(Version, Box<Results>)>,
}

impl Replica {
    /// A replica that starts from a local copy, or from nothing.
    pub fn new(channel: ChannelName, received: Option<Received<Manifest>>) -> Self {
        Self {
            channel,
            received,
            previous: None,
            unfinished: None,
            wants_snapshot: false,
            overturned: None,
            last_ack: None,
            last_nack: None,
            nack_age: 0,
            is_nack_outdated: false,
            results: None,
        }
    }

    /// The channel that this follows.
    pub fn channel(&self) -> &ChannelName {
        &self.channel
    }

    /// The newest version received, whether or not it was applied.
    pub fn received(&self) -> Option<&Received<Manifest>> {
        self.received.as_ref()
    }

    /// The edge's own version.
    pub fn version(&self) -> Version {
        self.received.as_ref().map_or(Version::ZERO, |received| received.version)
    }

    /// What to pull with. Unlike a subscription, it withdraws nothing, and it passes over an update that is being fetched.
    pub fn position(&self) -> Subscribe {
        match self.unfinished.as_deref() {
            Some(Unfinished { newest: (Position { version, digest }, sig), .. }) => Subscribe {
                version: *version,
                digest: Some(*digest),
                sig: Some(*sig),
                snapshot: false,
                ..self.own_position()
            },
            None => self.own_position(),
        }
    }

    fn own_position(&self) -> Subscribe {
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
        Subscribe { withdraw: self.overturned == Some(self.version()), ..self.own_position() }
    }

    /// Applies the edge's rule to a whole update. `key` is that of the connection's token.
    pub fn receive(&mut self, update: Update, key: &UpdateKey) -> Step {
        if self.unfinished.is_some() {
            return self.receive_while_fetching(&update, key);
        }
        let own = self.version();
        let takes = if update.from.is_zero() {
            update.version >= own
        } else {
            update.from == own && update.version > own
        };
        if !takes {
            return if update.version <= own { Step::Repeat } else { Step::Resubscribe };
        }
        if let Err(step) = self.check_signatures(&update, key) {
            return step;
        }
        self.take(Unfinished {
            newest: (update.position(), update.sig),
            update,
            fetched: Fetched::new(),
            wants: Vec::new(),
        })
    }

    /// The update that waits for blobs, and those blobs.
    pub fn wants(&self) -> Option<(&Update, &[Want])> {
        self.unfinished.as_ref().map(|unfinished| (&unfinished.update, &unfinished.wants[..]))
    }

    /// Goes on with the update that waited for these values. Also says whether a newer one was passed over meanwhile.
    pub fn take_fetched(&mut self, values: Fetched) -> Option<(Step, bool)> {
        let mut unfinished = *self.unfinished.take()?;
        unfinished.fetched.extend(values);
        let is_behind = unfinished.newest.0.version > unfinished.update.version;
        Some((self.take(unfinished), is_behind))
    }

    /// Drops the update that waits for blobs. Send [`Self::subscription`] again.
    pub fn stop_fetching(&mut self) {
        self.unfinished = None;
    }

    /// The download is finished first, since starting over with each new version might never end.
    fn receive_while_fetching(&mut self, update: &Update, key: &UpdateKey) -> Step {
        let offered = self.position().version;
        if update.version > offered {
            if let Err(step) = self.check_signatures(update, key) {
                return step;
            }
            if update.digest == Digest::EMPTY || self.held().any(|held| held.digest() == update.digest) {
                self.stop_fetching();
                return Step::Resubscribe;
            }
            self.unfinished.iter_mut().for_each(|it| it.newest = (update.position(), update.sig));
        }
        Step::StillFetching { is_probe: update.from == update.version }
    }

    fn held(&self) -> impl Iterator<Item = &Manifest> {
        self.received.iter().map(|own| &own.content).chain(&self.previous)
    }

    fn take(&mut self, mut unfinished: Unfinished) -> Step {
        let (update, own, empty) = (&unfinished.update, self.version(), Manifest::default());
        let (held, snapshot): (Vec<_>, _) = (self.held().collect(), update.from.is_zero());
        let base = held.first().filter(|_| !snapshot).map_or(&empty, |own| own);
        let receiver =
            Receiver { base, held: &held, fetched: &unfinished.fetched, max_bytes: MAX_UPDATE_BYTES };
        let content = match update.changes.apply(&receiver, update.digest) {
            Ok(content) => content,
            Err(Unapplied::Lacks(wants)) => {
                unfinished.wants = wants;
                self.unfinished = Some(Box::new(unfinished));
                return Step::Fetch;
            }
            Err(Unapplied::Bad(BadPack::TooLarge(_))) if snapshot => return Step::TooLarge,
            Err(_) => {
                self.wants_snapshot = true;
                return if snapshot { Step::Forged } else { Step::Resubscribe };
            }
        };
        if update.version == own {
            // The earlier ack was of the copy that this snapshot replaces, so the application must ack again.
            self.last_ack.take_if(|ack| ack.version() == own);
        }
        let received =
            Received { version: update.version, content, sig: update.sig, deleted: update.deleted };
        let before = self.received.replace(received.clone()).map(|before| before.content);
        if snapshot || update.deleted {
            // What came before may have been erased.
            self.previous = None;
        } else if before.as_ref() != Some(&received.content) {
            self.previous = before;
        }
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
    pub fn answer(&mut self, mut answer: Answer) -> Vec<FromEdge> {
        let version = answer.version();
        if let Some(results) = answer.results_mut() {
            let before = self.results.replace((version, Box::new(results.clone())));
            let sent = before.map_or(0, |(_, before)| before.cursor);
            self.is_nack_outdated |= results.cursor > sent;
            results.spans = results.spans.with_outputs_above(sent);
        }
        let mut messages = Vec::new();
        let newer = |last: &Option<Answer>| last.as_ref().is_none_or(|last| last.version() <= version);
        match answer {
            Answer::Ack { .. } => {
                let moot_nack = self.last_nack.take_if(|nack| nack.version() <= version);
                if moot_nack.is_some_and(|nack| nack.version() == version) && version == self.version() {
                    self.overturned = Some(version);
                    messages.push(FromEdge::Subscribe(self.subscription()));
                }
                if newer(&self.last_ack) {
                    self.last_ack = Some(answer.clone());
                }
            }
            Answer::Nack { .. } => {
                self.last_ack.take_if(|ack| ack.version() == version);
                self.overturned.take_if(|overturned| *overturned == version);
                if newer(&self.last_nack) {
                    (self.last_nack, self.nack_age, self.is_nack_outdated) = (Some(answer.clone()), 0, false);
                }
            }
            Answer::Results { .. } => {}
        }
        messages.push(answer.into_message(self.channel.clone()));
        messages
    }

    /// Call this about once a minute. It gives a standing nack to send again, at doubling intervals.
    ///
    /// A lost ack leaves the edge pending, and is asked for. A lost nack may leave an ack standing.
    pub fn reminder(&mut self) -> Option<FromEdge> {
        self.nack_age = self.nack_age.saturating_add(1);
        let nack = self.standing_nack().filter(|_| self.nack_age.is_power_of_two())?;
        Some(nack.into_message(self.channel.clone()))
    }

    /// The answers that stand: the last ack, and the results and the nack that came after it.
    pub fn last_answers(&self) -> Vec<FromEdge> {
        let (mut ack, mut later) = (self.last_ack.clone(), self.results.clone());
        if let Some(Answer::Ack { version, results, .. }) = &mut ack {
            let own = later.take_if(|(given_in, _)| given_in <= version).map(|(_, own)| own);
            let brief = |(_, it): &(_, Box<Results>)| Results {
                spans: it.spans.with_outputs_above(it.cursor),
                ..**it
            };
            *results = own.or(later.as_ref().map(brief).map(Box::new));
        }
        let later = later.map(|(version, results)| Answer::Results { version, results });
        let answers = [ack, later, self.standing_nack()].into_iter().flatten();
        answers.map(|answer| answer.into_message(self.channel.clone())).collect()
    }

    fn standing_nack(&self) -> Option<Answer> {
        self.last_nack.clone().filter(|_| !self.is_nack_outdated)
    }
}
