//! What the store keeps of a token. The token itself is not kept.

use std::collections::BTreeSet;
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

/// A token that was issued.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Issued {
    /// As last signed.
    pub(super) claims: Claims,
    /// Copies under older keys that may still be in use, with their expiry. One holder's renewal of a shared
    /// token says nothing of the others'.
    earlier: Vec<(UpdateKey, Option<u64>)>,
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

impl Issued {
    pub(super) fn new(claims: Claims) -> Self {
        let (earlier, bulk, uses, successor, is_forgotten, refused_at, holder) = Default::default();
        let claims = Claims { ca: None, ..claims };
        Self { claims, earlier, bulk, uses, successor, is_forgotten, refused_at, holder }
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
            self.earlier.push((self.claims.update_key, self.claims.expires_at));
        }
        self.earlier.retain(|(_, expiry)| expiry.is_none_or(|expiry| expiry > claims.issued_at));
        Self { earlier: self.earlier, successor: self.successor, holder: self.holder, ..Self::new(claims) }
    }

    /// Whether it must stay although no copy works. `horizon` is how far back a refusal still counts.
    pub(super) fn is_awaited(&self, horizon: SystemTime) -> bool {
        let holds_an_id = self.holder.is_enrolled()
            && !self.is_forgotten
            && self.successor.is_none()
            && self.claims.presence != Presence::Ephemeral;
        holds_an_id || self.refused_at > unix_seconds(horizon) || self.holder.is_readmitted(horizon)
    }

    pub(super) fn describe(self, revoked_at: Option<u64>) -> TokenInfo {
        let uses = self.claims.max_uses.map(|_| self.uses);
        TokenInfo { uses, successor: self.successor, ..describe(self.claims, revoked_at) }
    }

    /// The keys under which unexpired copies may be in use.
    pub(super) fn keys_in_use(&self, now: SystemTime) -> impl Iterator<Item = UpdateKey> {
        let copies = self.earlier.iter().copied().chain([(self.claims.update_key, self.claims.expires_at)]);
        copies
            .filter(move |(_, expiry)| expiry.is_none_or(|expiry| expiry > unix_seconds(now)))
            .map(|copy| copy.0)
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

    /// Whether some copy of the token might be accepted without it.
    pub(super) fn is_needed(&self, ring: &KeyRing, now: SystemTime) -> bool {
        let may_have_signed = |number| self.generation.is_none_or(|newest| number <= newest);
        self.needed_until.is_none_or(|until| until > unix_seconds(now))
            && ring.generations().iter().any(|active| may_have_signed(active.number))
    }
}

/// How long the token was made to last, unless for good.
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
