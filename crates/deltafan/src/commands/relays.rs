//! `deltafan relays`.

use std::collections::BTreeMap;

use anyhow::Result;
use deltafan_api::RelayInfo;

use crate::context::Context;
use crate::terminal::table;
use crate::terminal::text::{ago, or_dash};

/// List the relays as a tree, with their edges, lag, link and release
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan relays\n  deltafan relays --json")]
pub(super) struct Args {}

pub(super) async fn run(_: Args, context: &Context) -> Result<()> {
    context.show(&context.publisher()?.relays().await?, |list| describe(&list.relays))
}

pub(super) fn describe(relays: &[RelayInfo]) -> String {
    let rows = as_a_tree(relays).into_iter().map(|(depth, relay)| {
        [
            format!("{}{}", "  ".repeat(depth), relay.relay),
            relay.region.to_string(),
            if relay.connected { "connected" } else { "lost" }.to_owned(),
            relay.edges.to_string(),
            relay.channels.to_string(),
            format!("{:.1}s", relay.lag_seconds),
            ago(relay.last_contact),
            or_dash(relay.link.as_ref()),
            or_dash(relay.release.as_ref()),
        ]
    });
    table(["RELAY", "REGION", "STATE", "EDGES", "CHANNELS", "LAG", "HEARD", "LINK", "RELEASE"], rows)
}

/// Each relay with its depth, after its parent. A lost relay's parent may have been forgotten.
fn as_a_tree(relays: &[RelayInfo]) -> Vec<(usize, &RelayInfo)> {
    let mut children = BTreeMap::<_, Vec<_>>::new();
    relays.iter().rev().for_each(|relay| children.entry(relay.parent.as_ref()).or_default().push(relay));
    let mut listed = Vec::new();
    while let Some((_, highest)) = children.pop_first() {
        let mut waiting: Vec<_> = highest.into_iter().map(|relay| (0, relay)).collect();
        while let Some((depth, relay)) = waiting.pop() {
            listed.push((depth, relay));
            let below = children.remove(&Some(&relay.relay)).unwrap_or_default();
            waiting.extend(below.into_iter().map(|child| (depth + 1, child)));
        }
    }
    listed
}
