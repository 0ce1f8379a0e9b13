//! `deltafan events`.

use std::time::Duration;

use anyhow::Result;
use deltafan_api::{Event, EventsQuery, MAX_PAGE_ROWS};
use deltafan_client::publisher::Publisher;
use deltafan_core::ChannelName;

use crate::context::Context;
use crate::terminal::text::{one_line, timestamp};

/// How long the center may hold a call for new events. Proxies cut a silent connection after a minute.
pub(super) const HOLD_SECONDS: u32 = 20;
pub(super) const PAGE_ROWS: u32 = 1000;

/// Show who did what, and what the center decided, oldest first
#[derive(Debug, clap::Args)]
#[command(after_help = "Examples:
  deltafan events --channel waf --last 20
  deltafan events --type 'token.*' --json
  deltafan events --follow --after 1798881600000000")]
pub(super) struct Args {
    /// Go on printing events as they happen, until interrupted
    #[arg(long, short)]
    follow: bool,
    /// Start after this event. It is an error if some that followed it are no longer kept.
    #[arg(long, value_name = "CURSOR")]
    after: Option<u64>,
    /// Start with the newest N events
    #[arg(long, value_name = "N", conflicts_with = "after")]
    #[arg(value_parser = clap::value_parser!(u32).range(0..=MAX_PAGE_ROWS as i64))]
    last: Option<u32>,
    /// Show only the events of this channel.
    #[arg(long)]
    channel: Option<ChannelName>,
    /// Show only the types that match this pattern, in which `*` stands for any text. You can give several.
    #[arg(long = "type", value_name = "PATTERN")]
    types: Vec<String>,
}

pub(super) async fn run(args: Args, context: &Context) -> Result<()> {
    let mut publisher = context.publisher()?;
    let mut query = EventsQuery {
        after: args.after,
        channel: args.channel,
        types: (!args.types.is_empty()).then(|| args.types.join(",")),
        limit: Some(PAGE_ROWS),
        ..EventsQuery::default()
    };
    if let Some(count) = args.last {
        query.after = Some(cursor_before_last(&publisher, &query, count as usize).await?);
    }
    loop {
        let page = publisher.events(&query).await?;
        for event in &page.events {
            context.show(event, describe)?;
        }
        if !page.more && !args.follow {
            return Ok(());
        }
        query.after = Some(page.next);
        if args.follow {
            // A center has replied, so the address is right. From now on the command waits out any outage.
            publisher = publisher.patient_for(Duration::MAX);
            query.timeout = Some(HOLD_SECONDS);
        }
    }
}

/// The cursor that is followed by `count` of the query's events, or 0 if there are no more than those.
async fn cursor_before_last(publisher: &Publisher, query: &EventsQuery, mut count: usize) -> Result<u64> {
    let mut query = EventsQuery { newest_first: true, ..query.clone() };
    loop {
        query.limit = Some(count as u32 + 1);
        let page = publisher.events(&query).await?;
        match page.events.get(count) {
            Some(event) => return Ok(event.cursor),
            None if !page.more => return Ok(0),
            None => {
                count -= page.events.len();
                query.before = Some(page.next);
            }
        }
    }
}

fn describe(Event { cursor, at, kind, text, .. }: &Event) -> String {
    one_line(&format!("{cursor}  {}  {kind:<19}  {text}", timestamp(*at)))
}
