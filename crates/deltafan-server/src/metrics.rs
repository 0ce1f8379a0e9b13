//! Registering metrics, and the response to `GET /metrics`.

use prometheus::core::Collector;
use prometheus::{Registry, TextEncoder};

/// The `Content-Type` of what [`render`] returns.
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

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
