//! Building responses.

use std::time::Instant;

use bytes::Bytes;
use deltafan_core::protocol::code;
use deltafan_server::HttpError;
use http::{HeaderMap, HeaderValue, StatusCode, header};

use super::{Front, Response};
use crate::{
    fanout::{Difference, EdgeError},
    wire::{Compression, Format},
};

/// A response that no cache may keep.
pub(super) fn empty(status: StatusCode) -> Response {
    let mut response = Response::default();
    *response.status_mut() = status;
    response.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub(super) fn with_body(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = empty(StatusCode::OK).map(|_| body.into().into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub(super) fn json(value: serde_json::Value) -> Response {
    with_body("application/json", value.to_string())
}

pub(super) fn draining() -> HttpError {
    HttpError::unavailable(code::DRAINING, "this relay is stopping; use another")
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

/// One whole update, from bytes that every request for it shares.
pub(super) async fn update(front: &Front, difference: &Difference, format: Format) -> Response {
    let encoding = front.shared.encodings.of(difference, format, Instant::now());
    let body = encoding.finished().await.first().cloned().unwrap_or_default();
    front.shared.metrics.updates_sent.inc();
    front.shared.metrics.sent_bytes.inc_by(body.len() as u64);
    let Format::Body(compression) = format else { return with_body("application/octet-stream", body) };
    let mut response = with_body("application/json", body);
    let headers = response.headers_mut();
    headers.insert(header::VARY, HeaderValue::from_static("accept-encoding"));
    headers.extend(compression.name().map(|name| (header::CONTENT_ENCODING, HeaderValue::from_static(name))));
    response
}

/// The best compression that the request accepts.
pub(super) fn compression(headers: &HeaderMap) -> Compression {
    let accepts = |name: &str| {
        list(headers, header::ACCEPT_ENCODING).any(|coding| {
            let (coding, weight) = coding.split_once(';').unwrap_or((coding, ""));
            let weight = weight.split_once('=').and_then(|(_, weight)| weight.trim().parse::<f32>().ok());
            coding.trim().eq_ignore_ascii_case(name) && weight != Some(0.0)
        })
    };
    let mut best_first = [Compression::Zstd, Compression::Gzip].into_iter();
    best_first.find(|compression| compression.name().is_some_and(accepts)).unwrap_or(Compression::None)
}

/// The items of a comma-separated header.
pub(super) fn list(headers: &HeaderMap, name: header::HeaderName) -> impl Iterator<Item = &str> {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::trim)
}
