//! What a parent keeps on its disk, so that it takes its children back after a restart without the center:
//! its key and certificate, and the tokens that the center has accepted through it.

use std::{
    collections::VecDeque,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use deltafan_link::{ChannelLimit, Proof, codec, quic::ParentIdentity};
use deltafan_server::{files, token::Claims};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::watch,
    task::{JoinHandle, spawn_blocking},
};

use super::BindError;

const FILE_NAME: &str = "parent";
/// How many accepted tokens are kept. Past this, the one that was added longest ago is dropped.
const MAX_KNOWN: usize = 10_000;
/// Lets children that join together add up to one write.
const PAUSE_AFTER_WRITE: Duration = Duration::from_millis(25);

/// A child's token that the center has accepted through this parent.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct AcceptedToken {
    pub(super) proof: Proof,
    pub(super) claims: Claims,
    pub(super) limit: ChannelLimit,
}

/// The file's content. The names of the fields are stored.
#[derive(Serialize, Deserialize)]
struct Stored {
    secret: [u8; 32],
    certificate: Vec<u8>,
    known: VecDeque<AcceptedToken>,
}

pub(super) struct Credentials {
    identity: Arc<ParentIdentity>,
    stored: watch::Sender<Stored>,
    writer: JoinHandle<()>,
}

impl Credentials {
    /// Makes a new key if the directory has none that can be read.
    pub(super) fn load(dir: &Path) -> Result<Self, BindError> {
        let path = dir.join(FILE_NAME);
        let stored = read(&path)?.unwrap_or_else(|| Stored {
            secret: deltafan_link::random_bytes(),
            certificate: Vec::new(),
            known: VecDeque::new(),
        });
        let identity = Arc::new(ParentIdentity::from_secret(&stored.secret)?);
        // If the stored certificate is missing or bad, the center's next welcome brings a good one.
        _ = identity.install(&stored.certificate);
        let (stored, changes) = watch::channel(stored);
        Ok(Self { identity, stored, writer: tokio::spawn(keep_writing(path, changes)) })
    }

    pub(super) fn identity(&self) -> &Arc<ParentIdentity> {
        &self.identity
    }

    /// Shows the center's certificate to children from now on, and stores it.
    pub(super) fn certify(&self, certificate: &[u8]) {
        if let Err(cause) = self.identity.install(certificate) {
            return tracing::warn!(%cause, "cannot use the certificate for relays below");
        }
        self.stored.send_if_modified(|stored| {
            let is_new = stored.certificate != certificate;
            stored.certificate = certificate.into();
            is_new
        });
    }

    pub(super) fn find(&self, proof: &Proof) -> Option<AcceptedToken> {
        self.stored.borrow().known.iter().find(|known| known.proof == *proof).cloned()
    }

    pub(super) fn remember(&self, known: AcceptedToken) {
        self.stored.send_if_modified(|stored| {
            if stored.known.contains(&known) {
                return false;
            }
            stored.known.retain(|earlier| earlier.proof != known.proof);
            stored.known.drain(..stored.known.len().saturating_sub(MAX_KNOWN - 1));
            stored.known.push_back(known);
            true
        });
    }

    /// Writes what is left.
    pub(super) async fn finish(self) {
        drop(self.stored);
        _ = self.writer.await;
    }
}

/// `None` if the file is missing or damaged.
fn read(path: &Path) -> Result<Option<Stored>, BindError> {
    if !files::exists(path)? {
        return Ok(None);
    }
    match codec::decode(&files::read(path)?) {
        Ok(stored) => Ok(Some(stored)),
        Err(cause) => {
            tracing::warn!(path = %path.display(), %cause, "the parent's key is damaged; taking a new one");
            Ok(None)
        }
    }
}

/// Writes the file after each change, until the sender is dropped.
async fn keep_writing(path: PathBuf, mut stored: watch::Receiver<Stored>) {
    while stored.changed().await.is_ok() {
        let bytes = codec::encode(&*stored.borrow_and_update());
        let path = path.clone();
        if let Ok(Err(cause)) = spawn_blocking(move || files::write_atomically(&path, &bytes)).await {
            tracing::error!(%cause, "after a restart, relays below can join only while the center is reachable");
        }
        tokio::time::sleep(PAUSE_AFTER_WRITE).await;
    }
}
