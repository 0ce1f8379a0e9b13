//! Which version each version was built on, and which messages it sent, through all rollbacks and restores.

use std::{collections::BTreeMap, ops::RangeInclusive};

use crate::facts::{Cause, Channel, Entry, Fact, Place, Stage, Write};

pub(super) struct Version<'a> {
    /// The version whose content it took or changed. A first version and a deletion have none.
    parent: Option<u64>,
    pub(super) digest: &'a str,
    pub(super) cause: Cause,
    pub(super) stored_at: Place,
    /// The numbers of the messages that it sent.
    pub(super) sent: Option<RangeInclusive<u64>>,
}

pub(super) struct Message<'a> {
    pub(super) body: &'a str,
    pub(super) channel: Channel,
    pub(super) version: u64,
    pub(super) write: usize,
    pub(super) ttl_ms: u64,
}

#[derive(Default)]
pub(super) struct Lineage<'a> {
    pub(super) versions: BTreeMap<(Channel, u64), Version<'a>>,
    pub(super) messages: BTreeMap<u64, Message<'a>>,
}

/// Where the center's store stands.
#[derive(Clone, Default)]
struct Heads {
    newest: BTreeMap<Channel, u64>,
    rolling_out: Option<u64>,
}

impl<'a> Lineage<'a> {
    pub(super) fn of(journal: &'a [Entry], writes: &BTreeMap<usize, (Channel, &'a Write)>) -> Self {
        let mut lineage = Self::default();
        let mut heads = Heads::default();
        let mut backup = Heads::default();
        for (place, entry) in journal.iter().enumerate() {
            match &entry.fact {
                Fact::BackedUp => backup = heads.clone(),
                Fact::Restored => heads = backup.clone(),
                Fact::RolloutStored(rollout) => {
                    let is_live = matches!(rollout.stage, Stage::Running | Stage::Paused);
                    heads.rolling_out = is_live.then_some(rollout.version);
                }
                &Fact::Stored { channel, version, ref digest, cause } => {
                    let before = heads.newest.insert(channel, version);
                    let parent = match cause {
                        Cause::Deletion => None,
                        Cause::Rollback { to } => Some(to),
                        Cause::KeptFleet { version } => Some(version),
                        // A recovery keeps only what everyone may have.
                        Cause::KeptCenter if before == heads.rolling_out => {
                            before.and_then(|before| lineage.parent(channel, before))
                        }
                        _ => before,
                    };
                    let sent = match cause {
                        Cause::Messages { write, last } => {
                            lineage.add_messages(writes[&write], write, version, last)
                        }
                        _ => None,
                    };
                    let made = Version { parent, digest, cause, stored_at: place, sent };
                    lineage.versions.insert((channel, version), made);
                }
                _ => {}
            }
        }
        lineage
    }

    fn add_messages(
        &mut self,
        submitted: (Channel, &'a Write),
        write: usize,
        version: u64,
        last: u64,
    ) -> Option<RangeInclusive<u64>> {
        let (channel, Write::Messages { bodies, ttl_ms }) = submitted else { return None };
        let numbers = last + 1 - bodies.len() as u64..=last;
        for (number, body) in numbers.clone().zip(bodies) {
            self.messages.insert(number, Message { body, channel, version, write, ttl_ms: *ttl_ms });
        }
        Some(numbers)
    }

    fn parent(&self, channel: Channel, version: u64) -> Option<u64> {
        // Only a center that uses a number again can make a circle, and another check reports that.
        self.versions.get(&(channel, version))?.parent.filter(|parent| *parent < version)
    }

    /// The version itself, and then those that it was built on.
    fn ancestry(&self, channel: Channel, version: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(Some(version), move |version| self.parent(channel, *version))
    }

    /// Whether `later` is `earlier`, or still has its change.
    pub(super) fn includes(&self, channel: Channel, later: u64, earlier: u64) -> bool {
        self.ancestry(channel, later).take_while(|version| *version >= earlier).last() == Some(earlier)
    }

    /// The newest version that sent messages, among this one and those that it was built on.
    pub(super) fn newest_sending(&self, channel: Channel, version: u64) -> Option<u64> {
        let has_sent =
            |version: &u64| self.versions.get(&(channel, *version)).is_some_and(|it| it.sent.is_some());
        self.ancestry(channel, version).find(has_sent)
    }

    /// Whether a recovery before `place` came after the message was sent.
    pub(super) fn is_from_before_a_recovery(&self, number: u64, place: Place) -> bool {
        let Some(message) = self.messages.get(&number) else { return false };
        let mut later = self.later(message.channel, message.version, place);
        later.any(|(_, made)| matches!(made.cause, Cause::KeptCenter | Cause::KeptFleet { .. }))
    }

    /// Whether nothing was published in the version or in those that it was built on.
    pub(super) fn is_empty(&self, channel: Channel, version: u64) -> bool {
        let mut ancestors =
            self.ancestry(channel, version).filter_map(|it| self.versions.get(&(channel, it)));
        !ancestors.any(|it| matches!(it.cause, Cause::Publish | Cause::Messages { .. }))
    }

    /// The versions above `version` that were stored before `place`.
    pub(super) fn later(
        &self,
        channel: Channel,
        version: u64,
        place: Place,
    ) -> impl Iterator<Item = (u64, &Version<'a>)> {
        let above = self.versions.range((channel, version + 1)..=(channel, u64::MAX));
        above.filter(move |(_, made)| made.stored_at < place).map(|((_, number), made)| (*number, made))
    }
}
