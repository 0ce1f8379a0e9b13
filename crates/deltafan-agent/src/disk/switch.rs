//! A *switch* changes the files of a tree in place, in a way that can be undone at any point, also after a crash.
//!
//! All that takes time or space comes first, in a *stage* beside the tree. What is left is a rename for each file.
//!
//! | in the stage | holds |
//! | --- | --- |
//! | `new/N`, `old/N` | What path number N is to become, and a link to what it was. Where one is missing, there is no file. |
//! | `journal` | Its format, and then the paths, each ended by a zero byte. While it exists, the switch can be undone. |
//! | `final` | The name of a flag beside the stage. While that flag exists, the switch is finished after a crash. |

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
/// How long a switch waits for the directory's lock. Anyone who can read the directory can lock it, and must not be able
/// to hold up its updates for good.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Durability {
    /// The switch survives a power cut, and can be undone.
    Durable,
    /// Nothing is synced, and nothing can be undone.
    Scratch,
}

/// One of the two sets of files in the stage.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    New,
    Old,
}

/// What to do about a directory that is missing on the way to a file.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfMissing {
    Create,
    Fail,
}

/// A path in the tree, as its open parent directory and its last name.
struct Place<'a> {
    parent: File,
    name: &'a OsStr,
}

#[derive(Clone, Copy)]
pub(super) struct Switch<'a> {
    pub(super) tree: &'a Tree,
    pub(super) stage: &'a Path,
    pub(super) permissions: &'a Permissions,
    pub(super) durability: Durability,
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
        let root = self.open_root()?;
        self.create_stage(&root)
            .with_context(|| format!("cannot stage files in {}", self.stage.display()))?;

        for (number, path) in paths.iter().enumerate() {
            let key = path.to_str().unwrap_or_default();
            self.stage_new(files, key, number).with_context(|| format!("cannot write {key:?}"))?;
            if self.durability == Durability::Durable {
                self.stage_old(&root, path, number).with_context(|| format!("cannot set {path:?} aside"))?;
            }
        }
        if self.durability == Durability::Durable {
            self.write_journal(&paths)
                .with_context(|| format!("cannot write {}", self.journal().display()))?;
        }
        Ok(paths.into_iter().map(Path::to_owned).collect())
    }

    fn create_stage(self, root: &File) -> io::Result<()> {
        remove(self.stage)?;
        fs::create_dir_all(self.side(Side::New))?;
        fs::create_dir_all(self.side(Side::Old))?;
        self.permissions.inherit(&File::open(self.side(Side::New))?, root)
    }

    /// Writes the file that `key` is to become, if there is one.
    fn stage_new(self, files: &Files, key: &str, number: usize) -> io::Result<()> {
        let Some((value, hash)) = files.content().get_hashed(key) else { return Ok(()) };
        let modified = file_times::later_than(&self.tree.root().join(key));
        let file = write_file(&self.staged(Side::New, number), value, modified)?;
        self.permissions.set_on_file(&file, key, files.kind_of(key))?;
        self.tree.note_written(&file.metadata()?, hash);
        self.sync(&file)
    }

    /// Links the file that is at `path` now into the stage, if there is one.
    fn stage_old(self, root: &File, path: &Path, number: usize) -> io::Result<()> {
        if let Ok(found) = fs::symlink_metadata(self.tree.root().join(path))
            && found.is_file()
            && let Ok(Place { parent, name }) = self.open_place(root, path, IfMissing::Fail)
        {
            let linked = linkat(&parent, name, CWD, self.staged(Side::Old, number), AtFlags::empty());
            // The agent may have no right to link another user's file, and an undo need not bring such a file back.
            if self.permissions.is_own(&found) {
                linked?;
            }
        }
        Ok(())
    }

    /// The journal gets its name only after it and the old files are durable.
    fn write_journal(self, paths: &BTreeSet<&Path>) -> io::Result<()> {
        let mut bytes = [FORMAT, b"\0"].concat();
        for path in paths {
            bytes.extend_from_slice(path.as_os_str().as_bytes());
            bytes.push(0);
        }
        let draft = self.stage.join("draft");
        fs::write(&draft, bytes)?;
        File::open(&draft)?.sync_all()?;
        File::open(self.side(Side::Old))?.sync_all()?;
        fs::rename(draft, self.journal())?;
        File::open(self.stage)?.sync_all()?;
        // The stage itself is new, so the directory that holds it is synced too.
        File::open(self.stage.parent().unwrap_or(self.stage))?.sync_all()
    }

    /// Makes the prepared switch final from the moment that `flag` is raised. One write then decides both which files stay
    /// and what the agent knows of them, so no crash can come between the two.
    pub(super) fn make_final_with(self, flag: &str) -> anyhow::Result<()> {
        let write = || {
            File::open(self.side(Side::New))?.sync_all()?;
            fs::write(self.final_note(), flag)?;
            File::open(self.final_note())?.sync_all()?;
            File::open(self.stage)?.sync_all()
        };
        write().with_context(|| format!("cannot write {}", self.final_note().display()))
    }

    /// Renames the staged files into the tree.
    pub(super) fn make(self, paths: &[PathBuf]) -> anyhow::Result<()> {
        self.turn_to(Side::New, paths)
    }

    /// Puts back what was there before the last switch, unless that was committed. It needs no space for the files.
    pub(super) fn undo(self) -> anyhow::Result<()> {
        self.end_on(Side::Old)
    }

    /// Ends a switch that a crash has cut short.
    pub(super) fn recover(self) -> anyhow::Result<()> {
        if self.is_final() {
            match self.end_on(Side::New) {
                Ok(()) => return Ok(()),
                // These files may never go in, and the agent must still be able to start.
                Err(error) => tracing::warn!("undoing a switch that cannot be finished: {error:#}"),
            }
        }
        self.undo()
    }

    fn end_on(self, side: Side) -> anyhow::Result<()> {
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
        let paths: Vec<PathBuf> = parts.map(|part| OsStr::from_bytes(part).into()).collect();
        self.turn_to(side, &paths)?;
        self.commit()
    }

    /// Lets go of the files that were replaced.
    pub(super) fn commit(self) -> anyhow::Result<()> {
        let commit = || {
            // The journal must be gone for good first. If it came back after a power cut without the old files, the undo
            // would remove their paths from the tree.
            if self.journal().exists() {
                fs::remove_file(self.journal())?;
                File::open(self.stage)?.sync_all()?;
            }
            remove(self.stage)
        };
        commit().with_context(|| format!("cannot remove {}", self.stage.display()))
    }

    /// Makes the tree hold one side of the stage. `paths` are sorted, so a directory comes before what it holds. An undo
    /// and a final switch may be interrupted, and made again from the start.
    fn turn_to(self, side: Side, paths: &[PathBuf]) -> anyhow::Result<()> {
        let root = self.open_root()?;
        // The sources are looked up before the lock is taken, so that readers wait only for the renames.
        let source_of = |number: usize| Some(self.staged(side, number)).filter(|source| source.exists());
        let sources: Vec<Option<PathBuf>> = (0..paths.len()).map(source_of).collect();
        let may_be_repeated = side == Side::Old || self.is_final();
        let _lock = lock(&root);

        for (path, source) in paths.iter().zip(&sources).rev() {
            let cleared = self.clear(&root, path, source.as_deref());
            // An undo ignores errors here, because it also meets the steps that were never made, perhaps because they
            // cannot be.
            if side == Side::New {
                cleared.with_context(|| format!("cannot remove {path:?}"))?;
            }
        }
        for (path, source) in paths.iter().zip(&sources) {
            let Some(source) = source else { continue };
            let put = || {
                let Place { parent, name } = self.open_place(&root, path, IfMissing::Create)?;
                let moved = if may_be_repeated { &self.second_link(source)? } else { source };
                if side == Side::Old {
                    self.make_look_new(moved, path);
                }
                io::Result::Ok(renameat(CWD, moved, &parent, name)?)
            };
            put().with_context(|| format!("cannot put {path:?} in place"))?;
        }
        let changed_directories: BTreeSet<_> = paths.iter().filter_map(|path| path.parent()).collect();
        for path in changed_directories {
            if let Ok(directory) = self.open_directory(&root, path, IfMissing::Fail) {
                self.sync(&directory).with_context(|| format!("cannot sync {path:?}"))?;
            }
        }
        Ok(())
    }

    /// Removes an empty directory at `path`. A file there is removed only if no `source` will be renamed over it, so that
    /// a reader never finds it missing.
    fn clear(self, root: &File, path: &Path, source: Option<&Path>) -> io::Result<()> {
        let Ok(Place { parent, name }) = self.open_place(root, path, IfMissing::Fail) else { return Ok(()) };
        let removed = match unlinkat(&parent, name, AtFlags::REMOVEDIR) {
            Err(Errno::NOTDIR) if source.is_none() => unlinkat(&parent, name, AtFlags::empty()),
            removed => removed,
        };
        match removed {
            Ok(()) | Err(Errno::NOENT | Errno::NOTDIR | Errno::NOTEMPTY) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Makes a second link to a staged file, which can be renamed while the file stays in the stage.
    fn second_link(self, source: &Path) -> io::Result<PathBuf> {
        let link = self.stage.join("moved");
        remove(&link)?;
        fs::hard_link(source, &link)?;
        Ok(link)
    }

    /// Gives an old file a later time than the file at `path`, which it is about to replace.
    fn make_look_new(self, old_file: &Path, path: &Path) {
        let modified = file_times::later_than(&self.tree.root().join(path));
        if let Err(error) = file_times::set_modified(old_file, modified) {
            tracing::warn!("{path:?} returns with its old time, which a service may overlook: {error}");
        }
    }

    /// Opens the root, and creates it if it is missing or something else has been put in its place.
    fn open_root(self) -> anyhow::Result<File> {
        let root = self.tree.root();
        let open = || {
            if fs::symlink_metadata(root).is_ok_and(|found| !found.is_dir()) {
                fs::remove_file(root)?;
            }
            self.enter(CWD, root.as_os_str(), IfMissing::Create)
        };
        open().with_context(|| format!("cannot open {}", root.display()))
    }

    fn open_place<'p>(self, root: &File, path: &'p Path, if_missing: IfMissing) -> io::Result<Place<'p>> {
        let mut names = path.iter();
        let name = names.next_back().ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Place { parent: self.open_directory(root, names.as_path(), if_missing)?, name })
    }

    /// Goes down one name at a time and follows no link, because the service may be able to plant one at any moment.
    fn open_directory(self, root: &File, path: &Path, if_missing: IfMissing) -> io::Result<File> {
        let mut directory = root.try_clone()?;
        for name in path {
            directory = self.enter(&directory, name, if_missing)?;
        }
        Ok(directory)
    }

    fn enter(self, parent: impl AsFd + Copy, name: &OsStr, if_missing: IfMissing) -> io::Result<File> {
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let open = || openat(parent, name, flags, Mode::empty()).map(File::from);
        if if_missing == IfMissing::Fail {
            return Ok(open()?);
        }
        let created = mkdirat(parent, name, Mode::RWXU);
        let directory = match (open(), created) {
            (Ok(directory), _) => directory,
            (Err(error), Ok(()) | Err(Errno::EXIST)) => return Err(error.into()),
            // That the directory could not be created says more than that it is missing.
            (Err(_), Err(error)) => return Err(error.into()),
        };
        let permitted = self.permissions.set_on_directory(&directory);
        // A directory that was there already may not be the agent's, such as a volume. It then stays as its owner has set it.
        if created.is_ok() {
            permitted?;
        }
        Ok(directory)
    }

    fn sync(self, file: &File) -> io::Result<()> {
        match self.durability {
            Durability::Durable => file.sync_all(),
            Durability::Scratch => Ok(()),
        }
    }

    fn side(self, side: Side) -> PathBuf {
        self.stage.join(match side {
            Side::New => "new",
            Side::Old => "old",
        })
    }

    fn staged(self, side: Side, number: usize) -> PathBuf {
        self.side(side).join(number.to_string())
    }

    fn journal(self) -> PathBuf {
        self.stage.join("journal")
    }

    fn final_note(self) -> PathBuf {
        self.stage.join("final")
    }

    fn is_final(self) -> bool {
        fs::read_to_string(self.final_note()).is_ok_and(|flag| self.stage.with_file_name(flag).is_file())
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

/// A large file is synced as it is written, so that little of it is ever waiting in memory.
fn write_file(path: &Path, value: &Value, modified: SystemTime) -> io::Result<File> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    for start in (0..value.len()).step_by(UNSYNCED_BYTES as usize) {
        if start > 0 {
            file.sync_data()?;
        }
        let end = value.len().min(start + UNSYNCED_BYTES);
        for piece in value.pieces(start..end) {
            file.write_all(&piece?)?;
        }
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
            let stage = parent.path().join("stage");
            let tree = Tree::at(parent.path().join("root"), Vec::new());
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
            Switch {
                tree: &self.tree,
                stage: &self.stage,
                permissions: &self.permissions,
                durability: Durability::Durable,
            }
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
        fn a_final_switch_that_stops_anywhere_is_finished_if_its_flag_is_raised_and_otherwise_undone(
            old_keys in prop::collection::vec("[ab](/[ab]){0,2}", 0..4),
            new_keys in prop::collection::vec("[ab](/[ab]){0,2}", 0..4),
            steps in 0..8_usize,
            stays_raised in any::<bool>(),
        ) {
            let before = Files::merge(&[layer(&old_keys, "")]);
            let after = Files::merge(&[layer(&new_keys, "2")]);
            if let (Ok(before), Ok(after)) = (before, after) {
                let bench = Bench::holding(&before);
                let paths = bench.prepare(&after);
                let flag = bench.parent.path().join("flag");
                bench.switch().make_final_with("flag").unwrap();
                File::create(&flag).unwrap();
                let _ = bench.switch().make(&paths[..steps.min(paths.len())]);
                if !stays_raised {
                    fs::remove_file(flag).unwrap();
                }
                bench.switch().recover().unwrap();
                let expected = if stays_raised { &after } else { &before };
                prop_assert!(bench.holds(expected, Reading::Everything));
                prop_assert!(!bench.stage.exists());
            }
        }

        #[test]
        fn a_switch_that_stops_anywhere_is_undone_and_a_whole_one_gives_the_new_files(
            old_keys in prop::collection::vec("[ab](/[ab]){0,2}", 0..4),
            new_keys in prop::collection::vec("[ab](/[ab]){0,2}", 0..4),
            steps in 0..8_usize,
            changes_values in any::<bool>(),
        ) {
            let before = Files::merge(&[layer(&old_keys, "")]);
            let after = Files::merge(&[layer(&new_keys, if changes_values { "2" } else { "" })]);
            // Keys that collide give no files to switch between.
            if let (Ok(before), Ok(after)) = (before, after) {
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
