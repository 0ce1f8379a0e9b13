//! Checking tokens.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;
use std::time::SystemTime;

use arc_swap::ArcSwap;
use dashmap::{DashMap, DashSet};
use deltafan_core::UpdateKey;
use http::StatusCode;
use jsonwebtoken::{Algorithm, DecodingKey, Validation};

use super::Claims;
use crate::http_error::HttpError;

/// Longer text is not taken for a token, so the center must not issue any.
pub const MAX_TOKEN_BYTES: usize = 8 << 10;
const CACHED_TOKENS: usize = 1024;

/// Why a token is not accepted.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    /// There is none.
    #[error("this needs a token: send the header `Authorization: Bearer TOKEN`")]
    Missing,
    /// It is not a token, or its signature is wrong.
    #[error("the token is malformed or was altered; make one with `deltafan token create`")]
    Invalid,
    /// The key that it names is not among the active ones.
    #[error("the token is from another center, or its signing key was retired; make a new one")]
    UnknownKey,
    /// Its time has run out.
    #[error("the token has expired; make a new one with `deltafan token create`")]
    Expired,
    /// Its id is among the revoked.
    #[error("the token was revoked; make a new one with `deltafan token create`")]
    Revoked,
}

impl TokenError {
    /// The code of the refusal.
    pub fn code(self) -> &'static str {
        match self {
            Self::Missing | Self::Invalid | Self::UnknownKey => "unauthorized",
            Self::Expired => "token_expired",
            Self::Revoked => "token_revoked",
        }
    }
}

impl From<TokenError> for HttpError {
    fn from(error: TokenError) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, error.code(), error.to_string())
    }
}

/// Splits a revocation into the token's id and the center's proof, which follows after a space.
///
/// A revocation may be a bare id. The center's own verifier holds them so, and so may a relay's stored cache.
pub fn split_revocation(revocation: &str) -> (&str, Option<&str>) {
    revocation.split_once(' ').map_or((revocation, None), |(id, proof)| (id, Some(proof)))
}

fn revoked_id(revocation: &str) -> &str {
    let (id, _proof) = split_revocation(revocation);
    id
}

/// Checks tokens against the active keys and the revoked ids. A new verifier has no key, and accepts nothing.
#[derive(Default)]
pub struct Verifier {
    trust: ArcSwap<Trust>,
    /// A cache of the tokens whose signature is right. That cannot change. Everything else is checked at each use.
    genuine: DashMap<Box<str>, Arc<Claims>>,
}

#[derive(Default)]
struct Trust {
    keys: Vec<UpdateKey>,
    /// The revocations that came with the keys, as [`split_revocation`] reads them.
    revoked: Arc<BTreeSet<String>>,
    /// The bare ids of the tokens that were revoked since.
    revoked_later: DashSet<String>,
}

impl Verifier {
    /// Replaces the active keys, oldest first, and the ids of revoked tokens.
    pub fn replace(&self, keys: Vec<UpdateKey>, revoked: impl IntoIterator<Item = String>) {
        self.replace_sharing(keys, Arc::new(revoked.into_iter().collect()));
    }

    /// As [`replace`](Self::replace), without copying the ids.
    pub fn replace_sharing(&self, keys: Vec<UpdateKey>, revoked: Arc<BTreeSet<String>>) {
        self.trust.store(Arc::new(Trust { keys, revoked, revoked_later: DashSet::new() }));
    }

    /// Adds to the ids of revoked tokens, at a cost that does not depend on how many there are.
    pub fn revoke(&self, ids: impl IntoIterator<Item = String>) {
        let trust = self.trust.load();
        for revocation in ids {
            trust.revoked_later.insert(revoked_id(&revocation).to_owned());
        }
    }

    /// The active keys, oldest first.
    pub fn keys(&self) -> Vec<UpdateKey> {
        self.trust.load().keys.clone()
    }

    /// The claims of a token that is good at `now`. Holders of a shared token share the allocation.
    pub fn verify(&self, token: Option<&str>, now: SystemTime) -> Result<Arc<Claims>, TokenError> {
        let claims = self.identify(token)?;
        self.recheck(&claims, now).map(|()| claims)
    }

    /// The claims of a token that an active key signed. It may have expired or been revoked, so they allow nothing.
    pub fn identify(&self, token: Option<&str>) -> Result<Arc<Claims>, TokenError> {
        let token = token.filter(|token| !token.is_empty()).ok_or(TokenError::Missing)?;
        if token.len() > MAX_TOKEN_BYTES {
            return Err(TokenError::Invalid);
        }
        match self.genuine.get(token).map(|claims| Arc::clone(&claims)) {
            Some(claims) if self.trust.load().keys.contains(&claims.update_key) => Ok(claims),
            _ => self.check_signature(token),
        }
    }

    /// Whether the token with this id was revoked.
    pub fn is_revoked(&self, id: &str) -> bool {
        let trust = self.trust.load();
        // A space sorts before every character of an id. So if there is a revocation of this id, it is the first
        // that does not sort before the id.
        let next = trust.revoked.range::<str, _>((Bound::Included(id), Bound::Unbounded)).next();
        next.is_some_and(|revocation| revoked_id(revocation) == id) || trust.revoked_later.contains(id)
    }

    /// The revocations with this id, each with its proof, among those that came with the keys.
    pub fn revocations_of(&self, id: &str) -> Vec<String> {
        let trust = self.trust.load();
        let from_id = trust.revoked.range::<str, _>((Bound::Included(id), Bound::Unbounded));
        from_id.take_while(|revocation| revoked_id(revocation) == id).cloned().collect()
    }

    /// Whether claims that were verified earlier, as for a live connection, are still good.
    pub fn recheck(&self, claims: &Claims, now: SystemTime) -> Result<(), TokenError> {
        if !self.trust.load().keys.contains(&claims.update_key) {
            Err(TokenError::UnknownKey)
        } else if self.is_revoked(&claims.id) {
            Err(TokenError::Revoked)
        } else if claims.is_expired(now) {
            Err(TokenError::Expired)
        } else {
            Ok(())
        }
    }

    fn check_signature(&self, token: &str) -> Result<Arc<Claims>, TokenError> {
        let key = Claims::unverified(token).map_err(|_| TokenError::Invalid)?.update_key;
        if !self.trust.load().keys.contains(&key) {
            return Err(TokenError::UnknownKey);
        }
        // By default the library demands an expiry and reads the clock itself. `recheck` sees to the expiry.
        let mut validation = Validation::new(Algorithm::EdDSA);
        validation.required_spec_claims.clear();
        validation.validate_exp = false;
        let decoded = jsonwebtoken::decode(token, &DecodingKey::from_ed_der(key.as_bytes()), &validation);
        let claims = Arc::new(decoded.map_err(|_| TokenError::Invalid)?.claims);
        // A full cache is simply emptied. That costs each shared token one more check, and saves tracking their use.
        if self.genuine.len() >= CACHED_TOKENS {
            self.genuine.clear();
        }
        self.genuine.insert(token.into(), Arc::clone(&claims));
        Ok(claims)
    }
}
