//! The certificate of a local run, and TLS settings for both ends.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use deltafan_tls::{Checks, Verifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ServerConfig};

/// A self-signed certificate for the loopback address, in PEM files.
#[derive(Clone, Debug, clap::Args)]
#[group(requires_all = ["tls_cert", "tls_key"])]
pub(crate) struct Certificate {
    #[arg(long, required = false)]
    pub(crate) tls_cert: PathBuf,
    #[arg(long, required = false)]
    pub(crate) tls_key: PathBuf,
}

impl Certificate {
    pub(crate) fn create(directory: &Path) -> Result<Self> {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        let files = Self { tls_cert: directory.join("cert.pem"), tls_key: directory.join("key.pem") };
        fs::write(&files.tls_cert, issued.cert.pem())?;
        fs::write(&files.tls_key, issued.signing_key.serialize_pem())?;
        Ok(files)
    }

    /// The flags with which a relay or the floor serves this certificate.
    pub(crate) fn flags(&self) -> [String; 2] {
        [format!("--tls-cert={}", self.tls_cert.display()), format!("--tls-key={}", self.tls_key.display())]
    }

    pub(crate) fn server_config(&self) -> Result<Arc<ServerConfig>> {
        let chain = vec![CertificateDer::from_pem_file(&self.tls_cert)?];
        let key = PrivateKeyDer::from_pem_file(&self.tls_key)?;
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
        Ok(Arc::new(builder.with_no_client_auth().with_single_cert(chain, key)?))
    }
}

/// Trusts the certificates in `ca_file`, or else the system's.
pub(crate) fn client_config(ca_file: Option<&Path>) -> Result<Arc<ClientConfig>> {
    let verifier = match ca_file {
        Some(file) => Verifier::from_file(file, Checks::IssuerAndName)?,
        None => Verifier::new(rustls_native_certs::load_native_certs().certs, Checks::IssuerAndName),
    };
    let mut config = verifier.into_builder().with_no_client_auth();
    // Real edges share no sessions, so each pays for a full handshake.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config))
}

fn provider() -> Arc<CryptoProvider> {
    aws_lc_rs::default_provider().into()
}
