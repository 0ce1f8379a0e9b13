//! `deltafan restore`.

use std::path::PathBuf;

use anyhow::Result;
use deltafan_center::restore;
use deltafan_center::store::{DEFAULT_LEASE, StorageSettings};
use serde_json::json;

use crate::context::Context;
use crate::terminal::progress::with_spinner;
use crate::terminal::text::count;

/// Make a center's keys and store from a backup, for `deltafan-center` to start on
///
/// It needs no running center, and overwrites nothing. Every channel's next version and message get a
/// number far above those that were lost.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan restore deltafan.backup --data /var/lib/deltafan
  deltafan restore deltafan.backup --data /var/lib/deltafan --store postgres://deltafan@db/deltafan")]
pub(super) struct Args {
    /// A file made by `deltafan backup`
    file: PathBuf,
    /// The data directory to make
    #[arg(long, value_name = "DIR", env = "DELTAFAN_DATA")]
    data: PathBuf,
    /// Where to put the keys, unless they are there already [default: inside --data]
    #[arg(long, value_name = "DIR", env = "DELTAFAN_KEYS")]
    keys: Option<PathBuf>,
    /// Restore into this PostgreSQL database, which must hold no store
    #[arg(long, value_name = "postgres://…", env = "DELTAFAN_STORE", hide_env_values = true)]
    store: Option<String>,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let settings =
        StorageSettings { data: args.data, keys: args.keys, postgres_url: args.store, lease: DEFAULT_LEASE };
    let rows = with_spinner("restoring", restore::from_backup(&args.file, &settings)).await?;
    context.confirm(&json!({ "rows": rows }), |_| {
        format!(
            "restored {}; start deltafan-center on {} with the same flags.\n\
             Then run `deltafan channels`: those that are diverged or locked wait for `deltafan recover`.",
            count(rows, "row"),
            settings.data.display()
        )
    });
    Ok(())
}
