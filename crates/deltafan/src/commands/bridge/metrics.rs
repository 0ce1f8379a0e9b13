//! The bridge's metrics.

use deltafan_server::metrics::register;
use prometheus::{IntCounter, IntGauge, Opts, Registry};

pub(super) struct Metrics {
    pub(super) up: IntGauge,
    pub(super) records: IntCounter,
    pub(super) set_aside: IntCounter,
    pub(super) lag_records: IntGauge,
    pub(super) registry: Registry,
}

impl Metrics {
    pub(super) fn new() -> Self {
        let registry = Registry::new();
        let options = |name: &str, help: &str| Opts::new(name, help).namespace("deltafan_bridge");
        let counter = |name, help| register(&registry, IntCounter::with_opts(options(name, help)));
        let gauge = |name, help| register(&registry, IntGauge::with_opts(options(name, help)));
        Self {
            up: gauge("up", "Whether the bridge is moving what there is to move."),
            records: counter(
                "records_total",
                "Records published to the channel, or events written to the topic.",
            ),
            set_aside: counter("set_aside_total", "Records that can never be published."),
            lag_records: gauge("lag_records", "Records that the topic has and the channel lacks."),
            registry,
        }
    }
}
