//! `deltafan diff`.

use anyhow::Result;
use deltafan_api::{Diff, DiffQuery, KeyChange, KeyDiff, MAX_PAGE_ROWS};
use deltafan_core::{ChannelName, Version};

use crate::context::Context;
use crate::terminal::progress::spinner;
use crate::terminal::text::{count, indented, notes, one_line, size};

/// Show what changed between two versions
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:\n  deltafan diff waf\n  deltafan diff waf --from 12 --to 15")]
pub(super) struct Args {
    /// Compare versions of this channel.
    channel: ChannelName,
    /// Start from this version, where 0 is the empty channel. [default: the one before --to]
    #[arg(long, value_name = "N")]
    from: Option<Version>,
    /// End at this version. [default: the newest]
    #[arg(long, value_name = "N")]
    to: Option<Version>,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let publisher = context.publisher()?;
    let progress = spinner("comparing");
    let query = DiffQuery { from: args.from, to: args.to, after: None, limit: Some(MAX_PAGE_ROWS as u32) };
    let mut diff = publisher.diff(&args.channel, &query).await?;
    while let Some(after) = diff.next.take() {
        let query = DiffQuery { from: Some(diff.from), to: Some(diff.to), after: Some(after), ..query };
        let page = publisher.diff(&args.channel, &query).await?;
        diff.keys.extend(page.keys);
        diff.next = page.next;
    }
    drop(progress);
    context.show(&diff, describe)
}

pub(super) fn describe(diff: &Diff) -> String {
    let Diff { channel, from, to, added, changed, deleted, .. } = diff;
    let mut lines: Vec<String> = diff.keys.iter().map(describe_key).collect();
    let unlisted = (added + changed + deleted).saturating_sub(lines.len() as u64);
    if unlisted > 0 {
        lines.push(format!("… and {}", count(unlisted, "more key")));
    }
    lines.push(format!(
        "{channel}, version {from} to {to}: {added} added, {changed} changed, {deleted} deleted"
    ));
    lines.join("\n")
}

fn describe_key(diff: &KeyDiff) -> String {
    let change = match diff.change {
        KeyChange::Added => "added  ",
        KeyChange::Changed => "changed",
        KeyChange::Deleted => "deleted",
    };
    let sizes: Vec<String> = [diff.old_bytes, diff.new_bytes].into_iter().flatten().map(size).collect();
    let notes = notes([(!sizes.is_empty(), &sizes.join(" to ")), (diff.hidden, "hidden")]);
    let notes = if sizes.is_empty() { String::new() } else { format!(" ({notes})") };
    let heading = format!("{change} {}{notes}", one_line(diff.key.as_str()));
    match diff.text.as_deref().filter(|text| !text.is_empty()) {
        Some(text) => format!("{heading}\n{}", indented(text, "    ")),
        None => heading,
    }
}
