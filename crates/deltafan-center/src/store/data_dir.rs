//! The center's data directory. A marker file in it tells a first start from a start after data was lost.

use std::io;
use std::path::{Path, PathBuf};

use deltafan_core::Role;
use deltafan_server::files::{self, DirLock};

use super::{OpenError, sqlite};
use crate::keys::{ADMIN_TOKEN_FILE, KEY_FILE, KeysError, RootSecret};

/// A first start writes this file once it has made the keys and the store. From then on, neither may be missing.
const MARKER_FILE: &str = "backend";
const DEFAULT_KEYS_DIR: &str = "keys";

/// What a data directory has been used for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    Sqlite,
    Postgres,
    Restoring,
}

impl Use {
    fn parse(text: &[u8]) -> Option<Self> {
        let known = [Self::Sqlite, Self::Postgres, Self::Restoring];
        known.into_iter().find(|known| known.as_str().as_bytes() == text.trim_ascii())
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::Sqlite => "sqlite",
            Self::Postgres => "postgresql",
            Self::Restoring => "restoring",
        }
    }
}

/// A data directory that no other process is using.
pub(super) struct DataDir {
    path: PathBuf,
    keys: PathBuf,
    _lock: DirLock,
}

impl DataDir {
    pub(super) fn lock(path: &Path, keys: Option<&Path>) -> Result<Self, OpenError> {
        let keys = keys.map_or_else(|| path.join(DEFAULT_KEYS_DIR), Into::into);
        Ok(Self { _lock: DirLock::acquire(path)?, path: path.into(), keys })
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn keys_dir(&self) -> &Path {
        &self.keys
    }

    /// What the directory has been used for. That is `None` until a first start has made a store.
    pub(super) fn past_use(&self) -> Result<Option<Use>, OpenError> {
        let marker = self.path.join(MARKER_FILE);
        match files::read(&marker) {
            Ok(text) => {
                let damage = "damaged (it should say sqlite or postgresql)";
                Use::parse(&text).map(Some).ok_or_else(|| OpenError::damaged(marker.display(), damage))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Ok(sqlite::has_traces_in(&self.path)?.then_some(Use::Sqlite))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn record_use(&self, new: Use) -> Result<(), OpenError> {
        let marker = self.path.join(MARKER_FILE);
        let text = format!("{}\n", new.as_str());
        // An unchanged marker is not written again, because a center must be able to start on a full disk.
        if files::read(&marker).is_ok_and(|present| present == text.as_bytes()) {
            return Ok(());
        }
        Ok(files::write_atomically(&marker, text.as_bytes())?)
    }

    /// The keys that an existing store was made with.
    pub(super) fn existing_secret(&self) -> Result<RootSecret, OpenError> {
        RootSecret::load(&self.keys)?.ok_or_else(|| OpenError::KeysMissing(self.keys.join(KEY_FILE)))
    }

    /// The keys for a new store: those that are there, or else new ones.
    pub(super) fn secret_for_new_store(&self) -> Result<RootSecret, OpenError> {
        match RootSecret::generate(&[Role::Admin])?.save(&self.keys) {
            Ok(()) => tracing::info!(dir = %self.keys.display(), "made new keys"),
            Err(KeysError::AlreadyThere(_)) => {}
            Err(error) => return Err(error.into()),
        }
        self.existing_secret()
    }

    /// Whether the admin token's file holds a token. It may be one that the operator put there.
    pub(super) fn has_admin_token(&self) -> bool {
        let Ok(text) = files::read(&self.path.join(ADMIN_TOKEN_FILE)) else { return false };
        deltafan_core::token::from_file_text(&String::from_utf8_lossy(&text)).is_ok()
    }

    pub(super) fn write_first_admin_token(&self, secret: &RootSecret) -> Result<(), OpenError> {
        let path = self.path.join(ADMIN_TOKEN_FILE);
        secret.write_first_token(Role::Admin, &path)?;
        tracing::info!(file = %path.display(), "wrote the first admin token");
        Ok(())
    }
}
