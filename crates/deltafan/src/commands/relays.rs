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
    let rows = as_a_tree(relays).into_iter().map(|TreeRow { depth, relay }| {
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

struct TreeRow<'a> {
    /// How many relays are listed above this one on its way to the center.
    depth: usize,
    relay: &'a RelayInfo,
}

/// Orders the relays so that each follows its parent.
///
/// The parent of a lost relay may have been forgotten. Such a relay starts a tree of its own, at the end.
fn as_a_tree(relays: &[RelayInfo]) -> Vec<TreeRow<'_>> {
    // The relays are gathered in reverse, because the stack below reverses them again.
    let mut by_parent = BTreeMap::<_, Vec<_>>::new();
    for relay in relays.iter().rev() {
        by_parent.entry(relay.parent.as_ref()).or_default().push(relay);
    }
    let mut listed = Vec::new();
    while let Some((_, roots)) = by_parent.pop_first() {
        let mut stack: Vec<_> = roots.into_iter().map(|relay| TreeRow { depth: 0, relay }).collect();
        while let Some(row) = stack.pop() {
            let children = by_parent.remove(&Some(&row.relay.relay)).unwrap_or_default();
            stack.extend(children.into_iter().map(|relay| TreeRow { depth: row.depth + 1, relay }));
            listed.push(row);
        }
    }
    listed
}
