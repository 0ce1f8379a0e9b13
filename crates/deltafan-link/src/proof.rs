//! How a relay shows its join token to a parent without giving it away.
//!
//! The relay sends the token without its signature, and a hash of the whole token with the parent's key. So the parent
//! learns nothing that the center or another parent would accept. The parent passes up a hash of that hash, so the
//! relays above it learn nothing that it would accept. The center signs the token's claims again, computes the same
//! hashes, and compares.

use aws_lc_rs::{constant_time, digest, hmac};
use serde::{Deserialize, Serialize};

/// Bytes that nobody can guess, for a nonce or a parent's secret.
pub fn random_bytes<const LEN: usize>() -> [u8; LEN] {
    let mut bytes = [0; LEN];
    aws_lc_rs::rand::fill(&mut bytes).expect("the library aborts rather than fail to give random bytes");
    bytes
}

/// The Ed25519 public key with which a parent identifies itself to its children.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ParentKey(pub [u8; 32]);

/// Shows one parent that a relay holds a token.
#[derive(Clone, Copy, Debug, Eq, Serialize, Deserialize)]
pub struct Proof([u8; 32]);

impl Proof {
    /// The token without its signature, and the proof that goes with it to this parent.
    pub fn conceal(token: &str, parent: &ParentKey) -> (String, Self) {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, token.as_bytes()), &parent.0);
        (token.trim_end_matches(|last| last != '.').to_owned(), Self::of(tag.as_ref()))
    }

    /// The hash of this proof, which is all that the parent passes up and remembers.
    pub fn passed_up(&self) -> Self {
        Self::of(digest::digest(&digest::SHA256, &self.0).as_ref())
    }

    fn of(hash: &[u8]) -> Self {
        Self(hash.try_into().expect("SHA-256 gives 32 bytes"))
    }
}

impl PartialEq for Proof {
    fn eq(&self, other: &Self) -> bool {
        constant_time::verify_slices_are_equal(&self.0, &other.0).is_ok()
    }
}
