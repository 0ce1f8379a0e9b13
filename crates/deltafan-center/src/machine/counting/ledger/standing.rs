//! The facts about an edge on a channel that decide how it counts. `judging/judgement.rs` has the rules.
//!
//! Many edges have equal standings, and are counted together.

use deltafan_core::{Answers, Presence, Version};
use serde::{Deserialize, Serialize};

use super::storing::stored_standing::StoredStanding;
use crate::machine::delivering::relays::RelayId;

/// Whether the center is in touch with an edge.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Contact {
    /// Some relay has a slot for it.
    Online,
    /// It was last seen behind a relay that the center has lost, and may be running still.
    Lost,
    #[default]
    Offline,
    /// It has been offline for so long that new versions do not list it, even if it is steady.
    Retired,
}

/// A further relay that may have the edge. Nothing tells which of an edge's connections is alive.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum OtherRelay {
    /// It has a slot for the edge.
    Linked(RelayId),
    /// It had one when the center lost it. That stands until the relay is back or forgotten, or until the edge
    /// shows a sign of life on its first relay.
    Lost(RelayId),
}

impl OtherRelay {
    pub(super) fn id(self) -> RelayId {
        let (Self::Linked(id) | Self::Lost(id)) = self;
        id
    }
}

/// The further relays of one edge, sorted. An edge that keeps reconnecting during an outage may leave a slot on several.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct OtherRelays([Option<OtherRelay>; 3]);

impl OtherRelays {
    pub(super) fn iter(self) -> impl Iterator<Item = OtherRelay> {
        self.0.into_iter().flatten()
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&OtherRelay) -> bool) {
        *self = self.iter().filter(keep).collect();
    }
}

/// Keeps the first relays that there is room for.
impl FromIterator<OtherRelay> for OtherRelays {
    fn from_iter<All: IntoIterator<Item = OtherRelay>>(all: All) -> Self {
        let mut places = Self::default().0;
        for other in all {
            if let Some(place) = places.iter_mut().find(|place| place.is_none_or(|own| own == other)) {
                *place = Some(other);
            }
        }
        places.sort_unstable();
        Self(places)
    }
}

/// How far an edge has come on a message channel. Unlike an ack, this is never taken back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub(crate) number: u64,
    /// A version that has that message.
    pub(super) version: Version,
}

/// The wave that admits an edge to the rollout of a version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct WavePlace {
    pub(crate) version: Version,
    pub(crate) wave: u8,
    /// Whether the edge has been online since the wave opened, which puts it on the wave's list.
    pub(crate) is_listed: bool,
}

/// Edges with equal standings are in the same state for every version, unless their exceptions differ.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "StoredStanding", into = "StoredStanding")]
pub(crate) struct Standing {
    pub(crate) answers: Answers,
    /// The newest version whose redelivery gave up, or zero.
    pub(crate) gave_up: Version,
    pub(crate) contact: Contact,
    /// The relay that has it, or last had it.
    pub(crate) relay: RelayId,
    pub(crate) other_relays: OtherRelays,
    pub(crate) presence: Presence,
    /// Whether its acks say only that it has received a version.
    pub(crate) only_receives: bool,
    /// Whether it has said goodbye, and has shown no sign of life since.
    pub(crate) said_goodbye: bool,
    /// Whether two machines use its id, so that the ack of one may hide the silence of the other. It is not
    /// stored.
    pub(crate) is_duplicate: bool,
    pub(crate) cursor: Cursor,
    /// The first version that lists it, which is the one that it found when it first came. It becomes zero
    /// with the first ack, because an ack covers the earlier versions too.
    pub(crate) listed_from: Version,
    /// While it is offline, the newest version that it could have had when it left or was retired. Otherwise
    /// zero.
    pub(crate) listed_until: Version,
    pub(crate) place: Option<WavePlace>,
    /// During a rollout, the mark of the report in which it last repeated its ack. Otherwise 0. It is not
    /// stored.
    pub(crate) repeat_mark: u64,
}

/// The part of a standing that still matters for versions above its [horizon](Standing::horizon).
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Class {
    relay: RelayId,
    other_relays: OtherRelays,
    contact: Contact,
    presence: Presence,
}

impl Standing {
    pub(super) fn of_class(class: Class) -> Self {
        let Class { relay, other_relays, contact, presence } = class;
        Self { relay, other_relays, contact, presence, ..Self::default() }
    }

    pub(super) fn class(&self) -> Class {
        let Self { relay, other_relays, contact, presence, .. } = *self;
        Class { relay, other_relays, contact, presence }
    }

    /// The relays that the center has lost, and behind which the edge may be running still.
    pub(super) fn lost_relays(&self) -> impl Iterator<Item = RelayId> + use<> {
        let first = (self.contact == Contact::Lost).then_some(self.relay);
        let others = self.other_relays.iter().filter(|other| matches!(other, OtherRelay::Lost(_)));
        first.into_iter().chain(others.map(OtherRelay::id))
    }

    /// Whether the edge is online on one relay, and may instead be behind another that is lost.
    pub(super) fn is_online_with_a_lost_relay(&self) -> bool {
        self.is_online() && self.lost_relays().next().is_some()
    }

    pub(super) fn names(&self, relay: RelayId) -> bool {
        self.relay == relay || self.other_relays.iter().any(|other| other.id() == relay)
    }

    /// Notes that the edge has just been heard on a connection that a linked relay holds. An edge has one
    /// connection at a time, so it has left any relay that was lost before.
    pub(super) fn note_live_connection(&mut self) {
        self.other_relays.retain(|other| matches!(other, OtherRelay::Linked(_)));
    }

    /// The newest version that this standing names. For later ones only its class matters.
    pub(super) fn horizon(&self) -> Version {
        let admitted_to = self.place.map_or(Version::ZERO, |place| place.version);
        let listed = self.listed_from.max(self.listed_until).max(admitted_to);
        listed.max(self.answered()).max(self.cursor.version).max(self.gave_up)
    }

    pub(crate) fn is_online(&self) -> bool {
        self.contact == Contact::Online
    }

    /// Whether it is known to be away. An edge behind a lost relay is neither online nor offline.
    pub(crate) fn is_offline(&self) -> bool {
        matches!(self.contact, Contact::Offline | Contact::Retired)
    }

    pub(crate) fn is_ephemeral(&self) -> bool {
        self.presence == Presence::Ephemeral
    }

    /// Whether a rollout counts it when it sizes a share of the fleet. Devices that sleep and servers that
    /// are down count too.
    pub(crate) fn is_in_fleet(&self) -> bool {
        match self.contact {
            Contact::Online | Contact::Lost => true,
            Contact::Offline => !self.is_ephemeral(),
            Contact::Retired => false,
        }
    }

    /// If an edge is heard from while online, its goodbye was that of an earlier process.
    pub(super) fn note_sign_of_life(&mut self) {
        self.said_goodbye &= !self.is_online();
    }

    /// The newest version that it has acked or rejected.
    pub(crate) fn answered(&self) -> Version {
        self.answers.applied().max(self.answers.rejected())
    }

    /// The newest version that it has rejected, or that redelivery gave up on.
    pub(super) fn failed(&self) -> Version {
        self.answers.rejected().max(self.gave_up)
    }

    /// Whether the edge has rejected a version above the one that it has applied.
    pub(crate) fn ends_in_rejection(&self) -> bool {
        self.answers.rejected() > self.answers.applied()
    }

    /// Its place in the rollout of `version`, if a wave admits it.
    pub(crate) fn place_in(&self, version: Version) -> Option<WavePlace> {
        self.place.filter(|place| place.version == version)
    }
}
