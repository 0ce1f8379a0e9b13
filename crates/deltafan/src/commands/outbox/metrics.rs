//! The outbox's metrics.

use deltafan_server::metrics::register;
use prometheus::{Gauge, IntCounter, Registry};

pub(super) struct Metrics {
    pub(super) published: IntCounter,
    pub(super) set_aside: IntCounter,
    pub(super) lag_seconds: Gauge,
    pub(super) registry: Registry,
}

impl Metrics {
    pub(super) fn new() -> Self {
        let registry = Registry::new();
        let counter = |name, help| register(&registry, IntCounter::new(name, help));
        let gauge = |name, help| register(&registry, Gauge::new(name, help));
        Self {
            published: counter("deltafan_outbox_published_total", "Rows published and deleted"),
            set_aside: counter("deltafan_outbox_set_aside_total", "Rows that can never be published"),
            lag_seconds: gauge("deltafan_outbox_lag_seconds", "How long the oldest pending row has waited"),
            registry,
        }
    }
}
