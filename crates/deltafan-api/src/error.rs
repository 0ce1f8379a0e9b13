//! How the center refuses.

use std::fmt;

use deltafan_core::Key;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The body of every 4xx and 5xx.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct ErrorBody {
    /// Why the call was refused.
    pub error: Refusal,
}

/// Why a call was refused. Unless the code is `outcome_unknown`, nothing changed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{message}")]
pub struct Refusal {
    /// The cause, for programs.
    pub code: ErrorCode,
    /// The cause and what to do, for people.
    pub message: String,
    /// With `invalid_value`, the key whose value does not parse.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub key: Option<Key>,
    /// The line of the fault in that value, from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    /// Its column, in characters from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub column: Option<u32>,
}

impl Refusal {
    /// A refusal with this code and message.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), key: None, line: None, column: None }
    }
}

/// The cause of a refusal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    /// The path, query, a header or the body cannot be understood.
    BadRequest,
    /// The rollout plan can never work.
    BadPlan,
    /// The token is missing or does not verify.
    Unauthorized,
    /// The token is past its expiry.
    TokenExpired,
    /// The token was revoked.
    TokenRevoked,
    /// The token's role or scope does not cover the call.
    Forbidden,
    /// There is no such route, channel, key, version, edge, relay, rollout or token.
    NotFound,
    /// The route does not take this method.
    MethodNotAllowed,
    /// The body did not arrive in time.
    RequestTimeout,
    /// `if_version` is not the newest version.
    VersionConflict,
    /// A bookmark is not where the write expects it.
    BookmarkMoved,
    /// Over half the keys would go, without `allow_mass_delete`.
    MassDelete,
    /// The channel would outgrow its size guard, without `allow_growth`.
    SizeGuard,
    /// A rollout holds the channel.
    RolloutInProgress,
    /// The plan cannot work on this channel and fleet.
    RolloutImpossible,
    /// There is no running or paused rollout to promote or abort.
    NoRollout,
    /// The fleet holds a position that the center's history lacks.
    Diverged,
    /// A state call on a message channel, or the reverse.
    WrongKind,
    /// No earlier content is left to go back to.
    NothingToRollBack,
    /// A rollback that names no version would undo the changes of several authors.
    SeveralAuthors,
    /// The publish names a blob that the channel does not have; upload it again.
    MissingBlob,
    /// Live tokens still need the signing key.
    KeyInUse,
    /// The call does not fit the present state, in a way that the message explains.
    Conflict,
    /// History no longer holds that version's content.
    VersionGone,
    /// Some events after that cursor are no longer kept.
    CursorGone,
    /// A key, value, publish or body is past its limit.
    TooLarge,
    /// The channel would pass its limit of keys or bytes.
    ChannelFull,
    /// The body is compressed.
    UnsupportedEncoding,
    /// The center, or the token, has as many of something as it may.
    LimitReached,
    /// The idempotency key was used with another request.
    IdempotencyMismatch,
    /// The channel validates its values, and one does not parse.
    InvalidValue,
    /// The center is at a limit of concurrent work; try again shortly.
    Busy,
    /// The center is starting or draining, or its store is down; try again shortly.
    Unavailable,
    /// The write may have happened; repeat it under the same idempotency key.
    OutcomeUnknown,
    /// A fault in the center.
    Internal,
    /// A code from a newer center.
    #[serde(other)]
    Other,
}

impl ErrorCode {
    /// The HTTP status that carries this code.
    pub fn status(self) -> u16 {
        match self {
            Self::BadRequest | Self::BadPlan => 400,
            Self::Unauthorized | Self::TokenExpired | Self::TokenRevoked => 401,
            Self::Forbidden => 403,
            Self::NotFound => 404,
            Self::MethodNotAllowed => 405,
            Self::RequestTimeout => 408,
            Self::VersionConflict
            | Self::BookmarkMoved
            | Self::MassDelete
            | Self::SizeGuard
            | Self::RolloutInProgress
            | Self::RolloutImpossible
            | Self::NoRollout
            | Self::Diverged
            | Self::WrongKind
            | Self::NothingToRollBack
            | Self::SeveralAuthors
            | Self::MissingBlob
            | Self::KeyInUse
            | Self::LimitReached
            | Self::Conflict => 409,
            Self::VersionGone | Self::CursorGone => 410,
            Self::TooLarge | Self::ChannelFull => 413,
            Self::UnsupportedEncoding => 415,
            Self::IdempotencyMismatch | Self::InvalidValue => 422,
            Self::Busy => 429,
            Self::Internal | Self::Other => 500,
            Self::Unavailable | Self::OutcomeUnknown => 503,
        }
    }
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}
