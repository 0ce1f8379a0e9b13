//! Reading a tree of files, to find how it differs from what it is to hold.

use std::collections::{HashMap, HashSet};
use std::fs::{self, DirEntry, Metadata, OpenOptions};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use deltafan_core::{Key, ValueHash};
use parking_lot::Mutex;
use rustix::fs::OFlags;
use sha2::{Digest, Sha256};

use super::files::Files;
use super::permissions::Permissions;

const READ_BYTES: usize = 64 << 10;

/// How far to trust files that look untouched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Reading {
    /// A file is read only if it is new, or its size or modification time has changed.
    WhatChanged,
    /// Every file is read.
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
        let to_write = self.to_write.first().map(|key| Path::new(key.as_str()));
        to_write.or(self.to_remove.first().map(PathBuf::as_path))
    }

    /// Whether the tree holds nothing that a switch would replace or remove.
    pub(crate) fn is_all_missing(&self) -> bool {
        !self.shares_a_name && self.to_remove.is_empty()
    }
}

/// The parts of a file's metadata that change when it is written to or replaced.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Stamp {
    inode: u64,
    len: u64,
    modified_seconds: i64,
    modified_nanos: i64,
}

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self {
            inode: file.ino(),
            len: file.len(),
            modified_seconds: file.mtime(),
            modified_nanos: file.mtime_nsec(),
        }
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

    /// Remembers the hash of a file that the agent has written, so that it need not be read.
    pub(super) fn note_written(&self, file: &Metadata, hash: ValueHash) {
        self.hashes.lock().insert(Stamp::of(file), hash);
    }

    /// Follows no link. What another user has left, and the agent has no right to remove, is passed over.
    pub(super) fn compare(&self, files: &Files, reading: Reading, permissions: &Permissions) -> Difference {
        let mut hashes = self.hashes.lock();
        let known_hashes = std::mem::take(&mut *hashes);
        let mut walk = Walk {
            files,
            permissions,
            known_hashes: if reading == Reading::WhatChanged { known_hashes } else { HashMap::new() },
            found_hashes: &mut hashes,
            unvisited: Vec::new(),
            right_files: HashSet::new(),
            right_directories: HashSet::new(),
            unremovable_directories: HashSet::new(),
            difference: Difference::default(),
        };
        if let Some(metadata) = fs::symlink_metadata(&self.root).ok().filter(Metadata::is_dir) {
            walk.unvisited.push(Subdirectory { path: PathBuf::new(), metadata });
        }
        while let Some(parent) = walk.unvisited.pop() {
            // What cannot be read counts as missing.
            let Ok(entries) = fs::read_dir(self.root.join(&parent.path)) else { continue };
            for entry in entries.flatten() {
                walk.visit(self, &parent, &entry);
            }
        }
        walk.finish()
    }
}

struct Subdirectory {
    /// Relative to the root.
    path: PathBuf,
    metadata: Metadata,
}

/// One comparison of a tree with the files that it is to hold.
struct Walk<'a> {
    files: &'a Files,
    permissions: &'a Permissions,
    /// The hashes from earlier walks that may be trusted.
    known_hashes: HashMap<Stamp, ValueHash>,
    /// The hashes to keep for the next walk, which are only those of files that are still there.
    found_hashes: &'a mut HashMap<Stamp, ValueHash>,
    unvisited: Vec<Subdirectory>,
    right_files: HashSet<String>,
    right_directories: HashSet<String>,
    /// The directories that hold, at any depth, something that the agent has no right to remove.
    unremovable_directories: HashSet<PathBuf>,
    difference: Difference,
}

impl Walk<'_> {
    fn visit(&mut self, tree: &Tree, parent: &Subdirectory, entry: &DirEntry) {
        let Ok(found) = entry.metadata() else { return };
        let path = parent.path.join(entry.file_name());
        // A name that is not UTF-8 matches no key.
        let name = path.to_str().unwrap_or_default();
        let expected = self.files.content().get_hashed(name);
        self.difference.shares_a_name |= expected.is_some();
        if tree.is_reserved(name) {
            return;
        }
        if found.is_dir() && self.files.directories().contains(name) {
            self.right_directories.insert(name.to_owned());
            self.unvisited.push(Subdirectory { path, metadata: found });
        } else if let Some((value, hash)) = expected.filter(|_| !found.is_dir()) {
            let looks_right = found.is_file()
                && found.len() == value.len()
                && self.permissions.are_right_on(&found, name, self.files.kind_of(name));
            if looks_right && self.hash_of(entry, &found) == Some(hash) {
                self.right_files.insert(name.to_owned());
            }
        } else if self.permissions.is_out_of_reach(&entry.path(), &found, &parent.metadata) {
            self.unremovable_directories.extend(parent.path.ancestors().map(Path::to_owned));
        } else {
            if found.is_dir() {
                self.unvisited.push(Subdirectory { path: path.clone(), metadata: found });
            }
            self.difference.to_remove.push(path);
        }
    }

    fn hash_of(&mut self, entry: &DirEntry, found: &Metadata) -> Option<ValueHash> {
        let stamp = Stamp::of(found);
        let (stamp, hash) = match self.known_hashes.get(&stamp) {
            Some(hash) => (stamp, *hash),
            None => hash_file(&entry.path(), found.len())?,
        };
        self.found_hashes.insert(stamp, hash);
        Some(hash)
    }

    fn finish(self) -> Difference {
        let mut difference = self.difference;
        difference.to_remove.retain(|path| !self.unremovable_directories.contains(path));
        let keys = self.files.content().iter().map(|(key, _)| key);
        difference.to_write = keys.filter(|key| !self.right_files.contains(key.as_str())).cloned().collect();
        let missing = self.files.directories().iter().filter(|name| !self.right_directories.contains(*name));
        difference.missing_directories = missing.map(PathBuf::from).collect();
        difference
    }
}

/// Gives the entry for [`Tree::hashes`], if `path` is still a plain file of `len` bytes. The service may have put a link,
/// a pipe or an endless file there since the directory was read.
fn hash_file(path: &Path, len: u64) -> Option<(Stamp, ValueHash)> {
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits().cast_signed();
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path).ok()?;
    let metadata = file.metadata().ok().filter(|found| found.is_file() && found.len() == len)?;
    let mut reader = file.take(len + 1);
    let mut hasher = Sha256::new();
    let mut buffer = [0; READ_BYTES];
    loop {
        match reader.read(&mut buffer).ok()? {
            0 => return Some((Stamp::of(&metadata), hasher.into())),
            count => hasher.update(&buffer[..count]),
        }
    }
}
