//! Turning outcomes into HTTP responses.

use axum::Json;
use axum::response::{IntoResponse, Response};
use deltafan_api::{ErrorBody, ErrorCode, Refusal};
use deltafan_server::HttpError;
use deltafan_server::token::TokenError;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE,
    X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderValue, StatusCode};
use serde::Serialize;

use crate::blocking;
use crate::machine::Reply;
use crate::store::StoreError;

/// A refusal may quote its input, which can be as large as a publish.
const MAX_MESSAGE_BYTES: usize = 2048;
const SMALL_JSON_BYTES: usize = 32 << 10;

/// What every handler returns.
pub(super) type ApiResult<T = Response> = Result<T, ErrorResponse>;

/// A refusal that axum can send.
#[derive(Debug)]
pub(super) struct ErrorResponse(Refusal);

impl ErrorResponse {
    pub(super) fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self(Refusal::new(code, message))
    }

    pub(super) fn code(&self) -> ErrorCode {
        self.0.code
    }

    pub(super) fn bad_request(message: impl Into<String>) -> Self {
        Self::new(ErrorCode::BadRequest, message)
    }
}

impl From<Refusal> for ErrorResponse {
    fn from(refusal: Refusal) -> Self {
        Self(refusal)
    }
}

impl From<StoreError> for ErrorResponse {
    fn from(error: StoreError) -> Self {
        Self::new(ErrorCode::Unavailable, format!("nothing was changed, because {error}"))
    }
}

impl From<TokenError> for ErrorResponse {
    fn from(error: TokenError) -> Self {
        let code = match error {
            TokenError::Missing | TokenError::Invalid | TokenError::UnknownKey => ErrorCode::Unauthorized,
            TokenError::Expired => ErrorCode::TokenExpired,
            TokenError::Revoked => ErrorCode::TokenRevoked,
        };
        Self::new(code, error.to_string())
    }
}

/// The center meets this error only when a token's role or scope does not cover a call.
impl From<HttpError> for ErrorResponse {
    fn from(error: HttpError) -> Self {
        Self::new(ErrorCode::Forbidden, error.message)
    }
}

pub(super) async fn of_reply(reply: Reply) -> ApiResult {
    match reply {
        Reply::Published(published) if published.created => json(StatusCode::CREATED, published).await,
        other => json(StatusCode::OK, other).await,
    }
}

/// A JSON response of any size. A large one is serialised off the threads that serve publishes.
pub(super) async fn json(status: StatusCode, body: impl Serialize + Send + 'static) -> ApiResult {
    let text = match serialise_if_small(&body) {
        Some(text) => Ok(text),
        None => blocking::run_bulk(move || serde_json::to_vec(&body)).await,
    };
    let text = text.map_err(|error| ErrorResponse::new(ErrorCode::Internal, error.to_string()))?;
    Ok((status, [(CONTENT_TYPE, HeaderValue::from_static("application/json"))], text).into_response())
}

fn serialise_if_small(body: &impl Serialize) -> Option<Vec<u8>> {
    let mut buffer = [0; SMALL_JSON_BYTES];
    let mut unused = buffer.as_mut_slice();
    serde_json::to_writer(&mut unused, body).ok()?;
    let length = SMALL_JSON_BYTES - unused.len();
    Some(buffer[..length].to_vec())
}

impl IntoResponse for ErrorResponse {
    fn into_response(self) -> Response {
        let Self(mut error) = self;
        error.message.truncate(error.message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let status = StatusCode::from_u16(error.code.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, Json(ErrorBody { error })).into_response();
        let headers = response.headers_mut();
        match status {
            StatusCode::UNAUTHORIZED => headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                headers.insert(RETRY_AFTER, HeaderValue::from_static("1"))
            }
            _ => None,
        };
        response
    }
}

/// Keeps a response out of caches, and keeps a browser from running it: a value may be any HTML, and the
/// dashboard holds a token on this origin.
pub(super) async fn make_inert(mut response: Response) -> Response {
    let headers = response.headers_mut();
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    headers.insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static("default-src 'none'; sandbox"));
    response
}
