//! The flags that both servers take.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::logging::{LogFormat, LogLevel, init_logging_as};
use crate::settings::parse_duration;
use crate::tls::{TlsError, reloading_tls_config};

const TLS: &str = "TLS";
const PROCESS: &str = "Logs and shutdown";

// Each server flattens this into its own flags. A doc comment here would replace the server's `--help` text.
#[derive(Debug, Clone, clap::Args)]
pub struct ServerFlags {
    /// Serve HTTPS with this PEM certificate chain. The file is read again whenever it changes.
    #[arg(long, value_name = "FILE", requires = "tls_key", help_heading = TLS)]
    pub tls_cert: Option<PathBuf>,

    /// Read the PEM private key of --tls-cert from this file.
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = TLS)]
    pub tls_key: Option<PathBuf>,

    /// Allow plain HTTP beyond loopback, because a proxy in front terminates TLS. `/metrics` then needs a
    /// token on loopback too.
    #[arg(long, help_heading = TLS)]
    pub behind_proxy: bool,

    /// Log what is at least this severe. Logs go to standard error.
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true, help_heading = PROCESS)]
    pub log: LogLevel,

    /// Write each line of the log as a JSON object.
    #[arg(long, help_heading = PROCESS)]
    pub log_json: bool,

    /// Let a shutdown take at most this long.
    #[arg(long, value_name = "DURATION", default_value = "10s", help_heading = PROCESS)]
    #[arg(value_parser = parse_duration)]
    pub drain: Duration,
}

impl ServerFlags {
    /// Starts logging as the flags ask. Only the first call in a process has an effect.
    pub fn init_logging(&self) {
        init_logging_as(self.log, if self.log_json { LogFormat::Json } else { LogFormat::Text });
    }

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
