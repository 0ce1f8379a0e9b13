//! Reading a tree of files, to find how it differs from what it is to hold.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata, OpenOptions};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use deltafan_core::{Key, ValueHash};
use parking_lot::Mutex;
use rustix::fs::OFlags;
use sha2::{Digest, Sha256};

use super::files::Files;
use super::permissions::Permissions;

/// How far to trust files that look untouched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reading {
    /// A file is read only if it is new, or its size or modification time has changed.
    WhatChanged,
    Everything,
}

/// What must change for a tree to hold some files. Paths are relative to its root.
#[derive(Default)]
pub(crate) struct Difference {
    /// The files that are missing, or have other bytes, another mode or another owner.
    pub(super) to_write: Vec<Key>,
    /// Files, links and directories that do not belong.
    pub(super) to_remove: Vec<PathBuf>,
    pub(super) missing_directories: Vec<PathBuf>,
    /// Whether anything is there under the name of one of the files.
    pub(super) shares_a_name: bool,
}

impl Difference {
    /// One of the paths that differ, if any does.
    pub(crate) fn example(&self) -> Option<&Path> {
        self.to_write
            .first()
            .map(|key| Path::new(key.as_str()))
            .or(self.to_remove.first().map(PathBuf::as_path))
    }

    pub(crate) fn is_all_missing(&self) -> bool {
        !self.shares_a_name && self.to_remove.is_empty()
    }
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
    /// Names in the root that are no part of the content.
    reserved: Vec<String>,
    hashes: Mutex<HashMap<Stamp, ValueHash>>,
}

impl Tree {
    pub(super) fn at(root: PathBuf, reserved: Vec<String>) -> Self {
        Self { root, reserved, hashes: Mutex::default() }
    }

    pub(super) fn root(&self) -> &Path {
        &self.root
    }

    pub(super) fn is_reserved(&self, key: &str) -> bool {
        self.reserved.iter().any(|name| key.split('/').next() == Some(name))
    }

    pub(super) fn note_written(&self, file: &Metadata, hash: ValueHash) {
        self.hashes.lock().insert(Stamp::of(file), hash);
    }

    /// Follows no link. What another user has left, and the agent has no right to remove, is passed over.
    pub(super) fn compare(&self, files: &Files, reading: Reading, permissions: &Permissions) -> Difference {
        let mut hashes = self.hashes.lock();
        let known = Some(std::mem::take(&mut *hashes))
            .filter(|_| reading == Reading::WhatChanged)
            .unwrap_or_default();
        let (mut difference, mut right, mut entered) =
            (Difference::default(), HashSet::new(), HashSet::new());
        let mut unvisited: Vec<_> = fs::symlink_metadata(&self.root)
            .ok()
            .filter(Metadata::is_dir)
            .map(|it| (PathBuf::new(), it))
            .into_iter()
            .collect();
        let mut holding_the_unreachable = HashSet::new();

        while let Some((parent, parent_metadata)) = unvisited.pop() {
            for entry in fs::read_dir(self.root.join(&parent)).into_iter().flatten().flatten() {
                let (path, Ok(found)) = (parent.join(entry.file_name()), entry.metadata()) else { continue };
                let name = path.to_str().unwrap_or_default();
                let (expected, is_expected_directory) =
                    (files.content().get_hashed(name), files.directories().contains(name));
                difference.shares_a_name |= expected.is_some();
                if self.is_reserved(name) {
                    continue;
                }
                if found.is_dir() && is_expected_directory {
                    entered.insert(name.to_owned());
                    unvisited.push((path, found));
                } else if let Some((value, hash)) = expected.filter(|_| !found.is_dir()) {
                    let fits = found.is_file()
                        && found.len() == value.len()
                        && permissions.hold_for(&found, name, files.is_executable(name));
                    let stamped =
                        || known.get_key_value(&Stamp::of(&found)).map(|(stamp, hash)| (*stamp, *hash));
                    let read =
                        fits.then(|| stamped().or_else(|| hash_file(&entry.path(), value.len()))).flatten();
                    hashes.extend(read);
                    right.extend(read.filter(|(_, own)| *own == hash).map(|_| name.to_owned()));
                } else if permissions.is_out_of_reach(&entry.path(), &found, &parent_metadata) {
                    holding_the_unreachable.extend(parent.ancestors().map(Path::to_owned));
                } else {
                    unvisited.extend(found.is_dir().then(|| (path.clone(), found)));
                    difference.to_remove.push(path);
                }
            }
        }
        difference.to_remove.retain(|path| !holding_the_unreachable.contains(path));
        difference.to_write = files
            .content()
            .iter()
            .map(|(key, _)| key)
            .filter(|key| !right.contains(key.as_str()))
            .cloned()
            .collect();
        difference.missing_directories =
            files.directories().iter().filter(|it| !entered.contains(*it)).map(PathBuf::from).collect();
        difference
    }
}

fn hash_file(path: &Path, len: u64) -> Option<(Stamp, ValueHash)> {
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path).ok()?;
    let metadata = file.metadata().ok().filter(|it| it.is_file() && it.len() == len)?;
    let (mut file, mut hasher, mut buffer) = (file.take(len + 1), Sha256::new(), [0; 64 << 10]);
    loop {
        match file.read(&mut buffer).ok()? {
            0 => return Some((Stamp::of(&metadata), hasher.into())),
            len => hasher.update(&buffer[..len]),
        }
    }
}
