//! The center's data directory, and how a first start is told from one after a loss.

use std::io;
use std::path::{Path, PathBuf};

use deltafan_core::Role;
use deltafan_server::files::{self, DirLock};

use super::{OpenError, sqlite};
use crate::keys::{ADMIN_TOKEN_FILE, KEY_FILE, KeysError, RootSecret};

/// Written last in a first start. Once it is there, a missing store or key file is a loss.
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

    /// `None` until a first start has come far enough to serve anyone.
    pub(super) fn past_use(&self) -> Result<Option<Use>, OpenError> {
        let marker = self.path.join(MARKER_FILE);
        match files::read(&marker) {
            Ok(text) => [Use::Sqlite, Use::Postgres, Use::Restoring]
                .into_iter()
                .find(|known| known.as_str().as_bytes() == text.trim_ascii())
                .map(Some)
                .ok_or_else(|| {
                    OpenError::damaged(marker.display(), "damaged (it should say sqlite or postgresql)")
                }),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Ok(sqlite::has_traces_in(&self.path)?.then_some(Use::Sqlite))
            }
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn record_use(&self, new: Use) -> Result<(), OpenError> {
        let (marker, text) = (self.path.join(MARKER_FILE), format!("{}\n", new.as_str()));
        // A center must be able to start on a full disk.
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

    /// Writes the first admin token, unless the directory already has a token of the operator's.
    pub(super) fn provide_admin_token(
        &self,
        secret: &RootSecret,
        is_first_start: bool,
    ) -> Result<(), OpenError> {
        let path = self.path.join(ADMIN_TOKEN_FILE);
        let holds_token =
            |text: Vec<u8>| deltafan_core::token::from_file_text(&String::from_utf8_lossy(&text)).is_ok();
        if is_first_start || !files::read(&path).is_ok_and(holds_token) {
            secret.write_first_token(Role::Admin, &path)?;
            tracing::info!(file = %path.display(), "wrote the first admin token");
        }
        Ok(())
    }
}
