//! `deltafan restore`.

use std::path::PathBuf;

use anyhow::Result;
use deltafan_center::restore;
use serde_json::json;

use super::storage_flags::StorageFlags;
use crate::context::Context;
use crate::terminal::progress::with_spinner;
use crate::terminal::text::count;

/// Make a center's keys and store from a backup, for `deltafan-center` to start on
///
/// It needs no running center, and overwrites nothing: keys that are there already stay, and a database must
/// hold no store. Every channel's next version and message get a number far above those that were lost.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan restore deltafan.backup --data /var/lib/deltafan
  deltafan restore deltafan.backup --data /var/lib/deltafan --store postgres://deltafan@db/deltafan")]
pub(super) struct Args {
    /// Restore this file, which `deltafan backup` made.
    file: PathBuf,
    #[command(flatten)]
    storage: StorageFlags,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let settings = args.storage.into_settings();
    let rows = with_spinner("restoring", restore::from_backup(&args.file, &settings)).await?;
    context.show_after_change(&json!({ "rows": rows }), |_| {
        format!(
            "restored {}; start deltafan-center on {} with the same flags.\n\
             Then run `deltafan channels`: those that are diverged or locked wait for `deltafan recover`.",
            count(rows, "row"),
            settings.data.display()
        )
    });
    Ok(())
}
