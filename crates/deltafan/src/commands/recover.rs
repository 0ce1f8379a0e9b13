//! `deltafan recover`.

use anyhow::{Result, bail};
use deltafan_api::{Keep, RecoverRequest, Recovered};
use deltafan_core::ChannelName;

use super::units::one_of;
use crate::context::Context;
use crate::failure::NotConfirmed;
use crate::terminal::progress::with_spinner;

/// Settle a channel whose fleet holds versions that the center lost in a restore
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Examples:\n  deltafan recover waf --keep fleet\n  deltafan recover --all --keep center"
)]
pub(super) struct Args {
    /// The channel that has diverged
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    channel: Option<ChannelName>,
    /// Every channel that has diverged
    #[arg(long)]
    all: bool,
    /// Whose content survives
    #[arg(long, value_name = "WHOSE", value_parser = one_of::<Keep>(&["fleet", "center"]))]
    keep: Keep,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let request = RecoverRequest { channel: args.channel, all: args.all, keep: args.keep };
    let recovered = with_spinner("recovering", context.publisher()?.recover(&request)).await?;
    context.confirm(&recovered, describe);
    let refused: String =
        recovered.refused.iter().map(|row| format!("\n  {}: {}", row.channel, row.message)).collect();
    match (refused.is_empty(), recovered.channels.is_empty()) {
        (true, _) => Ok(()),
        (false, true) => bail!("these channels are still diverged:{refused}"),
        (false, false) => bail!(NotConfirmed(format!("the others are still diverged:{refused}"))),
    }
}

fn describe(recovered: &Recovered) -> String {
    if recovered.channels.is_empty() {
        return "no channel was recovered".to_owned();
    }
    let lines = recovered
        .channels
        .iter()
        .map(|row| format!("{}: recovered, as version {}", row.channel, row.version));
    lines.collect::<Vec<_>>().join("\n")
}
