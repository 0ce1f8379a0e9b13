//! Building responses.

use bytes::Bytes;
use deltafan_server::HttpError;
use http::{HeaderValue, StatusCode, header};
use http_body_util::{Either, Full};

use super::Response;
use crate::fanout::EdgeError;

/// A response that no cache may keep.
pub(super) fn empty(status: StatusCode) -> Response {
    let mut response = Response::new(Either::Left(Full::default()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub(super) fn with_body(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = empty(StatusCode::OK).map(|_| Either::Left(body.into().into()));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub(super) fn json(value: serde_json::Value) -> Response {
    with_body("application/json", value.to_string())
}

pub(super) fn refuse(refusal: &HttpError) -> Response {
    refusal.response().map(Either::Left)
}

pub(super) fn relay_is_full() -> HttpError {
    let message = "this relay is at its limit of connections (--max-connections); use another";
    HttpError::unavailable("too_many_connections", message)
}

pub(super) fn refusal(error: EdgeError) -> HttpError {
    let status = match error {
        EdgeError::Ahead { .. } | EdgeError::Diverged(_) => StatusCode::CONFLICT,
        EdgeError::TooManyEdges(_) => StatusCode::TOO_MANY_REQUESTS,
        EdgeError::ResultTooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    HttpError::new(status, error.code(), error.to_string())
}

/// Has the connection closed once `response` is sent.
pub(super) fn close_after(response: &mut Response) {
    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
}
