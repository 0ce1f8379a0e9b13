//! This crate owns the check of a server's certificate against a file that the user names. It must know nothing
//! of connections, nor of the protocol that runs over them.
//!
//! rustls keeps to the rules of the public web. Certificates made by hand with `openssl` often break those rules,
//! though curl and libpq accept them. So where rustls refuses a certificate, the module `homemade` checks it again.

mod homemade;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{WantsClientCert, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, RootCertStore,
    SignatureScheme,
};

use self::homemade::Homemade;

/// Why a file of trusted certificates cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {}: {cause}", path.display())]
pub struct CaFileError {
    path: PathBuf,
    cause: String,
}

/// What is checked of a server's certificate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checks {
    /// Only that the server has the certificate's key.
    None,
    /// Also that the certificate is in date, and is trusted or comes from one that is.
    Issuer,
    /// Also that it names the server.
    IssuerAndName,
}

/// Decides whether to trust a server.
#[derive(Debug)]
pub struct Verifier {
    checks: Checks,
    trusted: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// Trusts these authorities, or servers' own certificates.
    pub fn new(trusted: Vec<CertificateDer<'static>>, checks: Checks) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(trusted.iter().cloned());
        Self {
            checks,
            trusted,
            roots,
            algorithms: aws_lc_rs::default_provider().signature_verification_algorithms,
        }
    }

    /// Trusts the certificates in a PEM file.
    pub fn from_file(path: &Path, checks: Checks) -> Result<Self, CaFileError> {
        let unusable = |cause: String| CaFileError { path: path.to_owned(), cause };
        let pem = std::fs::read(path).map_err(|error| unusable(error.to_string()))?;
        let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
        let verifier = Self::new(CertificateDer::pem_slice_iter(pem).flatten().collect(), checks);
        if verifier.roots.is_empty() {
            Err(unusable("it holds no PEM certificate".into()))
        } else {
            Ok(verifier)
        }
    }

    /// The start of a client's configuration, with this verifier.
    pub fn into_builder(self) -> ConfigBuilder<ClientConfig, WantsClientCert> {
        ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .expect("the default provider has the default versions")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(self))
    }
}

/// A client's configuration that trusts what `--ca-file` names.
pub fn trusting(ca_file: &Path) -> Result<ClientConfig, CaFileError> {
    Ok(Verifier::from_file(ca_file, Checks::IssuerAndName)?.into_builder().with_no_client_auth())
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let name = match self.checks {
            Checks::None => return Ok(ServerCertVerified::assertion()),
            Checks::Issuer => None,
            Checks::IssuerAndName => Some(name),
        };
        let all = self.algorithms.all;
        let by_web_rules = ParsedCertificate::try_from(certificate).and_then(|parsed| {
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, all)?;
            name.map_or(Ok(()), |name| verify_server_name(&parsed, name))
        });
        let result = by_web_rules.or_else(|refusal| match Homemade::parse(certificate) {
            Some(own) if own.is_vouched_for(&self.trusted, all) => own.check(name, now),
            // rustls would complain of the certificate's form. What the user must mend is that nothing trusted
            // has signed it.
            Some(own) if own.is_version_1() || own.is_authority() => {
                Err(CertificateError::UnknownIssuer.into())
            }
            _ => Err(refusal),
        });
        result.map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signed, &self.algorithms).or_else(|refusal| {
            let mut schemes = self.algorithms.mapping.iter();
            let found = schemes.find(|(scheme, _)| *scheme == signed.scheme);
            let algorithms = found.map_or(&[][..], |&(_, algorithms)| algorithms);
            // rustls cannot read a certificate of version 1, so the signature is checked with its bare key.
            let own = Homemade::parse(certificate).filter(Homemade::is_version_1);
            let is_valid = own.is_some_and(|own| own.has_signed(message, signed.signature(), algorithms));
            if is_valid { Ok(HandshakeSignatureValid::assertion()) } else { Err(refusal) }
        })
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signed, &self.algorithms).or_else(|refusal| {
            // rustls cannot read a certificate of version 1, so the signature is checked with its bare key.
            let own = Homemade::parse(certificate).filter(Homemade::is_version_1);
            let key = own.and_then(|own| own.public_key()).ok_or(refusal)?;
            rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
        })
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
