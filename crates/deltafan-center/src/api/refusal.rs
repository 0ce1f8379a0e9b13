//! Turning refusals and other errors into HTTP responses.

use axum::Json;
use axum::response::{IntoResponse, Response};
use deltafan_api::{ErrorBody, ErrorCode, Refusal};
use deltafan_server::HttpError;
use deltafan_server::token::TokenError;
use http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};

use crate::store::StoreError;

/// A refusal's message is cut to this, because it may quote an input that is as large as a publish.
const MAX_MESSAGE_BYTES: usize = 2048;

/// What every handler returns.
pub(super) type ApiResult<T> = Result<T, ErrorResponse>;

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

impl IntoResponse for ErrorResponse {
    fn into_response(self) -> Response {
        let Self(mut error) = self;
        error.message.truncate(error.message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let status = StatusCode::from_u16(error.code.status()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let mut response = (status, Json(ErrorBody { error })).into_response();
        match status {
            StatusCode::UNAUTHORIZED => {
                response.headers_mut().insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
            }
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                response.headers_mut().insert(RETRY_AFTER, HeaderValue::from_static("1"));
            }
            _ => {}
        }
        response
    }
}
