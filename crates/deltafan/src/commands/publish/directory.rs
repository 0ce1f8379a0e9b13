//! Reads the directory that `push` publishes.

use std::fs::{self, DirEntry};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context as _, Result, bail, ensure};
use bytes::Bytes;
use deltafan_core::limits::{CHANNEL_MEMORY_CEILING_BYTES, MIN_BLOB_BYTES};
use deltafan_core::{Change, Key, Manifest, executable};
use ignore::Match;
use ignore::gitignore::Gitignore;

use super::ignore_file;
use super::input::SizeFlag;
use crate::terminal::progress::byte_bar;
use crate::terminal::text::size;

/// How often a directory that keeps changing is read before `push` gives up.
const READINGS: usize = 3;
const EXECUTABLE_BY_OWNER: u32 = 0o100;

#[derive(Debug, clap::Args)]
pub(super) struct DirectoryFlags {
    /// Include names that start with a dot, except .git
    #[arg(long)]
    hidden: bool,
    /// Follow links that lead out of the directory
    #[arg(long)]
    follow_links: bool,
    #[command(flatten)]
    max_size: SizeFlag,
}

pub(super) struct Directory {
    pub(super) content: Manifest,
    pub(super) left_out: Vec<LeftOut>,
}

/// A file or directory that is not published.
pub(super) struct LeftOut {
    /// Its path below the pushed directory.
    pub(super) path: PathBuf,
    pub(super) reason: &'static str,
}

/// Reads the directory as it is at one moment.
///
/// It fails on anything that it cannot read, because a file that is missing here is deleted on every edge.
pub(super) fn read(dir: &Path, flags: &DirectoryFlags) -> Result<Directory> {
    let list = || list(dir, flags).with_context(|| format!("cannot push {}", dir.display()));
    let mut listing = list();
    for _ in 0..READINGS {
        let content = listing.as_ref().ok().map(|listing| read_files(listing, flags));
        // What was read is one state of the directory only if nothing has changed meanwhile.
        match (listing, list(), content) {
            (Ok(before), Ok(after), Some(content)) if before.files == after.files => {
                return Ok(Directory { content: content?, left_out: after.left_out });
            }
            (Err(before), Err(after), _) if format!("{before:#}") == format!("{after:#}") => {
                return Err(after);
            }
            (_, after, _) => listing = after,
        }
    }
    bail!("cannot push {}: it changed each of the {READINGS} times that it was read", dir.display())
}

fn list(dir: &Path, flags: &DirectoryFlags) -> Result<Listing> {
    let root = fs::canonicalize(dir)?;
    let mut walk =
        Walk { root: &root, flags, above: Vec::new(), listing: Listing::default(), small_bytes: 0 };
    walk.enter(&root, Path::new("")).map(|()| walk.listing)
}

/// The directory that holds the current files, if `dir` is a Kubernetes volume.
///
/// Kubernetes switches the link `..data` first, and only then adds and removes the links beside it. So those
/// links may not yet match the files.
fn generation_of(dir: &Path) -> Option<PathBuf> {
    let name = fs::read_link(dir.join("..data")).ok()?.into_os_string().into_string().ok()?;
    let is_own = name.len() > 2 && name.starts_with("..") && !name.contains('/');
    Some(dir.join(name)).filter(|path| is_own && !path.is_symlink())
}

fn read_files(Listing { files, bytes, .. }: &Listing, flags: &DirectoryFlags) -> Result<Manifest> {
    let progress = byte_bar("reading", *bytes);
    let mut changes = Vec::with_capacity(files.len());
    for File { key, path, .. } in files {
        progress.inc(key.as_str().len() as u64);
        changes.push(Change { key: key.clone(), value: Some(flags.max_size.read_file(path, &progress)?) });
    }
    let executables =
        executable::list(files.iter().filter(|file| file.is_executable).map(|file| file.key.as_str()));
    if !executables.is_empty() {
        changes.push(Change { key: executable::KEY.parse()?, value: Some(Bytes::from(executables).into()) });
    }
    Ok(Manifest::from_changes(changes))
}

#[derive(PartialEq)]
struct File {
    key: Key,
    path: PathBuf,
    is_executable: bool,
    // These three are only compared, to notice that the file's bytes have changed.
    inode: u64,
    size_bytes: u64,
    modified_at: Option<SystemTime>,
}

#[derive(Default)]
struct Listing {
    files: Vec<File>,
    left_out: Vec<LeftOut>,
    /// The size of all keys and files together.
    bytes: u64,
}

/// A directory that the walk has entered and not yet left.
struct OpenDirectory {
    /// Its path with all links resolved.
    real_path: PathBuf,
    rules: Option<Gitignore>,
}

/// What the `.deltafanignore` files say of a path.
enum Ruling {
    Ignore,
    /// A rule names the path with its leading dot, so it is published although it is hidden.
    IncludeHidden,
    NoRule,
}

struct Walk<'a> {
    root: &'a Path,
    flags: &'a DirectoryFlags,
    /// The directories that lead to the present one, outermost first.
    above: Vec<OpenDirectory>,
    listing: Listing,
    /// The size of the keys and of the small files, which servers would keep in memory.
    small_bytes: u64,
}

impl Walk<'_> {
    /// Lists `dir` and everything in it. `name` is its path below the root.
    fn enter(&mut self, dir: &Path, name: &Path) -> Result<()> {
        let generation = generation_of(dir);
        let dir = generation.as_deref().unwrap_or(dir);
        let unreadable = || format!("cannot list {}", dir.display());
        let real_path = fs::canonicalize(dir).with_context(unreadable)?;
        ensure!(
            self.above.iter().all(|outer| outer.real_path != real_path),
            "the link {} forms a loop",
            dir.display()
        );
        let mut entries: Vec<DirEntry> =
            fs::read_dir(dir).and_then(Iterator::collect).with_context(unreadable)?;
        entries.sort_by_cached_key(DirEntry::file_name);
        self.above.push(OpenDirectory { real_path, rules: ignore_file::read(dir)? });
        for entry in &entries {
            self.visit(entry, &name.join(entry.file_name()))?;
        }
        self.above.pop();
        Ok(())
    }

    fn visit(&mut self, entry: &DirEntry, name: &Path) -> Result<()> {
        let path = entry.path();
        let metadata = fs::metadata(&path);
        let is_hidden = !self.flags.hidden && entry.file_name().as_encoded_bytes().starts_with(b".");
        let is_dir = metadata.as_ref().is_ok_and(fs::Metadata::is_dir);
        let omission = match self.ruling_on(name, is_dir) {
            _ if entry.file_name().eq_ignore_ascii_case(".git") => Some("never published"),
            _ if name == executable::KEY => Some("a reserved name"),
            Ruling::Ignore => Some("in .deltafanignore"),
            Ruling::NoRule if is_hidden => Some("starts with a dot"),
            _ => None,
        };
        if let Some(reason) = omission {
            self.listing.left_out.push(LeftOut { path: name.into(), reason });
            return Ok(());
        }
        if entry.file_type()?.is_symlink() {
            let target =
                fs::canonicalize(&path).with_context(|| format!("the link {name:?} leads nowhere"))?;
            ensure!(
                self.flags.follow_links || target.starts_with(self.root),
                "the link {name:?} leads out of it, to {target:?}; if that is meant, add --follow-links"
            );
        }
        let metadata = metadata.with_context(|| format!("cannot read {name:?}"))?;
        if metadata.is_dir() {
            return self.enter(&path, name);
        }
        self.add_file(path, name, &metadata)
    }

    fn add_file(&mut self, path: PathBuf, name: &Path, metadata: &fs::Metadata) -> Result<()> {
        let advice = format_args!("or list it in {}", ignore_file::NAME);
        ensure!(metadata.is_file(), "{name:?} is neither a file nor a directory; remove it, {advice}");
        let Some(text) = name.to_str() else {
            bail!("the name {name:?} is not UTF-8, as a key must be; rename it, {advice}");
        };
        self.listing.bytes =
            self.listing.bytes.saturating_add(metadata.len()).saturating_add(text.len() as u64);
        self.flags.max_size.check(self.listing.bytes)?;
        self.small_bytes += text.len() as u64;
        if metadata.len() < MIN_BLOB_BYTES as u64 {
            self.small_bytes += metadata.len();
        }
        let limit = CHANNEL_MEMORY_CEILING_BYTES as u64;
        ensure!(
            self.small_bytes <= limit,
            "its files under 64 KiB hold more than any channel can, {}",
            size(limit)
        );
        self.listing.files.push(File {
            key: text.parse()?,
            path,
            is_executable: metadata.mode() & EXECUTABLE_BY_OWNER != 0,
            inode: metadata.ino(),
            size_bytes: metadata.len(),
            modified_at: metadata.modified().ok(),
        });
        Ok(())
    }

    /// Applies the innermost rule that matches the path.
    ///
    /// Only a rule that spells out the leading dot includes a hidden name. Otherwise `!*.json` would publish
    /// `.credentials.json`.
    fn ruling_on(&self, name: &Path, is_dir: bool) -> Ruling {
        for (depth, directory) in self.above.iter().enumerate().rev() {
            let Some(rules) = &directory.rules else { continue };
            let below_directory: PathBuf = name.iter().skip(depth).collect();
            match rules.matched(below_directory, is_dir) {
                Match::None => {}
                Match::Ignore(_) => return Ruling::Ignore,
                Match::Whitelist(rule) => {
                    let last_part = rule.original().trim_end_matches('/').rsplit(['/', '!']).next();
                    let spells_out_dot = last_part.is_some_and(|part| part.starts_with('.'));
                    return if spells_out_dot { Ruling::IncludeHidden } else { Ruling::NoRule };
                }
            }
        }
        Ruling::NoRule
    }
}
