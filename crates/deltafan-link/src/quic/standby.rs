//! TLS between two centers, on the link's TCP port. A standby forwards API calls over it.
//!
//! Each end shows a leaf of the link's CA, so no certificate has to be supplied and no host name matters. Only a
//! center can make a leaf for a client, so the port opens the API to nobody else.

use std::sync::Arc;

use rcgen::{CertificateParams, ExtendedKeyUsagePurpose, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::server::{ClientHello, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use super::identity::RenewingLeaf;
use super::{Identity, LinkError, pinned};

const ALPN: &[u8] = b"deltafan-standby";

impl Identity {
    /// The TLS settings with which a standby dials the active center's link port.
    pub fn standby_tls(&self) -> Result<ClientConfig, LinkError> {
        let key = KeyPair::generate_for(&rcgen::PKCS_ED25519).map_err(LinkError::certificate)?;
        let mut params = CertificateParams::default();
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let leaf = params.signed_by(&key, &self.ca).map_err(LinkError::certificate)?;
        let mut tls = pinned::client_tls_for(self.ca_der(), &[super::identity::SERVER_NAME])?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let own = CertifiedKey::from_der(vec![leaf.into()], key, tls.crypto_provider());
        tls.client_auth_cert_resolver =
            Arc::new(SingleCertAndKey::from(own.map_err(LinkError::certificate)?));
        tls.alpn_protocols = vec![ALPN.to_vec()];
        Ok(tls)
    }
}

pub(super) fn server_tls(identity: &Identity) -> Result<ServerConfig, LinkError> {
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add(identity.ca_der().into()).map_err(LinkError::certificate)?;
    let standbys = WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&provider)).build();
    let mut tls = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(LinkError::certificate)?
        .with_client_cert_verifier(standbys.map_err(LinkError::certificate)?)
        .with_cert_resolver(Arc::new(RenewingLeaf::new(identity, std::time::SystemTime::now())?));
    tls.alpn_protocols = vec![ALPN.to_vec()];
    Ok(tls)
}

/// Whether a handshake on the link's TCP port is from a standby, and not from a relay.
pub(super) fn is_asked_for(hello: &ClientHello<'_>) -> bool {
    hello.alpn().is_some_and(|mut offered| offered.any(|name| name == ALPN))
}
