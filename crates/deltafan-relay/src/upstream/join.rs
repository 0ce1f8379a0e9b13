//! One try at joining a center or a parent.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use deltafan_core::token;
use deltafan_link::{
    Down, Hello, ParentKey, Proof, Seals, Trust, Up,
    quic::{Dialer, LinkError, Receiver, Sender},
};
use deltafan_server::token::Claims;
use tokio::time::timeout;

use crate::state::RelayState;

const WELCOME_TIMEOUT: Duration = Duration::from_secs(30);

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
pub(super) enum JoinError {
    #[error(transparent)]
    Token(#[from] TokenFileError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("the peer accepted the connection, but sent no welcome")]
    Unwelcome,
    #[error("the parent passed on keys, revocations or a limit that the center has not sealed")]
    Unsealed,
    #[error("the parent has lost the center, and this relay has never had the center's keys")]
    NoKeys,
}

/// What the relay has at the moment of a try, which decides whether a parent that is cut off is of use.
#[derive(Clone, Copy)]
pub(super) struct Needs {
    /// Whether only a way to the center will do, because the relay has a link already.
    pub(super) needs_center: bool,
    /// Whether the relay has had the center's keys before.
    pub(super) has_keys: bool,
}

/// A connection on which nothing has been said yet.
pub(super) struct Dialed {
    pub(super) sender: Sender<Up>,
    pub(super) receiver: Receiver<Down>,
    /// `None` if the peer is the center.
    pub(super) parent: Option<ParentKey>,
}

/// A connection whose peer has accepted this relay.
pub(super) struct Welcomed {
    pub(super) link: Dialed,
    pub(super) welcome: Down,
    /// Present if a parent stands between this relay and the center.
    pub(super) seals: Option<Seals>,
    /// Whether the peer is a parent that has lost the center.
    pub(super) is_cut_off: bool,
}

/// All that a try at joining needs.
pub(crate) struct Connector {
    pub(crate) dialer: Dialer,
    pub(crate) ca: Vec<u8>,
    /// The file is read at each try, so that a new token needs no restart.
    pub(crate) token_file: PathBuf,
    /// The parts of the hello that are the same at each try.
    pub(crate) hello: Hello,
    pub(crate) state: Arc<RelayState>,
}

impl Connector {
    pub(super) async fn dial(&self, address: &str) -> Result<Dialed, JoinError> {
        let (sender, receiver) = self.dialer.dial(address).await?;
        Ok(Dialed { parent: sender.parent_key()?, sender, receiver })
    }

    /// Says hello, and waits for a welcome that the relay can trust.
    pub(super) async fn greet(&self, mut link: Dialed, needs: Needs) -> Result<Welcomed, JoinError> {
        let token = read_token(&self.token_file)?;
        let claims = Claims::unverified(&token).ok();
        let hello = self.hello_for(&link, token, needs);
        let nonce = hello.joining.nonce;
        // If the link has ended already, the receiver is about to say why.
        let _ = link.sender.try_send(Up::Hello(hello));
        let welcome =
            timeout(WELCOME_TIMEOUT, link.receiver.recv()).await.map_err(|_| JoinError::Unwelcome)??;
        let Down::Welcome { trust, place, .. } = &welcome else { return Err(JoinError::Unwelcome) };

        let token_id = claims.as_ref().map(|claims| claims.id.clone()).unwrap_or_default();
        let mut seals = link.parent.map(|_| Seals::new(token_id, nonce, place.limit.clone()));
        let is_cut_off = place.is_cut_off;
        if is_cut_off {
            if needs.needs_center {
                return Err(JoinError::Unwelcome);
            }
            // No seal vouches for this parent's keys. A relay that has none takes them only if they are just the key
            // that its own token names.
            let key_in_token = claims.map(|claims| claims.update_key);
            if !needs.has_keys && trust.keys != key_in_token.as_slice() {
                return Err(JoinError::NoKeys);
            }
        } else if let Some(seals) = &mut seals {
            self.check_seal(seals, trust, place.seal.as_ref())?;
        }
        Ok(Welcomed { link, welcome, seals, is_cut_off })
    }

    fn hello_for(&self, link: &Dialed, token: String, needs: Needs) -> Hello {
        let mut hello = Hello { token, ..self.hello.clone() };
        hello.joining.kind = Some(link.sender.kind());
        hello.joining.needs_center = needs.needs_center;
        hello.joining.key_lists = self.state.verifier.revocations_of(Trust::KEY_LIST);
        // A parent is not given the token, but a proof that this relay holds it.
        if let Some(parent) = &link.parent {
            let (without_signature, proof) = Proof::conceal(&hello.token, parent);
            hello.token = without_signature;
            hello.joining.proof = Some(proof);
            hello.joining.nonce = deltafan_link::random_bytes();
        }
        hello
    }

    /// Checks a message that a parent sends after its welcome. A parent may change the trust only under a seal.
    pub(super) fn check_from_parent(&self, seals: &mut Seals, message: &Down) -> Result<(), JoinError> {
        match message {
            Down::SealedTrust { trust, seal } => self.check_seal(seals, trust, Some(seal)),
            Down::Welcome { .. } | Down::Trust(_) => Err(JoinError::Unsealed),
            _ => Ok(()),
        }
    }

    fn check_seal(
        &self,
        seals: &mut Seals,
        trust: &Trust,
        seal: Option<&deltafan_core::Signature>,
    ) -> Result<(), JoinError> {
        match seal {
            Some(seal) if seals.check_next(&self.ca, trust, seal) => Ok(()),
            _ => Err(JoinError::Unsealed),
        }
    }
}
