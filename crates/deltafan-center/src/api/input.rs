//! Reading a call's path, query and headers, with the API's own refusals in place of axum's.

use std::error::Error;

use axum::extract::rejection::PathRejection;
use axum::extract::{FromRequestParts, Request};
use axum::response::{IntoResponse, Response};
use deltafan_api::IDEMPOTENCY_KEY_HEADER;
use deltafan_server::require_plain_body;
use http::header::{CONTENT_RANGE, IF_MATCH, IF_NONE_MATCH};
use http::request::Parts;
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::refusal::{ApiResult, ErrorResponse};
use crate::machine::Idempotency;

const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;

/// Refuses the headers that would change what a write means, and that the center does not support. Ignoring one
/// would store something other than its sender meant.
pub(super) async fn refuse_unsupported_headers(request: Request) -> Result<Request, Response> {
    let headers = request.headers();
    if request.method().is_safe() {
        return Ok(request);
    }
    require_plain_body(headers).map_err(IntoResponse::into_response)?;
    let message = if headers.contains_key(CONTENT_RANGE) {
        "a write takes no Content-Range; send the whole value"
    } else if headers.contains_key(IF_MATCH) || headers.contains_key(IF_NONE_MATCH) {
        "a write takes no If-Match or If-None-Match; use if_version"
    } else {
        return Ok(request);
    };
    Err(ErrorResponse::bad_request(message).into_response())
}

/// The parameters in the path.
pub(super) struct Path<T>(pub(super) T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for Path<T> {
    type Rejection = ErrorResponse;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        match axum::extract::Path::from_request_parts(parts, state).await {
            Ok(axum::extract::Path(parameters)) => Ok(Self(parameters)),
            Err(PathRejection::FailedToDeserializePathParams(error)) => {
                Err(ErrorResponse::bad_request(format!("the path is wrong: {}", error.kind())))
            }
            Err(error) => Err(ErrorResponse::bad_request(format!("the path is wrong: {error}"))),
        }
    }
}

/// The parameters in the query.
pub(super) struct Query<T>(pub(super) T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = ErrorResponse;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        match axum::extract::Query::try_from_uri(&parts.uri) {
            Ok(axum::extract::Query(parameters)) => Ok(Self(parameters)),
            Err(error) => {
                let cause = error.source().unwrap_or(&error);
                Err(ErrorResponse::bad_request(format!("the query is wrong: {cause}")))
            }
        }
    }
}

/// Refuses any query. Otherwise `?if_version=3` would be ignored on a call that reads that from its body.
pub(super) struct NoQuery;

impl<S: Sync> FromRequestParts<S> for NoQuery {
    type Rejection = ErrorResponse;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        match parts.uri.query() {
            None | Some("") => Ok(Self),
            Some(query) => {
                Err(ErrorResponse::bad_request(format!("this call takes no query, but got {query:?}")))
            }
        }
    }
}

/// An `Idempotency-Key`, and the hash of as much of its call as has arrived.
pub(super) struct Fingerprint {
    key: String,
    request: Sha256,
}

impl Fingerprint {
    /// Hashes the method, the path and the query. It gives `None` if the call has no key.
    pub(super) fn start(parts: &Parts) -> ApiResult<Option<Self>> {
        let Some(key) = parts.headers.get(IDEMPOTENCY_KEY_HEADER) else { return Ok(None) };
        let key = key.to_str().ok().filter(|key| (1..=MAX_IDEMPOTENCY_KEY_BYTES).contains(&key.len()));
        let key = key.ok_or_else(|| {
            let rule = format!("from 1 to {MAX_IDEMPOTENCY_KEY_BYTES} printable ASCII characters");
            ErrorResponse::bad_request(format!("an Idempotency-Key is {rule}"))
        })?;
        let target = parts.uri.path_and_query().map_or("", |target| target.as_str());
        // The target is decoded first, because a standby that forwards a repeat may encode it differently.
        let target = percent_decode_str(target).decode_utf8_lossy();
        let request = Sha256::new_with_prefix(format!("{} {target:?}", parts.method));
        Ok(Some(Self { key: key.to_owned(), request }))
    }

    pub(super) fn add(&mut self, body_piece: &[u8]) {
        self.request.update(body_piece);
    }

    pub(super) fn finish(self) -> Idempotency {
        Idempotency { key: self.key, fingerprint: self.request.finalize().into() }
    }
}
