//! What each center serves itself, active or not: health, readiness and metrics.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use deltafan_api::ErrorCode;
use deltafan_server::metrics::CONTENT_TYPE;
use deltafan_server::token::{Claims, TokenError, bearer};
use http::request::Parts;
use http::{HeaderMap, StatusCode, Uri, header};
use sha2::{Digest, Sha256};

use super::Api;
use super::caller::{RequiredRole, Viewer};
use super::forward::{Destination, Reach, destination, forward};
use super::refusal::{ApiResult, ErrorResponse};
use super::routes::{Routes, routes};
use crate::active::draining_refusal;

const REMEMBERED_SCRAPERS: usize = 16;

pub(super) fn routes() -> Routes {
    routes!(healthz, readyz, metrics)
}

/// Whether the process is alive.
#[utoipa::path(get, path = "/healthz", tag = "health", security(()),
    responses((status = 200, description = "It is.", body = String)))]
async fn healthz() -> &'static str {
    "ok\n"
}

/// Whether this center can serve calls, by itself or through the active one.
#[utoipa::path(get, path = "/readyz", tag = "health", security(()),
    responses((status = 200, description = "`active` or `standby`.", body = String)))]
async fn readyz(State(api): State<Arc<Api>>) -> ApiResult<&'static str> {
    let store_status = api.store_status.borrow().clone();
    let unready = |message| Err(ErrorResponse::new(ErrorCode::Unavailable, message));
    if api.draining.is_cancelled() {
        Err(draining_refusal().into())
    } else if api.active_here().is_some() {
        Ok("active\n")
    } else if !store_status.store_up {
        unready("the center cannot reach its database")
    } else if store_status.active_url.is_some() {
        Ok("standby\n")
    } else {
        unready("no center is active yet")
    }
}

/// This center's Prometheus metrics.
///
/// They need a viewer's token, unless they are asked for directly on a loopback listener.
#[utoipa::path(get, path = "/metrics", tag = "health", security((), ("token" = [])),
    responses((status = 200, description = "Prometheus's text format.", body = String)))]
async fn metrics(State(api): State<Arc<Api>>, request: Parts) -> ApiResult<Response> {
    if api.metrics_access.needs_token(&request) {
        api.scrapers.admit(&api, &request.headers).await?;
    }
    let observation = match api.active_here() {
        Some(center) => center.observe().await.ok(),
        None => None,
    };
    let text = api.metrics.render(observation.as_ref(), api.store_status.borrow().store_up);
    Ok(([(header::CONTENT_TYPE, CONTENT_TYPE)], text).into_response())
}

/// The hashes of the tokens that have most recently read the metrics, newest first.
///
/// Only the active center can check a token, but the metrics matter most when no center is active. These tokens
/// are then still admitted.
#[derive(Default)]
pub(super) struct Scrapers(Mutex<VecDeque<[u8; 32]>>);

impl Scrapers {
    async fn admit(&self, api: &Api, headers: &HeaderMap) -> ApiResult<()> {
        let token = bearer(headers).ok_or(TokenError::Missing)?;
        let claims = Claims::unverified(token).map_err(|_| TokenError::Invalid)?;
        let hash: [u8; 32] = Sha256::digest(token).into();
        let checked = check_with_active_center(api, token, headers).await;
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let verdict = match checked {
            Ok(verdict) => verdict,
            Err(_) if known.contains(&hash) && !claims.is_expired(SystemTime::now()) => return Ok(()),
            Err(unavailable) => return Err(unavailable),
        };
        // A token that the active center refuses is forgotten.
        known.retain(|other| *other != hash);
        verdict?;
        claims.require_role(Viewer::ADMITTED)?;
        known.push_front(hash);
        known.truncate(REMEMBERED_SCRAPERS);
        Ok(())
    }
}

/// What the active center makes of a token.
type Verdict = Result<(), TokenError>;

/// It fails if there is no active center to ask.
async fn check_with_active_center(api: &Api, token: &str, headers: &HeaderMap) -> ApiResult<Verdict> {
    match destination(api, Reach::AnyCenter).await? {
        Destination::Here(center) => {
            Ok(center.tokens.verifier().verify(Some(token), SystemTime::now()).map(drop))
        }
        Destination::Peer(address) => {
            let mut whoami = Request::new(Body::empty());
            *whoami.uri_mut() = Uri::from_static("/v1/whoami");
            *whoami.headers_mut() = headers.clone();
            match forward(api, &address, whoami).await?.status() {
                StatusCode::OK => Ok(Ok(())),
                StatusCode::UNAUTHORIZED => Ok(Err(TokenError::Invalid)),
                _ => {
                    let message = "no center can check the token; try again shortly";
                    Err(ErrorResponse::new(ErrorCode::Unavailable, message))
                }
            }
        }
    }
}
