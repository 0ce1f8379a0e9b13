//! TLS from certificate files that may be renewed while the server runs.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use crate::files::{self, FileError};

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Why certificate files cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// One of the files cannot be read.
    #[error(transparent)]
    File(#[from] FileError),
    /// The file that `--tls-cert` names holds no certificate.
    #[error("{} holds no valid PEM certificate", .0.display())]
    NoCertificate(PathBuf),
    /// The file that `--tls-key` names holds no usable key.
    #[error("{} holds no valid, unencrypted PEM private key", .0.display())]
    NoKey(PathBuf),
    /// The certificate and the key do not belong together, or are of a kind that is not supported.
    #[error("cannot use the certificate in {} with the key in {}: {cause}", cert.display(), key.display())]
    Unusable { cert: PathBuf, key: PathBuf, cause: rustls::Error },
}

/// A TLS configuration for HTTP/1.1 whose certificate follows the files.
///
/// A change reaches new connections within about a second and leaves open ones alone. While the
/// files are unusable, as between the two writes of a renewal, the last good pair stays in use.
/// The task that watches them runs on the current tokio runtime and ends with the configuration.
pub fn reloading_tls_config(cert: &Path, key: &Path) -> Result<Arc<ServerConfig>, TlsError> {
    let files = CertificateFiles { cert: cert.into(), key: key.into() };
    let current = Arc::new(CurrentCertificate(ArcSwap::from_pointee(files.load()?)));
    let mut config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
        .with_safe_default_protocol_versions()
        .map_err(|cause| files.unusable(cause))?
        .with_no_client_auth()
        .with_cert_resolver(current.clone());
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    tokio::spawn(keep_reloading(files, Arc::downgrade(&current)));
    Ok(Arc::new(config))
}

#[derive(Debug)]
struct CurrentCertificate(ArcSwap<CertifiedKey>);

impl ResolvesServerCert for CurrentCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.load_full())
    }
}

#[derive(Clone)]
struct CertificateFiles {
    cert: PathBuf,
    key: PathBuf,
}

impl CertificateFiles {
    fn load(&self) -> Result<CertifiedKey, TlsError> {
        let chain = CertificateDer::pem_slice_iter(&read_pem(&self.cert)?)
            .collect::<Result<Vec<_>, _>>()
            .ok()
            .filter(|chain| !chain.is_empty())
            .ok_or_else(|| TlsError::NoCertificate(self.cert.clone()))?;
        let key = PrivateKeyDer::from_pem_slice(&read_pem(&self.key)?)
            .map_err(|_| TlsError::NoKey(self.key.clone()))?;
        CertifiedKey::from_der(chain, key, &default_provider()).map_err(|cause| self.unusable(cause))
    }

    fn unusable(&self, cause: rustls::Error) -> TlsError {
        TlsError::Unusable { cert: self.cert.clone(), key: self.key.clone(), cause }
    }
}

fn read_pem(path: &Path) -> Result<Vec<u8>, FileError> {
    let bytes = files::read(path)?;
    Ok(bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).to_vec())
}

/// Keeps `current` equal to the files. It polls, because Kubernetes renews a secret by swapping a symbolic link,
/// which file events miss.
async fn keep_reloading(files: CertificateFiles, current: Weak<CurrentCertificate>) {
    let mut was_usable = true;
    loop {
        tokio::time::sleep(RELOAD_INTERVAL).await;
        let files = files.clone();
        let Ok(loaded) = tokio::task::spawn_blocking(move || files.load()).await else { return };
        let Some(current) = current.upgrade() else { return };
        let is_usable = loaded.is_ok();
        match loaded {
            Ok(renewed) if renewed.cert != current.0.load().cert => {
                current.0.store(Arc::new(renewed));
                tracing::info!("loaded a renewed TLS certificate");
            }
            Err(error) if was_usable => tracing::warn!(%error, "keeping the previous TLS certificate"),
            _ => {}
        }
        was_usable = is_usable;
    }
}
