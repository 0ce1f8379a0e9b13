//! All that decides which state an edge is in, but for its past.

use deltafan_api::{EdgeState, Of};
use deltafan_core::results::MessageOutcome;
use deltafan_core::{Answers, Presence, Version, is_default};
use serde::{Deserialize, Serialize};

use super::target::{Fate, Judgement, Target};
use crate::machine::relays::RelayId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Contact {
    /// Some relay has a slot for it.
    Online,
    /// It was last seen behind a relay that the center has lost.
    Lost,
    /// It left while `newest` was the channel's newest version.
    Offline { newest: Version },
}

/// How far an edge has come on a message channel. Unlike an ack, this is never taken back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Cursor {
    pub(crate) number: u64,
    /// A version that has that message.
    pub(super) version: Version,
}

/// Edges with equal standings are in the same state for every version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub(crate) answers: Answers,
    /// The newest version whose redelivery gave up, or zero.
    pub(crate) gave_up: Version,
    #[serde(rename = "presence")]
    pub(crate) contact: Contact,
    /// The relay that has it, or last had it.
    pub(crate) relay: RelayId,
    #[serde(rename = "habit", default, skip_serializing_if = "is_default")]
    pub(crate) presence: Presence,
    /// Whether its acks say only that it has received a version.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) only_receives: bool,
    /// Whether it has said goodbye since it last came, made progress, or was heard from while online.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) said_goodbye: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) cursor: Cursor,
    /// The version of the rollout that last admitted it, and the wave. A restart works this out afresh.
    #[serde(skip)]
    pub(crate) wave: Option<(Version, u8)>,
    /// The mark that came with its last ack of a version that was rolling out, or 0.
    #[serde(skip)]
    pub(crate) ack_mark: u64,
    /// If it came unexpected during a wait or a wave and has not yet answered, the newest of those. Else 0.
    #[serde(skip)]
    pub(super) arrival: u64,
}

/// All of a standing that matters for versions beyond its horizon.
pub(super) type Class = (RelayId, u8, Presence, bool);

const CONTACTS: [Contact; 3] = [Contact::Online, Contact::Lost, Contact::Offline { newest: Version::ZERO }];

impl Standing {
    pub(crate) fn new(relay: RelayId, contact: Contact) -> Self {
        let (answers, gave_up, presence, said_goodbye, cursor, wave, ack_mark, arrival) = Default::default();
        Self {
            answers,
            gave_up,
            contact,
            relay,
            presence,
            only_receives: false,
            said_goodbye,
            cursor,
            wave,
            ack_mark,
            arrival,
        }
    }

    pub(super) fn of_class((relay, contact, presence, said_goodbye): Class) -> Self {
        Self { presence, said_goodbye, ..Self::new(relay, CONTACTS[usize::from(contact)]) }
    }

    pub(super) fn class(&self) -> Class {
        let contact = match self.contact {
            Contact::Online => 0,
            Contact::Lost => 1,
            Contact::Offline { .. } => 2,
        };
        (self.relay, contact, self.presence, self.said_goodbye)
    }

    pub(crate) fn is_online(&self) -> bool {
        self.contact == Contact::Online
    }

    /// If an edge is heard from while online, its goodbye was that of an earlier process.
    pub(super) fn note_sign_of_life(&mut self) {
        self.said_goodbye &= !self.is_online();
    }

    pub(crate) fn is_offline(&self) -> bool {
        matches!(self.contact, Contact::Offline { .. })
    }

    /// Whether it is ephemeral and has left, so that its ack proves nothing of the fleet.
    pub(crate) fn is_gone(&self) -> bool {
        self.presence == Presence::Ephemeral && (self.said_goodbye || self.is_offline())
    }

    /// Whether it is away, and no wait expects it for a version that it has not answered.
    pub(super) fn is_free_to_stay_away(&self) -> bool {
        let is_current = |newest| newest <= self.answers.applied().max(self.answers.rejected());
        self.presence != Presence::Steady
            && matches!(self.contact, Contact::Offline { newest } if is_current(newest))
    }

    /// Whether the edge has rejected a version above the one that it has applied.
    pub(crate) fn ends_in_rejection(&self) -> bool {
        self.answers.rejected() > self.answers.applied()
    }

    /// The wave that admitted it to the rollout of `version`.
    pub(crate) fn wave_of(&self, version: Version) -> Option<u8> {
        self.wave.and_then(|(own, wave)| (own == version).then_some(wave))
    }

    /// The newest version that this standing names. For later ones only its class matters.
    pub(super) fn horizon(&self) -> Version {
        if self.arrival > 0 {
            return Version::MAX;
        }
        let left_at = if let Contact::Offline { newest } = self.contact { newest } else { Version::ZERO };
        let admitted_to = self.wave.map_or(Version::ZERO, |(version, _)| version);
        let answered = self.answers.applied().max(self.answers.rejected()).max(self.cursor.version);
        answered.max(self.gave_up).max(left_at).max(admitted_to)
    }

    pub(crate) fn state(&self, target: Target) -> EdgeState {
        self.judge(target).state
    }

    pub(crate) fn judge(&self, target: Target) -> Judgement {
        let Target { version, message, .. } = target;
        let (applied, failed) = (self.answers.applied(), self.answers.rejected().max(self.gave_up));
        let has_it = match message {
            Some(message) => self.cursor.number >= message.number && (message.is_own || applied >= version),
            None => applied == version || (applied > version && !target.is_rolled_back),
        };
        let is_kept_from = target.rolling_out && self.wave_of(version).is_none();
        let is_awaited = !is_kept_from && self.is_awaited(target);
        let (state, is_expected) = if has_it {
            if self.is_gone() { (EdgeState::Offline, false) } else { (EdgeState::Acked, true) }
        } else if failed == version || (failed > version && !target.is_rolled_back) {
            (EdgeState::Failed, true)
        } else if target.is_rolled_back && applied.max(failed) > version {
            (EdgeState::Held, false)
        } else if is_awaited && message.is_some_and(|message| message.fate == Fate::Deleted) {
            (EdgeState::Failed, true)
        } else if self.is_offline() || self.is_gone() {
            (EdgeState::Offline, is_awaited)
        } else {
            (if is_kept_from { EdgeState::Held } else { EdgeState::Pending }, is_awaited)
        };
        let outcome = message.filter(|_| is_expected || !self.is_gone()).map(|message| {
            let is_next = self.cursor.number + 1 == message.number;
            match message.fate {
                _ if self.cursor.number >= message.number => MessageOutcome::Ran,
                _ if is_next && self.ends_in_rejection() && self.answers.rejected() >= version => {
                    MessageOutcome::Failed
                }
                // An edge that is there may be running it still.
                Fate::Expired | Fate::Cancelled if !self.is_offline() && state != EdgeState::Failed => {
                    MessageOutcome::Pending
                }
                fate => fate.outcome(),
            }
        });
        Judgement { state, is_expected, outcome, only_receives: self.only_receives }
    }

    /// Whether its answer is waited for, while it has given none.
    fn is_awaited(&self, target: Target) -> bool {
        match self.contact {
            _ if target.names_edges && (target.of == Of::All || !self.is_offline()) => true,
            _ if self.presence == Presence::Ephemeral && self.said_goodbye => false,
            Contact::Offline { newest } => {
                newest >= target.version || (self.presence == Presence::Steady && target.of == Of::All)
            }
            _ => target.newcomers_from.is_none_or(|first| self.arrival < first),
        }
    }
}
