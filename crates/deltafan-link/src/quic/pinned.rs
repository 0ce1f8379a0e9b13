//! How a relay knows its center: by the CA in its join token alone.

use std::sync::Arc;
use std::time::Duration;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

use super::LinkError;
use super::identity::SERVER_NAME;
use super::parent::PARENT_NAME;

/// Certificates are judged as of the year 2000, in which all of the link's are valid, because a relay's clock may
/// be years off. Expiry would protect little: the key of the center's leaf lies beside the CA's own.
const JUDGED_AT: Duration = Duration::from_secs(946_684_800);

/// TLS that trusts only the leaves of one CA.
pub(super) fn client_tls(ca_der: &[u8]) -> Result<ClientConfig, LinkError> {
    client_tls_for(ca_der, &[SERVER_NAME, PARENT_NAME])
}

/// The same, for only the leaves with one of these names.
pub(super) fn client_tls_for(
    ca_der: &[u8],
    names: &'static [&'static str],
) -> Result<ClientConfig, LinkError> {
    let mut roots = RootCertStore::empty();
    roots.add(ca_der.into()).map_err(LinkError::certificate)?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), Arc::clone(&provider));
    let verifier = Pinned(verifier.build().map_err(LinkError::certificate)?, names);
    Ok(ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(LinkError::certificate)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth())
}

/// Expects the name of the center or of a parent, whichever was sent. Firewalls want to see the host that was dialed.
#[derive(Debug)]
struct Pinned(Arc<WebPkiServerVerifier>, &'static [&'static str]);

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        ocsp: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let now = UnixTime::since_unix_epoch(JUDGED_AT);
        let verify_as = |name: &'static str| {
            let name = name.try_into().map_err(|_| Error::UnsupportedNameType)?;
            self.0.verify_server_cert(leaf, intermediates, &name, ocsp, now)
        };
        self.1
            .iter()
            .copied()
            .map(verify_as)
            .reduce(|first, next| first.or_else(|fault| next.or(Err(fault))))
            .unwrap_or(Err(Error::UnsupportedNameType))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
