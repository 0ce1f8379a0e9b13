//! Changing the files of a tree in place, in a way that can be undone at any point, also after a crash.
//!
//! All that takes time or space comes first, in a *stage* beside the tree. What is left is a rename for each file.
//!
//! | in the stage | holds |
//! | --- | --- |
//! | `new/N`, `old/N` | What path number N is to become, and a link to what it was. Where one is missing, there is no file. |
//! | `journal` | Its format, and then the paths, each ended by a zero byte. While it exists, the switch can be undone. |

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, ensure};
use deltafan_blobs::UNSYNCED_BYTES;
use deltafan_core::Value;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, mkdirat, openat, renameat, unlinkat};
use rustix::io::Errno;

use super::file_times;
use super::files::Files;
use super::permissions::Permissions;
use super::state::remove;
use super::tree::{Difference, Tree};

const FORMAT: &[u8] = b"deltafan switch 1";
/// Anyone who can read the directory can lock it, and must not hold up its updates for good.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub(super) struct Switch<'a> {
    pub(super) tree: &'a Tree,
    pub(super) stage: &'a Path,
    pub(super) permissions: &'a Permissions,
    /// If not, nothing is synced, and nothing can be undone.
    pub(super) is_durable: bool,
}

impl Switch<'_> {
    /// Writes the stage, and gives the paths for [`Self::make`]. The tree is not touched.
    pub(super) fn prepare(self, files: &Files, difference: &Difference) -> anyhow::Result<Vec<PathBuf>> {
        let Difference { to_write, to_remove, missing_directories, .. } = difference;
        if let Some(key) = to_write.iter().find(|key| self.tree.is_reserved(key.as_str())) {
            anyhow::bail!("the key {key:?} cannot be a file: its name is reserved in this directory");
        }
        let written = to_write.iter().map(|key| Path::new(key.as_str()));
        let paths: BTreeSet<_> =
            written.chain(to_remove.iter().chain(missing_directories).map(PathBuf::as_path)).collect();
        let (new, old) = (self.stage.join("new"), self.stage.join("old"));
        let root = self.open_root().with_context(|| format!("cannot open {}", self.tree.root().display()))?;
        let create = || {
            remove(self.stage)?;
            [&new, &old].into_iter().try_for_each(fs::create_dir_all)?;
            self.permissions.inherit(&File::open(&new)?, &root)
        };
        create().with_context(|| format!("cannot stage files in {}", self.stage.display()))?;

        for (number, path) in paths.iter().enumerate() {
            let (key, number) = (path.to_str().unwrap_or_default(), number.to_string());
            if let Some((value, hash)) = files.content().get_hashed(key) {
                let write = || {
                    let modified = file_times::later_than(&self.tree.root().join(path));
                    let file = write_file(&new.join(&number), value, modified)?;
                    self.permissions.set_on_file(&file, key, files.is_executable(key))?;
                    self.tree.note_written(&file.metadata()?, hash);
                    self.sync(&file)
                };
                write().with_context(|| format!("cannot write {key:?}"))?;
            }
            // Another user's file may be beyond linking, and is no part of what an undo must bring back.
            if self.is_durable
                && let Some(found) =
                    fs::symlink_metadata(self.tree.root().join(path)).ok().filter(|it| it.is_file())
                && let Ok((parent, name)) = self.open_parent(&root, path, false)
                && let Err(error) = linkat(&parent, name, CWD, old.join(&number), AtFlags::empty())
                && self.permissions.is_own(&found)
            {
                return Err(io::Error::from(error)).with_context(|| format!("cannot set {path:?} aside"));
            }
        }
        let journal = || {
            let (draft, parts) =
                (self.stage.join("draft"), paths.iter().map(|path| path.as_os_str().as_bytes()));
            fs::write(
                &draft,
                [FORMAT].into_iter().chain(parts).flat_map(|part| [part, b"\0"]).collect::<Vec<_>>().concat(),
            )?;
            [&draft, &old].into_iter().try_for_each(|path| File::open(path)?.sync_all())?;
            fs::rename(draft, self.journal())?;
            self.stage.ancestors().take(2).try_for_each(|path| File::open(path)?.sync_all())
        };
        if self.is_durable {
            journal().with_context(|| format!("cannot write {}", self.journal().display()))?;
        }
        Ok(paths.into_iter().map(Path::to_owned).collect())
    }

    pub(super) fn make(self, paths: &[PathBuf]) -> anyhow::Result<()> {
        self.turn_to("new", paths)
    }

    /// Puts back what was there before the last switch, unless that was committed. It needs no space for the files.
    pub(super) fn undo(self) -> anyhow::Result<()> {
        let journal = match fs::read(self.journal()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return self.commit(),
            read => read.with_context(|| format!("cannot read {}", self.journal().display()))?,
        };
        let mut parts = journal.strip_suffix(b"\0").unwrap_or_default().split(|byte| *byte == 0);
        ensure!(
            parts.next() == Some(FORMAT),
            "{} is damaged, or from a later release; upgrade, or delete it",
            self.journal().display()
        );
        self.turn_to("old", &parts.map(|part| OsStr::from_bytes(part).into()).collect::<Vec<_>>())?;
        self.commit()
    }

    /// Lets go of the files that were replaced.
    pub(super) fn commit(self) -> anyhow::Result<()> {
        let commit = || {
            // A journal that came back without its old files would have them removed from the tree.
            if self.journal().exists() {
                fs::remove_file(self.journal())?;
                File::open(self.stage)?.sync_all()?;
            }
            remove(self.stage)
        };
        commit().with_context(|| format!("cannot remove {}", self.stage.display()))
    }

    /// `paths` are sorted, so a directory comes before what it holds. Doing this twice does no harm.
    fn turn_to(self, side: &str, paths: &[PathBuf]) -> anyhow::Result<()> {
        let root = self.open_root().with_context(|| format!("cannot open {}", self.tree.root().display()))?;
        let source =
            |number: usize| Some(self.stage.join(side).join(number.to_string())).filter(|it| it.exists());
        let steps: Vec<_> = paths.iter().enumerate().map(|(number, path)| (path, source(number))).collect();
        let _lock = lock(&root);

        for (path, source) in steps.iter().rev() {
            let Ok((parent, name)) = self.open_parent(&root, path, false) else { continue };
            let removed = match unlinkat(&parent, name, AtFlags::REMOVEDIR) {
                Err(Errno::NOTDIR) if source.is_none() => unlinkat(&parent, name, AtFlags::empty()),
                removed => removed,
            };
            // An undo also passes over the steps that were never made, perhaps because they cannot be.
            if let Err(error) = removed
                && side == "new"
                && ![Errno::NOENT, Errno::NOTDIR, Errno::NOTEMPTY].contains(&error)
            {
                return Err(io::Error::from(error)).with_context(|| format!("cannot remove {path:?}"));
            }
        }
        for (path, source) in steps.iter().filter_map(|(path, source)| Some((path, source.clone()?))) {
            let place = || {
                let ((parent, name), moved) =
                    (self.open_parent(&root, path, true)?, self.stage.join("moved"));
                // An old file stays in the stage, in case the undo is interrupted.
                let source = if side == "new" {
                    source
                } else {
                    remove(&moved).and_then(|()| fs::hard_link(source, &moved))?;
                    let modified = file_times::later_than(&self.tree.root().join(path));
                    if let Err(error) = file_times::set_modified(&moved, modified) {
                        tracing::warn!(
                            "{path:?} returns with its old time, which a service may overlook: {error}"
                        );
                    }
                    moved
                };
                io::Result::Ok(renameat(CWD, source, &parent, name)?)
            };
            place().with_context(|| format!("cannot put {path:?} in place"))?;
        }
        for parent in paths.iter().filter_map(|path| path.parent()).collect::<BTreeSet<_>>() {
            if let Ok((directory, _)) = self.open_parent(&root, &parent.join("any"), false) {
                self.sync(&directory).with_context(|| format!("cannot sync {parent:?}"))?;
            }
        }
        Ok(())
    }

    fn open_root(self) -> io::Result<File> {
        let root = self.tree.root();
        if fs::symlink_metadata(root).is_ok_and(|found| !found.is_dir()) {
            fs::remove_file(root)?;
        }
        self.enter(CWD, root.as_os_str(), true)
    }

    /// Goes down one name at a time and follows no link, since the service may be able to plant one at any moment.
    fn open_parent<'p>(self, root: &File, path: &'p Path, creates: bool) -> io::Result<(File, &'p OsStr)> {
        let mut names = path.iter();
        let name = names.next_back().ok_or(io::ErrorKind::InvalidInput)?;
        Ok((names.try_fold(root.try_clone()?, |parent, name| self.enter(&parent, name, creates))?, name))
    }

    fn enter(self, parent: impl AsFd + Copy, name: &OsStr, creates: bool) -> io::Result<File> {
        let made = if creates { mkdirat(parent, name, Mode::RWXU) } else { Err(Errno::EXIST) };
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let directory = File::from(
            openat(parent, name, flags, Mode::empty())
                .map_err(|error| made.err().filter(|it| *it != Errno::EXIST).unwrap_or(error))?,
        );
        // A directory that is not the agent's, such as a volume, stays as its owner has set it.
        match creates.then(|| self.permissions.set_on_directory(&directory)) {
            Some(Err(error)) if made.is_ok() => Err(error),
            _ => Ok(directory),
        }
    }

    fn sync(self, file: &File) -> io::Result<()> {
        if self.is_durable { file.sync_all() } else { Ok(()) }
    }

    fn journal(self) -> PathBuf {
        self.stage.join("journal")
    }
}

/// Keeps out the readers that take a shared `flock` on the directory.
struct Lock<'a>(&'a File);

fn lock(directory: &File) -> Lock<'_> {
    let began = Instant::now();
    while let Err(fs::TryLockError::WouldBlock) = directory.try_lock() {
        if began.elapsed() > LOCK_PATIENCE {
            tracing::warn!(
                "a reader has kept the directory locked for {LOCK_PATIENCE:?}; going on without the lock"
            );
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Lock(directory)
}

impl Drop for Lock<'_> {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

fn write_file(path: &Path, value: &Value, modified: SystemTime) -> io::Result<File> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    for start in (0..value.len()).step_by(UNSYNCED_BYTES as usize) {
        if start > 0 {
            file.sync_data()?;
        }
        value
            .pieces(start..value.len().min(start + UNSYNCED_BYTES))
            .try_for_each(|piece| file.write_all(&piece?))?;
    }
    file.set_modified(modified)?;
    Ok(file)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::disk::files::tests::layer;
    use crate::disk::{Owner, Reading};

    struct Bench {
        parent: tempfile::TempDir,
        stage: PathBuf,
        tree: Tree,
        permissions: Permissions,
    }

    impl Bench {
        fn holding(files: &Files) -> Self {
            let parent = tempfile::tempdir().unwrap();
            let (stage, tree) =
                (parent.path().join("stage"), Tree::at(parent.path().join("root"), Vec::new()));
            let bench = Self {
                parent,
                stage,
                tree,
                permissions: Permissions::new(0o640, Vec::new(), Owner::default()),
            };
            bench.turn_to(files);
            bench
        }

        fn switch(&self) -> Switch<'_> {
            Switch { tree: &self.tree, stage: &self.stage, permissions: &self.permissions, is_durable: true }
        }

        fn prepare(&self, files: &Files) -> Vec<PathBuf> {
            self.switch()
                .prepare(files, &self.tree.compare(files, Reading::WhatChanged, &self.permissions))
                .unwrap()
        }

        fn turn_to(&self, files: &Files) {
            self.switch().make(&self.prepare(files)).and_then(|()| self.switch().commit()).unwrap();
        }

        fn holds(&self, files: &Files, reading: Reading) -> bool {
            self.tree.compare(files, reading, &self.permissions).example().is_none()
        }
    }

    #[test]
    fn a_change_that_keeps_size_and_time_shows_only_when_everything_is_read() {
        let files = Files::merge(&[layer(&["a"], "")]).unwrap();
        let bench = Bench::holding(&files);
        let mut file = OpenOptions::new().write(true).open(bench.tree.root().join("a")).unwrap();
        let modified = file.metadata().unwrap().modified().unwrap();
        file.write_all(b"b").and_then(|()| file.set_modified(modified)).unwrap();
        let readings = [Reading::WhatChanged, Reading::Everything, Reading::WhatChanged];
        assert_eq!(readings.map(|reading| bench.holds(&files, reading)), [true, false, false]);
    }

    #[test]
    fn every_kind_of_change_by_hand_is_found_and_undone_and_no_link_is_followed() {
        let files = Files::merge(&[layer(&["a", "d/b"], "")]).unwrap();
        for change in [
            "printf x > a",
            "rm d/b",
            "touch d/new",
            "mkdir -p empty/deeper",
            "chmod 666 a",
            "mkfifo pipe",
            "rm a && mkdir a && touch a/inside",
            "mv a ../outside/b && ln -s ../outside/b a",
            "rm -r d && ln -s ../outside d",
            "touch \"$(printf '\\377\\001')\"",
            "cd .. && rm -r root && ln -s outside root",
            "cd .. && rm -r root",
        ] {
            let bench = Bench::holding(&files);
            let script = format!("mkdir ../outside && echo kept > ../outside/kept && {change}");
            let status = std::process::Command::new("sh")
                .args(["-c", &script])
                .current_dir(bench.tree.root())
                .status();
            assert!(status.unwrap().success());
            let outside = || fs::read_dir(bench.parent.path().join("outside")).unwrap().count();
            let before = outside();
            assert!(!bench.holds(&files, Reading::WhatChanged), "{change}");
            bench.turn_to(&files);
            assert!(bench.holds(&files, Reading::Everything) && outside() == before, "{change}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..ProptestConfig::default() })]

        #[test]
        fn a_switch_that_stops_anywhere_is_undone_and_a_whole_one_gives_the_new_files(
            keys in [(); 2].map(|()| prop::collection::vec("[ab](/[ab]){0,2}", 0..4)),
            (steps, changes_values) in (0..8_usize, any::<bool>()),
        ) {
            let values = ["", if changes_values { "2" } else { "" }];
            if let [Ok(before), Ok(after)] = [0, 1].map(|it| Files::merge(&[layer(&keys[it], values[it])])) {
                let bench = Bench::holding(&before);
                let paths = bench.prepare(&after);
                // Leaving steps out may keep a later one from working, as a failure would.
                let _ = bench.switch().make(&paths[..steps.min(paths.len())]);
                bench.switch().undo().unwrap();
                prop_assert!(bench.holds(&before, Reading::Everything));
                bench.turn_to(&after);
                bench.switch().undo().unwrap();
                prop_assert!(bench.holds(&after, Reading::Everything));
                prop_assert_eq!(fs::read_dir(bench.parent.path()).unwrap().count(), 1);
            }
        }
    }
}
