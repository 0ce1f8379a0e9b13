//! A parent's identity on the link: a key of its own, with a certificate from the center.
//!
//! The certificate has another name than the center's, so a relay always knows which of the two it has reached.

use std::sync::{Arc, PoisonError, RwLock};

use aws_lc_rs::hmac;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use bytes::Bytes;
use deltafan_core::Signature;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, PublicKeyData, SigningKey};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use super::identity::{EndpointKeys, SERVER_NAME};
use super::{Identity, LinkError};
use crate::proof::ParentKey;
use crate::seal::{Seals, TrustDigest};

pub(super) const PARENT_NAME: &str = "parent.deltafan.internal";

/// The key and certificate that a parent shows its children. Their handshakes fail until it has the certificate.
#[derive(Debug)]
pub struct ParentIdentity {
    key: Ed25519KeyPair,
    pub(super) endpoint_keys: EndpointKeys,
    certified: RwLock<Option<Arc<CertifiedKey>>>,
}

impl ParentIdentity {
    /// Derives the identity. Equal secrets give equal identities.
    pub fn from_secret(secret: &[u8; 32]) -> Result<Self, LinkError> {
        let secret = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let seed = hmac::sign(&secret, b"deltafan link parent");
        let key = Ed25519KeyPair::from_seed_unchecked(seed.as_ref()).map_err(LinkError::certificate)?;
        Ok(Self { key, endpoint_keys: EndpointKeys::derive(&secret), certified: RwLock::default() })
    }

    /// The key for the center to certify.
    pub fn key(&self) -> ParentKey {
        ParentKey(self.key.public_key().as_ref().try_into().expect("an Ed25519 public key has 32 bytes"))
    }

    /// Shows this certificate in every later handshake. It fails if the certificate is for another key.
    pub fn install(&self, certificate: &[u8]) -> Result<(), LinkError> {
        let key = self.key.to_pkcs8v1().map_err(LinkError::certificate)?;
        let certified = CertifiedKey::from_der(
            vec![certificate.to_vec().into()],
            PrivateKeyDer::Pkcs8(key.as_ref().to_vec().into()),
            &rustls::crypto::aws_lc_rs::default_provider(),
        );
        let certified = Arc::new(certified.map_err(LinkError::certificate)?);
        *self.certified.write().unwrap_or_else(PoisonError::into_inner) = Some(certified);
        Ok(())
    }
}

impl ResolvesServerCert for ParentIdentity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.certified.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

impl PublicKeyData for ParentKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}

impl Identity {
    /// Makes a parent's certificate. It does not expire, because a parent must serve however long it is cut off. That
    /// is safe because, without a fresh seal from the center, the holder can pass on only signed content.
    pub fn certify(&self, key: &ParentKey) -> Result<Bytes, LinkError> {
        let mut params = CertificateParams::new([PARENT_NAME.to_owned()]).map_err(LinkError::certificate)?;
        params.distinguished_name.push(DnType::CommonName, PARENT_NAME);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.not_before = rcgen::date_time_ymd(1970, 1, 1);
        params.not_after = rcgen::date_time_ymd(9999, 12, 31);
        Ok(params.signed_by(key, &self.ca).map_err(LinkError::certificate)?.der().to_vec().into())
    }

    /// Makes the next seal of a link.
    pub fn seal(&self, seals: &mut Seals, trust: TrustDigest) -> Signature {
        let signature =
            self.ca.key().sign(&seals.next_statement(trust)).expect("an Ed25519 key signs anything");
        Signature::from_bytes(signature.try_into().expect("an Ed25519 signature has 64 bytes"))
    }
}

/// The key of the parent at the other end of a finished handshake, or `None` if that is the center.
pub(super) fn key_of(connection: &quinn::Connection) -> Result<Option<ParentKey>, LinkError> {
    let chain = connection
        .peer_identity()
        .and_then(|identity| identity.downcast::<Vec<CertificateDer<'static>>>().ok());
    let unreadable = || LinkError::certificate("the peer has shown none with an Ed25519 key");
    let leaf = chain.as_ref().and_then(|chain| chain.first()).ok_or_else(unreadable)?;
    let leaf = ParsedCertificate::try_from(leaf).map_err(LinkError::certificate)?;
    let center = SERVER_NAME.try_into().map_err(LinkError::certificate)?;
    if rustls::client::verify_server_name(&leaf, &center).is_ok() {
        return Ok(None);
    }
    leaf.subject_public_key_info().last_chunk().map(|key| Some(ParentKey(*key))).ok_or_else(unreadable)
}

#[cfg(test)]
mod tests {
    use deltafan_core::UpdateKey;

    use super::*;
    use crate::messages::{ChannelLimit, Trust};

    #[test]
    fn a_seal_fits_only_its_center_token_link_turn_limit_and_trust() {
        let center = Identity::from_secret(&[1; 32]).unwrap();
        let other = Identity::from_secret(&[2; 32]).unwrap();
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
