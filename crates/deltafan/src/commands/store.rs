//! `deltafan store`.

use std::path::PathBuf;

use anyhow::Result;
use deltafan_center::store::backup;
use serde_json::json;

use crate::context::Context;
use crate::terminal::progress::with_spinner;
use crate::terminal::text::count;

const EXAMPLES: &str =
    "Examples:\n  deltafan store move --data /var/lib/deltafan --to postgres://deltafan@db/deltafan";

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
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let Action::Move { data, keys, to } = args.action;
    let rows = with_spinner("moving", backup::move_to_postgres(&data, keys.as_deref(), &to)).await?;
    context.confirm(&json!({ "rows": rows }), |_| {
        format!(
            "moved {}; start deltafan-center with --store.\nThe *.sqlite* files in {} are no longer used.",
            count(rows, "row"),
            data.display()
        )
    });
    Ok(())
}
