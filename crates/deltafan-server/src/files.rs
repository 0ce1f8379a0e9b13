//! Files that only their owner can read, and that a crash leaves whole or absent.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

/// Ends the name of a file that is still being written. A server that finds one at its start has crashed before.
pub const PARTIAL_SUFFIX: &str = ".partial";
/// The file that [`DirLock`] keeps in its directory.
pub const LOCK_FILE: &str = "lock";

/// A failed file operation, with its path.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {}: {cause}", deltafan_core::quotable(&path.to_string_lossy()))]
pub struct FileError {
    action: &'static str,
    path: PathBuf,
    cause: io::Error,
}

impl FileError {
    /// Returns a function for `map_err`, which adds what was being done and to which path.
    pub fn during(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self { action, path: path.into(), cause }
    }

    /// The kind of the underlying error.
    pub fn kind(&self) -> io::ErrorKind {
        self.cause.kind()
    }
}

/// Reads the whole file.
pub fn read(path: &Path) -> Result<Vec<u8>, FileError> {
    fs::read(path).map_err(FileError::during("read", path))
}

/// Whether the path exists. If the process may not look, that is an error and not `false`.
pub fn exists(path: &Path) -> Result<bool, FileError> {
    path.try_exists().map_err(FileError::during("look for", path))
}

/// Creates a directory, and its parents, with mode 0700.
///
/// An existing directory is given that mode only if it is empty, since other programs may use one that is not.
pub fn create_private_dir(path: &Path) -> Result<(), FileError> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(FileError::during("create", path))?;
    if fs::read_dir(path).map_err(FileError::during("list", path))?.next().is_none() {
        // These may fail on a mounted volume that belongs to another user. The files in it are still private.
        let _ = fs::set_permissions(path, Permissions::from_mode(0o700));
        let _ = sync_parent(path);
    }
    Ok(())
}

/// Creates an empty file with mode 0600, in place of any other of that name.
pub fn create_private_file(path: &Path) -> Result<File, FileError> {
    remove_if_present(path)?;
    let file = OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(path);
    file.map_err(FileError::during("create", path))
}

/// Removes a file, unless it is gone already.
pub fn remove_if_present(path: &Path) -> Result<(), FileError> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(FileError::during("remove", path)(error))
        }
        _ => Ok(()),
    }
}

/// Replaces the file with `bytes`, atomically and durably, and gives it mode 0600. Two writers must not call
/// this for one path at the same time.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<(), FileError> {
    let partial = with_suffix(path, PARTIAL_SUFFIX);
    let written = create_private_file(&partial)?.write_all(bytes).map_err(FileError::during("write", path));
    written.and_then(|()| move_into_place(&partial, path)).inspect_err(|_| {
        // On a full disk the leftover would hold the last of the space.
        let _ = fs::remove_file(&partial);
    })
}

/// Renames a finished file to `path`, in the same directory, so that a crash leaves it whole.
pub fn move_into_place(finished: &Path, path: &Path) -> Result<(), FileError> {
    File::open(finished)
        .and_then(|file| file.sync_all())
        .and_then(|()| fs::rename(finished, path))
        .and_then(|()| sync_parent(path))
        .map_err(FileError::during("write", path))
}

/// The path with `suffix` added to its name.
pub fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

/// Keeps other servers out of a directory until it is dropped or the process ends.
#[derive(Debug)]
pub struct DirLock(File);

impl DirLock {
    /// Creates the directory as [`create_private_dir`] does, and locks it without waiting.
    pub fn acquire(dir: &Path) -> Result<Self, FileError> {
        create_private_dir(dir)?;
        let path = dir.join(LOCK_FILE);
        let file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(&path);
        let file = file.map_err(FileError::during("create", &path))?;
        file.try_lock().map_err(|error| {
            FileError::during("lock", dir)(match error {
                TryLockError::WouldBlock => io::Error::new(
                    io::ErrorKind::WouldBlock,
                    "it is in use by another process; stop that one, or use another directory",
                ),
                TryLockError::Error(error) => error,
            })
        })?;
        Ok(Self(file))
    }
}

impl Drop for DirLock {
    fn drop(&mut self) {
        // Closing is not enough while a child process that is being started shares the descriptor.
        let _ = self.0.unlock();
    }
}
