//! The cost of changing one key must not grow with the channel, in any tier or in the Rust client.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use deltafan_api::{PublishRequest, Published};
use deltafan_client::{Client, Config, Subscription, TokenSource};
use deltafan_core::{Change, ChannelName};
use reqwest::Method;

use crate::clock::Moment;
use crate::deployment::Deployment;
use crate::deployment::center::Center;
use crate::feed::random_value;
use crate::fleet::Misdelivery;
use crate::generator::orders::Names;
use crate::report::times::Times;
use crate::report::{Bound, Report};
use crate::run::Run;

const SMALL_KEYS: u32 = 1000;
const KEYS_PER_PUBLISH: usize = 100_000;
const FILLER_BYTES: usize = 16;
/// Keeps what one round writes behind from delaying the next, which is the other channel's.
const PAUSE: Duration = Duration::from_millis(100);

/// A channel with one edge, which is the Rust client.
struct Followed {
    center: Center,
    names: Names,
    keys: u32,
    subscription: Subscription,
    /// Its connection ends when it is dropped.
    _client: Client,
    times: Times,
}

pub(super) async fn large_channel(run: &Run, deployment: &mut Deployment, report: &mut Report) -> Result<()> {
    let mut small = Followed::fill(run, deployment, "small", SMALL_KEYS).await?;
    let mut large = Followed::fill(run, deployment, "large", run.options.keys).await?;
    for round in 1..=run.options.rounds {
        run.progress.phase(format!("round {round} of {}", run.options.rounds));
        small.change_one_key(run).await?;
        large.change_one_key(run).await?;
    }
    let (small_ms, large_ms) = (small.times.median_ms(), large.times.median_ms());
    report.add(
        "last_ack_ms.p50",
        &format!("one of {} keys changed → ack counted", large.keys),
        large_ms,
        "ms",
    );
    report.add("small_last_ack_ms.p50", &format!("  one of {} keys", small.keys), small_ms, "ms");
    let ratio = report.add("large_over_small", "  large ÷ small", large_ms / small_ms, "×");
    ratio.target(Bound::AtMost(3.0), "at 1,000,000 keys");
    Ok(())
}

impl Followed {
    async fn fill(run: &Run, deployment: &Deployment, size: &str, keys: u32) -> Result<Self> {
        run.progress.phase(format!("filling a channel with {keys} keys"));
        let center = deployment.center.clone();
        let names = Names { run: format!("{}-{size}", deployment.names.run), channels: 1 };
        let channel = names.channel(0);
        let mut newest = None;
        for first in (0..keys).step_by(KEYS_PER_PUBLISH) {
            let filler = |number| Ok(Change::put(key(number).parse()?, random_value(FILLER_BYTES)));
            let changes = (first..keys).take(KEYS_PER_PUBLISH).map(filler).collect::<Result<_>>()?;
            let request = PublishRequest { changes, ..PublishRequest::default() };
            newest =
                Some(center.call(Method::POST, &format!("channels/{channel}/versions"), &request).await?);
        }

        let token = TokenSource::Text(deployment.edge_token.token.clone());
        let mut config = Config::new([deployment.relays[0].url()], token);
        (config.edge, config.ca_file) = (Some(names.edge(0).parse()?), deployment.ca_file.clone());
        let client = Client::start(config)?;
        let subscription = client.subscribe(channel)?;
        let mut followed =
            Self { center, names, keys, subscription, _client: client, times: Times::default() };
        followed.await_ack(run, &newest.context("a channel needs a key")?).await?;
        Ok(followed)
    }

    async fn change_one_key(&mut self, run: &Run) -> Result<()> {
        tokio::time::sleep(PAUSE).await;
        let channel: ChannelName = self.names.channel(0);
        let (key, value) = (key(fastrand::u32(..self.keys)), random_value(run.options.payload_bytes()));
        let started_at = Moment::now();
        let published = self.center.put(&channel, &key, value).await?;
        let counted_at = self.await_ack(run, &published).await?;
        self.times.record(counted_at - started_at, 1);
        Ok(())
    }

    async fn await_ack(&mut self, run: &Run, published: &Published) -> Result<Moment> {
        let applying = async {
            let update = loop {
                let update = self.subscription.next().await?;
                if update.version >= published.version {
                    break update;
                }
            };
            if update.content.digest() != published.digest {
                bail!(Misdelivery::wrong(
                    1,
                    format!("the client does not hold version {}", published.version)
                ));
            }
            Ok(self.subscription.ack(&update).await?)
        };
        let counting = self.center.await_acks(&self.names, published.version, 1, run.options.timeout);
        Ok(tokio::try_join!(counting, applying)?.0)
    }
}

fn key(number: u32) -> String {
    format!("key-{number}")
}
