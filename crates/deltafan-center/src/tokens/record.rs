//! What the store keeps of a token. The token itself is not kept.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use deltafan_api::{ErrorCode, Refusal, Timestamp, TokenInfo};
use deltafan_core::UpdateKey;
use deltafan_server::token::{Claims, unix_seconds};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::key_ring::KeyRing;

/// The scope of the [`Issued`] rows, by id.
pub(super) const ISSUED: &str = "issued";
/// The scope of the [`Revoked`] rows, by id. They stand apart, so that a renewal cannot overwrite one.
pub(super) const REVOKED: &str = "revoked";
/// The scope of the empty rows that mark a bulk as unfinished, by the id of its first token.
pub(super) const UNFINISHED: &str = "unfinished";

/// A token that was issued.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Issued {
    /// As last signed.
    pub(super) claims: Claims,
    /// Copies under older keys that may still be in use, with their expiry. One holder's renewal of a shared
    /// token says nothing of the others'.
    earlier: Vec<(UpdateKey, Option<u64>)>,
    /// The bulk that it was stored in, if any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    bulk: Option<String>,
}

impl Issued {
    pub(super) fn new(claims: Claims) -> Self {
        Self { claims: Claims { ca: None, ..claims }, earlier: Vec::new(), bulk: None }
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
        Self { earlier: self.earlier, ..Self::new(claims) }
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
    needed_until: Option<u64>,
    /// The newest generation of the signing key at the time. No copy was signed with a later one.
    #[serde(default)]
    generation: Option<u32>,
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
