//! `--metrics`: Prometheus metrics, `/healthz` and `/readyz`.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use deltafan_client::{Client, Status};
use deltafan_server::metrics::{CONTENT_TYPE, register, render};
use deltafan_server::{Listener, ServeLimits};
use prometheus::{IntGaugeVec, Opts, Registry};
use tokio_util::sync::CancellationToken;

use crate::group::Group;

/// The listener may use this many file descriptors.
const OPEN_FILES: u64 = 64;

pub(crate) async fn serve(listener: Listener, groups: Arc<Vec<Group>>, client: Client) {
    tracing::info!(metrics = %listener.address(), "listening");
    let router = Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .with_state(Agent { groups, client });
    let limits = ServeLimits::new(OPEN_FILES, Duration::ZERO);
    deltafan_server::serve(listener, None, router, limits, CancellationToken::new()).await;
}

#[derive(Clone)]
struct Agent {
    groups: Arc<Vec<Group>>,
    client: Client,
}

impl Agent {
    fn is_ready(&self) -> bool {
        self.groups.iter().all(Group::is_ready)
    }
}

async fn readiness(State(agent): State<Agent>) -> impl IntoResponse {
    if agent.is_ready() {
        (StatusCode::OK, "ready\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "a directory has no content yet\n")
    }
}

async fn metrics(State(agent): State<Agent>) -> impl IntoResponse {
    let registry = Registry::new();
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        register(&registry, IntGaugeVec::new(Opts::new(format!("deltafan_agent_{name}"), help), labels))
    };
    let yes_or_no = |name: &str, help: &str| gauge(name, help, &[]).with_label_values::<&str>(&[]);

    let status = agent.client.status().borrow().clone();
    let is_connected = matches!(status, Status::Connected { .. });
    let is_refused = matches!(&status, Status::Retrying { fault, .. } if fault.needs_another_token());
    yes_or_no("ready", "Whether every directory has content.").set(agent.is_ready().into());
    yes_or_no("connected", "Whether the agent is connected to a relay.").set(is_connected.into());
    yes_or_no("refused", "Whether its token is refused.").set(is_refused.into());

    let applied = gauge("applied_version", "The version whose ack stands, or 0.", &["channel"]);
    let rejected =
        gauge("rejected_version", "A later version that the agent has rejected, or 0.", &["channel"]);
    for (channel, status) in agent.client.channels().borrow().iter() {
        let rejected_version = status.rejected.as_ref().map(|(version, _)| *version).unwrap_or_default();
        applied.with_label_values(&[channel.as_str()]).set(status.applied.get().cast_signed());
        rejected.with_label_values(&[channel.as_str()]).set(rejected_version.get().cast_signed());
    }
    ([(header::CONTENT_TYPE, CONTENT_TYPE)], render(&registry))
}
