//! Registering metrics, and the response to `GET /metrics`.

use std::net::IpAddr;

use http::request::Parts;
use http::uri::Authority;
use http::{Version, header};
use prometheus::core::Collector;
use prometheus::{Registry, TextEncoder};

use crate::flags::ServerFlags;
use crate::listener::Listener;

/// The `Content-Type` of what [`render`] returns.
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Decides which requests for the metrics need a token.
#[derive(Debug, Clone, Copy)]
pub struct Access {
    /// The server listens on loopback, and no proxy is known to stand before it.
    is_private: bool,
}

impl Access {
    pub fn of(listener: &Listener, flags: &ServerFlags) -> Self {
        Self { is_private: listener.is_loopback() && !flags.behind_proxy }
    }

    /// Every request needs a token, unless it began on this machine.
    ///
    /// A request that a local proxy passes on also comes from loopback. It can be told apart because proxies add
    /// a header, keep the public `Host`, or speak HTTP/1.0.
    pub fn needs_token(self, request: &Parts) -> bool {
        let is_forwarded = request.headers.keys().map(|name| name.as_str()).any(|name| {
            matches!(name, "forwarded" | "via" | "x-real-ip") || name.starts_with("x-forwarded-")
        });
        let authority =
            request.headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let names_loopback = authority.is_some_and(|authority| {
            let host = authority.host().trim_matches(['[', ']']);
            host.eq_ignore_ascii_case("localhost")
                || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
        });
        !self.is_private || is_forwarded || !names_loopback || request.version < Version::HTTP_11
    }
}

/// Adds a metric to `registry`, and returns it.
///
/// # Panics
///
/// If its name or labels are invalid or taken, which no outside input can cause.
pub fn register<Metric: Collector + Clone + 'static>(
    registry: &Registry,
    metric: prometheus::Result<Metric>,
) -> Metric {
    let registered = metric.and_then(|metric| registry.register(Box::new(metric.clone())).map(|()| metric));
    registered.expect("the metrics' names are valid and distinct")
}

/// Every metric of `registry`, in Prometheus's text format.
pub fn render(registry: &Registry) -> String {
    TextEncoder::new().encode_to_string(&registry.gather()).unwrap_or_else(|error| {
        tracing::error!(%error, "cannot encode the metrics");
        String::new()
    })
}
