//! Checking a PostgreSQL server's certificate as far as `sslmode` asks.

use std::path::{Path, PathBuf};

use deltafan_tls::{Checks, Verifier};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::UrlError;

/// The files that a URL names.
#[derive(Default)]
pub(super) struct TlsOptions {
    /// The certificates to trust. Without this file, the system's are trusted.
    pub(super) roots: Option<PathBuf>,
    pub(super) client_cert: Option<PathBuf>,
    pub(super) client_key: Option<PathBuf>,
}

impl TlsOptions {
    pub(super) fn connector(&self, checks: Checks) -> Result<MakeRustlsConnect, UrlError> {
        let trusted = match (&self.roots, checks) {
            (_, Checks::None) => Vec::new(),
            (Some(path), _) => read_pem(path, "sslrootcert")?,
            (None, Checks::IssuerAndName) => rustls_native_certs::load_native_certs().certs,
            // Checking only the issuer against the system's roots proves nothing, since anyone can get a certificate there.
            (None, Checks::Issuer) => return Err(UrlError("sslmode=verify-ca needs sslrootcert".into())),
        };
        let unusable = |error: rustls::Error| UrlError(format!("its TLS options do not work: {error}"));
        let builder = Verifier::new(trusted, checks).into_builder();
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

/// Reads the objects of one kind from a PEM file, and refuses a file that has none.
fn read_pem<Object: PemObject>(path: &Path, option: &str) -> Result<Vec<Object>, UrlError> {
    let bytes = deltafan_server::files::read(path).map_err(|error| UrlError(format!("{option}: {error}")))?;
    let pem = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let objects = Object::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    objects
        .filter(|objects| !objects.is_empty())
        .ok_or_else(|| UrlError(format!("{} is not the PEM file that {option} needs", path.display())))
}
