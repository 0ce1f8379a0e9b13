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

/// Certificates are checked as of the year 2000, in which all of the link's are valid, because a relay's clock may be
/// years off. Expiry would protect little, since whoever can steal the key of the center's leaf can steal the CA's too.
const JUDGED_AT: Duration = Duration::from_secs(946_684_800);

/// TLS that trusts only the leaves of one CA.
pub(super) fn client_tls(ca_der: &[u8]) -> Result<ClientConfig, LinkError> {
    client_tls_for(ca_der, &[SERVER_NAME, PARENT_NAME])
}

/// TLS that trusts only the leaves of one CA that have one of these names.
pub(super) fn client_tls_for(
    ca_der: &[u8],
    names: &'static [&'static str],
) -> Result<ClientConfig, LinkError> {
    let mut roots = RootCertStore::empty();
    roots.add(ca_der.into()).map_err(LinkError::certificate)?;
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), Arc::clone(&provider));
    let verifier = Pinned { inner: verifier.build().map_err(LinkError::certificate)?, names };
    Ok(ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(LinkError::certificate)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth())
}

/// Checks a certificate against fixed names, and not against the name that the handshake asked for. That one is the
/// host that was dialed, because firewalls want to see it.
#[derive(Debug)]
struct Pinned {
    inner: Arc<WebPkiServerVerifier>,
    names: &'static [&'static str],
}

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
        let mut first_fault = None;
        for name in self.names {
            let name = ServerName::try_from(*name).map_err(|_| Error::UnsupportedNameType)?;
            match self.inner.verify_server_cert(leaf, intermediates, &name, ocsp, now) {
                Ok(verified) => return Ok(verified),
                Err(fault) => first_fault = first_fault.or(Some(fault)),
            }
        }
        Err(first_fault.unwrap_or(Error::UnsupportedNameType))
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.inner.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.inner.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.inner.supported_verify_schemes()
    }
}
