//! The HTTP client for each server.
//!
//! Nearly all servers share one client. The exception works around a fault in reqwest: behind a proxy, it takes an IPv6
//! address with its brackets for the TLS server name, and fails. Over a Unix socket it does not. So such a server gets a
//! client of its own, which connects to a private Unix socket that leads through the proxy.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use reqwest::{Client, ClientBuilder};
use tempfile::TempDir;
use tokio::io::copy_bidirectional;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};
use tower_service::Service;
use url::{Host, Url};

const PROXY_TIMEOUT: Duration = Duration::from_secs(30);
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct HttpClients {
    usual: Client,
    dedicated: Vec<DedicatedClient>,
}

/// The client of one server that has an IPv6 address and lies behind a proxy.
#[derive(Debug)]
struct DedicatedClient {
    server: Url,
    client: Client,
    _detour: Detour,
}

impl HttpClients {
    /// `settings` gives what every client has in common, and `failed` turns a cause into the caller's error.
    pub(crate) fn new<E>(
        servers: &[Url],
        settings: impl Fn() -> Result<ClientBuilder, E>,
        failed: impl Fn(String) -> E,
    ) -> Result<Arc<Self>, E> {
        let failed = |error: &dyn std::error::Error| failed(error.source().unwrap_or(error).to_string());
        let build = |settings: ClientBuilder| settings.build().map_err(|error| failed(&error));
        if servers.iter().all(is_loopback) {
            return Ok(Arc::new(Self { usual: build(settings()?.no_proxy())?, dedicated: Vec::new() }));
        }
        let proxies = Matcher::from_env();
        let mut dedicated = Vec::new();
        for server in servers.iter().filter(|server| is_ipv6_with_tls(server)) {
            let target: Uri = server.as_str().parse().map_err(|error| failed(&error))?;
            if let Some(proxy) = proxies.intercept(&target)
                && proxy.uri().scheme_str() == Some("http")
            {
                let detour = Detour::open(proxy, target).map_err(|error| failed(&error))?;
                let client = build(settings()?.unix_socket(detour.socket.clone()))?;
                dedicated.push(DedicatedClient { server: server.clone(), client, _detour: detour });
            }
        }
        Ok(Arc::new(Self { usual: build(settings()?)?, dedicated }))
    }

    /// The client for an address on one of the servers.
    pub(crate) fn to(&self, address: &str) -> &Client {
        let is_on = |server: &Url| Url::parse(address).is_ok_and(|url| url.origin() == server.origin());
        let dedicated = self.dedicated.iter().find(|dedicated| is_on(&dedicated.server));
        dedicated.map_or(&self.usual, |dedicated| &dedicated.client)
    }
}

fn is_ipv6_with_tls(url: &Url) -> bool {
    url.scheme() == "https" && matches!(url.host(), Some(Host::Ipv6(_)))
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        other => other == Some(Host::Domain("localhost")),
    }
}

/// A socket that leads through the proxy to one server, until this is dropped.
#[derive(Debug)]
struct Detour {
    socket: PathBuf,
    _private_dir: TempDir,
    _stop: DropGuard,
}

impl Detour {
    /// The socket is served by a thread of its own, since a client may be made outside a runtime.
    fn open(proxy: Intercept, target: Uri) -> io::Result<Self> {
        let dir = tempfile::Builder::new()
            .prefix("deltafan")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        let socket = dir.path().join("proxy");
        let stop = CancellationToken::new();
        let listener = std::os::unix::net::UnixListener::bind(&socket)?;
        listener.set_nonblocking(true)?;
        let serving = stop.clone().run_until_cancelled_owned(async move {
            let listener = UnixListener::from_std(listener)?;
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(tokio::spawn(carry(stream, proxy.clone(), target.clone()))),
                    Err(_) => sleep(PAUSE_AFTER_FAILED_ACCEPT).await,
                }
            }
        });
        std::thread::Builder::new().name("proxy".into()).spawn(
            || -> io::Result<Option<io::Result<()>>> {
                Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serving))
            },
        )?;
        Ok(Self { socket, _private_dir: dir, _stop: stop.drop_guard() })
    }
}

/// Carries one connection through the proxy to `target`.
async fn carry(mut stream: UnixStream, proxy: Intercept, target: Uri) {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let mut tunnel = Tunnel::new(proxy.uri().clone(), connector);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    match timeout(PROXY_TIMEOUT, tunnel.call(target)).await {
        Ok(Ok(onward)) => drop(copy_bidirectional(&mut stream, &mut onward.into_inner()).await),
        Ok(Err(cause)) => tracing::warn!(proxy = %proxy.uri(), %cause, "the proxy made no connection"),
        Err(_timed_out) => {}
    }
}
