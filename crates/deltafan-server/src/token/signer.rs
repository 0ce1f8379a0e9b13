//! Making tokens.

use deltafan_core::{SigningKey, UpdateKey};
use jsonwebtoken::{Algorithm, EncodingKey, Header};

use super::Claims;

/// Signs tokens with one of the center's keys.
#[derive(Clone)]
pub struct Signer {
    key: EncodingKey,
    update_key: UpdateKey,
}

impl Signer {
    /// A signer that uses `key`.
    pub fn new(key: &SigningKey) -> Self {
        Self { key: EncodingKey::from_ed_der(&key.to_pkcs8()), update_key: key.update_key() }
    }

    /// The public half of its key.
    pub fn update_key(&self) -> UpdateKey {
        self.update_key
    }

    /// Adds the signature to `unsigned`, which is a token's text up to and including its last dot.
    ///
    /// Ed25519 gives the same signature each time, so this is the very token that was issued.
    pub fn complete(&self, unsigned: &str) -> Option<String> {
        let signed_part = unsigned.strip_suffix('.')?.as_bytes();
        let signature = jsonwebtoken::crypto::sign(signed_part, &self.key, Algorithm::EdDSA).ok()?;
        Some(format!("{unsigned}{signature}"))
    }

    /// The token for `claims`, whose `update_key` is replaced by this signer's.
    pub fn sign(&self, claims: &Claims) -> String {
        let claims = Claims { update_key: self.update_key, ..claims.clone() };
        jsonwebtoken::encode(&Header::new(Algorithm::EdDSA), &claims, &self.key)
            .expect("claims are plain data, and the key is one that we encoded")
    }
}
