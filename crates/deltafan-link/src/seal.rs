//! The center's signature on the keys, revocations and channel limit that reach a relay through parents.
//!
//! A seal is a signature by the link's CA, which the join token pins. It covers the relay's token, the relay's nonce
//! and the number of seals that the link has had. So a parent cannot alter the trust, replay an earlier one, or pass on
//! the one that it was given itself.

use aws_lc_rs::digest::{Context, SHA256};
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use deltafan_core::Signature;

use crate::messages::{ChannelLimit, Trust};

const ED25519_KEY_BYTES: usize = 32;

/// Stands for one [`Trust`] in a seal.
#[derive(Clone, Copy, Debug)]
pub struct TrustDigest(aws_lc_rs::digest::Digest);

impl TrustDigest {
    /// Hashes the trust. The time that this takes grows with the number of revoked tokens.
    pub fn of(Trust { keys, revoked }: &Trust) -> Self {
        let mut hash = Context::new(&SHA256);
        hash.update(&(keys.len() as u64).to_be_bytes());
        for key in keys {
            hash.update(key.as_bytes());
        }
        for id in revoked.iter() {
            hash.update(&(id.len() as u64).to_be_bytes());
            hash.update(id.as_bytes());
        }
        Self(hash.finish())
    }
}

/// Counts the seals of one link. The center has one to make them, and the relay has one to check them.
#[derive(Clone, Debug)]
pub struct Seals {
    token_id: String,
    nonce: [u8; 16],
    limit: ChannelLimit,
    count: u64,
}

impl Seals {
    /// For a link whose hello had this token and `nonce`, and whose welcome has `limit`.
    pub fn new(token_id: String, nonce: [u8; 16], limit: ChannelLimit) -> Self {
        Self { token_id, nonce, limit, count: 0 }
    }

    /// Whether `seal` is the link's next, for `trust`, and by the CA with this certificate.
    pub fn check_next(&mut self, ca_der: &[u8], trust: &Trust, seal: &Signature) -> bool {
        let statement = self.next_statement(TrustDigest::of(trust));
        let Some(key) = public_key_of(ca_der) else { return false };
        UnparsedPublicKey::new(&ED25519, key).verify(&statement, seal.as_bytes()).is_ok()
    }

    /// The bytes that the next seal signs. No certificate begins as they do, so a seal cannot pass for a signature on
    /// a certificate, or the other way round.
    pub(crate) fn next_statement(&mut self, trust: TrustDigest) -> Vec<u8> {
        self.count += 1;
        let count = self.count.to_be_bytes();
        let holder = format!("{}\n{}", self.token_id, self.limit);
        [b"deltafan/seal/1\n".as_slice(), &self.nonce, &count, trust.0.as_ref(), holder.as_bytes()].concat()
    }
}

fn public_key_of(ca_der: &[u8]) -> Option<[u8; ED25519_KEY_BYTES]> {
    let mut store = rustls::RootCertStore::empty();
    store.add(ca_der.into()).ok()?;
    // The raw key ends the DER encoding of its description.
    store.roots.first()?.subject_public_key_info.last_chunk().copied()
}
