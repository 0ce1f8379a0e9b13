//! Reaching a TCP port through an HTTP proxy.

use std::error::Error;
use std::iter::successors;
use std::sync::Arc;

use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::net::TcpStream;
use tower_service::Service;

use super::LinkError;

/// Which addresses are reached through a proxy. By default, none is.
#[derive(Debug, Clone)]
pub struct Proxy {
    /// `None` if the proxy's URL is malformed.
    matcher: Option<Arc<Matcher>>,
}

impl Default for Proxy {
    fn default() -> Self {
        Self::new("", "")
    }
}

impl Proxy {
    /// Takes the values of `HTTPS_PROXY` and `NO_PROXY`. A wrong URL is reported when TCP is tried, so it does
    /// not stop a relay that has no need of it.
    pub fn new(url: &str, exceptions: &str) -> Self {
        let matcher = Matcher::builder().https(url).no(exceptions).build_strict();
        Self { matcher: matcher.ok().map(Arc::new) }
    }

    /// The proxy that the process's environment names.
    pub fn from_env() -> Self {
        let first = |names: &[&str]| {
            names.iter().find_map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
        };
        Self::new(
            &first(&["HTTPS_PROXY", "https_proxy", "ALL_PROXY", "all_proxy"]).unwrap_or_default(),
            &first(&["NO_PROXY", "no_proxy"]).unwrap_or_default(),
        )
    }

    /// The way to `HOST:PORT`, or `None` if that is to be reached directly.
    pub(super) fn route_to(&self, address: &str) -> Result<Option<Route>, LinkError> {
        let matcher = self.matcher.as_ref().ok_or(LinkError::ProxyUrl)?;
        // A malformed address is dialed directly, so that the resolver reports what is wrong with it.
        let Ok(target) = format!("https://{address}").parse() else { return Ok(None) };
        match matcher.intercept(&target) {
            Some(proxy) if proxy.uri().scheme_str() != Some("http") => Err(LinkError::ProxyUrl),
            proxy => Ok(proxy.map(|proxy| Route { proxy, target })),
        }
    }
}

/// The way through a proxy to one address.
pub(super) struct Route {
    proxy: Intercept,
    target: Uri,
}

impl Route {
    /// Asks the proxy for a connection to the target. The proxy resolves the target's name.
    pub(super) async fn connect(&self) -> Result<TcpStream, LinkError> {
        let mut tunnel = Tunnel::new(self.proxy.uri().clone(), HttpConnector::new());
        if let Some(credentials) = self.proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        let stream = tunnel.call(self.target.clone()).await.map_err(|error| {
            let causes = successors(Some(&error as &dyn Error), |cause| (*cause).source());
            self.failure(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
        })?;
        Ok(stream.into_inner())
    }

    /// The error to report. It names the proxy safely, since the matcher has taken the credentials out of its address.
    pub(super) fn failure(&self, cause: String) -> LinkError {
        let authority = |uri: &Uri| uri.authority().map(ToString::to_string).unwrap_or_default();
        LinkError::Proxy { proxy: authority(self.proxy.uri()), address: authority(&self.target), cause }
    }
}
