//! The center's API. Nothing is retried, so that a failure under load shows instead of adding to a time.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use deltafan_api::{
    Counts, ErrorBody, Plan, PrefixStatus, PublishRequest, Published, Rollout, RolloutState, Status,
};
use deltafan_core::{Change, ChannelName, Version};
use reqwest::{Body, Client, Method, RequestBuilder, Response, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::clock::Moment;
use crate::generator::orders::Names;
use crate::requests::REQUEST_LIMIT;

const POLL_PAUSE: Duration = Duration::from_millis(5);
const COUNTS_PAUSE: Duration = Duration::from_millis(50);
const ROLLOUT_PAUSE: Duration = Duration::from_millis(20);
const WAIT_SECONDS: u32 = 2;

#[derive(Clone)]
pub(crate) struct Center {
    http: Client,
    url: String,
    token: String,
}

impl Center {
    pub(super) fn new(http: Client, url: &str, token: &str) -> Self {
        Self { http, url: url.trim_end_matches('/').to_owned(), token: token.to_owned() }
    }

    pub(crate) fn url(&self) -> &str {
        &self.url
    }

    /// The same center, reached through other connections.
    pub(crate) fn through(&self, http: Client) -> Self {
        Self { http, ..self.clone() }
    }

    pub(crate) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        json_of(self.request(Method::GET, path)).await
    }

    pub(crate) async fn value(&self, channel: &ChannelName, key: &str) -> Result<Vec<u8>> {
        let request = self.request(Method::GET, &format!("channels/{channel}/keys/{key}"));
        Ok(successful(send(request).await?).await?.bytes().await?.into())
    }

    pub(crate) async fn delete<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        json_of(self.request(Method::DELETE, path)).await
    }

    pub(crate) async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        json_of(self.request(method, path).json(body)).await
    }

    pub(crate) async fn put(
        &self,
        channel: &ChannelName,
        key: &str,
        value: impl Into<Body>,
    ) -> Result<Published> {
        json_of(self.request(Method::PUT, &format!("channels/{channel}/keys/{key}")).body(value)).await
    }

    pub(crate) async fn send_message(
        &self,
        channel: &ChannelName,
        body: impl Into<Body>,
        ttl: Option<&str>,
    ) -> Result<Published> {
        let query = ttl.map(|ttl| format!("?ttl={ttl}")).unwrap_or_default();
        json_of(self.request(Method::POST, &format!("channels/{channel}/messages{query}")).body(body)).await
    }

    /// One wait, as `--wait` makes it.
    pub(crate) async fn wait(
        &self,
        channel: &ChannelName,
        version: Version,
        percent: u8,
        patience: Duration,
    ) -> Result<Status> {
        let query = format!("version={version}&wait={percent}&timeout={}", patience.as_secs_f64());
        let request = self.request(Method::GET, &format!("channels/{channel}/status?{query}"));
        json_of(request.timeout(patience + REQUEST_LIMIT)).await
    }

    /// Publishes in waves. Gives the rollout once it has stopped, or has outlasted its plan by `patience`.
    pub(crate) async fn roll_out(
        &self,
        channel: &ChannelName,
        change: Change,
        plan: Plan,
        patience: Duration,
    ) -> Result<Rollout> {
        let deadline =
            Moment::now().after((plan.bake + 2 * plan.timeout) * plan.waves.len() as u32 + patience);
        let request = PublishRequest { changes: vec![change], rollout: Some(plan), ..Default::default() };
        self.call::<Published>(Method::POST, &format!("channels/{channel}/versions"), &request).await?;
        loop {
            let rollout: Rollout = self.get(&format!("channels/{channel}/rollout")).await?;
            if rollout.state != RolloutState::Running || deadline <= Moment::now() {
                return Ok(rollout);
            }
            tokio::time::sleep(ROLLOUT_PAUSE).await;
        }
    }

    /// Returns when the center has counted `edges` acks of `version`, which is the newest of each channel.
    pub(crate) async fn await_acks(
        &self,
        names: &Names,
        version: Version,
        edges: u32,
        patience: Duration,
    ) -> Result<Moment> {
        let (mut most_acked, mut advanced_at) = (0, Moment::now());
        loop {
            let counts = if names.channels == 1 {
                let query = format!("version={version}&wait=100&timeout={WAIT_SECONDS}");
                self.get::<Status>(&format!("channels/{}/status?{query}", names.channel(0))).await?.counts
            } else {
                self.get::<PrefixStatus>(&format!("status?prefix={}.&limit=1", names.run)).await?.counts
            };
            let now = Moment::now();
            if counts.acked == u64::from(edges) && counts.total == counts.acked {
                return Ok(now);
            }
            if counts.acked > most_acked {
                (most_acked, advanced_at) = (counts.acked, now);
            } else if now - advanced_at > patience {
                bail!("the center should count {edges} acks of version {version}, and has {counts:?}");
            }
            tokio::time::sleep(POLL_PAUSE).await;
        }
    }

    /// Returns when the counts of `version` are exactly `expected`, and fails if they stop approaching that.
    pub(crate) async fn await_counts(
        &self,
        channel: &ChannelName,
        version: Version,
        expected: Counts,
        patience: Duration,
    ) -> Result<Moment> {
        let path = format!("channels/{channel}/status?version={version}");
        let states =
            |counts: Counts| [counts.acked, counts.failed, counts.pending, counts.offline, counts.held];
        let (mut most_answers, mut advanced_at) = (0, Moment::now());
        loop {
            let response = send(self.request(Method::GET, &path)).await?;
            // A center that has just started has no counts until it has read its ledger.
            let counts = match response.status() {
                StatusCode::SERVICE_UNAVAILABLE => Counts::default(),
                _ => successful(response).await?.json::<Status>().await?.counts,
            };
            let now = Moment::now();
            if states(counts) == states(expected) {
                return Ok(now);
            }
            if counts.acked + counts.failed > most_answers {
                (most_answers, advanced_at) = (counts.acked + counts.failed, now);
            } else if now - advanced_at > patience {
                bail!("version {version} of {channel} should have {expected:?}, and has {counts:?}");
            }
            tokio::time::sleep(COUNTS_PAUSE).await;
        }
    }

    /// Makes a call whose response is not JSON, or is of no interest, and reads the response to its end.
    pub(crate) async fn call_and_discard(&self, method: Method, path: &str, body: Vec<u8>) -> Result<()> {
        let mut response = successful(send(self.request(method, path).body(body)).await?).await?;
        while response.chunk().await?.is_some() {}
        Ok(())
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}/v1/{path}", self.url)).bearer_auth(&self.token)
    }
}

async fn json_of<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
    let response = successful(send(request).await?).await?;
    let path = response.url().path().to_owned();
    response.json().await.with_context(|| format!("cannot read the center's response to {path}"))
}

async fn send(request: RequestBuilder) -> Result<Response> {
    request.send().await.context("no response from the center")
}

async fn successful(response: Response) -> Result<Response> {
    let (status, path) = (response.status(), response.url().path().to_owned());
    if !status.is_success() {
        let cause = response
            .json::<ErrorBody>()
            .await
            .map_or_else(|_| "is this a center?".into(), |body| body.error.message);
        bail!("the center answered {path} with {status}: {cause}");
    }
    Ok(response)
}
