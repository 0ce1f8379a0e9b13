//! The join tokens of relays below parents, which come without their signatures.

use deltafan_link::{Hello, ParentKey, Proof};
use deltafan_server::token::{Claims, MAX_TOKEN_BYTES, Signer, TokenError};

use crate::key_ring::KeyRing;

/// Signs the relay's claims again, and returns the whole token if the hello proves that the relay holds it too. The
/// proof fits only the parent that it was made for.
pub(super) fn reveal(ring: &KeyRing, hello: &Hello, parent: Option<ParentKey>) -> Result<String, TokenError> {
    if hello.token.len() > MAX_TOKEN_BYTES {
        return Err(TokenError::Invalid);
    }
    let claims = Claims::unverified(&hello.token).map_err(|_| TokenError::Invalid)?;
    let key = ring.signing_key_of(claims.update_key).ok_or(TokenError::UnknownKey)?;
    let token = Signer::new(key).complete(&hello.token).ok_or(TokenError::Invalid)?;
    let (_unsigned, proof) = Proof::conceal(&token, &parent.ok_or(TokenError::Invalid)?);
    if hello.joining.proof == Some(proof.passed_up()) { Ok(token) } else { Err(TokenError::Invalid) }
}
