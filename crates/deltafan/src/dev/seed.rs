//! Gives the demo's channels a short history: edits, a rollout that failed, one that passed, and messages.

use std::time::Duration;

use anyhow::{Context as _, Result};
use deltafan_api::{Plan, PublishRequest, RolloutState, Wave};
use deltafan_client::publisher::Publisher;
use deltafan_core::{Change, ChannelName, Version};

/// Every demo edge rejects a version in which some value holds this.
pub(super) const BAD_WORD: &str = "broken";

pub(super) const FLAGS: &str = "flags";
pub(super) const WAF: &str = "waf";
pub(super) const GEOIP: &str = "geoip";
pub(super) const PURGES: &str = "purges";

const RULES: &str = "\
deny path /wp-admin/*
deny path /.git/*
deny agent sqlmap
limit 100/s per address
";

/// The longest that the edges may take to connect, or to answer one version.
const PATIENCE: Duration = Duration::from_secs(120);
const POLL_PERIOD: Duration = Duration::from_millis(25);

pub(super) async fn first_versions(publisher: &Publisher) -> Result<()> {
    let flags = [("checkout", "off"), ("search", "v1"), ("banner", "Free shipping this week")];
    publish(publisher, FLAGS, "Start with the launch flags", &flags, None).await?;
    let waf = [("rules/main.conf", RULES), ("allow/offices.txt", "192.0.2.0/24\n")];
    publish(publisher, WAF, "Import the base rules", &waf, None).await?;
    let geoip = [("ranges.csv", "192.0.2.0/24,DE\n198.51.100.0/24,US\n")];
    publish(publisher, GEOIP, "Load the ranges", &geoip, None).await?;
    publisher.send(&PURGES.parse()?, "/index.html", None).await?;
    Ok(())
}

/// Waits until all the edges follow every channel, and then publishes the later versions.
pub(super) async fn history(publisher: &Publisher, edges: u32) -> Result<()> {
    for channel in [FLAGS, WAF, GEOIP, PURGES] {
        let joined = tokio::time::timeout(PATIENCE, acked_by_all(publisher, channel, edges.into())).await;
        joined.context("the demo edges did not connect")??;
    }
    let ranges = [("ranges.csv", "192.0.2.0/24,DE\n198.51.100.0/24,US\n203.0.113.0/24,JP\n")];
    publish(publisher, GEOIP, "Add this week's ranges", &ranges, None).await?;
    publisher.send(&PURGES.parse()?, "/images/logo.png", None).await?;
    if edges == 0 {
        return Ok(());
    }

    settle(publisher, FLAGS, "Move search to v2", &[("search", "v2")], None).await?;
    let plan =
        Plan { bake: Duration::from_millis(100), ..Plan::new(Wave::parse_list("env=canary,50%,100%")?) };
    let bad = format!("{RULES}deny agent ({BAD_WORD}\n");
    settle(publisher, WAF, "Block the new scanner", &[("rules/main.conf", &bad)], Some(plan.clone())).await?;
    let good = format!("{}deny agent nikto\n", RULES.replace("100/s", "80/s"));
    settle(publisher, WAF, "Block the new scanner, fixed", &[("rules/main.conf", &good)], Some(plan)).await
}

async fn acked_by_all(publisher: &Publisher, channel: &str, edges: u64) -> Result<()> {
    let channel = channel.parse()?;
    while publisher.status(&channel, None).await?.counts.acked < edges {
        tokio::time::sleep(POLL_PERIOD).await;
    }
    Ok(())
}

/// Publishes, and waits until the edges have applied the version or its rollout has ended.
async fn settle(
    publisher: &Publisher,
    channel: &str,
    message: &str,
    values: &[(&str, &str)],
    rollout: Option<Plan>,
) -> Result<()> {
    let version = publish(publisher, channel, message, values, rollout).await?;
    let channel: ChannelName = channel.parse()?;
    publisher.wait(&channel, version, 100.0, PATIENCE).await?;
    // A wait gives up at the first nack, which may be a moment before the rollout does.
    while publisher.channel(&channel).await?.rollout == Some(RolloutState::Running) {
        tokio::time::sleep(POLL_PERIOD).await;
    }
    Ok(())
}

async fn publish(
    publisher: &Publisher,
    channel: &str,
    message: &str,
    values: &[(&str, &str)],
    rollout: Option<Plan>,
) -> Result<Version> {
    let changes = values.iter().map(|(key, value)| Ok(Change::put(key.parse()?, value.to_string())));
    let changes = changes.collect::<Result<_>>()?;
    let request =
        PublishRequest { changes, message: Some(message.into()), rollout, ..PublishRequest::default() };
    Ok(publisher.publish(&channel.parse()?, &request).await?.version)
}
