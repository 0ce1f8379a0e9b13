//! Giving the holder of a token a fresh copy of it. All copies of a token have the same id.

use std::time::SystemTime;

use deltafan_api::Refusal;
use deltafan_link::Renewal;
use deltafan_server::token::{Claims, unix_seconds};

use super::authority::Authority;
use super::record::{Issued, lifetime_seconds};
use super::records::Records;
use crate::key_ring::KeyRing;

/// A token that has just been signed.
pub(super) struct FreshCopy {
    pub(super) claims: Claims,
    pub(super) token: String,
}

impl FreshCopy {
    /// Signs `claims` with the newest key, for as long as they were made to last.
    ///
    /// The holder trusts only the key of the token that it has `shown`. If that is an older key, it endorses the newest.
    pub(super) fn sign(ring: &KeyRing, claims: &Claims, shown: &Claims, now: SystemTime) -> Self {
        let issued_at = unix_seconds(now);
        let expires_at = lifetime_seconds(claims).map(|lifetime| issued_at + lifetime);
        let update_key = ring.signer().update_key();
        let endorsement = if shown.update_key == update_key {
            None
        } else {
            ring.signing_key_of(shown.update_key).map(|former| former.endorse(&update_key))
        };
        let claims = Claims { issued_at, expires_at, update_key, endorsement, ..claims.clone() };
        Self { token: ring.signer().sign(&claims), claims }
    }
}

/// Renews a token that is still good. Call it in a shared turn.
pub(super) async fn renew(
    authority: &Authority,
    records: &Records,
    shown: &Claims,
) -> Result<Renewal, Refusal> {
    let now = SystemTime::now();
    if let Err(cause) = authority.verifier().recheck(shown, now) {
        return Ok(refused(cause.code(), cause));
    }
    let copy = FreshCopy::sign(&authority.ring(), shown, shown, now);
    match records.find(&shown.id).await? {
        Some(record) => records.replace(&record.renewed(copy.claims)).await?,
        // The record may have been lost in a restore.
        None => records.add_past_limit(&Issued::new(shown.clone()).renewed(copy.claims)).await?,
    }
    Ok(Renewal::Token(copy.token))
}

/// The reply to a holder that gets no token.
pub(super) fn refused(code: &str, message: impl ToString) -> Renewal {
    Renewal::Refused { code: code.to_owned(), message: message.to_string() }
}
