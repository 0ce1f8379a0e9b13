//! `deltafan forget`.

use anyhow::Result;
use deltafan_api::ForgetRequest;
use deltafan_core::{ChannelName, EdgeId, RelayName};

use crate::context::Context;
use crate::terminal::text::count;

/// Stop counting edges, or a relay, that are gone for good
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan forget web-17 web-18
  deltafan forget web-19 --channel waf
  deltafan forget --relay eu-3f9a")]
#[command(group(clap::ArgGroup::new("what").args(["edges", "relay"]).required(true)))]
pub(super) struct Args {
    /// Forget the edges with these ids.
    #[arg(value_name = "EDGE")]
    edges: Vec<EdgeId>,
    /// Forget the edges only on this channel, which they no longer follow.
    #[arg(long, conflicts_with = "relay")]
    channel: Option<ChannelName>,
    /// Forget this relay, with the edges that were last seen behind it.
    #[arg(long, value_name = "NAME")]
    relay: Option<RelayName>,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let request = ForgetRequest { edges: args.edges, channel: args.channel, relay: args.relay };
    let forgotten = context.publisher()?.forget(&request).await?;
    context.show_after_change(&forgotten, |forgotten| match &request.relay {
        Some(relay) => format!("forgot the relay {relay} and {}", count(forgotten.edges, "edge")),
        None => format!("forgot {}", count(forgotten.edges, "edge")),
    });
    Ok(())
}
