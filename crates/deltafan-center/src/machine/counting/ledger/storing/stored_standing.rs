//! A standing as the store has it. The names are those of the stored format, and so cannot change.

use deltafan_core::{Answers, Presence, Version, is_default};
use serde::{Deserialize, Serialize};

use crate::machine::counting::ledger::standing::{Contact, Cursor, OtherRelay, Standing, WavePlace};
use crate::machine::delivering::relays::RelayId;

#[derive(Serialize, Deserialize)]
enum StoredContact {
    Online,
    Lost,
    Offline { newest: Version },
    Retired { newest: Version },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredStanding {
    answers: Answers,
    gave_up: Version,
    #[serde(rename = "presence")]
    contact: StoredContact,
    relay: RelayId,
    #[serde(default, skip_serializing_if = "is_default")]
    other_relays: Vec<RelayId>,
    #[serde(rename = "habit", default, skip_serializing_if = "is_default")]
    presence: Presence,
    #[serde(default, skip_serializing_if = "is_default")]
    only_receives: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    said_goodbye: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    cursor: Cursor,
    #[serde(default, skip_serializing_if = "is_default")]
    listed_from: Version,
    #[serde(default, skip_serializing_if = "is_default")]
    place: Option<WavePlace>,
}

impl From<Standing> for StoredStanding {
    fn from(standing: Standing) -> Self {
        let contact = match standing.contact {
            Contact::Online => StoredContact::Online,
            Contact::Lost => StoredContact::Lost,
            Contact::Offline => StoredContact::Offline { newest: standing.listed_until },
            Contact::Retired => StoredContact::Retired { newest: standing.listed_until },
        };
        Self {
            answers: standing.answers,
            gave_up: standing.gave_up,
            contact,
            relay: standing.relay,
            other_relays: standing.other_relays.iter().map(OtherRelay::id).collect(),
            presence: standing.presence,
            only_receives: standing.only_receives,
            said_goodbye: standing.said_goodbye,
            cursor: standing.cursor,
            listed_from: standing.listed_from,
            place: standing.place,
        }
    }
}

impl From<StoredStanding> for Standing {
    fn from(stored: StoredStanding) -> Self {
        let contact = match stored.contact {
            StoredContact::Online => Contact::Online,
            StoredContact::Lost => Contact::Lost,
            StoredContact::Offline { .. } => Contact::Offline,
            StoredContact::Retired { .. } => Contact::Retired,
        };
        let listed_until = match stored.contact {
            StoredContact::Online | StoredContact::Lost => Version::ZERO,
            StoredContact::Offline { newest } | StoredContact::Retired { newest } => newest,
        };
        Self {
            answers: stored.answers,
            gave_up: stored.gave_up,
            contact,
            relay: stored.relay,
            // A center that reads its store has no link yet.
            other_relays: stored.other_relays.into_iter().map(OtherRelay::Lost).collect(),
            presence: stored.presence,
            only_receives: stored.only_receives,
            said_goodbye: stored.said_goodbye,
            cursor: stored.cursor,
            listed_from: stored.listed_from,
            listed_until,
            place: stored.place,
            is_duplicate: false,
            repeat_mark: 0,
        }
    }
}
