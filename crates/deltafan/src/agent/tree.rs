//! Content as a tree of files: which keys can be files, writing a tree, and reading one back.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, bail};
use bytes::Bytes;
use deltafan_blobs::UNSYNCED_BYTES;
use deltafan_core::{Blob, Change, Key, Manifest, Value, ValueHash};
use parking_lot::Mutex;
use rustix::fs::OFlags;
use sha2::{Digest, Sha256};

use super::permissions::Permissions;

const NAME_MAX_BYTES: usize = 255;
/// A stray file larger than this is reported as drift without being read.
const STRAY_MAX_BYTES: u64 = 64 << 20;

/// Content whose keys are known to be paths that stay inside a directory and do not collide.
pub(super) struct Layout<'a> {
    content: &'a Manifest,
    /// In sorted order, which puts a parent before its children.
    directories: BTreeSet<&'a str>,
}

impl<'a> Layout<'a> {
    pub(super) fn of(content: &'a Manifest) -> anyhow::Result<Self> {
        let mut directories = BTreeSet::new();
        for key in content.iter().map(|(key, _)| key.as_str()) {
            if key.starts_with('/') || key.split('/').any(|name| name == "..") {
                bail!("the key {key:?} would leave the directory");
            }
            if key.split('/').any(|name| name.is_empty() || name == "." || name.len() > NAME_MAX_BYTES) {
                bail!(
                    "the key {key:?} cannot be a file: a part of it is empty, \".\" or over {NAME_MAX_BYTES} bytes"
                );
            }
            directories.extend(parents(key));
        }
        if let Some((key, _)) = content.iter().find(|(key, _)| directories.contains(key.as_str())) {
            bail!("keys collide: {:?} would be both a file and a directory", key.as_str());
        }
        Ok(Self { content, directories })
    }

    /// Fills the empty directory `root`, which is to take the place of `tree`. Files that `tree` was `found` to hold
    /// are hard-linked, which saves their writes and keeps their modification times.
    pub(super) fn write(
        &self,
        root: &Path,
        permissions: &Permissions,
        (tree, found): (&Tree, &Manifest),
        is_durable: bool,
    ) -> anyhow::Result<()> {
        self.make_directories(root, permissions)?;
        for (key, value, hash) in self.content.iter_hashed() {
            let (key, hash) = (key.as_str(), ValueHash::from_bytes(*hash));
            let is_held = found.get_hashed(key).is_some_and(|(_, held)| held == hash);
            if is_held && fs::hard_link(tree.root.join(key), root.join(key)).is_ok() {
                continue;
            }
            let written = write_file(&root.join(key), value, permissions).and_then(|file| {
                tree.hashes.lock().insert(Stamp::of(&file.metadata()?), hash);
                if is_durable { file.sync_all() } else { Ok(()) }
            });
            written.with_context(|| format!("cannot write {key:?}"))?;
        }
        for directory in self.directories.iter().chain([&""]).filter(|_| is_durable) {
            File::open(root.join(directory))?.sync_all()?;
        }
        Ok(())
    }

    fn make_directories(&self, root: &Path, permissions: &Permissions) -> anyhow::Result<()> {
        for directory in &self.directories {
            let path = root.join(directory);
            fs::create_dir(&path)
                .and_then(|()| permissions.set_on_directory(&File::open(&path)?))
                .with_context(|| format!("cannot create {directory:?}"))?;
        }
        Ok(())
    }
}

fn parents(key: &str) -> impl Iterator<Item = &str> {
    key.match_indices('/').map(|(at, _)| &key[..at])
}

fn write_file(path: &Path, value: &Value, permissions: &Permissions) -> io::Result<File> {
    // `create_new` follows no link, and catches keys that collide on a case-insensitive disk.
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    for start in (0..value.len()).step_by(UNSYNCED_BYTES as usize) {
        if start > 0 {
            file.sync_data()?;
        }
        value
            .pieces(start..value.len().min(start + UNSYNCED_BYTES))
            .try_for_each(|piece| file.write_all(&piece?))?;
    }
    // The kernel's own time is coarse, and would not tell this write from one just after it.
    file.set_modified(SystemTime::now())?;
    permissions.set_on_file(&file)?;
    Ok(file)
}

/// How far to trust files that look untouched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reading {
    /// A file is read only if it is new, or its size or modification time has changed.
    WhatChanged,
    Everything,
}

/// What changes when a file is written to or replaced.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Stamp {
    inode: u64,
    len: u64,
    modified: (i64, i64),
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self { inode: file.ino(), len: file.len(), modified: (file.mtime(), file.mtime_nsec()) }
    }
}

/// A tree of files, and the hashes of those that have been read or written.
pub(super) struct Tree {
    root: PathBuf,
    hashes: Mutex<HashMap<Stamp, ValueHash>>,
}

impl Tree {
    pub(super) fn at(root: PathBuf) -> Self {
        Self { root, hashes: Mutex::default() }
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    /// What the tree really holds, following no link. Where that is not what was `expected`, the value is only named.
    /// Whatever the agent would not have written (a link, a wrong mode, an empty directory) gets a random hash, so it
    /// never matches a published value.
    pub(super) fn read(&self, expected: &Manifest, reading: Reading, permissions: &Permissions) -> Manifest {
        let mut hashes = self.hashes.lock();
        let known = Some(std::mem::take(&mut *hashes))
            .filter(|_| reading == Reading::WhatChanged)
            .unwrap_or_default();
        let mut differences = Vec::new();
        let mut unseen: HashSet<&Key> = expected.iter().map(|(key, _)| key).collect();
        let mut record = |name: &str, file: Option<(Stamp, ValueHash)>| {
            let Ok(key) = name.parse::<Key>().or_else(|_| "(unusable name)".parse()) else { return };
            hashes.extend(file);
            let (hash, len) = file
                .map_or_else(|| (ValueHash::of(fastrand::u128(..).to_le_bytes()), 1), |it| (it.1, it.0.len));
            unseen.remove(&key);
            if expected.get_hashed(key.as_str()).is_none_or(|(_, own)| own != hash) {
                let value = Blob::new(hash, len).map_or(Value::InMemory(Bytes::new()), Value::from);
                differences.push(Change { key, value: Some(value) });
            }
        };

        let mut unvisited = vec![String::new()];
        while let Some(prefix) = unvisited.pop() {
            let Ok(entries) = list(&self.root, &prefix) else {
                record(&format!("{prefix}."), None);
                continue;
            };
            if entries.is_empty() && !prefix.is_empty() {
                record(&prefix, None);
            }
            for entry in entries {
                let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
                match entry.metadata() {
                    Ok(file) if file.is_dir() => unvisited.push(name + "/"),
                    Ok(file)
                        if file.is_file()
                            && permissions.hold_for(&file)
                            && entry.file_name().to_str().is_some() =>
                    {
                        let max_bytes = STRAY_MAX_BYTES.max(expected.get(&name).map_or(0, Value::len));
                        let stamped =
                            known.get_key_value(&Stamp::of(&file)).map(|(stamp, hash)| (*stamp, *hash));
                        record(&name, stamped.or_else(|| hash_file(&entry.path(), max_bytes)));
                    }
                    _ => record(&name, None),
                }
            }
        }
        expected.apply(
            differences
                .into_iter()
                .chain(unseen.into_iter().map(|key| Change { key: key.clone(), value: None })),
        )
    }
}

fn list(root: &Path, prefix: &str) -> io::Result<Vec<fs::DirEntry>> {
    if prefix.is_empty() && !fs::symlink_metadata(root)?.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    fs::read_dir(root.join(prefix))?.collect()
}

fn hash_file(path: &Path, max_bytes: u64) -> Option<(Stamp, ValueHash)> {
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path).ok()?;
    let metadata = file.metadata().ok().filter(|it| it.is_file() && it.len() <= max_bytes)?;
    let (mut file, mut hasher, mut buffer) = (file.take(max_bytes + 1), Sha256::new(), [0; 64 << 10]);
    loop {
        match file.read(&mut buffer).ok()? {
            0 => return Some((Stamp::of(&metadata), hasher.into())),
            len => hasher.update(&buffer[..len]),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::agent::permissions::Owner;

    fn permissions() -> Permissions {
        Permissions { file_mode: 0o640, owner: Owner::default() }
    }

    fn content(keys: &[impl AsRef<str>]) -> Manifest {
        Manifest::from_changes(
            keys.iter().map(|key| Change::put(key.as_ref().parse().unwrap(), key.as_ref().to_owned())),
        )
    }

    fn written(root: &Path, layout: &Layout) -> Tree {
        let tree = Tree::at(root.into());
        layout.write(root, &permissions(), (&tree, &Manifest::default()), false).unwrap();
        tree
    }

    #[test]
    fn a_change_that_keeps_size_and_time_shows_only_when_everything_is_read() {
        let (root, expected) = (tempfile::tempdir().unwrap(), content(&["a"]));
        let tree = written(root.path(), &Layout::of(&expected).unwrap());
        let mut file = OpenOptions::new().write(true).open(root.path().join("a")).unwrap();
        let modified = file.metadata().unwrap().modified().unwrap();
        file.write_all(b"b").and_then(|()| file.set_modified(modified)).unwrap();
        let readings = [Reading::WhatChanged, Reading::Everything, Reading::WhatChanged];
        assert_eq!(
            readings.map(|reading| tree.read(&expected, reading, &permissions()) == expected),
            [true, false, false]
        );
    }

    #[test]
    fn keys_that_cannot_be_files_are_refused() {
        let long = "x".repeat(256);
        for keys in
            [&["../a"][..], &["/a"], &["a/../../b"], &["a//b"], &["a/"], &["./a"], &[&long], &["a", "a/b/c"]]
        {
            assert!(Layout::of(&content(keys)).is_err(), "{keys:?}");
        }
        assert!(Layout::of(&content(&["a", "a.b/c", "..a", "-rf", "规则/b c"])).is_ok());
    }

    #[test]
    fn every_kind_of_change_by_hand_shows_in_the_digest() {
        let expected = content(&["a", "d/b"]);
        let changes = [
            "printf x > a",
            "rm d/b",
            "touch d/new",
            "mkdir empty",
            "chmod 666 a",
            "mkfifo pipe",
            "mv a ../a && ln -s ../a a",
            "mv d ../d && ln -s ../d d",
            "touch \"$(printf '\\377\\001')\"",
            "cd .. && mv root moved && ln -s moved root",
        ];
        for change in changes {
            let parent = tempfile::tempdir().unwrap();
            let root = parent.path().join("root");
            fs::create_dir(&root).unwrap();
            let tree = written(&root, &Layout::of(&expected).unwrap());
            let read = || tree.read(&expected, Reading::WhatChanged, &permissions());
            assert_eq!(read().digest(), expected.digest());
            let status = std::process::Command::new("sh").args(["-c", change]).current_dir(&root).status();
            assert!(status.unwrap().success());
            assert_ne!(read().digest(), expected.digest(), "{change}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn accepted_keys_come_back_from_disk_and_stay_inside(keys in prop::collection::vec("[ab./]{1,6}", 0..4)) {
            let content = content(&keys);
            if let Ok(layout) = Layout::of(&content) {
                let parent = tempfile::tempdir().unwrap();
                let root = parent.path().join("root");
                fs::create_dir(&root).unwrap();
                let found = written(&root, &layout).read(&Manifest::default(), Reading::Everything, &permissions());
                prop_assert_eq!(found.digest(), content.digest());
                prop_assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 1);
            }
        }
    }
}
