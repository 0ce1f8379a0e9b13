//! `deltafan store`.

use anyhow::Result;
use deltafan_center::restore;
use deltafan_center::store::{StorageSettings, backup};
use serde_json::json;

use super::storage_flags::{DataFlags, StorageFlags};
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
        #[command(flatten)]
        directories: DataFlags,
        /// Move the store into this database, which must hold no store.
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
        #[command(flatten)]
        storage: StorageFlags,
    },
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    match args.action {
        Action::Move { directories, to } => move_to_postgres(directories, &to, context).await,
        Action::MarkRestored { storage } => mark_restored(&storage.into_settings(), context).await,
    }
}

async fn mark_restored(settings: &StorageSettings, context: &Context) -> Result<()> {
    with_spinner("marking", restore::mark_store(settings)).await?;
    context.show_after_change(&json!({ "marked": true }), |_| {
        "marked the store as restored; start deltafan-center.\n\
         Then run `deltafan channels`: those that are diverged or locked wait for `deltafan recover`."
            .to_owned()
    });
    Ok(())
}

async fn move_to_postgres(directories: DataFlags, to: &str, context: &Context) -> Result<()> {
    let DataFlags { data, keys } = directories;
    let rows = with_spinner("moving", backup::move_to_postgres(&data, keys.as_deref(), to)).await?;
    context.show_after_change(&json!({ "rows": rows }), |_| {
        format!(
            "moved {}; start deltafan-center with --store.\nThe *.sqlite* files in {} have been deleted.",
            count(rows, "row"),
            data.display()
        )
    });
    Ok(())
}
