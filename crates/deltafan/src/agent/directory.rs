//! The directory that a service reads, replaced whole by one exchange of two names.
//!
//! It is a real directory that holds the channel's files and nothing else. The trees on their way
//! in and out live beside it, in `.NAME.deltafan`, since an exchange cannot cross file systems.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, bail};
use deltafan_core::Manifest;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::permissions::Permissions;
use super::state::{StateDirectory, remove};
use super::tree::{Layout, Reading, Tree};

/// Flag: the directory was empty when an agent first took it.
const CLAIMED: &str = "claimed";
/// Flag: the service may have loaded something other than the last acknowledged content.
const UNSETTLED: &str = "unsettled";
/// Flag: the same, in a directory that was empty and has never held acknowledged content.
const UNSETTLED_FIRST: &str = "unsettled-first";
/// A reader that entered a tree can finish with it, unless this many swaps happen meanwhile.
const RETIRED_TREES: usize = 8;

pub(super) struct Directory {
    live: Tree,
    /// A copy for `--check` alone, so that nothing a check writes can reach the service.
    checked: Tree,
    pub(super) state: StateDirectory,
    permissions: Permissions,
    swaps: AtomicUsize,
}

impl Directory {
    /// Takes a directory that is missing, empty or already the agent's.
    pub(super) fn take(path: &Path, permissions: Permissions) -> anyhow::Result<Self> {
        let path = std::path::absolute(path)?;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            bail!("--dir {} must end in the name of a directory", path.display());
        };
        fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))?;
        let parent = parent.canonicalize()?;
        let live = parent.join(name);
        let state = parent.join(format!(".{}.deltafan", name.to_string_lossy()));
        if !state.join(CLAIMED).exists() {
            refuse_unless_vacant(&live, &parent)?;
        }

        let directory = Self {
            live: Tree::at(live),
            checked: Tree::at(state.join("checked")),
            state: StateDirectory::lock(state)?,
            permissions,
            swaps: AtomicUsize::new(0),
        };
        if !directory.state.has_flag(CLAIMED) {
            // Swapping in an empty tree proves now that the swap and `--owner` will work later.
            directory.stage(&Manifest::default(), &Manifest::default())?;
            directory.swap().with_context(|| cannot_swap(directory.path()))?;
            directory.state.raise_flag(CLAIMED)?;
            File::open(parent)?.sync_all()?;
        }
        Ok(directory)
    }

    pub(super) fn path(&self) -> &Path {
        self.live.root()
    }

    /// What the directory really holds; see [`Tree::read`].
    pub(super) fn read(&self, expected: &Manifest, reading: Reading) -> Manifest {
        self.live.read(expected, reading, &self.permissions)
    }

    /// Brings the copy for `--check` to `content`, which undoes whatever the last check wrote there.
    pub(super) fn stage_for_check(&self, content: &Manifest) -> anyhow::Result<PathBuf> {
        let (layout, root) = (Layout::of(content)?, self.checked.root());
        let found = self.checked.read(content, Reading::WhatChanged, &self.permissions);
        layout.write(&self.empty_stage()?, &self.permissions, (&self.checked, &found), false)?;
        remove(root).and_then(|()| fs::rename(self.staged(), root)).context("cannot stage a copy")?;
        Ok(root.into())
    }

    pub(super) fn stage(&self, content: &Manifest, live_content: &Manifest) -> anyhow::Result<()> {
        Layout::of(content)?.write(&self.empty_stage()?, &self.permissions, (&self.live, live_content), true)
    }

    pub(super) fn discard_stage(&self) -> io::Result<()> {
        remove(&self.staged())
    }

    /// Makes the staged tree live, and the live tree staged; so a second swap undoes the first, and
    /// needs no space.
    pub(super) fn swap(&self) -> io::Result<()> {
        if fs::symlink_metadata(self.path()).is_err() {
            fs::create_dir(self.path())?;
        }
        renameat_with(CWD, self.staged(), CWD, self.path(), RenameFlags::EXCHANGE)?;
        File::open(self.path().join(".."))?.sync_all()
    }

    /// Sets aside the tree that the last swap took out.
    pub(super) fn retire(&self) -> io::Result<()> {
        let slot = self.retired(self.swaps.fetch_add(1, Ordering::Relaxed));
        remove(&slot)?;
        fs::rename(self.staged(), slot)
    }

    /// Removes the trees set aside, and with them every earlier value.
    pub(super) fn forget_retired(&self) -> io::Result<()> {
        remove(self.checked.root())?;
        (0..RETIRED_TREES).try_for_each(|slot| remove(&self.retired(slot)))
    }

    /// Makes the directory equal to `content`, with no check. Gives whether it had to change.
    pub(super) fn restore(&self, content: &Manifest) -> anyhow::Result<bool> {
        let found = self.read(content, Reading::WhatChanged);
        if found == *content {
            return Ok(false);
        }
        self.stage(content, &found)?;
        self.unsettle(false)?;
        self.swap()?;
        self.retire()?;
        Ok(true)
    }

    pub(super) fn is_unsettled(&self) -> bool {
        self.state.has_flag(UNSETTLED) || self.is_unsettled_by_first()
    }

    pub(super) fn is_unsettled_by_first(&self) -> bool {
        self.state.has_flag(UNSETTLED_FIRST)
    }

    /// Must precede a swap, so that the next start knows to reload if this process dies.
    pub(super) fn unsettle(&self, first_content: bool) -> io::Result<()> {
        self.state.raise_flag(if first_content { UNSETTLED_FIRST } else { UNSETTLED })
    }

    pub(super) fn settle(&self) -> io::Result<()> {
        self.state.lower_flag(UNSETTLED_FIRST).and(self.state.lower_flag(UNSETTLED))
    }

    fn retired(&self, swaps: usize) -> PathBuf {
        self.state.join(&format!("retired-{}", swaps % RETIRED_TREES))
    }

    fn staged(&self) -> PathBuf {
        self.state.join("staged")
    }

    fn empty_stage(&self) -> anyhow::Result<PathBuf> {
        let root = self.staged();
        let create = || {
            remove(&root)?;
            fs::create_dir(&root)?;
            let handle = File::open(&root)?;
            match fs::symlink_metadata(self.path()) {
                Ok(live) if live.is_dir() => self.permissions.set_on_successor(&handle, &live),
                _ => self.permissions.set_on_directory(&handle),
            }
        };
        create().context("cannot stage a copy")?;
        Ok(root)
    }
}

fn refuse_unless_vacant(live: &Path, parent: &Path) -> anyhow::Result<()> {
    let metadata = match fs::symlink_metadata(live) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        other => other.with_context(|| format!("cannot read {}", live.display()))?,
    };
    if metadata.is_symlink() {
        bail!("{} is a symbolic link; give --dir the directory that it points to", live.display());
    }
    if !metadata.is_dir() {
        bail!("{} is not a directory", live.display());
    }
    if metadata.dev() != fs::metadata(parent)?.dev() {
        bail!(cannot_swap(live));
    }
    match fs::read_dir(live)?.next().transpose()? {
        Some(entry) => bail!(holds_foreign_files(live, &entry.file_name().to_string_lossy())),
        None => Ok(()),
    }
}

pub(super) fn holds_foreign_files(live: &Path, example: &str) -> String {
    format!(
        "{} holds files that the agent did not write, such as {example:?}, and it would delete them; \
         move them away, or choose another --dir",
        live.display()
    )
}

fn cannot_swap(live: &Path) -> String {
    format!(
        "{} cannot be swapped atomically; if it is a mount point, use a directory inside it: --dir {}",
        live.display(),
        live.join("current").display()
    )
}
