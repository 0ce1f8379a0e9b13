//! The directory that a service reads. It stays in place, and its files are renamed into it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, bail};
use rustix::fs::{Access, AtFlags, CWD, StatxAttributes, StatxFlags, accessat, statx};

use super::files::{FileKind, Files};
use super::permissions::Permissions;
use super::state::{StateDirectory, remove};
use super::switch::{Durability, Switch};
use super::tree::{Difference, Reading, Tree};

/// A flag that says that the directory was empty when an agent first took it, so that its files are the agent's.
const CLAIMED: &str = "claimed";
/// Format 1 of the state kept whole trees that had been replaced, under names that begin like this.
const RETIRED_PREFIX: &str = "retired-";

pub(crate) struct Directory {
    /// What the service reads.
    live: Tree,
    /// A copy for `--check` alone, so that nothing a check writes can reach the service.
    checked: Tree,
    state: StateDirectory,
    /// Where a switch prepares its files.
    stage: PathBuf,
    permissions: Permissions,
    // The mirror decides these two. They are kept here for the tasks that report on the agent.
    has_content: AtomicBool,
    is_outdated: AtomicBool,
}

impl Directory {
    /// Takes a directory that is missing, empty or already the agent's, and ends a switch that a crash has cut short.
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
        let state = known.unwrap_or_else(|| choose_state_path(&live, &parent));
        let reserved = match state.strip_prefix(&live) {
            // A directory with the state inside it may be the root of a file system.
            Ok(name) => vec![name.to_string_lossy().into_owned(), "lost+found".into()],
            Err(_) if is_mount_point(&live, &parent) => bail!(
                "{} has become a mount point, and its state lies outside it; mount {} instead",
                live.display(),
                parent.display()
            ),
            Err(_) => Vec::new(),
        };
        let live = Tree::at(live, reserved);
        if !is_claimed {
            let difference = live.compare(&Files::default(), Reading::WhatChanged, &permissions);
            refuse_foreign_files(&live, &difference)?;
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
        directory.switch().recover()?;
        for name in directory.state.names()?.iter().filter(|name| name.starts_with(RETIRED_PREFIX)) {
            if let Err(error) = directory.state.remove(name) {
                tracing::warn!("cannot remove an old tree in {}: {error}", directory.state.path().display());
            }
        }
        if !is_claimed {
            directory.prove_usable()?;
            directory.state.raise_flag(CLAIMED)?;
            File::open(directory.state.join(".."))?.sync_all()?;
        }
        Ok(directory)
    }

    /// Fails now, and not at the first update, if files cannot be written or `--owner` cannot be applied.
    fn prove_usable(&self) -> anyhow::Result<()> {
        self.switch().prepare(&Files::default(), &Difference::default())?;
        let proof = File::create(self.stage.join("proof"))?;
        self.permissions.set_on_file(&proof, "", FileKind::Plain)?;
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

    /// Whether the directory holds something other than the applied versions, as it does after a change of its channels.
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
        refuse_foreign_files(&self.live, &self.compare(expected, Reading::WhatChanged))
    }

    /// Makes the copy for `--check` equal to `files`, and gives its path. This undoes whatever the last check wrote there.
    pub(crate) fn stage_for_check(&self, files: &Files) -> anyhow::Result<PathBuf> {
        let switch = Switch { tree: &self.checked, durability: Durability::Scratch, ..self.switch() };
        let difference = self.checked.compare(files, Reading::WhatChanged, &self.permissions);
        self.undo()?;
        let made = switch.prepare(files, &difference).and_then(|paths| switch.make(&paths));
        let committed = switch.commit();
        made.and(committed)?;
        Ok(self.checked.root().into())
    }

    /// Frees the space of the copy for `--check`, and erases its values.
    pub(crate) fn drop_checked(&self) -> anyhow::Result<()> {
        remove(self.checked.root())
            .with_context(|| format!("cannot remove {}", self.checked.root().display()))
    }

    /// Writes the files that differ beside the directory, and gives their paths. Follow it with [`Self::switch_to`], or
    /// with [`Self::commit`] to drop them. Once `final_flag` is raised, a start after a crash finishes the switch.
    pub(crate) fn stage(
        &self,
        files: &Files,
        difference: &Difference,
        final_flag: Option<&str>,
    ) -> anyhow::Result<Vec<PathBuf>> {
        self.undo()?;
        let paths = self.switch().prepare(files, difference)?;
        if let Some(flag) = final_flag {
            self.switch().make_final_with(flag)?;
        }
        Ok(paths)
    }

    /// Puts staged files in place. Follow it with [`Self::commit`] or [`Self::undo`], also after an error.
    pub(crate) fn switch_to(&self, files: &Files, paths: &[PathBuf]) -> anyhow::Result<()> {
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

    fn switch(&self) -> Switch<'_> {
        Switch {
            tree: &self.live,
            stage: &self.stage,
            permissions: &self.permissions,
            durability: Durability::Durable,
        }
    }
}

/// The state lies beside the directory if it can. Staged files are renamed from it, and a rename cannot cross mounts.
fn choose_state_path(live: &Path, parent: &Path) -> PathBuf {
    let has_room_beside = !is_mount_point(live, parent) && (is_writable(parent) || !live.exists());
    StateDirectory::beside(live)
        .filter(|_| has_room_beside)
        .unwrap_or_else(|| StateDirectory::new_inside(live))
}

/// A tree counts as someone else's if it has files, and none of them has a name that is expected there.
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
    // A bind mount may be on the same device as its parent, and only newer kernels say that it is a mount.
    let is_mount_root = statx(CWD, directory, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
    let device = |path: &Path| fs::symlink_metadata(path).map(|found| found.dev());
    let is_on_another_device =
        matches!((device(directory), device(parent)), (Ok(own), Ok(parents)) if own != parents);
    is_mount_root || is_on_another_device
}
