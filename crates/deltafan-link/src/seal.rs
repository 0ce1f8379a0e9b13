//! The center's word for the keys, revocations and limit that reach a relay through parents.
//!
//! A seal is a signature by the link's CA, which the join token pins. It covers the relay's token and nonce, and counts
//! the seals of the link. So a parent can neither alter the trust, nor pass on an earlier one or its own.

use aws_lc_rs::digest::{Context, SHA256};
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use deltafan_core::Signature;

use crate::{ChannelLimit, Trust};

/// Stands for one [`Trust`] in a seal.
#[derive(Clone, Copy, Debug)]
pub struct TrustDigest(aws_lc_rs::digest::Digest);

impl TrustDigest {
    /// This takes longer with each revoked token.
    pub fn of(Trust { keys, revoked }: &Trust) -> Self {
        let mut hash = Context::new(&SHA256);
        hash.update(&(keys.len() as u64).to_be_bytes());
        keys.iter().for_each(|key| hash.update(key.as_bytes()));
        for id in revoked.iter() {
            hash.update(&(id.len() as u64).to_be_bytes());
            hash.update(id.as_bytes());
        }
        Self(hash.finish())
    }
}

/// The seals of one link, as either end counts them.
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
        let (statement, mut roots) =
            (self.next_statement(TrustDigest::of(trust)), rustls::RootCertStore::empty());
        let key = roots
            .add(ca_der.into())
            .ok()
            .and_then(|()| roots.roots[0].subject_public_key_info.last_chunk::<32>());
        key.is_some_and(|key| {
            UnparsedPublicKey::new(&ED25519, key).verify(&statement, seal.as_bytes()).is_ok()
        })
    }

    /// No certificate begins as this does, so neither kind of signature passes for the other.
    pub(crate) fn next_statement(&mut self, trust: TrustDigest) -> Vec<u8> {
        self.count += 1;
        let (count, holder) = (self.count.to_be_bytes(), format!("{}\n{}", self.token_id, self.limit));
        [b"deltafan/seal/1\n".as_slice(), &self.nonce, &count, trust.0.as_ref(), holder.as_bytes()].concat()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use deltafan_core::UpdateKey;

    use super::*;
    use crate::quic::Identity;

    #[test]
    fn a_seal_fits_only_its_center_token_link_turn_limit_and_trust() {
        let [center, other] = [1, 2].map(|byte| Identity::from_secret(&[byte; 32]).unwrap());
        let limit = ChannelLimit::of_token(&["waf".parse().unwrap()]);
        let trust =
            Trust { keys: vec![UpdateKey::from_bytes([1; 32])], revoked: Arc::new(["a".into()].into()) };
        let seals = Seals::new("site".into(), [1; 16], limit.clone());
        let seal = center.seal(&mut seals.clone(), TrustDigest::of(&trust));
        let fits = |mut seals: Seals, trust: &Trust| seals.check_next(center.ca_der(), trust, &seal);

        assert!(!seals.clone().check_next(other.ca_der(), &trust, &seal));
        assert!(!fits(Seals::new("parent".into(), [1; 16], limit.clone()), &trust));
        assert!(!fits(Seals::new("site".into(), [2; 16], limit), &trust));
        assert!(!fits(Seals::new("site".into(), [1; 16], ChannelLimit::default()), &trust));
        assert!(!fits(seals.clone(), &Trust { revoked: Arc::default(), ..trust.clone() }));
        assert!(!fits(seals.clone(), &Trust { keys: vec![UpdateKey::from_bytes([2; 32])], ..trust.clone() }));
        let mut seals = seals;
        assert!(seals.check_next(center.ca_der(), &trust, &seal));
        assert!(!fits(seals, &trust));
    }
}
