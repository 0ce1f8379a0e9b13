//! Checking a PostgreSQL server's certificate as far as `sslmode` asks.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::UrlError;

/// What is checked of the server's certificate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verification {
    None,
    Issuer,
    IssuerAndName,
}

/// The files that a URL names.
#[derive(Default)]
pub(super) struct TlsOptions {
    /// Without it, the system's roots.
    pub(super) roots: Option<PathBuf>,
    pub(super) client_cert: Option<PathBuf>,
    pub(super) client_key: Option<PathBuf>,
}

impl TlsOptions {
    pub(super) fn connector(&self, verification: Verification) -> Result<MakeRustlsConnect, UrlError> {
        let trusted = match (&self.roots, verification) {
            (_, Verification::None) => Vec::new(),
            (Some(path), _) => read_pem(path, "sslrootcert")?,
            (None, Verification::IssuerAndName) => rustls_native_certs::load_native_certs().certs,
            // Anyone can get a certificate from a public authority, for some name.
            (None, Verification::Issuer) => {
                return Err(UrlError("sslmode=verify-ca needs sslrootcert".into()));
            }
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier =
            Verifier { verification, trusted, roots, algorithms: provider.signature_verification_algorithms };
        let unusable = |error: rustls::Error| UrlError(format!("its TLS options do not work: {error}"));
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(unusable)?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match (&self.client_cert, &self.client_key) {
            (Some(cert), Some(key)) => {
                let key = read_pem::<PrivateKeyDer>(key, "sslkey")?.swap_remove(0);
                builder.with_client_auth_cert(read_pem(cert, "sslcert")?, key).map_err(unusable)?
            }
            (None, None) => builder.with_no_client_auth(),
            _ => return Err(UrlError("sslcert and sslkey go together".into())),
        };
        config.alpn_protocols = vec![b"postgresql".to_vec()];
        Ok(MakeRustlsConnect::new(config))
    }
}

/// The file's objects of one kind: at least one.
fn read_pem<Object: PemObject>(path: &Path, option: &str) -> Result<Vec<Object>, UrlError> {
    let bytes = deltafan_server::files::read(path).map_err(|error| UrlError(format!("{option}: {error}")))?;
    let pem = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let objects = Object::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    objects
        .filter(|objects| !objects.is_empty())
        .ok_or_else(|| UrlError(format!("{} is not the PEM file that {option} needs", path.display())))
}

#[derive(Debug)]
struct Verifier {
    verification: Verification,
    trusted: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if self.verification == Verification::None {
            return Ok(ServerCertVerified::assertion());
        }
        let parsed = ParsedCertificate::try_from(certificate)?;
        // PostgreSQL's manual has a server present a self-signed CA certificate, which no chain may end in.
        if !self.trusted.contains(certificate) {
            verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
        }
        if self.verification == Verification::IssuerAndName {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
