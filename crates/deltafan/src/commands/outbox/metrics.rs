//! The outbox's metrics, and the listener for them.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use deltafan_server::{Listener, ServeLimits, metrics, serve};
use prometheus::{Gauge, IntCounter, Registry};
use tokio_util::sync::CancellationToken;

/// A few scrapers, and no drain to wait for.
const LIMITS: ServeLimits =
    ServeLimits { max_connections: 64, head_timeout: Duration::from_secs(10), drain: Duration::ZERO };

pub(super) struct Metrics {
    pub(super) published: IntCounter,
    pub(super) set_aside: IntCounter,
    pub(super) lag_seconds: Gauge,
    registry: Registry,
}

impl Metrics {
    pub(super) fn new() -> Result<Self> {
        let published = IntCounter::new("deltafan_outbox_published_total", "Rows published and deleted")?;
        let set_aside =
            IntCounter::new("deltafan_outbox_set_aside_total", "Rows that can never be published")?;
        let lag_seconds =
            Gauge::new("deltafan_outbox_lag_seconds", "How long the oldest pending row has waited")?;
        let registry = Registry::new();
        registry.register(Box::new(published.clone()))?;
        registry.register(Box::new(set_aside.clone()))?;
        registry.register(Box::new(lag_seconds.clone()))?;
        Ok(Self { published, set_aside, lag_seconds, registry })
    }

    /// Serves `/metrics` and `/healthz` until the process ends, and returns the bound address.
    pub(super) fn serve(&self, address: SocketAddr) -> Result<SocketAddr> {
        let listener = Listener::bind_open_to_all(address)?;
        let (address, registry) = (listener.address(), self.registry.clone());
        let router = Router::new()
            .route(
                "/metrics",
                get(async move || ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::render(&registry))),
            )
            .route("/healthz", get("ok\n"));
        tokio::spawn(serve(listener, None, router, LIMITS, CancellationToken::new()));
        Ok(address)
    }
}
