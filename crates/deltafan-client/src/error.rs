//! What can go wrong: errors for the application, and faults that the client gets past by itself.

use std::io;
use std::path::PathBuf;

use deltafan_core::ChannelName;
use deltafan_core::limits::{MAX_RESULT_BYTES, MAX_SUBSCRIPTIONS};
use deltafan_core::protocol::code;

/// Something that the application must deal with.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting cannot work.
    #[error("{0}")]
    Config(String),
    /// The token source gave no usable token.
    #[error("{0}")]
    Token(String),
    /// A state file could not be read or written.
    #[error("cannot use {}: {cause}", path.display())]
    Disk { path: PathBuf, cause: io::Error },
    /// A state file comes from a later release. It is left as it is.
    #[error(
        "{} has format {format}, which is newer than this release can read; upgrade, or delete the file",
        path.display()
    )]
    NewerFormat { path: PathBuf, format: u32 },
    /// The client already follows this channel.
    #[error("this client already follows {0}")]
    AlreadySubscribed(ChannelName),
    /// The client follows as many channels as a connection can carry.
    #[error("one client follows at most {MAX_SUBSCRIPTIONS} channels")]
    TooManySubscriptions,
    /// The relay refused the channel. The subscription stays, and works once the token allows it.
    #[error("the relay refused {channel}: {message} ({code})")]
    Refused { channel: ChannelName, code: String, message: String },
    /// The result of an ack is too long, so nothing was acknowledged.
    #[error("a result may have at most {MAX_RESULT_BYTES} bytes, and this one has {0}")]
    ResultTooLarge(usize),
    /// The large values of a version could not be stored, so it was nacked. The client tries again by itself.
    /// Only a subscription that leaves its values on disk gives this.
    #[error("cannot store a large value: {0}")]
    Unstored(io::Error),
    /// The client was closed.
    #[error("the client is closed")]
    Closed,
}

/// Why a connection ended. The client tries again after every one of these.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// No connection could be made, or it broke.
    #[error("{0}")]
    Network(String),
    /// The other end stopped talking, or never began.
    #[error("timed out waiting for the relay")]
    Silent,
    /// The relay said no, with one of the protocol's error codes.
    #[error("{message} ({code})")]
    Refused { code: String, message: String },
    /// What came back is not the edge protocol, as when a proxy is in the way.
    #[error("{0}")]
    Protocol(String),
    /// An update lacks a signature, or has a wrong signature or digest. It was dropped.
    #[error("an update of {0} is not signed by the center that made this token")]
    Forged(ChannelName),
}

impl Fault {
    /// Whether the token is the cause, so that trying again soon with the same one is of no use.
    pub fn needs_another_token(&self) -> bool {
        use code::{ALREADY_ENROLLED, FORBIDDEN, TOKEN_EXPIRED, TOKEN_REVOKED, TOKEN_USED_UP, UNAUTHORIZED};
        [TOKEN_EXPIRED, TOKEN_REVOKED, UNAUTHORIZED, FORBIDDEN, ALREADY_ENROLLED, TOKEN_USED_UP]
            .iter()
            .any(|code| self.has_code(code))
    }

    pub(crate) fn has_code(&self, wanted: &str) -> bool {
        matches!(self, Self::Refused { code, .. } if code == wanted)
    }
}

impl From<reqwest::Error> for Fault {
    fn from(error: reqwest::Error) -> Self {
        let mut cause: &dyn std::error::Error = &error;
        while let Some(deeper) = cause.source() {
            cause = deeper;
        }
        // Middleboxes often answer a request that they dislike by dropping the connection.
        if error.is_request() && !error.is_connect() {
            Self::Protocol(cause.to_string())
        } else {
            Self::Network(cause.to_string())
        }
    }
}

impl From<tokio::time::error::Elapsed> for Fault {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::Silent
    }
}
