//! `deltafan init`.

use std::path::{Path, PathBuf};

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
    let json = json!({
        "keys": args.keys.to_string_lossy(),
        "admin_token_file": made.admin_token_file.to_string_lossy(),
        "relay_token_file": made.relay_token_file.to_string_lossy(),
    });
    context.show_after_change(&json, |_| {
        let quoted = |path: &Path| one_line(&shell_word(&path.to_string_lossy()));
        let keys = quoted(&args.keys);
        let relay = quoted(&made.relay_token_file);
        let admin = quoted(&made.admin_token_file);
        format!(
            "Made keys and two tokens. Keep them secret, and give them to:\n  \
             each center:       --keys {keys}\n  \
             each relay:        --token-file {relay}\n  \
             the command line:  --token-file {admin}"
        )
    });
    Ok(())
}
