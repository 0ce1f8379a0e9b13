//! The HTTP client for each server.
//!
//! Behind a proxy, reqwest takes an IPv6 address with its brackets for the TLS server name, and fails. Over a
//! Unix socket it does not. So such a server gets a client of its own, whose socket leads through the proxy.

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
    own: Vec<(Url, Client, Detour)>,
}

impl HttpClients {
    /// `settings` gives what every client has in common, and `failed` words an error.
    pub(crate) fn new<E>(
        servers: &[Url],
        settings: impl Fn() -> Result<ClientBuilder, E>,
        failed: impl Fn(String) -> E,
    ) -> Result<Arc<Self>, E> {
        let failed = |error: &dyn std::error::Error| failed(error.source().unwrap_or(error).to_string());
        let build = |settings: ClientBuilder| settings.build().map_err(|error| failed(&error));
        if servers.iter().all(is_loopback) {
            return Ok(Arc::new(Self { usual: build(settings()?.no_proxy())?, own: Vec::new() }));
        }
        let (proxies, mut own) = (Matcher::from_env(), Vec::new());
        for server in
            servers.iter().filter(|it| it.scheme() == "https" && matches!(it.host(), Some(Host::Ipv6(_))))
        {
            let target: Uri = server.as_str().parse().map_err(|error| failed(&error))?;
            if let Some(proxy) = proxies.intercept(&target).filter(|it| it.uri().scheme_str() == Some("http"))
            {
                let detour = Detour::open(proxy, target).map_err(|error| failed(&error))?;
                own.push((server.clone(), build(settings()?.unix_socket(detour.socket.clone()))?, detour));
            }
        }
        Ok(Arc::new(Self { usual: build(settings()?)?, own }))
    }

    /// The client for an address on one of the servers.
    pub(crate) fn to(&self, address: &str) -> &Client {
        let is_on = |server: &Url| Url::parse(address).is_ok_and(|it| it.origin() == server.origin());
        self.own.iter().find(|(server, ..)| is_on(server)).map_or(&self.usual, |(_, client, _)| client)
    }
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
    /// It has a thread, since a client may be made outside a runtime.
    fn open(proxy: Intercept, target: Uri) -> io::Result<Self> {
        let dir = tempfile::Builder::new()
            .prefix("deltafan")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        let (socket, stop) = (dir.path().join("proxy"), CancellationToken::new());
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
        Err(_) => {}
    }
}
