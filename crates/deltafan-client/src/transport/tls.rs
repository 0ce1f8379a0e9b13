//! Checking a relay's certificate on a device whose clock may read 1970.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, SignatureScheme};

use crate::error::Error;

/// Checks certificates as usual, but never at an earlier time than one that is known to have passed, such as the time
/// at which the edge's token was issued.
#[derive(Debug)]
pub(super) struct Verifier {
    usual: Arc<dyn ServerCertVerifier>,
    known_unix_seconds: AtomicU64,
}

impl Verifier {
    /// Trusts the certificates in `ca_file`, or else the system's.
    pub(super) fn new(ca_file: Option<&Path>) -> Result<Arc<Self>, Error> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let usual: Arc<dyn ServerCertVerifier> = match ca_file {
            Some(path) => Arc::new(
                deltafan_tls::Verifier::from_file(path, deltafan_tls::Checks::IssuerAndName)
                    .map_err(|error| Error::Config(error.to_string()))?,
            ),
            None => Arc::new(rustls_platform_verifier::Verifier::new(provider).map_err(cannot_set_up)?),
        };
        Ok(Arc::new(Self { usual, known_unix_seconds: 0.into() }))
    }

    /// Notes that this time has passed, whatever the device's clock says.
    pub(super) fn note_passed(&self, since_epoch: Duration) {
        self.known_unix_seconds.fetch_max(since_epoch.as_secs(), Ordering::Relaxed);
    }

    pub(super) fn client_config(self: Arc<Self>) -> Result<ClientConfig, Error> {
        let builder =
            ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().map_err(cannot_set_up)?;
        let mut config = builder.dangerous().with_custom_certificate_verifier(self).with_no_client_auth();
        // The application may have given reqwest HTTP/2, in which no connection becomes a WebSocket.
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(config)
    }
}

fn cannot_set_up(cause: impl std::fmt::Display) -> Error {
    Error::Config(format!("cannot set up TLS: {cause}"))
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let known =
            UnixTime::since_unix_epoch(Duration::from_secs(self.known_unix_seconds.load(Ordering::Relaxed)));
        let verify_at = |time| self.usual.verify_server_cert(own, chain, name, ocsp, time);
        match verify_at(now.max(known)) {
            // The clock is plainly wrong. Any amount of time may have passed, and the certificate may have been renewed.
            Err(rustls::Error::InvalidCertificate(CertificateError::NotValidYetContext {
                not_before,
                ..
            })) if now < known => verify_at(not_before),
            result => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.usual.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
