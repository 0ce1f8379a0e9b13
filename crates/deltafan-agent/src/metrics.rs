//! `--metrics`: Prometheus metrics, `/healthz` and `/readyz`.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::{StatusCode, header};
use axum::routing::get;
use deltafan_client::{Client, Status};
use deltafan_server::metrics::{CONTENT_TYPE, register, render};
use deltafan_server::{Listener, ServeLimits};
use prometheus::{IntGaugeVec, Opts, Registry};
use tokio_util::sync::CancellationToken;

use crate::group::Group;

const OPEN_FILES: u64 = 64;

pub(crate) async fn serve(listener: Listener, groups: Arc<Vec<Group>>, client: Client) {
    tracing::info!(metrics = %listener.address(), "listening");
    let is_ready = move || groups.iter().all(Group::is_ready);
    let readiness = {
        let is_ready = is_ready.clone();
        async move || {
            if is_ready() {
                (StatusCode::OK, "ready\n")
            } else {
                (StatusCode::SERVICE_UNAVAILABLE, "a directory has no content yet\n")
            }
        }
    };
    let router = Router::new().route("/healthz", get("ok\n")).route("/readyz", get(readiness)).route(
        "/metrics",
        get(async move || ([(header::CONTENT_TYPE, CONTENT_TYPE)], gather(&client, is_ready()))),
    );
    deltafan_server::serve(
        listener,
        None,
        router,
        ServeLimits::new(OPEN_FILES, Duration::ZERO),
        CancellationToken::new(),
    )
    .await;
}

fn gather(client: &Client, is_ready: bool) -> String {
    let (registry, status) = (Registry::new(), client.status().borrow().clone());
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        register(&registry, IntGaugeVec::new(Opts::new(format!("deltafan_agent_{name}"), help), labels))
    };
    for (name, help, is_so) in [
        ("ready", "Whether every directory has content.", is_ready),
        (
            "connected",
            "Whether the agent is connected to a relay.",
            matches!(status, Status::Connected { .. }),
        ),
        (
            "refused",
            "Whether its token is refused.",
            matches!(&status, Status::Retrying { fault, .. } if fault.needs_another_token()),
        ),
    ] {
        gauge(name, help, &[]).with_label_values::<&str>(&[]).set(is_so.into());
    }
    let applied = gauge("applied_version", "The version whose ack stands, or 0.", &["channel"]);
    let rejected =
        gauge("rejected_version", "A later version that the agent has rejected, or 0.", &["channel"]);
    for (channel, status) in client.channels().borrow().iter() {
        let version = status.rejected.as_ref().map(|(version, _)| *version).unwrap_or_default();
        applied.with_label_values(&[channel.as_str()]).set(status.applied.get().cast_signed());
        rejected.with_label_values(&[channel.as_str()]).set(version.get().cast_signed());
    }
    render(&registry)
}
