//! Reads a value from an argument, a file or standard input, byte for byte.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use anyhow::{Context as _, Result};
use deltafan_server::settings::parse_size;

use crate::terminal::text::size;

/// Guards this machine's memory against a wrong path. The center has its own, lower limits.
#[derive(Debug, Clone, Copy, clap::Args)]
pub(super) struct SizeFlag {
    /// Refuse to read more than this
    #[arg(long = "max-size", value_name = "SIZE", default_value = "1GiB", value_parser = parse_size)]
    bytes: usize,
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

    fn read(self, source: impl Read) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        source.take((self.bytes as u64).saturating_add(1)).read_to_end(&mut bytes)?;
        self.check(bytes.len() as u64).map(|()| bytes)
    }

    pub(super) fn read_file(self, path: &Path) -> Result<Vec<u8>> {
        let read = || {
            let file = File::open(path)?;
            self.check(file.metadata()?.len())?;
            self.read(file)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }
}

pub(super) fn read(argument: Option<OsString>, file: Option<&Path>, limit: SizeFlag) -> Result<Vec<u8>> {
    match file {
        None => Ok(argument.unwrap_or_default().into_vec()),
        Some(path) if path == "-" => limit.read(io::stdin().lock()).context("cannot read standard input"),
        Some(path) => limit.read_file(path),
    }
}
