//! The private directory in which the agent keeps what it knows about one channel.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

/// Locked against other agents for as long as this value lives.
pub(super) struct StateDirectory {
    path: PathBuf,
    handle: File,
}

impl StateDirectory {
    pub(super) fn lock(path: PathBuf) -> anyhow::Result<Self> {
        let handle = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&path)
            .and_then(|()| File::open(&path))
            .with_context(|| format!("cannot keep the agent's state in {}", path.display()))?;
        if path.is_symlink() {
            bail!("{} is a symbolic link, and the agent follows none; remove it", path.display());
        }
        match handle.try_lock() {
            Ok(()) => Ok(Self { path, handle }),
            Err(TryLockError::WouldBlock) => {
                bail!("another agent is using {}; stop it, or choose another --dir", path.display())
            }
            Err(TryLockError::Error(error)) => Err(error).context(format!("cannot lock {}", path.display())),
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub(super) fn local_copy(&self) -> PathBuf {
        self.join("copy")
    }

    pub(super) fn renewed_token(&self) -> PathBuf {
        self.join("token")
    }

    // A flag is an empty file: it has no content that a power cut could damage.
    pub(super) fn has_flag(&self, name: &str) -> bool {
        self.join(name).exists()
    }

    /// Every name in the directory, the flags among them.
    pub(super) fn flags(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    pub(super) fn raise_flag(&self, name: &str) -> io::Result<()> {
        match File::create_new(self.join(name)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => self.handle.sync_all(),
        }
    }

    pub(super) fn lower_flag(&self, name: &str) -> io::Result<()> {
        remove(&self.join(name))
    }
}

/// Removes whatever is at `path`, following no link.
pub(super) fn remove(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error),
    }
}
