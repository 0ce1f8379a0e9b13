//! `deltafan get`.

use std::io::{self, IsTerminal};

use anyhow::Result;
use deltafan_api::KeysQuery;
use deltafan_core::{Change, ChannelName, Key, Version};

use crate::context::Context;
use crate::terminal::progress::{byte_bar, with_spinner};
use crate::terminal::text::{many_lines, size};
use crate::terminal::{print, print_bytes, print_json, remark, table};

/// Print a key's value, or list a channel's keys
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan get waf
  deltafan get waf rules/main.conf --version 12 > main.conf")]
pub(super) struct Args {
    /// Read this channel.
    channel: ChannelName,
    /// Print this key's value. A file or a pipe gets it byte for byte.
    key: Option<Key>,
    /// Read this version. [default: the newest]
    #[arg(long, value_name = "N")]
    version: Option<Version>,
    /// List only keys that start with this
    #[arg(long, conflicts_with = "key")]
    prefix: Option<String>,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let publisher = context.publisher()?;
    let Some(key) = args.key else {
        let query = KeysQuery { version: args.version, prefix: args.prefix, ..KeysQuery::default() };
        let listing = with_spinner("listing", publisher.all_keys(&args.channel, query)).await?;
        return context.show(&listing, |listing| {
            table(["KEY", "SIZE"], listing.keys.iter().map(|info| [info.key.to_string(), size(info.bytes)]))
        });
    };
    if !context.json && !io::stdout().is_terminal() {
        let mut download = publisher.download(&args.channel, &key, args.version).await?;
        let progress = byte_bar("downloading", download.size_bytes().unwrap_or(0));
        while let Some(piece) = download.chunk().await? {
            progress.inc(piece.len() as u64);
            print_bytes(&piece)?;
        }
        return Ok(());
    }
    let value = publisher.get(&args.channel, &key, args.version).await?;
    if context.json {
        print_json(&Change::put(key, value))?;
    } else if let Ok(text) = str::from_utf8(&value) {
        print(many_lines(text.strip_suffix('\n').unwrap_or(text)))?;
    } else {
        remark(format_args!(
            "The value is {} of binary data; redirect it to a file.",
            size(value.len() as u64)
        ));
    }
    Ok(())
}
