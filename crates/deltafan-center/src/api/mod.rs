//! The HTTP API. It checks who calls and what they send, and leaves the decisions to the state machine.
//!
//! A call is first sent to the active center (`forward`). Its handler in `calls/` then takes a checked
//! `caller`, reads its `input` and its body (`upload`), and returns a `reply` or a `refusal`.

mod caller;
mod calls;
mod forward;
mod health;
mod input;
mod linger;
mod on_channel;
mod openapi;
mod refusal;
mod reply;
mod routes;
mod upload;
mod viewers;

use std::sync::Arc;

use axum::Router;
use axum::middleware::{from_fn_with_state, map_request, map_response};
use axum::response::Response;
use axum::routing::get;
use deltafan_api::ErrorCode;
use deltafan_server::Listener;
use deltafan_server::metrics::Access;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Method, Uri};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

pub(crate) use self::forward::Peers;
use self::health::Scrapers;
use self::refusal::ErrorResponse;
use self::upload::{SizeLimit, Uploads};
use crate::active::Active;
use crate::metrics::Metrics;
use crate::store::StoreStatus;
use crate::{Config, dashboard};

/// What the handlers share.
pub(crate) struct Api {
    /// Holds this center while it is the active one.
    active: watch::Receiver<Option<Arc<Active>>>,
    store_status: watch::Receiver<StoreStatus>,
    /// `None` on SQLite, where there are no other centers.
    peers: Option<Peers>,
    uploads: Uploads,
    publish_limit: SizeLimit,
    value_limit: SizeLimit,
    message_limit: SizeLimit,
    max_channel_bytes: u64,
    max_channel_keys: usize,
    metrics: Arc<Metrics>,
    metrics_access: Access,
    scrapers: Scrapers,
    draining: CancellationToken,
}

impl Api {
    pub(crate) fn new(
        config: &Config,
        listener: &Listener,
        active: watch::Receiver<Option<Arc<Active>>>,
        store_status: watch::Receiver<StoreStatus>,
        peers: Option<Peers>,
        metrics: &Arc<Metrics>,
        draining: &CancellationToken,
    ) -> Self {
        let publish_limit = SizeLimit {
            bytes: config.max_publish_size,
            subject: "one publish",
            flag: Some("--max-publish-size"),
        };
        let value_limit =
            SizeLimit { bytes: config.max_value_size, subject: "a value", flag: Some("--max-value-size") };
        Self {
            active,
            store_status,
            peers,
            uploads: Uploads::new(config.request_timeout, config.max_publish_size),
            publish_limit,
            value_limit,
            message_limit: SizeLimit::MESSAGE.min(value_limit).min(publish_limit),
            max_channel_bytes: config.max_channel_size as u64,
            max_channel_keys: config.max_channel_keys,
            metrics: Arc::clone(metrics),
            metrics_access: Access::of(listener, &config.server),
            scrapers: Scrapers::default(),
            draining: draining.clone(),
        }
    }

    /// This center, if it is the active one. A center that was paused until its lease ran out is not, even if its
    /// run loop has yet to notice.
    fn active_here(&self) -> Option<Arc<Active>> {
        self.active.borrow().clone().filter(|center| center.term.is_current())
    }
}

/// Everything that the center serves over HTTP.
pub(crate) fn router(api: Api) -> Router {
    let api = Arc::new(api);
    // A `route_layer` applies only to the routes above it, so health and metrics are never forwarded.
    calls::routes()
        .router
        .route_layer(from_fn_with_state(Arc::clone(&api), forward::to_active))
        .route_layer(map_request(input::refuse_unsupported_headers))
        .merge(health::routes().router)
        .route("/openapi.json", get(openapi::document))
        .method_not_allowed_fallback(wrong_method)
        .fallback(no_route)
        .layer(map_response(make_inert))
        .with_state(api)
        .merge(dashboard::router().method_not_allowed_fallback(wrong_method))
        .layer(map_request(linger::linger))
}

/// Keeps a response out of caches, and keeps a browser from running it. A value may be any HTML, and the
/// dashboard holds a token on this origin.
async fn make_inert(mut response: Response) -> Response {
    let headers = response.headers_mut();
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("default-src 'none'; sandbox"));
    response
}

async fn no_route(uri: Uri) -> ErrorResponse {
    ErrorResponse::new(
        ErrorCode::NotFound,
        format!("nothing is at {}; /openapi.json lists the calls", uri.path()),
    )
}

async fn wrong_method(method: Method, uri: Uri) -> ErrorResponse {
    let message = format!("{} does not take {method}; the Allow header lists what it takes", uri.path());
    ErrorResponse::new(ErrorCode::MethodNotAllowed, message)
}
