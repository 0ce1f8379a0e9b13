//! The private directory in which the agent keeps what it knows about one `--dir`.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use deltafan_core::ChannelName;

/// Marks the state of a message channel that the token's labels no longer name.
const LEFT_FLAG: &str = "left";
/// Begins the name of a state directory that lies inside its `--dir`. The rest of the name is random, so that a web server
/// which serves that `--dir` cannot be asked for the token.
pub(super) const INSIDE_PREFIX: &str = ".deltafan-state-";

/// The directory is locked against other agents for as long as this value lives.
pub(crate) struct StateDirectory {
    path: PathBuf,
    handle: File,
}

impl StateDirectory {
    /// The place for the state of a message channel.
    pub(crate) fn of_messages(dir: &Path) -> PathBuf {
        dir.join(".deltafan")
    }

    /// The usual place for the state of a directory of files.
    pub(super) fn beside(dir: &Path) -> Option<PathBuf> {
        Some(dir.with_file_name(format!(".{}.deltafan", dir.file_name()?.to_string_lossy())))
    }

    /// A new place for the state of a directory of files whose parent is read-only, or is on another mount.
    pub(super) fn new_inside(dir: &Path) -> PathBuf {
        dir.join(format!("{INSIDE_PREFIX}{:016x}", RandomState::new().hash_one(dir)))
    }

    /// Where an agent has kept the state of a directory of files.
    pub(super) fn of_files(dir: &Path) -> Option<PathBuf> {
        let is_state =
            |entry: &fs::DirEntry| entry.file_name().as_encoded_bytes().starts_with(INSIDE_PREFIX.as_bytes());
        let inside = || fs::read_dir(dir).ok()?.flatten().find(is_state).map(|entry| entry.path());
        Self::beside(dir).filter(|path| path.exists()).or_else(inside)
    }

    /// Where an agent has kept the state of any `--dir`.
    pub(crate) fn find(dir: &Path) -> Option<PathBuf> {
        Self::of_files(&dir.canonicalize().ok()?)
            .or_else(|| Some(Self::of_messages(dir)).filter(|path| path.exists()))
    }

    /// Creates the directory if it is missing, and fails if another agent has it.
    pub(crate) fn lock(path: PathBuf) -> anyhow::Result<Self> {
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

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// The place for the state of a message channel whose name depends on a label.
    pub(crate) fn for_channel(&self, channel: &ChannelName) -> PathBuf {
        self.join("channels").join(channel.as_str())
    }

    /// Marks every channel of [`Self::for_channel`] but `followed` as left, and removes its content. Its cursor stays, so
    /// that the edge runs no message again if it returns.
    pub(crate) fn leave_channels(&self, followed: Option<&ChannelName>) -> anyhow::Result<()> {
        let channels = self.join("channels");
        let own = followed.map(|channel| self.for_channel(channel));
        let leave = || -> io::Result<()> {
            fs::create_dir_all(own.as_ref().unwrap_or(&channels))?;
            for entry in fs::read_dir(&channels)? {
                let other = entry?.path();
                if Some(&other) != own.as_ref() && other.is_dir() {
                    File::create(other.join(LEFT_FLAG))?;
                    remove(&other.join("copy"))?;
                    remove(&other.join("copy.blobs"))?;
                    File::open(other)?.sync_all()?;
                }
            }
            Ok(())
        };
        leave().with_context(|| format!("cannot prepare {}", channels.display()))
    }

    /// Whether the edge has left this channel, and has acked nothing there since.
    pub(crate) fn has_left(&self, channel: &ChannelName) -> bool {
        let own = self.for_channel(channel);
        own.join(LEFT_FLAG).exists() && !own.join("copy").exists()
    }

    pub(crate) fn renewed_token(&self) -> PathBuf {
        self.join("token")
    }

    /// Every name in the directory, the flags among them.
    pub(crate) fn names(&self) -> io::Result<Vec<String>> {
        fs::read_dir(&self.path)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }

    /// Removes a file or a whole tree, if it is there.
    pub(crate) fn remove(&self, name: &str) -> io::Result<()> {
        remove(&self.join(name))
    }

    /// Stores a flag durably. A flag is an empty file, so it has no content that a power cut could damage.
    pub(crate) fn raise_flag(&self, name: &str) -> anyhow::Result<()> {
        let raised = match File::create_new(self.join(name)) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
            _ => self.handle.sync_all(),
        };
        raised.with_context(|| format!("cannot write in {}", self.path.display()))
    }

    /// This is not synced, so the flag may be back after a power cut.
    pub(crate) fn lower_flag(&self, name: &str) -> anyhow::Result<()> {
        self.remove(name).with_context(|| format!("cannot clear a flag in {}", self.path.display()))
    }
}

/// The socket of `agent status`. A socket's path must be short, so it is reached through an open handle of the state
/// directory, however deep that lies.
pub(crate) struct Socket(File);

impl Socket {
    pub(crate) fn inside(state: &Path) -> io::Result<Self> {
        File::open(state).map(Self)
    }

    pub(crate) fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/socket", self.0.as_raw_fd()).into()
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
