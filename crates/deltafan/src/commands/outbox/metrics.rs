//! The outbox's metrics.

use anyhow::Result;
use prometheus::{Gauge, IntCounter, Registry};

pub(super) struct Metrics {
    pub(super) published: IntCounter,
    pub(super) set_aside: IntCounter,
    pub(super) lag_seconds: Gauge,
    pub(super) registry: Registry,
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
}
