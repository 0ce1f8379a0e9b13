//! What the outbox and the bridge share: they run until SIGTERM, outlast outages, and serve metrics.

use std::cell::Cell;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use deltafan_client::publisher::{Publisher, PublisherError};
use deltafan_core::Role;
use deltafan_server::{Listener, ServeLimits, metrics, serve, termination};
use prometheus::Registry;
use tokio_util::sync::CancellationToken;

use crate::context::Context;
use crate::terminal::print;

const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A few scrapers, and no drain to wait for.
const LIMITS: ServeLimits =
    ServeLimits { max_connections: 64, head_timeout: Duration::from_secs(10), drain: Duration::ZERO };

/// A fault that needs a person, whenever it comes.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Fatal(pub(super) String);

/// Whether the present attempt has got anywhere.
#[derive(Default)]
pub(super) struct Progress(Cell<bool>);

impl Progress {
    /// Returns true the first time in each attempt.
    pub(super) fn note(&self) -> bool {
        !self.0.replace(true)
    }
}

pub(super) struct Daemon<'a> {
    pub(super) name: &'static str,
    pub(super) metrics: (&'a Registry, Option<SocketAddr>),
    /// Whether a fault that is not the center's means that the flags are wrong, if nothing has worked yet.
    pub(super) is_misconfiguration: fn(&anyhow::Error) -> bool,
}

impl Daemon<'_> {
    /// Makes attempts until SIGTERM, a [`Fatal`] fault, or settings that are wrong from the start.
    /// Stopping an attempt at any point must be as safe as a crash.
    pub(super) async fn run(self, attempt: impl AsyncFn(&Progress) -> Result<Infallible>) -> Result<()> {
        let termination = termination()?;
        if let (registry, Some(address)) = self.metrics {
            print(format!(
                "deltafan-{} listening http={}",
                self.name,
                serve_metrics(registry.clone(), address)?
            ))?;
        }
        tokio::select! {
            () = termination => Ok(()),
            error = self.keep_trying(attempt) => Err(error),
        }
    }

    async fn keep_trying(&self, attempt: impl AsyncFn(&Progress) -> Result<Infallible>) -> anyhow::Error {
        let (mut has_worked, mut last_fault) = (false, None);
        loop {
            let progress = Progress::default();
            let Err(error) = attempt(&progress).await;
            if progress.0.get() {
                (has_worked, last_fault) = (true, None);
            }
            let is_misconfiguration = match error.downcast_ref::<PublisherError>() {
                Some(error) => error.code().is_some_and(|code| matches!(code.status(), 401 | 403 | 404)),
                None => (self.is_misconfiguration)(&error),
            };
            if error.is::<Fatal>() || (is_misconfiguration && !has_worked) {
                return error;
            }
            let fault = format!("{error:#}");
            if last_fault.as_ref() != Some(&fault) {
                tracing::warn!("trying again every second: {fault}");
            }
            last_fault = Some(fault);
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}

/// A publisher whose token may write. Make one for each attempt, which reads a token file that was replaced.
pub(super) async fn writer(context: &Context) -> Result<Publisher> {
    let publisher = context.publisher()?;
    // With another role everything would be refused, and so set aside.
    match publisher.whoami().await?.role {
        Role::Admin | Role::Publisher => Ok(publisher),
        role => Err(anyhow!("this needs a token with the role publisher, not {role}")),
    }
}

/// Serves `/metrics` and `/healthz` until the process ends, and returns the bound address.
fn serve_metrics(registry: Registry, address: SocketAddr) -> Result<SocketAddr> {
    let listener = Listener::bind_open_to_all(address)?;
    let address = listener.address();
    let router = Router::new()
        .route(
            "/metrics",
            get(async move || ([(CONTENT_TYPE, metrics::CONTENT_TYPE)], metrics::render(&registry))),
        )
        .route("/healthz", get("ok\n"));
    tokio::spawn(serve(listener, None, router, LIMITS, CancellationToken::new()));
    Ok(address)
}
