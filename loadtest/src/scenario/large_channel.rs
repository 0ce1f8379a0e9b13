//! The cost of changing one key must not grow with the channel, in any tier or in the Rust client.

use std::time::Duration;

use anyhow::{Context, Result};
use deltafan_api::PublishRequest;
use deltafan_core::Change;
use reqwest::Method;

use crate::client_edge::ClientEdge;
use crate::deployment::Deployment;
use crate::feed::random_value;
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
    edge: ClientEdge,
    keys: u32,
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

        let mut edge =
            ClientEdge::start(center, ClientEdge::config(deployment, &names)?, names, run.options.timeout)?;
        edge.await_ack(&newest.context("a channel needs a key")?).await?;
        Ok(Self { edge, keys, times: Times::default() })
    }

    async fn change_one_key(&mut self, run: &Run) -> Result<()> {
        tokio::time::sleep(PAUSE).await;
        let (key, value) = (key(fastrand::u32(..self.keys)), random_value(run.options.payload_bytes()));
        self.times.record(self.edge.time_put(&key, value).await?, 1);
        Ok(())
    }
}

fn key(number: u32) -> String {
    format!("key-{number}")
}
