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
    /// A second relay that has it, or had it when the center stopped. Nothing tells which of the two
    /// connections is alive.
    pub(crate) other_relay: Option<RelayId>,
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
    contact: Contact,
    presence: Presence,
}

impl Standing {
    pub(super) fn of_class(class: Class) -> Self {
        Self { relay: class.relay, contact: class.contact, presence: class.presence, ..Self::default() }
    }

    pub(super) fn class(&self) -> Class {
        Class { relay: self.relay, contact: self.contact, presence: self.presence }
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
