//! Reads the directory that `push` publishes.

use std::fs::{self, DirEntry};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context as _, Result, bail, ensure};
use bytes::Bytes;
use deltafan_core::limits::{CHANNEL_MEMORY_CEILING_BYTES, MIN_BLOB_BYTES};
use deltafan_core::{Change, Key, Manifest, executable};
use ignore::gitignore::Gitignore;

use super::ignore_file;
use super::input::SizeFlag;
use crate::terminal::progress::byte_bar;
use crate::terminal::text::size;

const READINGS: usize = 3;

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
    /// Paths below the directory, each with the reason.
    pub(super) left_out: Vec<(PathBuf, &'static str)>,
}

/// Fails rather than skip anything unasked: a file that is missing here is deleted on every edge.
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

/// Where the files of a Kubernetes volume really are. It adds and removes its links only after it has switched `..data`.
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
    let executables = executable::list(files.iter().filter(|it| it.is_executable).map(|it| it.key.as_str()));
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
    /// Its inode, size and time, which change with its bytes.
    stamp: (u64, u64, Option<SystemTime>),
}

#[derive(Default)]
struct Listing {
    files: Vec<File>,
    left_out: Vec<(PathBuf, &'static str)>,
    bytes: u64,
}

struct Walk<'a> {
    root: &'a Path,
    flags: &'a DirectoryFlags,
    /// The directories being walked, outermost first: where each really is, and its rules.
    above: Vec<(PathBuf, Option<Gitignore>)>,
    listing: Listing,
    /// The part of the files that would be read into memory.
    small_bytes: u64,
}

impl Walk<'_> {
    /// `name` is the directory's path below the root.
    fn enter(&mut self, dir: &Path, name: &Path) -> Result<()> {
        let generation = generation_of(dir);
        let dir = generation.as_deref().unwrap_or(dir);
        let unreadable = || format!("cannot list {}", dir.display());
        let real = fs::canonicalize(dir).with_context(unreadable)?;
        ensure!(
            self.above.iter().all(|(outer, _)| *outer != real),
            "the link {} forms a loop",
            dir.display()
        );
        let mut entries: Vec<DirEntry> =
            fs::read_dir(dir).and_then(Iterator::collect).with_context(unreadable)?;
        entries.sort_by_cached_key(DirEntry::file_name);
        self.above.push((real, ignore_file::read(dir)?));
        entries.iter().try_for_each(|entry| self.visit(entry, &name.join(entry.file_name())))?;
        self.above.pop();
        Ok(())
    }

    fn visit(&mut self, entry: &DirEntry, name: &Path) -> Result<()> {
        let path = entry.path();
        let metadata = fs::metadata(&path);
        let is_hidden = !self.flags.hidden && entry.file_name().as_encoded_bytes().starts_with(b".");
        let omission = match self.is_ignored(name, metadata.as_ref().is_ok_and(fs::Metadata::is_dir)) {
            _ if entry.file_name().eq_ignore_ascii_case(".git") => Some("never published"),
            _ if name == executable::KEY => Some("a reserved name"),
            Some(true) => Some("in .deltafanignore"),
            None if is_hidden => Some("starts with a dot"),
            _ => None,
        };
        if let Some(reason) = omission {
            self.listing.left_out.push((name.into(), reason));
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
        let advice = format_args!("or list it in {}", ignore_file::NAME);
        ensure!(metadata.is_file(), "{name:?} is neither a file nor a directory; remove it, {advice}");
        let Some(text) = name.to_str() else {
            bail!("the name {name:?} is not UTF-8, as a key must be; rename it, {advice}");
        };
        self.listing.bytes =
            self.listing.bytes.saturating_add(metadata.len()).saturating_add(text.len() as u64);
        self.flags.max_size.check(self.listing.bytes)?;
        self.small_bytes +=
            text.len() as u64 + Some(metadata.len()).filter(|len| *len < MIN_BLOB_BYTES as u64).unwrap_or(0);
        let limit = CHANNEL_MEMORY_CEILING_BYTES as u64;
        ensure!(
            self.small_bytes <= limit,
            "its files under 64 KiB hold more than any channel can, {}",
            size(limit)
        );
        let stamp = (metadata.ino(), metadata.len(), metadata.modified().ok());
        self.listing.files.push(File {
            key: text.parse()?,
            path,
            is_executable: metadata.mode() & 0o100 != 0,
            stamp,
        });
        Ok(())
    }

    /// The innermost rule that mentions the path decides, if one does. Only a rule that spells out a dot brings a
    /// hidden name back, so that `!*.json` publishes no `.credentials.json`.
    fn is_ignored(&self, name: &Path, is_dir: bool) -> Option<bool> {
        let rules = self
            .above
            .iter()
            .enumerate()
            .rev()
            .filter_map(|(depth, (_, rules))| Some((depth, rules.as_ref()?)));
        let mut verdicts =
            rules.map(|(depth, rules)| rules.matched(name.iter().skip(depth).collect::<PathBuf>(), is_dir));
        let verdict = verdicts.find(|verdict| !verdict.is_none())?;
        let last_part = verdict.inner()?.original().trim_end_matches('/').rsplit(['/', '!']).next()?;
        (verdict.is_ignore() || last_part.starts_with('.')).then(|| verdict.is_ignore())
    }
}
