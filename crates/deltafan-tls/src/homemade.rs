//! Certificates as `openssl` makes them: of version 1, or marked as an authority, or with only a common name.
//!
//! No chain is built here. Such a certificate must be trusted itself, or be signed directly by one that is.

use rustls::client::verify_server_name;
use rustls::pki_types::{
    CertificateDer, ServerName, SignatureVerificationAlgorithm, SubjectPublicKeyInfoDer, UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, Error};
use x509_cert::der::asn1::{AnyRef, ObjectIdentifier};
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::oid::db::rfc5280::ID_KP_SERVER_AUTH;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::{BasicConstraints, ExtendedKeyUsage, KeyUsage, NameConstraints, SubjectAltName};
use x509_cert::spki::AlgorithmIdentifierOwned;
use x509_cert::{Certificate, Version};

/// A certificate with a critical extension other than these is refused.
const UNDERSTOOD: [ObjectIdentifier; 4] =
    [BasicConstraints::OID, ExtendedKeyUsage::OID, KeyUsage::OID, SubjectAltName::OID];

type Algorithm = &'static dyn SignatureVerificationAlgorithm;

pub(crate) struct Homemade<'a> {
    der: &'a CertificateDer<'a>,
    parsed: Certificate,
}

impl<'a> Homemade<'a> {
    pub(crate) fn parse(der: &'a CertificateDer<'a>) -> Option<Self> {
        Some(Self { der, parsed: Certificate::from_der(der).ok()? })
    }

    pub(crate) fn is_version_1(&self) -> bool {
        self.parsed.tbs_certificate.version == Version::V1
    }

    pub(crate) fn is_authority(&self) -> bool {
        matches!(self.parsed.tbs_certificate.get::<BasicConstraints>(), Ok(Some((_, constraints))) if constraints.ca)
    }

    pub(crate) fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'static>> {
        self.parsed.tbs_certificate.subject_public_key_info.to_der().ok().map(Into::into)
    }

    pub(crate) fn has_signed(&self, message: &[u8], signature: &[u8], algorithms: &[Algorithm]) -> bool {
        let key = &self.parsed.tbs_certificate.subject_public_key_info;
        algorithms.iter().any(|algorithm| {
            is_same(&key.algorithm, &algorithm.public_key_alg_id())
                && algorithm.verify_signature(key.subject_public_key.raw_bytes(), message, signature).is_ok()
        })
    }

    /// Whether it is one of `trusted`, or signed by one of them.
    pub(crate) fn is_vouched_for(&self, trusted: &[CertificateDer<'_>], algorithms: &[Algorithm]) -> bool {
        if trusted.iter().any(|der| der[..] == self.der[..]) {
            return true;
        }
        let Certificate { tbs_certificate: body, signature_algorithm, signature } = &self.parsed;
        let Ok(signed) = body.to_der() else { return false };
        let mut algorithms = algorithms.to_vec();
        algorithms.retain(|algorithm| is_same(signature_algorithm, &algorithm.signature_alg_id()));
        trusted.iter().filter_map(Homemade::parse).any(|issuer| {
            issuer.parsed.tbs_certificate.subject == body.issuer
                && issuer.may_issue_any_name()
                && issuer.has_signed(&signed, signature.raw_bytes(), &algorithms)
        })
    }

    /// Checks its dates, its purpose and, if one is given, its name.
    pub(crate) fn check(&self, name: Option<&ServerName<'_>>, time: UnixTime) -> Result<(), Error> {
        let body = &self.parsed.tbs_certificate;
        let not_before = UnixTime::since_unix_epoch(body.validity.not_before.to_unix_duration());
        let not_after = UnixTime::since_unix_epoch(body.validity.not_after.to_unix_duration());
        let is_for_servers = (body.get::<ExtendedKeyUsage>())
            .is_ok_and(|found| found.is_none_or(|(_, purposes)| purposes.0.contains(&ID_KP_SERVER_AUTH)));
        let fault = match name {
            _ if time < not_before => CertificateError::NotValidYetContext { time, not_before },
            _ if time > not_after => CertificateError::ExpiredContext { time, not_after },
            _ if !is_for_servers => CertificateError::InvalidPurpose,
            _ if self
                .extensions()
                .any(|extension| extension.critical && !UNDERSTOOD.contains(&extension.extn_id)) =>
            {
                CertificateError::UnhandledCriticalExtension
            }
            Some(name) if self.has(SubjectAltName::OID) => {
                return verify_server_name(&ParsedCertificate::try_from(self.der)?, name);
            }
            Some(name) if !self.has_common_name(name) => CertificateError::NotValidForNameContext {
                expected: name.to_owned(),
                presented: vec![body.subject.to_string()],
            },
            _ => return Ok(()),
        };
        Err(fault.into())
    }

    /// Whether it may sign certificates without limits on their names. This module cannot check such limits.
    fn may_issue_any_name(&self) -> bool {
        let body = &self.parsed.tbs_certificate;
        let is_old_root = self.is_version_1() && body.subject == body.issuer;
        (self.is_authority() || is_old_root)
            && !self.has(NameConstraints::OID)
            && body.get::<KeyUsage>().is_ok_and(|found| found.is_none_or(|(_, usage)| usage.key_cert_sign()))
    }

    fn has_common_name(&self, name: &ServerName<'_>) -> bool {
        let mut attributes = self.parsed.tbs_certificate.subject.0.iter().flat_map(|part| part.0.iter());
        let Some(common) = attributes.rfind(|attribute| attribute.oid == COMMON_NAME) else {
            return false;
        };
        let common = common.value.value();
        let wanted = name.to_str();
        match (common.strip_prefix(b"*."), name) {
            (Some(domain), ServerName::DnsName(_)) => wanted
                .split_once('.')
                .is_some_and(|(_, rest)| rest.contains('.') && domain.eq_ignore_ascii_case(rest.as_bytes())),
            _ => common.eq_ignore_ascii_case(wanted.as_bytes()),
        }
    }

    fn has(&self, id: ObjectIdentifier) -> bool {
        self.extensions().any(|extension| extension.extn_id == id)
    }

    fn extensions(&self) -> impl Iterator<Item = &Extension> {
        self.parsed.tbs_certificate.extensions.iter().flatten()
    }
}

/// Compares a certificate's identifier of an algorithm with one from rustls, which lacks the DER tag and length.
fn is_same(identifier: &AlgorithmIdentifierOwned, content: &[u8]) -> bool {
    identifier.to_der().is_ok_and(|der| AnyRef::from_der(&der).is_ok_and(|whole| whole.value() == content))
}
