//! Runs a command as a daemon: until SIGTERM, through outages, and with metrics. The outbox and the bridge use it.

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
/// The metrics have only a few scrapers, and none of them needs to be waited for at a shutdown.
const LIMITS: ServeLimits =
    ServeLimits { max_connections: 64, head_timeout: Duration::from_secs(10), drain: Duration::ZERO };

/// A fault that only a person can mend. It ends the daemon, even one that has worked before.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Fatal(pub(super) String);

/// Whether the present attempt has got anywhere.
#[derive(Default)]
pub(super) struct Progress {
    has_worked: Cell<bool>,
}

impl Progress {
    /// Records that the attempt works. Returns true the first time, so that the caller can log it once.
    pub(super) fn note(&self) -> bool {
        !self.has_worked.replace(true)
    }
}

pub(super) struct Daemon<'a> {
    pub(super) name: &'static str,
    pub(super) registry: &'a Registry,
    /// Where to serve the metrics of `registry`, if anywhere.
    pub(super) metrics_address: Option<SocketAddr>,
    /// Tells whether a fault of the other system points to wrong flags. Such a fault ends the daemon if nothing
    /// has worked yet.
    pub(super) is_misconfiguration: fn(&anyhow::Error) -> bool,
}

impl Daemon<'_> {
    /// Makes attempts until SIGTERM, a [`Fatal`] fault, or settings that are wrong from the start.
    /// Stopping an attempt at any point must be as safe as a crash.
    pub(super) async fn run(self, attempt: impl AsyncFnMut(&Progress) -> Result<Infallible>) -> Result<()> {
        let termination = termination()?;
        if let Some(address) = self.metrics_address {
            let bound = serve_metrics(self.registry.clone(), address)?;
            print(format!("deltafan-{} listening http={bound}", self.name))?;
        }
        tokio::select! {
            () = termination => Ok(()),
            error = self.keep_trying(attempt) => Err(error),
        }
    }

    async fn keep_trying(
        &self,
        mut attempt: impl AsyncFnMut(&Progress) -> Result<Infallible>,
    ) -> anyhow::Error {
        let mut has_worked = false;
        let mut last_fault = None;
        loop {
            let progress = Progress::default();
            let Err(error) = attempt(&progress).await;
            if progress.has_worked.get() {
                has_worked = true;
                last_fault = None;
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

/// A publisher whose token may write. Make one for each attempt, so that a replaced token file is read.
pub(super) async fn writer(context: &Context) -> Result<Publisher> {
    let publisher = context.publisher()?;
    // With another role the center would refuse every write, and the daemon would set all its input aside.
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
