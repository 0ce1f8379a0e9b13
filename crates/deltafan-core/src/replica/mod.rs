//! The edge's rule: which updates to take, and what to answer.

mod lag;

use self::lag::Lag;
use crate::{
    BadPack, Changes, ChannelName, Content, Digest, Manifest, RolledBack, Signature, UpdateKey, Version,
    limits::MAX_UPDATE_BYTES,
    pack::{Fetched, Receiver, Unapplied, Want},
    patience::Choice,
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
    /// Its content, in which the missing blobs are only named. It is not known if the changes are a blob themselves.
    outline: Option<Manifest>,
}

/// What the edge must do about an update.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Apply this, then call [`Replica::answer`]. A snapshot may repeat the edge's own version, to repair
    /// what it has applied. A newer update may be waiting for [`Replica::wants`] already.
    Apply(Received<Manifest>),
    /// Fetch [`Replica::wants`] in place of any download that is running, and give them to [`Replica::take_fetched`].
    Fetch,
    /// The download that is running goes on. If this was a probe, say so to the relay.
    StillFetching { is_probe: bool },
    /// There is a newer version than the one being fetched, or just made whole. Send [`Replica::subscription`] again,
    /// so that the relay sends the difference to it. A download that is running goes on.
    AskForNewest,
    /// Send [`Replica::last_answers`].
    Repeat,
    /// Send [`Replica::subscription`] again.
    Resubscribe,
    /// The center did not sign this. Nothing has changed; leave this relay.
    Forged,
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
    /// The received version was not given to the application, because a newer one was known by the time it was whole.
    is_withheld: bool,
    unfinished: Option<Box<Unfinished>>,
    lag: Lag,
    rolled_back: RolledBack,
    wants_snapshot: bool,
    /// The version whose ack took the place of a nack.
    overturned: Option<Version>,
    last_ack: Option<Answer>,
    /// It is dropped once this version or a later one is acked.
    last_nack: Option<Answer>,
    /// The calls of [`Replica::reminder`] since that nack.
    nack_age: u32,
    /// Whether the edge has got beyond the message that caused that nack. The nack is then kept only to be withdrawn.
    is_nack_outdated: bool,
    /// The newest results of the messages, with the version in whose answer they were given.
    results: Option<(Version, Box<Results>)>,
}

impl Replica {
    /// A replica that starts from a local copy, or from nothing.
    pub fn new(channel: ChannelName, received: Option<Received<Manifest>>) -> Self {
        Self {
            channel,
            received,
            previous: None,
            is_withheld: false,
            unfinished: None,
            lag: Lag::default(),
            rolled_back: RolledBack::default(),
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

    /// The versions that were rolled back, as far as the updates so far have said.
    pub fn rolled_back(&self) -> &RolledBack {
        &self.rolled_back
    }

    /// The content that the application was last given, unless a snapshot has come since that it was not given.
    pub fn last_given(&self) -> Option<&Manifest> {
        if self.is_withheld { self.previous.as_ref() } else { self.received.as_ref().map(|own| &own.content) }
    }

    /// Whether a version is on its way that the application has yet to be given.
    pub fn is_catching_up(&self) -> bool {
        self.is_withheld || self.unfinished.is_some()
    }

    /// The newest version that is worth waiting for, with its content. Blobs that have yet to come are only named.
    pub fn newest_content(&self) -> Option<(Version, &Manifest)> {
        if let Some(unfinished) = &self.unfinished
            && let Some(outline) = &unfinished.outline
            && !self.lag.is_outpaced()
        {
            return Some((unfinished.update.version, outline));
        }
        self.received.as_ref().map(|own| (own.version, &own.content))
    }

    /// What to pull with. Unlike a subscription, it withdraws nothing, and it passes over an update that is being fetched.
    pub fn position(&self) -> Subscribe {
        match self.lag.newest() {
            Some((newest, sig)) if self.unfinished.is_some() && !self.lag.is_asking => Subscribe {
                version: newest.version,
                digest: Some(newest.digest),
                sig: Some(sig),
                snapshot: false,
                ..self.own_position()
            },
            _ => self.own_position(),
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
        let own = self.version();
        // Whether the update can be applied to what the edge holds.
        let fits = if update.from.is_zero() {
            update.version >= own
        } else {
            update.from == own && update.version > own
        };
        if fits {
            self.lag.is_asking = false;
        }
        if let Some(unfinished) = &self.unfinished {
            let known = if fits { unfinished.update.version } else { self.lag.newest_version() };
            if update.version <= known {
                return Step::StillFetching { is_probe: update.from == update.version };
            }
        } else if update.from == own && update.version == own && !fits {
            // This is a probe.
            let waits_in_vain = self.is_withheld && self.lag.note_probe();
            if waits_in_vain && let Some(step) = self.stop_withholding() {
                return step;
            }
            return Step::Repeat;
        } else if !fits {
            return if update.version <= own { Step::Repeat } else { Step::Resubscribe };
        }
        if let Err(step) = self.check_signatures(&update, key) {
            return step;
        }

        self.rolled_back.add(&update.rolled_back.between(Version::ZERO, update.version));
        if self.is_rolled_back_by(&update) {
            self.unfinished = None;
            self.lag = Lag::default();
        }
        self.lag.hear(update.position(), update.sig);
        if fits {
            self.lag.patience.note_reply(update.changes.size_bytes());
            self.take(update, Fetched::new())
        } else if self.unfinished.is_none() || (self.lag.patience.may_ask() && !self.lag.is_asking) {
            self.lag.is_asking = true;
            Step::AskForNewest
        } else {
            Step::StillFetching { is_probe: update.from == update.version }
        }
    }

    /// The update that waits for blobs, and those blobs.
    pub fn wants(&self) -> Option<(&Update, &[Want])> {
        self.unfinished.as_ref().map(|unfinished| (&unfinished.update, &unfinished.wants[..]))
    }

    /// Goes on with the update that waited for these values.
    pub fn take_fetched(&mut self, values: Fetched) -> Option<Step> {
        let Unfinished { update, mut fetched, .. } = *self.unfinished.take()?;
        fetched.extend(values);
        Some(self.take(update, fetched))
    }

    /// Drops the update that waits for blobs. Send [`Self::subscription`] again.
    pub fn stop_fetching(&mut self) {
        self.unfinished = None;
    }

    /// Gives up waiting for a newer version, if one is withheld for that and nothing is being fetched.
    pub fn stop_withholding(&mut self) -> Option<Step> {
        let own = self.received.clone().filter(|_| self.is_withheld && self.unfinished.is_none())?;
        self.is_withheld = false;
        self.lag = Lag::default();
        Some(Step::Apply(own))
    }

    /// Whether `update` undoes the version that is being fetched or withheld. A rollback does, and so does any publish that
    /// goes back to earlier content.
    fn is_rolled_back_by(&self, update: &Update) -> bool {
        let (version, digest) = match (&self.unfinished, &self.received) {
            (Some(unfinished), _) => (unfinished.update.version, unfinished.update.digest),
            (None, Some(own)) if self.is_withheld => (own.version, own.content.digest()),
            (None, _) => return false,
        };
        let is_earlier_content = update.digest == Digest::EMPTY
            || self.held().any(|held| held.digest() == update.digest)
            || self.lag.heard_before(version, update.digest);
        let is_undone = is_earlier_content || self.rolled_back.contains(version);
        is_undone && update.digest != digest && update.version >= self.lag.newest_version()
    }

    fn held(&self) -> impl Iterator<Item = &Manifest> {
        self.received.iter().map(|own| &own.content).chain(&self.previous)
    }

    /// Takes an update that starts from the own version, or from nothing.
    fn take(&mut self, update: Update, fetched: Fetched) -> Step {
        let is_snapshot = update.from.is_zero();
        let held: Vec<_> = self.held().collect();
        let base = match &self.received {
            Some(own) if !is_snapshot => own.content.clone(),
            _ => Manifest::default(),
        };
        let receiver = Receiver { base: &base, held: &held, fetched: &fetched, max_bytes: MAX_UPDATE_BYTES };
        match update.changes.apply(&receiver, update.digest) {
            Ok(content) => self.take_whole(&update, content),
            Err(Unapplied::Lacks(wants)) => {
                let outline = match &update.changes {
                    Changes::InBlob(_) => None,
                    changes => changes.apply_names(&base, update.digest, MAX_UPDATE_BYTES).ok(),
                };
                self.wait_for_blobs(Unfinished { update, fetched, wants, outline })
            }
            Err(Unapplied::Bad(BadPack::TooLarge(_))) if is_snapshot => Step::TooLarge,
            Err(_) => {
                self.wants_snapshot = true;
                self.lag.is_asking = true;
                if is_snapshot { Step::Forged } else { Step::Resubscribe }
            }
        }
    }

    fn wait_for_blobs(&mut self, newer: Unfinished) -> Step {
        let choice = match &self.unfinished {
            Some(present) => self.lag.patience.choose(&present.wants, &newer.wants),
            None => Choice::StartOver,
        };
        match choice {
            Choice::Finish => Step::StillFetching { is_probe: false },
            Choice::SameDownload => {
                self.unfinished = Some(Box::new(newer));
                Step::StillFetching { is_probe: false }
            }
            Choice::StartOver => {
                self.lag.patience.begin(&newer.wants);
                self.unfinished = Some(Box::new(newer));
                match &self.received {
                    Some(own) if self.is_withheld && self.lag.is_outpaced() => {
                        self.is_withheld = false;
                        Step::Apply(own.clone())
                    }
                    _ => Step::Fetch,
                }
            }
        }
    }

    fn take_whole(&mut self, update: &Update, content: Manifest) -> Step {
        let own = self.version();
        if update.version == own {
            // The earlier ack was of the copy that this snapshot replaces, so the application must ack again.
            self.last_ack.take_if(|ack| ack.version() == own);
        }
        let received =
            Received { version: update.version, content, sig: update.sig, deleted: update.deleted };
        let before = self.received.replace(received.clone()).map(|before| before.content);
        if update.from.is_zero() || update.deleted {
            // What came before may have been erased.
            self.previous = None;
        } else if !self.is_withheld && before.as_ref() != Some(&received.content) {
            self.previous = before;
        }
        self.unfinished = None;
        self.wants_snapshot = false;
        self.is_withheld = update.version < self.lag.newest_version();
        if self.is_withheld {
            self.lag.note_finished_late();
            return Step::AskForNewest;
        }
        self.lag = Lag::default();
        Step::Apply(received)
    }

    /// `sig` does not cover `deleted`. So a version with keys may not set that flag, and an empty one needs a second
    /// signature, which says whether it is set.
    fn check_signatures(&self, update: &Update, key: &UpdateKey) -> Result<(), Step> {
        if !key.verifies(&self.channel, &update.position(), &update.sig) {
            return Err(Step::Forged);
        }
        let is_genuine = if update.digest == Digest::EMPTY {
            let signature = update.empty_sig.ok_or(Step::Forged)?;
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
                    self.last_nack = Some(answer.clone());
                    self.nack_age = 0;
                    self.is_nack_outdated = false;
                }
            }
            Answer::Results { .. } => {}
        }
        messages.push(answer.into_message(self.channel.clone()));
        messages
    }

    /// Call this about once a minute. It gives a standing nack to send again, at doubling intervals.
    ///
    /// Acks need no reminder: a lost ack leaves the edge pending, so the center asks again. But a lost nack may leave an
    /// earlier ack standing, and then nobody asks.
    pub fn reminder(&mut self) -> Option<FromEdge> {
        self.nack_age = self.nack_age.saturating_add(1);
        let nack = self.standing_nack().filter(|_| self.nack_age.is_power_of_two())?;
        Some(nack.into_message(self.channel.clone()))
    }

    /// The answers that stand: the last ack, and the results and the nack that came after it.
    pub fn last_answers(&self) -> Vec<FromEdge> {
        let mut ack = self.last_ack.clone();
        let mut later = self.results.clone();
        if let Some(Answer::Ack { version, results, .. }) = &mut ack {
            if let Some((_, own)) = later.take_if(|(given_in, _)| given_in <= version) {
                *results = Some(own);
            } else {
                // The later results follow in full, so the ack repeats them without their outputs.
                *results = later.as_ref().map(|(_, later)| {
                    Box::new(Results {
                        cursor: later.cursor,
                        spans: later.spans.with_outputs_above(later.cursor),
                    })
                });
            }
        }
        let later = later.map(|(version, results)| Answer::Results { version, results });
        let answers = [ack, later, self.standing_nack()].into_iter().flatten();
        answers.map(|answer| answer.into_message(self.channel.clone())).collect()
    }

    fn standing_nack(&self) -> Option<Answer> {
        self.last_nack.clone().filter(|_| !self.is_nack_outdated)
    }
}
