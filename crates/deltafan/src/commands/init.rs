//! `deltafan init`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use crate::context::Context;
use crate::terminal::text::{one_line, shell_word};

/// Make keys, an admin token and a relay token, with no center running
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan init --keys /etc/deltafan/keys")]
pub(super) struct Args {
    /// Write them to this directory, which must hold no keys yet.
    #[arg(long, value_name = "DIR", env = "DELTAFAN_KEYS")]
    keys: PathBuf,
}

pub(super) fn run(args: Args, context: &Context) -> Result<()> {
    let made = deltafan_center::keys::init(&args.keys)?;
    let [keys, admin, relay] =
        [&args.keys, &made.admin_token_file, &made.relay_token_file].map(|path| path.to_string_lossy());
    context.confirm(&json!({"keys": keys, "admin_token_file": admin, "relay_token_file": relay}), |_| {
        let [keys, admin, relay] = [&keys, &admin, &relay].map(|path| one_line(&shell_word(path)));
        format!(
            "Made keys and two tokens. Keep them secret, and give them to:\n  \
             each center:       --keys {keys}\n  \
             each relay:        --token-file {relay}\n  \
             the command line:  --token-file {admin}"
        )
    });
    Ok(())
}
