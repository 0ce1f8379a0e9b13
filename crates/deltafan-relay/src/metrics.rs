//! The relay's Prometheus metrics. No label takes its value from a client, so the number of series is bounded.

use deltafan_server::metrics::register;
use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry};

/// All the metrics that a relay shows if it has never had the center's keys.
pub(crate) const NOT_READY: &str = "# TYPE deltafan_relay_ready gauge\ndeltafan_relay_ready 0\n\
    # TYPE deltafan_relay_center_up gauge\ndeltafan_relay_center_up 0\n";

pub(crate) struct Metrics {
    pub(crate) registry: Registry,
    pub(crate) ready: IntGauge,
    pub(crate) center_up: IntGauge,
    pub(crate) channels: IntGauge,
    pub(crate) children: IntGauge,
    pub(crate) children_held_back: IntGauge,
    pub(crate) websockets: IntGauge,
    pub(crate) event_streams: IntGauge,
    pub(crate) polls: IntGauge,
    pub(crate) gateway_clients: IntGauge,
    pub(crate) updates_sent: IntCounter,
    pub(crate) sent_bytes: IntCounter,
    pub(crate) acks: IntCounter,
    pub(crate) nacks: IntCounter,
    pub(crate) updates_encoded: IntCounter,
    pub(crate) snapshots_encoded: IntCounter,
    pub(crate) pulls: IntCounter,
    pub(crate) refusals: IntCounterVec,
    pub(crate) closed: IntCounterVec,
    pub(crate) link_sent_bytes: IntCounter,
    pub(crate) link_received_bytes: IntCounter,
    pub(crate) cache_write_failures: IntCounter,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        let registry = Registry::new();
        let opts = |name: &str, help: &str| Opts::new(name, help).namespace("deltafan").subsystem("relay");
        let gauge = |name, help| register(&registry, IntGauge::with_opts(opts(name, help)));
        let counter = |name, help| register(&registry, IntCounter::with_opts(opts(name, help)));
        // A family without a series would be missing from the page, so each starts with the series for `first`.
        let counters = |name, help, label, first: &str| {
            let counters = register(&registry, IntCounterVec::new(opts(name, help), &[label]));
            counters.with_label_values(&[first]);
            counters
        };
        let connections = IntGaugeVec::new(
            opts("connections", "Open streams, waiting polls and gateways' clients."),
            &["transport"],
        );
        let connections = register(&registry, connections);
        let answers = counters("answers_total", "Answers heard from edges.", "kind", "ack");
        Self {
            ready: gauge("ready", "1 while the relay takes new edges."),
            center_up: gauge(
                "center_up",
                "1 while the relay is linked to a center, directly or through parents.",
            ),
            channels: gauge("channels", "Channels that the relay follows."),
            children: gauge("children", "Relays that hang directly from this one."),
            children_held_back: gauge(
                "children_held_back",
                "Relays below this one that send faster than its own link carries.",
            ),
            websockets: connections.with_label_values(&["websocket"]),
            event_streams: connections.with_label_values(&["sse"]),
            polls: connections.with_label_values(&["poll"]),
            gateway_clients: connections.with_label_values(&["gateway"]),
            updates_sent: counter("updates_sent_total", "Updates and probes sent to subscribers."),
            sent_bytes: counter("sent_bytes_total", "Bytes of messages sent to subscribers."),
            acks: answers.with_label_values(&["ack"]),
            nacks: answers.with_label_values(&["nack"]),
            updates_encoded: counter("updates_encoded_total", "Updates encoded, snapshots among them."),
            snapshots_encoded: counter("snapshots_encoded_total", "Snapshots encoded."),
            pulls: counter("pulls_total", "Pulls, long polls and requests for public snapshots."),
            refusals: counters("refusals_total", "Requests and connections refused.", "code", "unauthorized"),
            closed: counters("closed_total", "Streams that ended.", "reason", "by_edge"),
            link_sent_bytes: counter("link_sent_bytes_total", "Bytes of link packets sent to centers."),
            link_received_bytes: counter(
                "link_received_bytes_total",
                "Bytes of link packets received from centers.",
            ),
            cache_write_failures: counter("cache_write_failures_total", "Failed writes of the disk cache."),
            registry,
        }
    }
}
