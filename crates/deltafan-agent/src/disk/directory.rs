//! The directory that a service reads. It stays in place, and its files are renamed into it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, bail};
use rustix::fs::{Access, AtFlags, CWD, StatxAttributes, StatxFlags, accessat, statx};

use super::files::Files;
use super::permissions::Permissions;
use super::state::{StateDirectory, remove};
use super::switch::Switch;
use super::tree::{Difference, Reading, Tree};

/// Flag: the directory was empty when an agent first took it.
const CLAIMED: &str = "claimed";
/// Flag: the service may have loaded something other than the last acknowledged content.
const UNSETTLED: &str = "unsettled";
/// Flag: the same, in a directory that holds nothing which has passed.
const UNSETTLED_FIRST: &str = "unsettled-first";

pub(crate) struct Directory {
    live: Tree,
    /// A copy for `--check` alone, so that nothing a check writes can reach the service.
    checked: Tree,
    state: StateDirectory,
    stage: PathBuf,
    permissions: Permissions,
    has_content: AtomicBool,
    is_outdated: AtomicBool,
}

impl Directory {
    /// Takes a directory that is missing, empty or already the agent's, and undoes a switch that a crash has cut short.
    pub(crate) fn take(path: &Path, permissions: Permissions) -> anyhow::Result<Self> {
        let path = std::path::absolute(path)?;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            bail!("--dir {} must end in the name of a directory", path.display());
        };
        fs::create_dir_all(parent).with_context(|| format!("cannot create {}", parent.display()))?;
        let parent = parent.canonicalize()?;
        let live = parent.join(name);
        let known = StateDirectory::of_files(&live);
        let is_claimed = known.as_ref().is_some_and(|state| state.join(CLAIMED).exists());
        if !is_claimed && fs::symlink_metadata(&live).is_ok_and(|found| !found.is_dir()) {
            let cause = if live.is_symlink() {
                "a symbolic link; give --dir the directory that it points to"
            } else {
                "not a directory"
            };
            bail!("{} is {cause}", live.display());
        }
        // A rename cannot cross mounts.
        let has_room_beside = !is_mount_point(&live, &parent) && (is_writable(&parent) || !live.exists());
        let state = known
            .or_else(|| StateDirectory::beside(&live).filter(|_| has_room_beside))
            .unwrap_or_else(|| StateDirectory::new_inside(&live));
        let inside = state.strip_prefix(&live).ok().map(|name| name.to_string_lossy().into_owned());
        if inside.is_none() && is_mount_point(&live, &parent) {
            bail!(
                "{} has become a mount point, and its state lies outside it; mount {} instead",
                live.display(),
                parent.display()
            );
        }
        let live = Tree::at(live, inside.into_iter().flat_map(|name| [name, "lost+found".into()]).collect());
        if !is_claimed {
            refuse_foreign_files(
                &live,
                &live.compare(&Files::default(), Reading::WhatChanged, &permissions),
            )?;
        }

        let directory = Self {
            live,
            checked: Tree::at(state.join("checked"), Vec::new()),
            stage: state.join("staged"),
            state: StateDirectory::lock(state)?,
            permissions,
            has_content: false.into(),
            is_outdated: true.into(),
        };
        directory.undo()?;
        // Format 1 of the state kept whole trees that had been replaced.
        let mut old_trees = directory.state.flags()?.into_iter().filter(|name| name.starts_with("retired-"));
        if let Err(error) = old_trees.try_for_each(|name| remove(&directory.state.join(&name))) {
            tracing::warn!("cannot remove an old tree in {}: {error}", directory.state.path().display());
        }
        if !is_claimed {
            directory.prove_usable()?;
            directory.state.raise_flag(CLAIMED)?;
            File::open(directory.state.join(".."))?.sync_all()?;
        }
        Ok(directory)
    }

    /// Finds out now whether files can be written, and `--owner` will work.
    fn prove_usable(&self) -> anyhow::Result<()> {
        self.switch().prepare(&Files::default(), &Difference::default())?;
        self.permissions.set_on_file(&File::create(self.stage.join("proof"))?, "", false)?;
        anyhow::ensure!(is_writable(self.path()), "cannot write in {}", self.path().display());
        self.commit()
    }

    pub(crate) fn path(&self) -> &Path {
        self.live.root()
    }

    pub(crate) fn state(&self) -> &StateDirectory {
        &self.state
    }

    /// Whether a version is in place that `--check` has passed.
    pub(crate) fn has_content(&self) -> bool {
        self.has_content.load(Ordering::Relaxed)
    }

    pub(crate) fn note_content(&self) {
        self.has_content.store(true, Ordering::Relaxed);
    }

    /// Whether it holds something other than the applied versions, as after a change of its channels.
    pub(crate) fn is_outdated(&self) -> bool {
        self.is_outdated.load(Ordering::Acquire)
    }

    pub(crate) fn set_outdated(&self, is_outdated: bool) {
        self.is_outdated.store(is_outdated, Ordering::Release);
    }

    pub(crate) fn compare(&self, files: &Files, reading: Reading) -> Difference {
        self.live.compare(files, reading, &self.permissions)
    }

    /// Refuses a directory that someone has put in place of the agent's own, since its files would be deleted.
    pub(crate) fn refuse_if_replaced(&self, expected: &Files) -> anyhow::Result<()> {
        if self.is_unsettled() {
            Ok(())
        } else {
            refuse_foreign_files(&self.live, &self.compare(expected, Reading::WhatChanged))
        }
    }

    /// Brings the copy for `--check` to `files`, which undoes whatever the last check wrote there.
    pub(crate) fn stage_for_check(&self, files: &Files) -> anyhow::Result<PathBuf> {
        let switch = Switch { tree: &self.checked, is_durable: false, ..self.switch() };
        let difference = self.checked.compare(files, Reading::WhatChanged, &self.permissions);
        self.undo()?;
        let made = switch.prepare(files, &difference).and_then(|paths| switch.make(&paths));
        made.and(switch.commit()).map(|()| self.checked.root().into())
    }

    /// Frees the space of the copy for `--check`, and erases its values.
    pub(crate) fn drop_checked(&self) -> anyhow::Result<()> {
        remove(self.checked.root())
            .with_context(|| format!("cannot remove {}", self.checked.root().display()))
    }

    /// Writes the files that differ beside the directory, and gives their paths. Follow it with [`Self::install`], or
    /// with [`Self::commit`] to drop them.
    pub(crate) fn stage(&self, files: &Files, difference: &Difference) -> anyhow::Result<Vec<PathBuf>> {
        self.undo()?;
        self.switch().prepare(files, difference)
    }

    /// Puts staged files in place. Follow it with [`Self::commit`] or [`Self::undo`], also after an error.
    pub(crate) fn install(&self, files: &Files, paths: &[PathBuf], is_first: bool) -> anyhow::Result<()> {
        self.unsettle(is_first)?;
        self.switch().make(paths)?;
        match self.compare(files, Reading::WhatChanged).to_write.first() {
            Some(key) => {
                bail!("{key:?} is not as it was written; does the file system ignore modes, or letter case?")
            }
            None => Ok(()),
        }
    }

    pub(crate) fn commit(&self) -> anyhow::Result<()> {
        self.switch().commit()
    }

    pub(crate) fn undo(&self) -> anyhow::Result<()> {
        self.switch().undo()
    }

    /// Makes the directory equal to `files`, with no check. Gives whether it had to change.
    pub(crate) fn restore(&self, files: &Files) -> anyhow::Result<bool> {
        let difference = self.compare(files, Reading::WhatChanged);
        if difference.example().is_none() {
            return Ok(false);
        }
        match self.stage(files, &difference).and_then(|paths| self.install(files, &paths, false)) {
            Ok(()) => self.commit().map(|()| true),
            Err(error) => self.undo().and(Err(error)),
        }
    }

    pub(crate) fn is_unsettled(&self) -> bool {
        self.state.has_flag(UNSETTLED) || self.is_unsettled_by_first()
    }

    pub(crate) fn is_unsettled_by_first(&self) -> bool {
        self.state.has_flag(UNSETTLED_FIRST)
    }

    /// Must precede a switch, so that the next start knows to reload if this process dies.
    pub(crate) fn unsettle(&self, is_first: bool) -> anyhow::Result<()> {
        let raised = self.state.raise_flag(if is_first { UNSETTLED_FIRST } else { UNSETTLED });
        raised.with_context(|| format!("cannot write in {}", self.state.path().display()))
    }

    pub(crate) fn settle(&self) -> io::Result<()> {
        self.state.lower_flag(UNSETTLED_FIRST).and(self.state.lower_flag(UNSETTLED))
    }

    fn switch(&self) -> Switch<'_> {
        Switch { tree: &self.live, stage: &self.stage, permissions: &self.permissions, is_durable: true }
    }
}

fn refuse_foreign_files(live: &Tree, difference: &Difference) -> anyhow::Result<()> {
    match difference.to_remove.first().filter(|_| !difference.shares_a_name) {
        Some(example) => bail!(
            "{} holds files that the agent did not write, such as {example:?}, and it would delete them; \
             move them away, or choose another --dir",
            live.root().display()
        ),
        None => Ok(()),
    }
}

fn is_writable(directory: &Path) -> bool {
    accessat(CWD, directory, Access::WRITE_OK | Access::EXEC_OK, AtFlags::EACCESS).is_ok()
}

fn is_mount_point(directory: &Path, parent: &Path) -> bool {
    let is_bound = statx(CWD, directory, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
        .is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
    let device = |path| fs::symlink_metadata(path).map(|found| found.dev());
    is_bound || matches!((device(directory), device(parent)), (Ok(own), Ok(parents)) if own != parents)
}
