//! The flags that both servers take.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::settings::parse_duration;
use crate::{LogLevel, TlsError, reloading_tls_config};

// Flattened into each server's configuration. A doc comment here would become its `--help` text.
#[derive(Debug, Clone, clap::Args)]
pub struct ServerFlags {
    /// Serve HTTPS with this PEM certificate chain, read again whenever it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,

    /// The PEM private key of --tls-cert
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,

    /// Allow plain HTTP beyond loopback, because a proxy in front terminates TLS
    #[arg(long)]
    pub behind_proxy: bool,

    /// The longest that a shutdown may take
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_duration)]
    pub drain: Duration,

    /// The least severe events to log
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    pub log: LogLevel,

    /// Log one JSON object a line
    #[arg(long)]
    pub log_json: bool,
}

impl ServerFlags {
    /// The TLS configuration that the flags ask for, if any. See [`reloading_tls_config`].
    pub fn tls_config(&self) -> Result<Option<Arc<rustls::ServerConfig>>, TlsError> {
        let files = self.tls_cert.as_deref().zip(self.tls_key.as_deref());
        files.map(|(cert, key)| reloading_tls_config(cert, key)).transpose()
    }

    /// Whether tokens are protected on their way here, by this server or by a proxy.
    pub(crate) fn is_encrypted(&self) -> bool {
        self.tls_cert.is_some() || self.behind_proxy
    }
}
