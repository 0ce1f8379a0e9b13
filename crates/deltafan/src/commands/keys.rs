//! `deltafan keys`.

use anyhow::Result;
use deltafan_api::{KeyGenerations, RetireRequest};

use crate::context::Context;
use crate::terminal::table;

/// Rotate the key that signs updates and tokens
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan keys rotate\n  deltafan keys list\n  deltafan keys retire")]
pub(super) struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List the active generations, with the tokens that still need each
    List,
    /// Add a generation, while the older ones go on working.
    Rotate,
    /// Drop every generation but the newest, once no live token needs them
    Retire {
        /// Drop them although live tokens will stop working
        #[arg(long)]
        force: bool,
    },
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let publisher = context.publisher()?;
    match args.action {
        Action::List => context.show(&publisher.key_generations().await?, describe)?,
        Action::Rotate => context.show_after_change(&publisher.rotate_keys().await?, describe),
        Action::Retire { force } => {
            context.show_after_change(&publisher.retire_keys(&RetireRequest { force }).await?, describe)
        }
    }
    Ok(())
}

fn describe(keys: &KeyGenerations) -> String {
    let rows = keys.generations.iter();
    let rows = rows.map(|row| [row.generation.to_string(), row.live_tokens.to_string(), row.key.clone()]);
    table(["GENERATION", "LIVE TOKENS", "PUBLIC KEY"], rows)
}
