//! `deltafan store`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use deltafan_center::restore;
use deltafan_center::store::{DEFAULT_LEASE, StorageSettings, backup};
use serde_json::json;

use crate::context::Context;
use crate::terminal::progress::with_spinner;
use crate::terminal::text::count;

const EXAMPLES: &str = "Examples:
  deltafan store move --data /var/lib/deltafan --to postgres://deltafan@db/deltafan
  deltafan store mark-restored --data /var/lib/deltafan";

/// Work on the store of a center that is stopped
#[derive(Debug, clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Move a SQLite store to PostgreSQL, wholly or not at all
    #[command(after_help = EXAMPLES)]
    Move {
        /// The center's data directory
        #[arg(long, value_name = "DIR", env = "DELTAFAN_DATA")]
        data: PathBuf,
        /// The center's keys [default: inside --data]
        #[arg(long, value_name = "DIR", env = "DELTAFAN_KEYS")]
        keys: Option<PathBuf>,
        /// The database, which must hold no store
        #[arg(
            long,
            alias = "store",
            value_name = "postgres://…",
            env = "DELTAFAN_STORE",
            hide_env_values = true
        )]
        to: String,
    },
    /// Do for a store that other tools have restored what `deltafan restore` does by itself
    ///
    /// Run it before a center starts on a disk snapshot, a copied directory or a restored database. The center then
    /// uses no number again, and takes back from its relays what was decided since the copy.
    #[command(after_help = EXAMPLES)]
    MarkRestored {
        /// The center's data directory
        #[arg(long, value_name = "DIR", env = "DELTAFAN_DATA")]
        data: PathBuf,
        /// The center's keys [default: inside --data]
        #[arg(long, value_name = "DIR", env = "DELTAFAN_KEYS")]
        keys: Option<PathBuf>,
        /// The PostgreSQL database, if the store is in one
        #[arg(long, value_name = "postgres://…", env = "DELTAFAN_STORE", hide_env_values = true)]
        store: Option<String>,
    },
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    match args.action {
        Action::Move { data, keys, to } => move_to_postgres(&data, keys.as_deref(), &to, context).await,
        Action::MarkRestored { data, keys, store } => {
            let settings = StorageSettings { data, keys, postgres_url: store, lease: DEFAULT_LEASE };
            mark_restored(&settings, context).await
        }
    }
}

async fn mark_restored(settings: &StorageSettings, context: &Context) -> Result<()> {
    with_spinner("marking", restore::mark_store(settings)).await?;
    context.confirm(&json!({ "marked": true }), |_| {
        "marked the store as restored; start deltafan-center.\n\
         Then run `deltafan channels`: those that are diverged or locked wait for `deltafan recover`."
            .to_owned()
    });
    Ok(())
}

async fn move_to_postgres(data: &Path, keys: Option<&Path>, to: &str, context: &Context) -> Result<()> {
    let rows = with_spinner("moving", backup::move_to_postgres(data, keys, to)).await?;
    context.confirm(&json!({ "rows": rows }), |_| {
        format!(
            "moved {}; start deltafan-center with --store.\nThe *.sqlite* files in {} have been deleted.",
            count(rows, "row"),
            data.display()
        )
    });
    Ok(())
}
