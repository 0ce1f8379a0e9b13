//! Content as a tree of files: which keys can be files, writing a tree, and reading one back.

use std::collections::{BTreeSet, HashSet};
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, bail};
use deltafan_core::{Change, Content, Key};
use rustix::fs::OFlags;

use super::permissions::Permissions;

const NAME_MAX_BYTES: usize = 255;
/// A stray file larger than this is reported as drift without being read.
const STRAY_MAX_BYTES: u64 = 64 << 20;

/// Content whose keys are known to be paths that stay inside a directory and do not collide.
pub(super) struct Layout<'a> {
    content: &'a Content,
    /// In sorted order, which puts a parent before its children.
    directories: BTreeSet<&'a str>,
}

impl<'a> Layout<'a> {
    pub(super) fn of(content: &'a Content) -> anyhow::Result<Self> {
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

    /// Fills the empty directory `root` with a throwaway copy that shares no file with another tree.
    pub(super) fn write_copy(&self, root: &Path, permissions: &Permissions) -> anyhow::Result<()> {
        self.make_directories(root, permissions)?;
        for (key, value) in self.content.iter() {
            write_file(&root.join(key.as_str()), value, permissions)
                .with_context(|| format!("cannot write {:?}", key.as_str()))?;
        }
        Ok(())
    }

    /// Fills the empty directory `root` so that it survives a power cut. Files that `live` already
    /// holds are hard-linked, which saves their writes and keeps their modification times.
    pub(super) fn write_durably(
        &self,
        root: &Path,
        permissions: &Permissions,
        (live, live_content): (&Path, &Content),
    ) -> anyhow::Result<()> {
        self.make_directories(root, permissions)?;
        for (key, value) in self.content.iter() {
            let path = root.join(key.as_str());
            if live_content.get(key.as_str()) == Some(value)
                && fs::hard_link(live.join(key.as_str()), &path).is_ok()
            {
                continue;
            }
            write_file(&path, value, permissions)
                .and_then(|file| file.sync_all())
                .with_context(|| format!("cannot write {:?}", key.as_str()))?;
        }
        for directory in self.directories.iter().chain([&""]) {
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

fn write_file(path: &Path, value: &[u8], permissions: &Permissions) -> io::Result<File> {
    // `create_new` follows no link, and catches keys that collide on a case-insensitive disk.
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(value)?;
    permissions.set_on_file(&file)?;
    Ok(file)
}

/// Reads what `root` really holds, following no link. Whatever the agent would not have written (a
/// link, a wrong mode, an empty directory) gets a random value, so it never matches a published one.
/// The result shares memory with `expected` wherever the two agree.
pub(super) fn read(root: &Path, expected: &Content, permissions: &Permissions) -> Content {
    let mut differences = Vec::new();
    let mut unseen: HashSet<&Key> = expected.iter().map(|(key, _)| key).collect();
    let mut record = |name: &str, value: Option<Vec<u8>>| {
        let Ok(key) = name.parse::<Key>().or_else(|_| "(unusable name)".parse()) else { return };
        let value = value.unwrap_or_else(|| fastrand::u128(..).to_le_bytes().to_vec());
        unseen.remove(&key);
        if expected.get(key.as_str()).map(|own| &own[..]) != Some(&value) {
            differences.push(Change::put(key, value));
        }
    };

    let mut unvisited = vec![String::new()];
    while let Some(prefix) = unvisited.pop() {
        let Ok(entries) = list(root, &prefix) else {
            record(&format!("{prefix}."), None);
            continue;
        };
        if entries.is_empty() && !prefix.is_empty() {
            record(&prefix, None);
        }
        for entry in entries {
            let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => unvisited.push(name + "/"),
                Ok(kind) if kind.is_file() && entry.file_name().to_str().is_some() => {
                    let max_bytes =
                        STRAY_MAX_BYTES.max(expected.get(&name).map_or(0, |own| own.len() as u64));
                    record(&name, read_file(&entry.path(), max_bytes, permissions));
                }
                _ => record(&name, None),
            }
        }
    }
    expected.apply(differences.into_iter().chain(unseen.into_iter().cloned().map(Change::delete)))
}

fn list(root: &Path, prefix: &str) -> io::Result<Vec<fs::DirEntry>> {
    if prefix.is_empty() && !fs::symlink_metadata(root)?.is_dir() {
        return Err(io::ErrorKind::NotADirectory.into());
    }
    fs::read_dir(root.join(prefix))?.collect()
}

fn read_file(path: &Path, max_bytes: u64, permissions: &Permissions) -> Option<Vec<u8>> {
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path).ok()?;
    let metadata = file.metadata().ok()?;
    if !metadata.is_file() || metadata.len() > max_bytes || !permissions.hold_for(&metadata) {
        return None;
    }
    let mut value = Vec::with_capacity(usize::try_from(metadata.len()).ok()?);
    file.take(max_bytes + 1).read_to_end(&mut value).ok()?;
    Some(value)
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

    fn content(keys: &[impl AsRef<str>]) -> Content {
        Content::from_changes(
            keys.iter().map(|key| Change::put(key.as_ref().parse().unwrap(), key.as_ref().to_owned())),
        )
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
            "echo x > a",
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
            Layout::of(&expected).unwrap().write_copy(&root, &permissions()).unwrap();
            assert_eq!(read(&root, &expected, &permissions()).digest(), expected.digest());
            let status = std::process::Command::new("sh").args(["-c", change]).current_dir(&root).status();
            assert!(status.unwrap().success());
            assert_ne!(read(&root, &expected, &permissions()).digest(), expected.digest(), "{change}");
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
                layout.write_copy(&root, &permissions()).unwrap();
                prop_assert_eq!(read(&root, &Content::default(), &permissions()).digest(), content.digest());
                prop_assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 1);
            }
        }
    }
}
