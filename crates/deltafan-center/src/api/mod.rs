//! The HTTP API: it checks who calls and what they send, and leaves the decisions to the state machine.

mod answer;
mod caller;
mod calls;
mod forward;
mod health;
mod input;
mod linger;
mod openapi;
mod upload;

use std::sync::Arc;

use axum::Router;
use axum::middleware::{from_fn_with_state, map_request, map_response};
use axum::routing::get;
use deltafan_api::{ErrorCode, Refusal};
use deltafan_server::Listener;
use http::{Method, Uri};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use self::answer::Refused;
pub(crate) use self::forward::peer_client;
use self::health::Scrapers;
use self::upload::{SizeLimit, Uploads};
use crate::active::Active;
use crate::metrics::Metrics;
use crate::store::Standing;
use crate::{Config, dashboard};

/// What the handlers share.
pub(crate) struct Api {
    active: watch::Receiver<Option<Arc<Active>>>,
    standing: watch::Receiver<Standing>,
    /// Reaches other centers, where the store allows any.
    peers: Option<reqwest::Client>,
    uploads: Uploads,
    publish_limit: SizeLimit,
    value_limit: SizeLimit,
    max_channel_keys: usize,
    metrics: Arc<Metrics>,
    /// `None` where the metrics need no token.
    scrapers: Option<Scrapers>,
    draining: CancellationToken,
}

impl Api {
    pub(crate) fn new(
        config: &Config,
        listener: &Listener,
        active: watch::Receiver<Option<Arc<Active>>>,
        standing: watch::Receiver<Standing>,
        peers: Option<reqwest::Client>,
        metrics: &Arc<Metrics>,
        draining: &CancellationToken,
    ) -> Self {
        let publish_limit =
            SizeLimit { bytes: config.max_publish_size, of: "one publish", flag: Some("--max-publish-size") };
        let value_limit =
            SizeLimit { bytes: config.max_value_size, of: "a value", flag: Some("--max-value-size") };
        Self {
            active,
            standing,
            peers,
            uploads: Uploads::new(config.upload_memory_bytes(), config.request_timeout),
            publish_limit,
            value_limit: if value_limit.bytes <= publish_limit.bytes { value_limit } else { publish_limit },
            max_channel_keys: config.max_channel_keys,
            metrics: Arc::clone(metrics),
            scrapers: (!listener.is_loopback()).then(Scrapers::default),
            draining: draining.clone(),
        }
    }

    /// This center, if it is the active one. One that was paused past its lease is not, even before it learns so.
    fn active_here(&self) -> Option<Arc<Active>> {
        self.active.borrow().clone().filter(|center| center.term.is_current())
    }
}

/// Everything that the center serves over HTTP.
pub(crate) fn router(api: Api) -> Router {
    let api = Arc::new(api);
    calls::routes()
        .route_layer(from_fn_with_state(Arc::clone(&api), forward::to_active))
        .route("/healthz", get(health::healthz))
        .route("/readyz", get(health::readyz))
        .route("/metrics", get(health::metrics))
        .route("/openapi.json", get(openapi::document))
        .method_not_allowed_fallback(wrong_method)
        .fallback(no_route)
        .layer(map_response(answer::make_inert))
        .with_state(api)
        .merge(dashboard::router().method_not_allowed_fallback(wrong_method))
        .layer(map_request(linger::linger))
}

/// What a held call gets when the center stops.
pub(crate) fn draining_refusal() -> Refusal {
    Refusal::new(ErrorCode::Unavailable, "the center is shutting down; try again shortly")
}

async fn no_route(uri: Uri) -> Refused {
    Refused::new(ErrorCode::NotFound, format!("nothing is at {}; /openapi.json lists the calls", uri.path()))
}

async fn wrong_method(method: Method, uri: Uri) -> Refused {
    let message = format!("{} does not take {method}; the Allow header lists what it takes", uri.path());
    Refused::new(ErrorCode::MethodNotAllowed, message)
}
