//! A channel with one edge, which is the Rust client.

use std::time::Duration;

use anyhow::{Result, bail};
use deltafan_api::Published;
use deltafan_client::{Client, Config, Subscription, TokenSource};
use reqwest::Body;

use crate::clock::{Moment, millis};
use crate::deployment::Deployment;
use crate::deployment::center::Center;
use crate::feed::{KEY, random_value};
use crate::fleet::Misdelivery;
use crate::generator::orders::Names;
use crate::report::times::Times;

/// The center holds back a channel that changes over 20 times a second.
const SMALL_PERIOD: Duration = Duration::from_millis(100);
const SMALL_BYTES: usize = 256;
const SAMPLES_ALONE: usize = 9;

pub(crate) struct ClientEdge {
    center: Center,
    names: Names,
    patience: Duration,
    subscription: Subscription,
    /// Its connection ends when it is dropped.
    client: Client,
}

impl ClientEdge {
    /// The settings for the first edge of `names`, on the deployment's first relay.
    pub(crate) fn config(deployment: &Deployment, names: &Names) -> Result<Config> {
        let token = TokenSource::Text(deployment.edge_token.token.clone());
        let mut config = Config::new([deployment.relays[0].url()], token);
        (config.edge, config.ca_file) = (Some(names.edge(0).parse()?), deployment.ca_file.clone());
        Ok(config)
    }

    /// Subscribes to the first channel of `names`.
    pub(crate) fn start(center: Center, config: Config, names: Names, patience: Duration) -> Result<Self> {
        let client = Client::start(config)?;
        let subscription = client.subscribe(names.channel(0))?;
        Ok(Self { center, names, patience, subscription, client })
    }

    /// Another channel, on the same connection.
    pub(crate) fn also_following(&self, names: Names) -> Result<Self> {
        let (center, client, subscription) =
            (self.center.clone(), self.client.clone(), self.client.subscribe(names.channel(0))?);
        Ok(Self { center, names, patience: self.patience, subscription, client })
    }

    /// The median time of a small update, in milliseconds.
    pub(crate) async fn time_alone(&mut self) -> Result<f64> {
        let mut times = Times::default();
        for _ in 0..SAMPLES_ALONE {
            tokio::time::sleep(SMALL_PERIOD).await;
            times.record(self.time_put(KEY, random_value(SMALL_BYTES)).await?, 1);
        }
        Ok(times.median_ms())
    }

    /// The longest time of the small updates that begin while `work` runs, in milliseconds.
    pub(crate) async fn time_beside<Made>(
        &mut self,
        work: impl Future<Output = Result<Made>>,
    ) -> Result<f64> {
        let (is_done, mut longest) = (std::cell::Cell::new(false), Duration::ZERO);
        let timing = async {
            while !is_done.get() {
                tokio::time::sleep(SMALL_PERIOD).await;
                longest = longest.max(self.time_put(KEY, random_value(SMALL_BYTES)).await?);
            }
            Ok(())
        };
        tokio::try_join!(timing, async { work.await.map(|_| is_done.set(true)) })?;
        Ok(millis(longest))
    }

    /// Publishes one key, and gives the time from the request until the center had counted the ack.
    pub(crate) async fn time_put(&mut self, key: &str, value: impl Into<Body>) -> Result<Duration> {
        let started_at = Moment::now();
        let published = self.center.put(&self.names.channel(0), key, value).await?;
        Ok(self.await_ack(&published).await? - started_at)
    }

    pub(crate) async fn await_ack(&mut self, published: &Published) -> Result<Moment> {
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
        let counting = self.center.await_acks(&self.names, published.version, 1, self.patience);
        Ok(tokio::try_join!(counting, applying)?.0)
    }
}
