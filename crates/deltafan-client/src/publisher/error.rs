//! Why a call failed, and whether anything may have changed.

use deltafan_api::{ErrorCode, Refusal};

/// A failed call. Unless it is [`Self::OutcomeUnknown`], nothing changed.
#[derive(Debug, Clone, thiserror::Error)]
pub enum PublisherError {
    /// A setting or an argument cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// The center said no.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// No center responded in time. The text says how the last attempt failed.
    #[error("no center answered ({0})")]
    Unreachable(String),
    /// Something responded, but not as a center does.
    #[error("{0}; is that the address of a center?")]
    NotACenter(String),
    /// A write reached a center, and its response never came back. It happened wholly or not at all.
    #[error("cannot tell whether it happened, because the answer was lost ({0})")]
    OutcomeUnknown(String),
}

impl PublisherError {
    /// The center's code, if it refused.
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Refused(refusal) => Some(refusal.code),
            _ => None,
        }
    }
}

/// The innermost error, since the outer ones only say that a request was being sent.
pub(super) fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
