//! `postgres://` URLs, with the TLS options of libpq, which the driver does not know.

use std::net::IpAddr;
use std::time::Duration;

use deltafan_tls::Checks;
use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};

use super::tls::TlsOptions;
use super::{Database, Server};

const DEFAULT_PORT: u16 = 5432;
const KEEPALIVE_IDLE: Duration = Duration::from_secs(30);

/// Why a URL cannot be used. It never quotes the URL, which may hold a password.
#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot use the PostgreSQL URL: {0}")]
pub struct UrlError(pub(super) String);

pub(super) fn parse(url: &str) -> Result<Database, UrlError> {
    let url = url.trim();
    if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
        return Err(UrlError("write it as postgres://USER:PASSWORD@HOST:PORT/DATABASE".into()));
    }
    let (base, query) = url.split_once('?').unwrap_or((url, ""));
    let mut tls = TlsOptions::default();
    let mut mode = None;
    let mut for_driver = Vec::new();
    for option in query.split('&').filter(|option| !option.is_empty()) {
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        let value = percent_decode_str(value).decode_utf8_lossy().into_owned();
        match name {
            "sslmode" => mode = Some(value.to_ascii_lowercase()),
            "sslrootcert" => tls.roots = (!value.is_empty()).then(|| value.into()),
            "sslcert" => tls.client_cert = Some(value.into()),
            "sslkey" => tls.client_key = Some(value.into()),
            _ => for_driver.push(option),
        }
    }
    let config: Config =
        format!("{base}?{}", for_driver.join("&")).parse().map_err(|error: tokio_postgres::Error| {
            UrlError(std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string))
        })?;
    if config.get_hosts().is_empty() {
        return Err(UrlError("it names no host".into()));
    }

    let Security { ssl_mode, checks } = security(&config, mode.as_deref(), &mut tls)?;
    let hosts = (0..config.get_hosts().len()).map(|index| one_host(&config, index, ssl_mode)).collect();
    Ok(Database { hosts, tls: tls.connector(checks)? })
}

/// Whether the connection is encrypted, and how much of the server's certificate is checked.
struct Security {
    ssl_mode: SslMode,
    checks: Checks,
}

/// Works out what `sslmode` asks for. The default is `verify-full`, or `prefer` if all hosts are local and no
/// `sslrootcert` is given.
///
/// `sslrootcert=system` names no file, so this takes it out of `tls`.
fn security(config: &Config, mode: Option<&str>, tls: &mut TlsOptions) -> Result<Security, UrlError> {
    let is_local =
        config.get_hosts().iter().all(is_local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback);
    let default_mode = if is_local && tls.roots.is_none() { "prefer" } else { "verify-full" };
    // This comes after the default is chosen, so that `sslrootcert=system` also asks for `verify-full`.
    let trusts_system = tls.roots.take_if(|path| path.as_os_str() == "system").is_some();
    let (ssl_mode, checks) = match mode.unwrap_or(default_mode) {
        weak @ ("disable" | "prefer" | "require" | "verify-ca") if trusts_system => {
            return Err(UrlError(format!(
                "sslmode={weak} would not check the server against sslrootcert=system; use sslmode=verify-full"
            )));
        }
        "disable" => (SslMode::Disable, Checks::None),
        "prefer" => (SslMode::Prefer, Checks::None),
        "require" if tls.roots.is_none() => (SslMode::Require, Checks::None),
        "require" | "verify-ca" => (SslMode::Require, Checks::Issuer),
        "verify-full" => (SslMode::Require, Checks::IssuerAndName),
        other => {
            return Err(UrlError(format!(
                "sslmode is disable, prefer, require, verify-ca or verify-full, not {other:?}"
            )));
        }
    };
    Ok(Security { ssl_mode, checks })
}

fn is_local(host: &Host) -> bool {
    match host {
        Host::Tcp(name) => {
            name == "localhost" || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
        }
        Host::Unix(_) => true,
    }
}

/// The driver tries hosts in turn, and would wait on a silent one for ever. So each gets its own configuration, and the
/// caller times out each one. The URL's `connect_timeout` is therefore ignored. So is `target_session_attrs`, since
/// only a server that takes writes is of use.
fn one_host(all: &Config, index: usize, ssl_mode: SslMode) -> Server {
    let port = all.get_ports().get(index).or(all.get_ports().first()).copied().unwrap_or(DEFAULT_PORT);
    let mut one = Config::new();
    let address = match &all.get_hosts()[index] {
        Host::Tcp(name) => {
            one.host(name).ssl_mode(ssl_mode).ssl_negotiation(all.get_ssl_negotiation());
            format!("{name}:{port}")
        }
        Host::Unix(dir) => {
            one.host_path(dir).ssl_mode(SslMode::Disable);
            format!("{}:{port}", dir.display())
        }
    };
    one.port(port)
        .application_name(all.get_application_name().unwrap_or("deltafan"))
        .channel_binding(all.get_channel_binding())
        .target_session_attrs(TargetSessionAttrs::ReadWrite)
        .keepalives_idle(all.get_keepalives_idle().min(KEEPALIVE_IDLE));
    if let Some(address) = all.get_hostaddrs().get(index) {
        one.hostaddr(*address);
    }
    if let Some(user) = all.get_user() {
        one.user(user);
    }
    if let Some(password) = all.get_password() {
        one.password(password);
    }
    if let Some(name) = all.get_dbname() {
        one.dbname(name);
    }
    if let Some(options) = all.get_options() {
        one.options(options);
    }
    Server { address, config: one }
}
