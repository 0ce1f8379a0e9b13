//! `deltafan recover`.

use anyhow::{Result, bail};
use deltafan_api::{Keep, RecoverRequest, Recovered};
use deltafan_core::ChannelName;

use super::units::one_of;
use crate::context::Context;
use crate::failure::NotConfirmed;
use crate::terminal::progress::with_spinner;

/// Settle a channel whose fleet holds versions that the center lost in a restore
///
/// `--keep fleet` and `--keep center` choose the content of a channel that has diverged. `--keep settings` unlocks a
/// channel whose settings no relay has given back, and takes those of the backup as right.
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan recover waf --keep fleet
  deltafan recover --all --keep center
  deltafan recover --all --keep settings")]
pub(super) struct Args {
    /// Recover this channel, which has diverged or is locked.
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    channel: Option<ChannelName>,
    /// Recover every channel that has diverged, or with `--keep settings` every one that is locked.
    #[arg(long)]
    all: bool,
    /// Choose whose content survives, or accept the backup's settings.
    #[arg(long, value_name = "WHAT", value_parser = one_of::<Keep>(&["fleet", "center", "settings"]))]
    keep: Keep,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let request = RecoverRequest { channel: args.channel, all: args.all, keep: args.keep };
    let recovered = with_spinner("recovering", context.publisher()?.recover(&request)).await?;
    context.show_after_change(&recovered, describe);
    if recovered.refused.is_empty() {
        return Ok(());
    }
    let refused: String =
        recovered.refused.iter().map(|row| format!("\n  {}: {}", row.channel, row.message)).collect();
    let state = if args.keep == Keep::Settings { "locked" } else { "diverged" };
    if recovered.channels.is_empty() {
        bail!("these channels are still {state}:{refused}");
    }
    bail!(NotConfirmed(format!("the others are still {state}:{refused}")))
}

fn describe(recovered: &Recovered) -> String {
    if recovered.channels.is_empty() {
        return "no channel was recovered".to_owned();
    }
    let lines = recovered.channels.iter().map(|row| {
        if row.created {
            format!("{}: recovered, as version {}", row.channel, row.version)
        } else {
            format!("{}: unlocked", row.channel)
        }
    });
    lines.collect::<Vec<_>>().join("\n")
}
