//! Turning outcomes into HTTP responses.

use axum::Json;
use axum::response::{IntoResponse, Response};
use deltafan_api::{ErrorBody, ErrorCode, Refusal};
use deltafan_server::HttpError;
use deltafan_server::token::TokenError;
use http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, RETRY_AFTER, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderValue, StatusCode};

use crate::machine::Reply;

/// A refusal may quote its input, which can be as large as a publish.
const MAX_MESSAGE_BYTES: usize = 2048;

/// What every handler returns.
pub(super) type ApiResult<T = Response> = Result<T, ErrorResponse>;

/// A refusal that axum can send.
#[derive(Debug)]
pub(super) struct ErrorResponse(Refusal);

impl ErrorResponse {
    pub(super) fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self(Refusal::new(code, message))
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

impl IntoResponse for Reply {
    fn into_response(self) -> Response {
        match self {
            Self::Value(value) => value.into_response(),
            Self::Published(published) if published.created => {
                (StatusCode::CREATED, Json(published)).into_response()
            }
            other => Json(other).into_response(),
        }
    }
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
