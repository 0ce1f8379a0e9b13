//! Reaching a center, for as long as it takes.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBuilder};
use deltafan_core::token;
use deltafan_link::{
    Down, Hello, Up,
    quic::{Dialer, LinkError, Receiver, Sender},
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

/// With its jitter, a pause is up to twice this. It is short, so that a standby is found quickly.
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const WELCOME_TIMEOUT: Duration = Duration::from_secs(30);
/// The same failure is logged no more often.
const REMINDER_PERIOD: Duration = Duration::from_secs(60);

/// Why the join token cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the join token in {}: {cause}", deltafan_core::quotable(&path.to_string_lossy()))]
pub struct TokenFileError {
    pub(crate) path: PathBuf,
    pub(crate) cause: String,
}

pub(crate) fn read_token(path: &Path) -> Result<String, TokenFileError> {
    let failed = |cause: &dyn ToString| TokenFileError { path: path.into(), cause: cause.to_string() };
    let text = std::fs::read_to_string(path).map_err(|cause| failed(&cause))?;
    token::from_file_text(&text).map(str::to_owned).map_err(|cause| failed(&cause))
}

#[derive(Debug, thiserror::Error)]
enum JoinError {
    #[error(transparent)]
    Token(#[from] TokenFileError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("the center accepted the connection, but sent no welcome")]
    Unwelcome,
}

pub(super) struct Welcomed {
    pub(super) sender: Sender<Up>,
    pub(super) receiver: Receiver<Down>,
    pub(super) welcome: Down,
    /// For all that is logged about this link.
    pub(super) span: tracing::Span,
}

pub(crate) struct Connector {
    pub(crate) dialer: Dialer,
    pub(crate) centers: Vec<String>,
    /// Read at each try, so that a new token needs no restart.
    pub(crate) token_file: PathBuf,
    /// All but the token.
    pub(crate) hello: Hello,
}

impl Connector {
    /// Tries every center at once, since a dead address takes long to tell. The first welcome wins.
    pub(super) async fn join(self: Arc<Self>, after: Duration) -> Option<Welcomed> {
        sleep(after.mul_f32(1.0 + fastrand::f32())).await;
        let attempts = self.centers.iter().map(|center| Arc::clone(&self).keep_trying(center.clone()));
        attempts.collect::<JoinSet<_>>().join_next().await?.ok()
    }

    async fn keep_trying(self: Arc<Self>, center: String) -> Welcomed {
        let pauses = ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_delay(LONGEST_PAUSE);
        let mut pauses = pauses.with_jitter().without_max_times().build();
        let mut logged: Option<(String, Instant)> = None;
        loop {
            let cause = match self.try_once(&center).await {
                Ok(joined) => {
                    tracing::info!(center, name = %self.hello.name, link = %joined.sender.kind(), "linked to the center");
                    return joined;
                }
                Err(cause) => cause.to_string(),
            };
            if logged.as_ref().is_none_or(|(last, at)| *last != cause || at.elapsed() > REMINDER_PERIOD) {
                tracing::warn!(center, cause, "cannot join the center; retrying");
                logged = Some((cause, Instant::now()));
            }
            sleep(pauses.next().unwrap_or(LONGEST_PAUSE)).await;
        }
    }

    async fn try_once(&self, center: &str) -> Result<Welcomed, JoinError> {
        let hello = Hello { token: read_token(&self.token_file)?, ..self.hello.clone() };
        let (sender, mut receiver) = self.dialer.dial(center).await?;
        // If the link has ended already, the receiver is about to say why.
        let _ = sender.try_send(Up::Hello(hello));
        match timeout(WELCOME_TIMEOUT, receiver.recv()).await.map_err(|_| JoinError::Unwelcome)?? {
            welcome @ Down::Welcome { .. } => {
                Ok(Welcomed { sender, receiver, welcome, span: tracing::info_span!("link", center) })
            }
            _ => Err(JoinError::Unwelcome),
        }
    }
}
