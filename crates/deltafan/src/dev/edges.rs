//! Demo edges: real clients that take a moment to apply each version, and reject some.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use deltafan_client::{Client, Config, Messages, Subscription, TokenSource, Transport, Update};
use deltafan_core::Labels;
use tokio::task::JoinSet;

use super::seed::{BAD_WORD, FLAGS, GEOIP, PURGES, WAF};
use super::servers::Servers;

/// One edge in this many is a canary, starting with the first.
const CANARY_EVERY: u32 = 9;

/// What sets an edge apart on the `geoip` channel, so that the dashboard has trouble to show.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Disk {
    Fast,
    Slow,
    Full,
}

pub(super) fn start(
    index: u32,
    servers: &Servers,
    dir: &Path,
    tasks: &mut JoinSet<Result<()>>,
) -> Result<Client> {
    let mut relays = servers.relay_addresses();
    let nearest = index as usize % relays.len();
    relays.rotate_left(nearest);
    let id = format!("{}-edge-{:03}", relays[0].region, index + 1);
    // Of every 17 edges, one has a full disk and two have slow ones.
    let disk = match index % 17 {
        4 => Disk::Full,
        7 | 12 => Disk::Slow,
        _ => Disk::Fast,
    };

    let token = TokenSource::Text(servers.edge_token.clone());
    let mut config = Config::new(relays.into_iter().map(|relay| relay.url), token);
    config.edge = Some(id.parse()?);
    config.transports = vec![Transport::WebSocket];
    config.labels = Labels::from_pairs([
        ("env", if index.is_multiple_of(CANARY_EVERY) { "canary" } else { "prod" }),
        ("disk", if disk == Disk::Fast { "ssd" } else { "hdd" }),
    ])?;
    let client = Client::start(config)?;

    for (channel, disk) in [(FLAGS, Disk::Fast), (WAF, Disk::Fast), (GEOIP, disk)] {
        tasks.spawn(apply_versions(client.subscribe(channel.parse()?)?, disk));
    }
    let state = dir.join("edges").join(id);
    std::fs::create_dir_all(&state)?;
    tasks.spawn(run_messages(client.messages(PURGES.parse()?, state)?));
    Ok(client)
}

async fn apply_versions(mut subscription: Subscription, disk: Disk) -> Result<()> {
    loop {
        let update = subscription.next().await?;
        // The smaller of two draws looks like a real fleet: most edges are quick, and a few take longer.
        let work_ms = fastrand::u64(2..120).min(fastrand::u64(2..120));
        let is_first = subscription.applied().is_none();
        let slowness_ms = if disk == Disk::Slow && !is_first { fastrand::u64(2_000..8_000) } else { 0 };
        tokio::time::sleep(Duration::from_millis(work_ms + slowness_ms)).await;
        match objection(&update) {
            Some(reason) => subscription.nack(&update, &reason),
            None if disk == Disk::Full && !is_first => {
                subscription.nack(&update, "cannot write the new database: No space left on device");
            }
            None => subscription.ack(&update).await?,
        }
    }
}

fn objection(update: &Update) -> Option<String> {
    let is_bad = |value: &[u8]| str::from_utf8(value).is_ok_and(|text| text.contains(BAD_WORD));
    let (key, _) = update.content.iter().find(|(_, value)| is_bad(value))?;
    Some(format!("check failed: {key} holds the word \"{BAD_WORD}\""))
}

async fn run_messages(mut messages: Messages) -> Result<()> {
    loop {
        messages.next().await?;
        messages.done(Some("purged")).await?;
    }
}
