//! The center's identity on the link, all derived from one secret.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use aws_lc_rs::hmac;
use aws_lc_rs::signature::Ed25519KeyPair;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::{PrivateKeyDer, PrivatePkcs8KeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use super::LinkError;

/// The name in each of the center's leaf certificates. It is fixed because the pinned CA identifies the center, which
/// may therefore move to any host or address.
pub(super) const SERVER_NAME: &str = "center.deltafan.internal";

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const RENEW_AFTER: Duration = DAY;
/// Far longer than renewal needs, so that a relay whose clock runs ahead still joins.
const LEAF_LIFETIME: Duration = DAY.saturating_mul(365);

/// The CA and the QUIC keys of a center. Equal secrets give equal identities, on any machine.
#[derive(Clone)]
pub struct Identity {
    pub(super) ca: Arc<CertifiedIssuer<'static, KeyPair>>,
    pub(super) endpoint_keys: EndpointKeys,
}

/// With these keys a restarted listener recognises its old connections and resets them, so that relays need not
/// wait for a timeout.
#[derive(Clone, Debug)]
pub(super) struct EndpointKeys {
    reset_key: Arc<hmac::Key>,
    connection_id_key: u64,
}

impl EndpointKeys {
    pub(super) fn derive(root: &hmac::Key) -> Self {
        let derive = |label: &str| hmac::sign(root, label.as_bytes());
        let reset_key = hmac::Key::new(hmac::HMAC_SHA256, derive("deltafan link reset").as_ref());
        let mut connection_id_key = [0; 8];
        connection_id_key.copy_from_slice(&derive("deltafan link connection id").as_ref()[..8]);
        Self { reset_key: Arc::new(reset_key), connection_id_key: u64::from_le_bytes(connection_id_key) }
    }

    pub(super) fn endpoint_config(&self) -> quinn::EndpointConfig {
        let key = self.connection_id_key;
        let mut config = quinn::EndpointConfig::new(self.reset_key.clone());
        config.cid_generator(move || Box::new(quinn_proto::HashedConnectionIdGenerator::from_key(key)));
        // After a restart every relay needs its reset at about the same time, so resets must not be spaced out.
        config.min_reset_interval(Duration::from_millis(1));
        config
    }
}

impl Identity {
    /// Derives the identity. The secret may serve other purposes too: every use here has its own label.
    pub fn from_secret(secret: &[u8; 32]) -> Result<Self, LinkError> {
        let root = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let ca = make_ca(hmac::sign(&root, b"deltafan link ca").as_ref())?;
        Ok(Self { ca: Arc::new(ca), endpoint_keys: EndpointKeys::derive(&root) })
    }

    /// The CA certificate in DER, which a join token carries. It does not expire.
    pub fn ca_der(&self) -> &[u8] {
        self.ca.der()
    }

    fn issue_leaf(&self, now: SystemTime) -> Result<Leaf, LinkError> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ED25519).map_err(LinkError::certificate)?;
        let mut params = CertificateParams::new([SERVER_NAME.to_owned()]).map_err(LinkError::certificate)?;
        params.distinguished_name.push(DnType::CommonName, SERVER_NAME);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // `not_before` stays decades back: a relay that boots without a clock must still join.
        params.not_after = (now + LEAF_LIFETIME).into();
        let certificate = params.signed_by(&key, &self.ca).map_err(LinkError::certificate)?;
        let key = CertifiedKey::from_der(
            vec![certificate.into()],
            PrivateKeyDer::Pkcs8(key.serialize_der().into()),
            &rustls::crypto::aws_lc_rs::default_provider(),
        )
        .map_err(LinkError::certificate)?;
        Ok(Leaf { key: Arc::new(key), issued_at: now })
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Identity").finish_non_exhaustive()
    }
}

/// Makes the CA. Ed25519 signs deterministically and the dates are fixed, so one seed always gives the same bytes.
fn make_ca(seed: &[u8]) -> Result<CertifiedIssuer<'static, KeyPair>, LinkError> {
    let pair = Ed25519KeyPair::from_seed_unchecked(seed).map_err(LinkError::certificate)?;
    let pkcs8 = pair.to_pkcs8v1().map_err(LinkError::certificate)?;
    let key = KeyPair::from_pkcs8_der_and_sign_algo(
        &PrivatePkcs8KeyDer::from(pkcs8.as_ref()),
        &rcgen::PKCS_ED25519,
    )
    .map_err(LinkError::certificate)?;
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "deltafan link CA");
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params.not_before = rcgen::date_time_ymd(1970, 1, 1);
    params.not_after = rcgen::date_time_ymd(9999, 12, 31);
    CertifiedIssuer::self_signed(params, key).map_err(LinkError::certificate)
}

#[derive(Debug)]
struct Leaf {
    key: Arc<CertifiedKey>,
    issued_at: SystemTime,
}

/// Renews the leaf when a handshake finds it old. Open links are past their handshake and never notice.
#[derive(Debug)]
pub(super) struct RenewingLeaf {
    identity: Identity,
    leaf: Mutex<Leaf>,
}

impl RenewingLeaf {
    pub(super) fn new(identity: &Identity, now: SystemTime) -> Result<Self, LinkError> {
        Ok(Self { identity: identity.clone(), leaf: Mutex::new(identity.issue_leaf(now)?) })
    }

    fn at(&self, now: SystemTime) -> Arc<CertifiedKey> {
        let mut leaf = self.leaf.lock().unwrap_or_else(PoisonError::into_inner);
        if now.duration_since(leaf.issued_at).is_ok_and(|age| age >= RENEW_AFTER) {
            match self.identity.issue_leaf(now) {
                Ok(renewed) => *leaf = renewed,
                Err(error) => tracing::error!(%error, "cannot renew the link's certificate"),
            }
        }
        leaf.key.clone()
    }
}

impl ResolvesServerCert for RenewingLeaf {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.at(SystemTime::now()))
    }
}

#[cfg(test)]
mod tests {
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::UnixTime;

    use super::*;

    fn is_trusted(identity: &Identity, leaf: &CertifiedKey, now: SystemTime) -> bool {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(identity.ca_der().into()).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider).build().unwrap();
        let now = UnixTime::since_unix_epoch(now.duration_since(SystemTime::UNIX_EPOCH).unwrap());
        verifier.verify_server_cert(&leaf.cert[0], &[], &SERVER_NAME.try_into().unwrap(), &[], now).is_ok()
    }

    #[test]
    fn ca_depends_on_the_secret_alone() {
        let ca = |byte| Identity::from_secret(&[byte; 32]).unwrap().ca_der().to_vec();
        assert_eq!(ca(1), ca(1));
        assert_ne!(ca(1), ca(2));
    }

    #[test]
    fn center_that_runs_for_decades_still_presents_a_valid_leaf() {
        let identity = Identity::from_secret(&[1; 32]).unwrap();
        let start = SystemTime::now();
        let leaves = RenewingLeaf::new(&identity, start).unwrap();
        let first = leaves.at(start);
        assert!(is_trusted(&identity, &first, start));
        assert!(Arc::ptr_eq(&first, &leaves.at(start + DAY / 2)));

        let much_later = start + DAY * 365 * 30;
        assert!(!is_trusted(&identity, &first, much_later));
        assert!(is_trusted(&identity, &leaves.at(much_later), much_later));
    }
}
