//! `deltafan backup`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use deltafan_center::store::backup;
use deltafan_server::files;
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::context::Context;
use crate::terminal::progress::spinner;
use crate::terminal::text::{count, size};

/// Copy a running center, keys included, into one file
///
/// The copy is of one moment, and publishes go on meanwhile. Whoever holds the file can act as the
/// center, so it is written with mode 0600. An earlier file is replaced only by a whole new one.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan backup /var/backups/deltafan.backup")]
pub(super) struct Args {
    /// Write the backup to this file.
    file: PathBuf,
}

#[derive(Serialize)]
struct Written {
    file: String,
    bytes: u64,
    rows: u64,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let file = args.file.display().to_string();
    let cannot_write = || format!("cannot write {file}");
    let publisher = context.publisher()?;
    // The rename at the end would replace a device or a pipe, not write to it.
    ensure!(!args.file.exists() || args.file.is_file(), "{file} is not an ordinary file; name one");
    let dir = args.file.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut partial = NamedTempFile::new_in(dir).with_context(cannot_write)?;

    let progress = spinner("copying");
    let mut download = publisher.backup().await?;
    let mut bytes = 0;
    while let Some(chunk) = download.chunk().await.context("the backup broke off")? {
        partial.write_all(&chunk).with_context(cannot_write)?;
        bytes += chunk.len() as u64;
        progress.set_message(format!("copying: {}", size(bytes)));
    }
    progress.set_message("checking the copy");
    let rows = backup::verify(partial.path()).await.context("the backup did not arrive whole")?;
    files::move_into_place(partial.path(), &args.file)?;
    drop(progress);

    context.show_after_change(&Written { file, bytes, rows }, |written| {
        format!("wrote {}: {}, {}", written.file, count(written.rows, "row"), size(written.bytes))
    });
    Ok(())
}
