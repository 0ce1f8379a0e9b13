//! What the store keeps of a token. The token itself is not kept.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use deltafan_api::{ErrorCode, Refusal, Timestamp, TokenInfo};
use deltafan_core::{Presence, UpdateKey, is_default};
use deltafan_server::token::{Claims, unix_seconds};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::holder::Holder;
use crate::key_ring::KeyRing;

/// The scope of the [`Issued`] rows, by id.
pub(super) const ISSUED: &str = "issued";
/// The scope of the [`Revoked`] rows, by id. They stand apart, so that a renewal cannot overwrite one.
pub(super) const REVOKED: &str = "revoked";
/// The scope of the empty rows that mark a bulk as unfinished, by the id of its first token.
pub(super) const UNFINISHED: &str = "unfinished";

/// A token that was issued. The names of the fields are part of the stored format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Issued {
    /// The claims of the copy that was signed last.
    pub(super) claims: Claims,
    /// The copies under older keys that may still be in use. When one holder of a shared token renews it, the others
    /// still have their old copies.
    earlier: Vec<SignedCopy>,
    /// The bulk that it was stored in, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    bulk: Option<String>,
    /// How many edges have enrolled with it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) uses: u64,
    /// The id of the token that has taken its place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) successor: Option<String>,
    /// Whether its edge was forgotten, and has not renewed it since. Another machine may then enrol under that id.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) is_forgotten: bool,
    /// When an edge was last refused with it, in Unix seconds. A readmission needs the record.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) refused_at: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) holder: Holder,
}

/// The key that signed a copy of a token, and when that copy expires. It is stored as a pair.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(from = "(UpdateKey, Option<u64>)", into = "(UpdateKey, Option<u64>)")]
struct SignedCopy {
    key: UpdateKey,
    expires_at: Option<u64>,
}

impl SignedCopy {
    fn of(claims: &Claims) -> Self {
        Self { key: claims.update_key, expires_at: claims.expires_at }
    }

    fn is_good_at(self, unix_seconds: u64) -> bool {
        self.expires_at.is_none_or(|expiry| expiry > unix_seconds)
    }
}

impl From<(UpdateKey, Option<u64>)> for SignedCopy {
    fn from(pair: (UpdateKey, Option<u64>)) -> Self {
        let (key, expires_at) = pair;
        Self { key, expires_at }
    }
}

impl From<SignedCopy> for (UpdateKey, Option<u64>) {
    fn from(copy: SignedCopy) -> Self {
        (copy.key, copy.expires_at)
    }
}

impl Issued {
    pub(super) fn new(claims: Claims) -> Self {
        Self {
            claims: Claims { ca: None, ..claims },
            earlier: Vec::new(),
            bulk: None,
            uses: 0,
            successor: None,
            is_forgotten: false,
            refused_at: 0,
            holder: Holder::default(),
        }
    }

    pub(super) fn in_bulk(self, bulk: &str) -> Self {
        Self { bulk: Some(bulk.to_owned()), ..self }
    }

    pub(super) fn is_of(&self, bulks: &BTreeSet<String>) -> bool {
        self.bulk.as_ref().is_some_and(|bulk| bulks.contains(bulk))
    }

    /// The record after a holder has swapped its copy for one with `claims`.
    pub(super) fn renewed(mut self, claims: Claims) -> Self {
        if claims.edge.is_none() && claims.update_key != self.claims.update_key {
            self.earlier.push(SignedCopy::of(&self.claims));
        }
        self.earlier.retain(|copy| copy.is_good_at(claims.issued_at));
        Self { earlier: self.earlier, successor: self.successor, holder: self.holder, ..Self::new(claims) }
    }

    /// Whether the record must stay even if no copy of the token works. A refusal before `horizon` is no reason for that.
    pub(super) fn is_awaited(&self, horizon: SystemTime) -> bool {
        let holds_an_id = self.holder.is_enrolled()
            && !self.is_forgotten
            && self.successor.is_none()
            && self.claims.presence != Presence::Ephemeral;
        holds_an_id || self.refused_at > unix_seconds(horizon) || self.holder.is_readmitted(horizon)
    }

    /// The token as the API shows it.
    pub(super) fn describe(self, revoked: &RevokedById) -> TokenInfo {
        let revoked_at = revoked.get(&self.claims.id).map(|revoked| revoked.at);
        let uses = self.claims.max_uses.map(|_| self.uses);
        TokenInfo { uses, successor: self.successor, ..describe(self.claims, revoked_at) }
    }

    /// The keys under which unexpired copies may be in use.
    pub(super) fn keys_in_use(&self, now: SystemTime) -> impl Iterator<Item = UpdateKey> {
        let copies = self.earlier.iter().copied().chain([SignedCopy::of(&self.claims)]);
        copies.filter(move |copy| copy.is_good_at(unix_seconds(now))).map(|copy| copy.key)
    }
}

/// A token that was revoked. Times are in Unix seconds.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Revoked {
    pub(super) at: u64,
    /// When every copy has expired, after which relays need not be told.
    pub(super) needed_until: Option<u64>,
    /// The newest generation of the signing key at the time. No copy was signed with a later one.
    #[serde(default)]
    pub(super) generation: Option<u32>,
}

pub(super) type RevokedById = BTreeMap<String, Revoked>;

impl Revoked {
    /// Revokes a token now. `claims` are its own, if the center has a record of it.
    pub(super) fn new(claims: Option<&Claims>, ring: &KeyRing, now: SystemTime) -> Self {
        /// Relays judge expiry by their own clocks.
        const CLOCK_ERROR_SECONDS: u64 = 7 * 24 * 60 * 60;
        let at = unix_seconds(now);
        let needed_until = claims.and_then(|claims| {
            // No renewal follows, so no copy lives longer than one issued now.
            Some(at.max(claims.issued_at) + lifetime_seconds(claims)? + CLOCK_ERROR_SECONDS)
        });
        Self { at, needed_until, generation: ring.generations().last().map(|newest| newest.number) }
    }

    /// Whether some copy of the token might be accepted if this revocation were dropped.
    pub(super) fn is_needed(&self, ring: &KeyRing, now: SystemTime) -> bool {
        let may_have_signed = |number| self.generation.is_none_or(|newest| number <= newest);
        self.needed_until.is_none_or(|until| until > unix_seconds(now))
            && ring.generations().iter().any(|active| may_have_signed(active.number))
    }
}

/// How long the token was made to last, or `None` if it never expires.
pub(super) fn lifetime_seconds(claims: &Claims) -> Option<u64> {
    claims.expires_at.map(|expiry| expiry.saturating_sub(claims.issued_at))
}

/// A token as the API shows it.
pub(crate) fn describe(claims: Claims, revoked_at: Option<u64>) -> TokenInfo {
    TokenInfo {
        id: claims.id,
        role: claims.role,
        name: claims.name,
        edge: claims.edge,
        channels: claims.channels,
        labels: claims.labels,
        presence: claims.presence,
        issued_at: timestamp(claims.issued_at),
        expires_at: claims.expires_at.map(timestamp),
        revoked_at: revoked_at.map(timestamp),
        successor: None,
        max_uses: claims.max_uses,
        uses: None,
    }
}

pub(super) fn timestamp(unix_seconds: u64) -> Timestamp {
    let time = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(unix_seconds));
    Timestamp(time.unwrap_or(SystemTime::UNIX_EPOCH))
}

pub(super) fn encode(record: &impl Serialize) -> Vec<u8> {
    rmp_serde::to_vec_named(record).expect("a record holds nothing that MessagePack lacks")
}

pub(super) fn decode<Record: DeserializeOwned>(value: &[u8]) -> Result<Record, Refusal> {
    rmp_serde::from_slice(value).map_err(|error| {
        Refusal::new(ErrorCode::Internal, format!("a token's record is damaged ({error}); restore a backup"))
    })
}

#[cfg(test)]
mod tests {
    use deltafan_core::SigningKey;

    use super::*;

    #[test]
    fn an_earlier_copy_is_stored_as_a_pair_of_its_key_and_expiry() {
        let key = SigningKey::from_seed(&[1; 32]).update_key();
        let stored = encode(&(key, Some(9_u64)));
        assert_eq!(encode(&SignedCopy { key, expires_at: Some(9) }), stored);
        assert_eq!(decode::<SignedCopy>(&stored).unwrap().expires_at, Some(9));
    }
}
