//! The refusals that both protocols give.

use std::{borrow::Cow, fmt::Display};

use deltafan_core::{ChannelName, limits::cut, protocol::code};
use deltafan_server::HttpError;
use http::StatusCode;

/// A parser's error quotes what it could not read, which may be as long as the body. It is cut to this.
const MAX_CAUSE_BYTES: usize = 512;

pub(crate) fn malformed(cause: impl Display) -> HttpError {
    HttpError::bad_request(code::BAD_MESSAGE, cut(&cause.to_string(), MAX_CAUSE_BYTES).to_owned())
}

pub(crate) fn unavailable(message: impl Into<Cow<'static, str>>) -> HttpError {
    HttpError::unavailable(code::UNAVAILABLE, message)
}

/// The relay cannot reply without knowing the channel's present state, which it lacks.
pub(crate) fn unsure(channel: &ChannelName) -> HttpError {
    unavailable(format!(
        "this relay has no word from the center of {channel}; keep what you have, and try again"
    ))
}

/// The gateway does not serve this call. That is never a 404, which clients take to mean that a configuration
/// is gone.
pub(crate) fn unsupported(message: impl Into<Cow<'static, str>>) -> HttpError {
    HttpError::new(StatusCode::NOT_IMPLEMENTED, "not_supported", message)
}

/// The client reads a value that its protocol cannot carry.
pub(crate) fn unfit(reason: String) -> HttpError {
    HttpError::new(StatusCode::UNPROCESSABLE_ENTITY, "unfit_value", reason)
}
