//! Reads a value from an argument, a file or standard input, byte for byte. A large one stays on the disk.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context as _, Result};
use bytes::Bytes;
use deltafan_core::limits::MIN_BLOB_BYTES;
use deltafan_core::{Blob, Source, Value};
use deltafan_server::settings::parse_size;
use indicatif::ProgressBar;
use sha2::{Digest, Sha256};

use crate::terminal::progress::byte_bar;
use crate::terminal::text::size;

const PIECE_BYTES: u64 = 1 << 20;

/// This limit only guards against a wrong path. The center has its own limits on what it takes.
#[derive(Debug, Clone, Copy, clap::Args)]
pub(super) struct SizeFlag {
    /// Refuse to read more than this
    #[arg(long = "max-size", value_name = "SIZE", default_value = "64GiB", value_parser = parse_size)]
    bytes: usize,
}

/// Where the bytes of a large value can be read again.
#[derive(Debug)]
enum Input {
    /// The file is opened anew for each read, since a directory may hold more files than can be open at once.
    File(PathBuf),
    /// A copy of what can be read only once, such as a pipe. The copy has no name, so it ends with the process.
    Copy(File),
}

impl Source for Input {
    fn read(&self, range: Range<u64>) -> io::Result<Bytes> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        match self {
            Self::Copy(file) => file.read_exact_at(&mut bytes, range.start)?,
            Self::File(path) => File::open(path)
                .and_then(|file| file.read_exact_at(&mut bytes, range.start))
                .map_err(|cause| io::Error::other(format!("cannot read {}: {cause}", path.display())))?,
        }
        Ok(bytes.into())
    }
}

impl SizeFlag {
    pub(super) fn check(self, bytes: u64) -> Result<()> {
        let limit = self.bytes as u64;
        anyhow::ensure!(
            bytes <= limit,
            "it holds more than {}; if that is meant, raise --max-size",
            size(limit)
        );
        Ok(())
    }

    pub(super) fn read_file(self, path: &Path, progress: &ProgressBar) -> Result<Value> {
        let read = || {
            let file = File::open(path)?;
            let metadata = file.metadata()?;
            self.check(metadata.len())?;
            // A file that reports no size, as those in /proc do, may read differently the next time.
            let can_read_again = metadata.is_file() && metadata.len() > 0;
            self.read(progress.wrap_read(file), can_read_again.then_some(path))
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Reads a small value into memory, and only hashes a large one. The large one is read again later, from
    /// `path` if there is one, and otherwise from a temporary copy.
    fn read(self, mut source: impl Read, path: Option<&Path>) -> Result<Value> {
        let mut piece = Vec::new();
        let mut next_piece = |piece: &mut Vec<u8>| {
            piece.clear();
            source.by_ref().take(PIECE_BYTES).read_to_end(piece)
        };
        self.check(next_piece(&mut piece)? as u64)?;
        if piece.len() < MIN_BLOB_BYTES {
            return Ok(Bytes::from(piece.into_boxed_slice()).into());
        }
        let cannot_copy = "cannot keep a copy in $TMPDIR";
        let mut input = match path {
            Some(path) => Input::File(path.into()),
            None => Input::Copy(tempfile::tempfile().context(cannot_copy)?),
        };
        let mut hasher = Sha256::new();
        let mut bytes = 0;
        while !piece.is_empty() {
            bytes += piece.len() as u64;
            self.check(bytes)?;
            hasher.update(&piece);
            if let Input::Copy(copy) = &mut input {
                copy.write_all(&piece).context(cannot_copy)?;
            }
            next_piece(&mut piece)?;
        }
        Ok(Value::stored(Blob { sha256: hasher.into(), bytes }, Arc::new(input)))
    }
}

/// The value in `file`, where `-` is standard input. Without a file, the value is `argument`.
pub(super) fn read(argument: Option<OsString>, file: Option<&Path>, limit: SizeFlag) -> Result<Value> {
    let Some(path) = file else { return Ok(Bytes::from(argument.unwrap_or_default().into_vec()).into()) };
    if path == "-" {
        return limit.read(io::stdin().lock(), None).context("cannot read standard input");
    }
    limit.read_file(path, &byte_bar("reading", path.metadata().map_or(0, |metadata| metadata.len())))
}
