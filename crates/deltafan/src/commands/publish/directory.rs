//! Reads the directory that `push` publishes.

use std::fs::{self, DirEntry};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use deltafan_core::limits::{CHANNEL_MEMORY_CEILING_BYTES, MIN_BLOB_BYTES};
use deltafan_core::{Change, Key, Manifest};
use ignore::gitignore::Gitignore;

use super::ignore_file;
use super::input::SizeFlag;
use crate::terminal::progress::byte_bar;
use crate::terminal::text::size;

#[derive(Debug, clap::Args)]
pub(super) struct DirectoryFlags {
    /// Include names that start with a dot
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
    let unusable = || format!("cannot push {}", dir.display());
    let root = fs::canonicalize(dir).with_context(unusable)?;
    let mut walk = Walk {
        root: &root,
        flags,
        above: Vec::new(),
        files: Vec::new(),
        left_out: Vec::new(),
        bytes: 0,
        small_bytes: 0,
    };
    walk.enter(&root).with_context(unusable)?;

    let progress = byte_bar("reading", walk.bytes);
    let mut changes = Vec::with_capacity(walk.files.len());
    for (key, path) in walk.files {
        progress.inc(key.as_str().len() as u64);
        changes.push(Change { key, value: Some(flags.max_size.read_file(&path, &progress)?) });
    }
    Ok(Directory { content: Manifest::from_changes(changes), left_out: walk.left_out })
}

struct Walk<'a> {
    root: &'a Path,
    flags: &'a DirectoryFlags,
    /// The directories being walked, outermost first: where each really is, and its rules.
    above: Vec<(PathBuf, Option<Gitignore>)>,
    files: Vec<(Key, PathBuf)>,
    left_out: Vec<(PathBuf, &'static str)>,
    bytes: u64,
    /// The part of them that would be read into memory.
    small_bytes: u64,
}

impl Walk<'_> {
    fn enter(&mut self, dir: &Path) -> Result<()> {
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
        entries.iter().try_for_each(|entry| self.visit(entry))?;
        self.above.pop();
        Ok(())
    }

    fn visit(&mut self, entry: &DirEntry) -> Result<()> {
        let path = entry.path();
        let name = path.strip_prefix(self.root)?;
        let metadata = fs::metadata(&path);
        if !self.flags.hidden && entry.file_name().as_encoded_bytes().starts_with(b".") {
            self.left_out.push((name.into(), "starts with a dot"));
            return Ok(());
        }
        if self.is_ignored(&path, metadata.as_ref().is_ok_and(fs::Metadata::is_dir)) {
            self.left_out.push((name.into(), "in .deltafanignore"));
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
            return self.enter(&path);
        }
        let advice = format_args!("or list it in {}", ignore_file::NAME);
        ensure!(metadata.is_file(), "{name:?} is neither a file nor a directory; remove it, {advice}");
        let Some(text) = name.to_str() else {
            bail!("the name {name:?} is not UTF-8, as a key must be; rename it, {advice}");
        };
        self.bytes = self.bytes.saturating_add(metadata.len()).saturating_add(text.len() as u64);
        self.flags.max_size.check(self.bytes)?;
        self.small_bytes +=
            text.len() as u64 + Some(metadata.len()).filter(|len| *len < MIN_BLOB_BYTES as u64).unwrap_or(0);
        let limit = CHANNEL_MEMORY_CEILING_BYTES as u64;
        ensure!(
            self.small_bytes <= limit,
            "its files under 64 KiB hold more than any channel can, {}",
            size(limit)
        );
        self.files.push((text.parse()?, path));
        Ok(())
    }

    /// The innermost rule that mentions the path decides.
    fn is_ignored(&self, path: &Path, is_dir: bool) -> bool {
        let rules = self.above.iter().rev().filter_map(|(_, rules)| rules.as_ref());
        let mut verdicts = rules.map(|rules| rules.matched(path, is_dir));
        verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }
}
