//! Why a center stops.

use std::path::PathBuf;

use deltafan_api::Refusal;
use deltafan_link::quic::LinkError;
use deltafan_server::files::FileError;
use deltafan_server::{ListenError, TlsError};

use crate::ConfigError;
use crate::machine::LoadError;
use crate::store::OpenError;

/// Why a center cannot start, or cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum CenterError {
    /// The flags contradict each other.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// The API's certificate cannot be used.
    #[error(transparent)]
    Tls(#[from] TlsError),
    /// A file that a flag names cannot be read.
    #[error(transparent)]
    File(#[from] FileError),
    /// The client that forwards calls to another center cannot be made.
    #[error("cannot set up forwarding to other centers: {0}")]
    Forwarding(#[from] reqwest::Error),
    /// `--webhook-secret-file` holds no secret, or one that is malformed or too short.
    #[error(
        "--webhook-secret-file {} must hold whsec_ and at least 24 bytes in base64; make one with \
         `echo whsec_$(openssl rand -base64 32)`",
        .0.display()
    )]
    WebhookSecret(PathBuf),
    /// The client that posts to webhooks cannot be made.
    #[error("cannot set up webhooks: {0}")]
    WebhookClient(reqwest::Error),
    /// The API cannot listen.
    #[error(transparent)]
    Listen(#[from] ListenError),
    /// The link cannot listen.
    #[error(transparent)]
    Link(#[from] LinkError),
    /// The keys or the store cannot be opened.
    #[error(transparent)]
    Open(#[from] OpenError),
    /// The store's rows make no sense.
    #[error(transparent)]
    Load(#[from] LoadError),
    /// The store's tokens or signing keys make no sense.
    #[error(transparent)]
    Tokens(#[from] Refusal),
    /// A task of the center panicked.
    #[error("the center crashed: {0}")]
    Crashed(#[from] tokio::task::JoinError),
}
