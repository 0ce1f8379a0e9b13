//! A throwaway CA and a certificate for loopback.

use std::ops::Range;
use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::CertificateDer;

/// PEM files for `localhost` and `127.0.0.1`, also as an IPv6 address.
#[derive(Clone)]
pub(crate) struct Certificate {
    pub(crate) ca_file: String,
    pub(crate) cert_file: String,
    pub(crate) key_file: String,
    pub(crate) ca: CertificateDer<'static>,
}

impl Certificate {
    /// Writes the files into `dir`. A second call replaces them, under a new CA.
    pub(crate) fn issue(dir: &Path) -> Self {
        Self::issue_for(dir, 1975..4096)
    }

    /// The same, valid from the start of one year to the start of another.
    pub(crate) fn issue_for(dir: &Path, years: Range<i32>) -> Self {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "test CA");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let mut leaf =
            CertificateParams::new(["localhost", "127.0.0.1", "::ffff:127.0.0.1"].map(str::to_owned))
                .unwrap();
        [leaf.not_before, leaf.not_after] =
            [years.start, years.end].map(|year| rcgen::date_time_ymd(year, 1, 1));
        let leaf = leaf.signed_by(&key, &authority).unwrap();

        std::fs::create_dir_all(dir).unwrap();
        let write = |name: &str, pem: String| {
            std::fs::write(dir.join(name), pem).unwrap();
            dir.join(name).to_str().unwrap().to_owned()
        };
        Self {
            ca_file: write("ca.pem", authority.pem()),
            cert_file: write("cert.pem", leaf.pem()),
            key_file: write("key.pem", key.serialize_pem()),
            ca: authority.der().clone(),
        }
    }
}
