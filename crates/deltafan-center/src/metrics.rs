//! The center's Prometheus metrics. No label names a channel or an edge, so their number is bounded.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use deltafan_api::RelayInfo;
use deltafan_link::quic::Traffic;
use deltafan_server::metrics::register;
use prometheus::{Gauge, GaugeVec, Histogram, HistogramOpts, IntCounter, Opts, Registry};

use crate::machine::{Gauges, Totals};

/// A metric whose value is read from some figures.
struct Reading<Figures, Value> {
    name: &'static str,
    help: &'static str,
    read: fn(&Figures) -> Value,
}

const COUNTERS: [Reading<Totals, u64>; 7] = [
    Reading { name: "publishes_total", help: "Versions made durable.", read: |totals| totals.publishes },
    Reading { name: "acks_total", help: "Acks heard, repeats included.", read: |totals| totals.acks },
    Reading { name: "nacks_total", help: "Nacks heard, repeats included.", read: |totals| totals.nacks },
    Reading {
        name: "probes_total",
        help: "Edges probed because they stayed pending.",
        read: |totals| totals.probes,
    },
    Reading {
        name: "rollouts_rolled_back_total",
        help: "Rollouts that failed or were aborted.",
        read: |totals| totals.rollouts_rolled_back,
    },
    Reading {
        name: "audit_drifted_total",
        help: "Edges that an audit found drifted.",
        read: |totals| totals.audit_drifted,
    },
    Reading {
        name: "edges_refused_total",
        help: "Subscriptions refused at --max-edges or --max-edges-per-token.",
        read: |totals| totals.edges_refused,
    },
];

const GAUGES: [Reading<Gauges, u64>; 8] = [
    Reading { name: "channels", help: "Channels that exist.", read: |gauges| gauges.channels },
    Reading {
        name: "channels_diverged",
        help: "Channels that wait for a recovery.",
        read: |gauges| gauges.channels_diverged,
    },
    Reading {
        name: "channels_below_ack_rate",
        help: "Channels under --ack-rate-floor.",
        read: |gauges| gauges.channels_below_ack_rate,
    },
    Reading {
        name: "rollouts_running",
        help: "Rollouts that are running or paused.",
        read: |gauges| gauges.rollouts_running,
    },
    Reading {
        name: "edges_online",
        help: "Edges that some relay has now.",
        read: |gauges| gauges.edges_online,
    },
    Reading {
        name: "edges_offline",
        help: "Edges that the center remembers, and no relay has now.",
        read: |gauges| gauges.edges_offline,
    },
    Reading {
        name: "edges_behind",
        help: "Expected edges that lack a version older than --ack-rate-age, once for each channel.",
        read: |gauges| gauges.edges_behind,
    },
    Reading {
        name: "duplicate_edges",
        help: "Edge ids that two machines seem to share.",
        read: |gauges| gauges.duplicate_edges,
    },
];

const RELAY_GAUGES: [Reading<RelayInfo, f64>; 3] = [
    Reading {
        name: "relay_up",
        help: "Whether the relay's link is up.",
        read: |relay| f64::from(u8::from(relay.connected)),
    },
    Reading { name: "relay_edges", help: "The edges behind the relay.", read: |relay| relay.edges as f64 },
    Reading {
        name: "relay_lag_seconds",
        help: "The age of the oldest version that it has not confirmed.",
        read: |relay| relay.lag_seconds,
    },
];

const PUBLISH_BUCKETS_SECONDS: [f64; 12] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0];

/// The whole center in figures.
pub(crate) struct Observation {
    pub(crate) gauges: Gauges,
    pub(crate) relays: Vec<RelayInfo>,
}

/// The metrics live as long as the process, so that counters do not fall when a term ends.
pub(crate) struct Metrics {
    /// A scrape holds this lock from setting the gauges until it has rendered them, so that two scrapes do not mix.
    registry: Mutex<Registry>,
    traffic: Traffic,
    counters: [IntCounter; COUNTERS.len()],
    gauges: [Gauge; GAUGES.len()],
    relay_gauges: [GaugeVec; RELAY_GAUGES.len()],
    relay_info: GaugeVec,
    active: Gauge,
    store_up: Gauge,
    worst_ack_rate_percent: Gauge,
    link_received_bytes: IntCounter,
    webhook_events: IntCounter,
    webhook_failures: IntCounter,
    publish_seconds: Histogram,
}

impl Metrics {
    pub(crate) fn new(traffic: Traffic) -> Self {
        let registry = Registry::new();
        let options = |name: &str, help: &str| Opts::new(name, help).namespace("deltafan_center");
        let counter = |name, help| register(&registry, IntCounter::with_opts(options(name, help)));
        let gauge = |name, help| register(&registry, Gauge::with_opts(options(name, help)));
        let by_relay =
            |name, help| register(&registry, GaugeVec::new(options(name, help), &["relay", "region"]));
        let publish_seconds = options("publish_seconds", "From a parsed publish until it is durable.");
        let publish_seconds = HistogramOpts::from(publish_seconds).buckets(PUBLISH_BUCKETS_SECONDS.into());
        Self {
            traffic,
            counters: COUNTERS.map(|Reading { name, help, .. }| counter(name, help)),
            gauges: GAUGES.map(|Reading { name, help, .. }| gauge(name, help)),
            relay_gauges: RELAY_GAUGES.map(|Reading { name, help, .. }| by_relay(name, help)),
            relay_info: register(
                &registry,
                GaugeVec::new(
                    options("relay_info", "1, with the relay's parent, kind of link and release."),
                    &["relay", "region", "parent", "link", "release"],
                ),
            ),
            active: gauge("active", "Whether this center is the active one."),
            store_up: gauge("store_up", "Whether this center reaches its store."),
            worst_ack_rate_percent: gauge(
                "worst_ack_rate_percent",
                "The lowest ack rate among each channel's newest version older than --ack-rate-age.",
            ),
            link_received_bytes: counter(
                "link_received_bytes_total",
                "Bytes of link packets received from relays.",
            ),
            webhook_events: counter("webhook_events_total", "Events that a webhook has taken."),
            webhook_failures: counter("webhook_failures_total", "Posts to a webhook that failed."),
            publish_seconds: register(&registry, Histogram::with_opts(publish_seconds)),
            registry: Mutex::new(registry),
        }
    }

    /// Adds what a term has done between two readings of its totals.
    pub(crate) fn count(&self, before: &Totals, after: &Totals) {
        for (counter, Reading { read, .. }) in self.counters.iter().zip(COUNTERS) {
            counter.inc_by(read(after).saturating_sub(read(before)));
        }
    }

    pub(crate) fn time_publish(&self, took: Duration) {
        self.publish_seconds.observe(took.as_secs_f64());
    }

    pub(crate) fn count_webhook_event(&self) {
        self.webhook_events.inc();
    }

    pub(crate) fn count_webhook_failure(&self) {
        self.webhook_failures.inc();
    }

    pub(crate) fn link_received_bytes(&self) -> u64 {
        self.traffic.received_bytes()
    }

    /// The text to scrape. A standby has no observation, and reports an empty, healthy fleet.
    pub(crate) fn render(&self, observation: Option<&Observation>, store_up: bool) -> String {
        let registry = self.registry.lock().unwrap_or_else(PoisonError::into_inner);
        let gauges = observation.map(|observation| &observation.gauges);
        for (gauge, Reading { read, .. }) in self.gauges.iter().zip(GAUGES) {
            gauge.set(gauges.map_or(0, read) as f64);
        }
        self.set_relays(observation.map_or(&[], |observation| &observation.relays));
        self.active.set(u8::from(observation.is_some()).into());
        self.store_up.set(u8::from(store_up).into());
        self.worst_ack_rate_percent.set(gauges.map_or(100.0, |gauges| gauges.worst_ack_rate_percent));
        let uncounted_bytes = self.traffic.received_bytes().saturating_sub(self.link_received_bytes.get());
        self.link_received_bytes.inc_by(uncounted_bytes);
        deltafan_server::metrics::render(&registry)
    }

    /// Replaces the series of all relays, so that those of a forgotten relay go.
    fn set_relays(&self, relays: &[RelayInfo]) {
        for (gauge, Reading { read, .. }) in self.relay_gauges.iter().zip(RELAY_GAUGES) {
            gauge.reset();
            for relay in relays {
                gauge.with_label_values(&[relay.relay.as_str(), relay.region.as_str()]).set(read(relay));
            }
        }
        self.relay_info.reset();
        for relay in relays {
            let parent = relay.parent.as_ref().map_or("", |parent| parent.as_str());
            let release = relay.release.as_ref().map_or("", |release| release.as_str());
            let link = relay.link.as_deref().unwrap_or_default();
            let labels = [relay.relay.as_str(), relay.region.as_str(), parent, link, release];
            self.relay_info.with_label_values(&labels).set(1.0);
        }
    }
}
