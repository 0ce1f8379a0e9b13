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
/// The one that was first seen longest ago makes room.
const MAX_KNOWN: usize = 10_000;
/// Lets children that join together add up to one write.
const PAUSE_AFTER_WRITE: Duration = Duration::from_millis(25);

/// A token that the center has accepted.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Known {
    pub(super) proof: Proof,
    pub(super) claims: Claims,
    pub(super) limit: ChannelLimit,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    secret: [u8; 32],
    certificate: Vec<u8>,
    known: VecDeque<Known>,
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
        let found = files::exists(&path)?.then(|| files::read(&path)).transpose()?;
        let found = found.and_then(|bytes| {
            let warn = |cause: &_| tracing::warn!(path = %path.display(), %cause, "the parent's key is damaged; taking a new one");
            codec::decode(&bytes).inspect_err(warn).ok()
        });
        let stored = found.unwrap_or_else(|| Stored {
            secret: deltafan_link::random_bytes(),
            certificate: Vec::new(),
            known: VecDeque::new(),
        });
        let identity = Arc::new(ParentIdentity::from_secret(&stored.secret)?);
        // Without a good certificate, the next welcome brings one.
        _ = identity.install(&stored.certificate);
        let (stored, changes) = watch::channel(stored);
        Ok(Self { identity, stored, writer: tokio::spawn(keep_writing(path, changes)) })
    }

    pub(super) fn identity(&self) -> &Arc<ParentIdentity> {
        &self.identity
    }

    pub(super) fn certify(&self, certificate: &[u8]) {
        match self.identity.install(certificate) {
            Ok(()) => drop(self.stored.send_if_modified(|stored| {
                std::mem::replace(&mut stored.certificate, certificate.into()) != certificate
            })),
            Err(cause) => tracing::warn!(%cause, "cannot use the certificate for relays below"),
        }
    }

    pub(super) fn find(&self, proof: &Proof) -> Option<Known> {
        self.stored.borrow().known.iter().find(|known| known.proof == *proof).cloned()
    }

    pub(super) fn remember(&self, known: Known) {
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

async fn keep_writing(path: PathBuf, mut stored: watch::Receiver<Stored>) {
    while stored.changed().await.is_ok() {
        let (bytes, path) = (codec::encode(&*stored.borrow_and_update()), path.clone());
        if let Ok(Err(cause)) = spawn_blocking(move || files::write_atomically(&path, &bytes)).await {
            tracing::error!(%cause, "after a restart, relays below can join only while the center is reachable");
        }
        tokio::time::sleep(PAUSE_AFTER_WRITE).await;
    }
}
