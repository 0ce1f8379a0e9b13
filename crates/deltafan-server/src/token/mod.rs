//! Tokens: EdDSA JWTs, signed by the center and checked by both servers.

mod claims;
mod signer;
mod verifier;

pub use claims::{Claims, unix_seconds};
pub use signer::Signer;
pub use verifier::{MAX_TOKEN_BYTES, TokenError, Verifier, split_revocation};

/// The token of an `Authorization: Bearer …` header.
pub fn bearer(headers: &http::HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(http::header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}
