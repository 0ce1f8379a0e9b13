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

/// A connection on which nothing has been said yet.
pub(super) struct Dialed {
    pub(super) sender: Sender<Up>,
    pub(super) receiver: Receiver<Down>,
    /// `None` if the peer is the center.
    pub(super) parent: Option<ParentKey>,
}

pub(super) struct Welcomed {
    pub(super) link: Dialed,
    pub(super) welcome: Down,
    /// Present if a parent stands between this relay and the center.
    pub(super) seals: Option<Seals>,
    pub(super) is_cut_off: bool,
}

pub(crate) struct Connector {
    pub(crate) dialer: Dialer,
    pub(crate) ca: Vec<u8>,
    /// Read at each try, so that a new token needs no restart.
    pub(crate) token_file: PathBuf,
    /// All that is the same at each try.
    pub(crate) hello: Hello,
    pub(crate) state: Arc<RelayState>,
}

impl Connector {
    pub(super) async fn dial(&self, address: &str) -> Result<Dialed, JoinError> {
        let (sender, receiver) = self.dialer.dial(address).await?;
        Ok(Dialed { parent: sender.parent_key()?, sender, receiver })
    }

    /// Says hello. With `needs_center`, a parent that is cut off will not do.
    pub(super) async fn greet(
        &self,
        mut link: Dialed,
        needs_center: bool,
        has_keys: bool,
    ) -> Result<Welcomed, JoinError> {
        let mut hello = Hello { token: read_token(&self.token_file)?, ..self.hello.clone() };
        let own = Claims::unverified(&hello.token).map(|claims| (claims.id, vec![claims.update_key]));
        let (token_id, own_keys) = own.unwrap_or_default();
        let joining = &mut hello.joining;
        (joining.kind, joining.needs_center) = (Some(link.sender.kind()), needs_center);
        joining.key_lists = self.state.verifier.revocations_of(Trust::KEY_LIST);
        if let Some(parent) = &link.parent {
            let (token, proof) = Proof::conceal(&hello.token, parent);
            (hello.token, joining.proof, joining.nonce) = (token, Some(proof), deltafan_link::random_bytes());
        }
        let nonce = joining.nonce;
        // If the link has ended already, the receiver is about to say why.
        let _ = link.sender.try_send(Up::Hello(hello));
        let welcome =
            timeout(WELCOME_TIMEOUT, link.receiver.recv()).await.map_err(|_| JoinError::Unwelcome)??;
        let Down::Welcome { trust, place, .. } = &welcome else { return Err(JoinError::Unwelcome) };
        let (is_cut_off, mut seals) =
            (place.is_cut_off, link.parent.map(|_| Seals::new(token_id, nonce, place.limit.clone())));
        match &mut seals {
            _ if is_cut_off && needs_center => return Err(JoinError::Unwelcome),
            // Nobody vouches for such a parent's keys, unless they are only the one in this relay's own token.
            _ if is_cut_off && !has_keys && trust.keys != own_keys => return Err(JoinError::NoKeys),
            Some(seals) if !is_cut_off => self.check_seal(seals, trust, place.seal.as_ref())?,
            _ => {}
        }
        Ok(Welcomed { link, welcome, seals, is_cut_off })
    }

    /// Whether a parent may have said this after its welcome.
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
        seal.filter(|seal| seals.check_next(&self.ca, trust, seal)).map(drop).ok_or(JoinError::Unsealed)
    }
}
