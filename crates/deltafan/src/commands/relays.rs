//! `deltafan relays`.

use anyhow::Result;
use deltafan_api::RelayInfo;

use crate::context::Context;
use crate::terminal::table;
use crate::terminal::text::ago;

/// List the relays, with their edges and lag
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan relays\n  deltafan relays --json")]
pub(super) struct Args {}

pub(super) async fn run(_: Args, context: &Context) -> Result<()> {
    context.show(&context.publisher()?.relays().await?, |list| describe(&list.relays))
}

pub(super) fn describe(relays: &[RelayInfo]) -> String {
    let rows = relays.iter().map(|relay| {
        [
            relay.relay.to_string(),
            relay.region.to_string(),
            if relay.connected { "connected" } else { "lost" }.to_owned(),
            relay.edges.to_string(),
            relay.channels.to_string(),
            format!("{:.1}s", relay.lag_seconds),
            ago(relay.last_contact),
        ]
    });
    table(["RELAY", "REGION", "STATE", "EDGES", "CHANNELS", "LAG", "HEARD"], rows)
}
