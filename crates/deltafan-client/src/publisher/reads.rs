//! The calls that report on channels, edges and relays.

use std::time::{Duration, Instant};

use bytes::Bytes;
use deltafan_api::{
    Audit, ChannelInfo, ChannelList, ChannelsQuery, Convergence, Diff, DiffQuery, EdgeDetail, EdgeList,
    EdgeSearch, EdgeSearchQuery, EdgesQuery, EventList, EventsQuery, Fleet, History, HistoryQuery, KeyList,
    KeysQuery, MAX_PAGE_ROWS, MessageResults, PrefixQuery, PrefixStatus, RelayList, ResultsQuery, Rollout,
    Settings, Status, StatusQuery, VersionQuery, Why, WhyQuery,
};
use deltafan_core::{ChannelName, EdgeId, Key, Version};

use super::call::Call;
use super::{Download, Publisher, PublisherError};

type Result<T> = std::result::Result<T, PublisherError>;

/// A long wait is made of short ones, because proxies cut a silent connection after a minute.
const LONGEST_HOLD: Duration = Duration::from_secs(20);
/// A reply that comes within this share of its timeout is early. The margin allows for clocks that run at different rates.
const EARLY_SHARE: f64 = 0.9;

impl Publisher {
    /// A channel's newest position and size.
    pub async fn channel(&self, channel: &ChannelName) -> Result<ChannelInfo> {
        self.call(Call::get(&["channels", channel.as_str()])).await
    }

    /// A page of events.
    pub async fn events(&self, query: &EventsQuery) -> Result<EventList> {
        let held = Duration::from_secs(query.timeout.unwrap_or(0).into());
        self.call(Call::get(&["events"]).query(query).held(held)).await
    }

    /// A page of channels.
    pub async fn channels(&self, query: &ChannelsQuery) -> Result<ChannelList> {
        self.call(Call::get(&["channels"]).query(query)).await
    }

    /// Whether a channel is public, its size guard and its rollout policy.
    pub async fn settings(&self, channel: &ChannelName) -> Result<Settings> {
        self.call(Call::about(channel, "settings")).await
    }

    /// A key's value, in the newest version unless one is given.
    pub async fn get(&self, channel: &ChannelName, key: &Key, version: Option<Version>) -> Result<Bytes> {
        self.call_with(value_call(channel, key, version)?, |response| self.read_body(response)).await
    }

    /// As [`Self::get`], for a value that may be too large for memory.
    pub async fn download(
        &self,
        channel: &ChannelName,
        key: &Key,
        version: Option<Version>,
    ) -> Result<Download> {
        self.call_with(value_call(channel, key, version)?, |response| async { Ok(Download { response }) })
            .await
    }

    /// A page of a channel's keys, with the size and hash of each value.
    pub async fn keys(&self, channel: &ChannelName, query: &KeysQuery) -> Result<KeyList> {
        self.call(Call::about(channel, "keys").query(query)).await
    }

    /// Every page of [`Self::keys`], all of one version.
    pub async fn all_keys(&self, channel: &ChannelName, query: KeysQuery) -> Result<KeyList> {
        let mut query = KeysQuery { limit: Some(MAX_PAGE_ROWS as u32), ..query };
        let mut all = self.keys(channel, &query).await?;
        query.version = Some(all.version);
        while let Some(after) = all.next.take() {
            query.after = Some(after);
            let page = self.keys(channel, &query).await?;
            all.keys.extend(page.keys);
            all.next = page.next;
        }
        Ok(all)
    }

    /// A page of a channel's versions, newest first.
    pub async fn history(&self, channel: &ChannelName, query: &HistoryQuery) -> Result<History> {
        self.call(Call::about(channel, "versions").query(query)).await
    }

    /// A page of the difference between two versions.
    pub async fn diff(&self, channel: &ChannelName, query: &DiffQuery) -> Result<Diff> {
        self.call(Call::about(channel, "diff").query(query)).await
    }

    /// How the edges stand with a version, by default the newest.
    pub async fn status(&self, channel: &ChannelName, version: Option<Version>) -> Result<Status> {
        self.status_with(channel, &StatusQuery { version, ..StatusQuery::default() }).await
    }

    /// As [`Self::status`], of some edges or with other expectations. To wait, use [`Self::wait_with`].
    pub async fn status_with(&self, channel: &ChannelName, query: &StatusQuery) -> Result<Status> {
        self.call(Call::about(channel, "status").query(&StatusQuery { wait: None, ..query.clone() })).await
    }

    /// Waits until `percent` of the expected edges have acked, that share is out of reach, or `timeout` passes.
    /// The reply's `reached` says whether the share has acked. The wait outlasts a restart of the center.
    pub async fn wait(
        &self,
        channel: &ChannelName,
        version: Version,
        percent: f64,
        timeout: Duration,
    ) -> Result<Status> {
        let query = StatusQuery { version: Some(version), wait: Some(percent), ..StatusQuery::default() };
        self.wait_with(channel, &query, timeout).await
    }

    /// As [`Self::wait`], for the version or message `number`, percentage and edges that `query` names.
    pub async fn wait_with(
        &self,
        channel: &ChannelName,
        query: &StatusQuery,
        timeout: Duration,
    ) -> Result<Status> {
        let started = Instant::now();
        let mut query = query.clone();
        loop {
            let asked = Instant::now();
            let left = timeout.saturating_sub(started.elapsed());
            let hold = left.min(LONGEST_HOLD);
            query.timeout = Some(hold.as_secs_f64());
            let call = Call::about(channel, "status").query(&query).held(hold);
            let status: Status = self.patient_for(left).call(call).await?;
            // An early reply that has not reached the share means that the share is out of reach.
            let is_final = status.reached == Some(true) || asked.elapsed() < hold.mul_f64(EARLY_SHARE);
            if is_final || hold == left {
                return Ok(status);
            }
            // A wait for the newest version stays with the one that it began with.
            if query.number.is_none() {
                query.version = Some(status.version);
            }
        }
    }

    /// The status of all channels whose names share a prefix.
    pub async fn prefix_status(&self, query: &PrefixQuery) -> Result<PrefixStatus> {
        self.call(Call::get(&["status"]).query(query)).await
    }

    /// The edges that lack a version, grouped by relay, label and reason.
    pub async fn why(&self, channel: &ChannelName, version: Option<Version>) -> Result<Why> {
        self.why_with(channel, &WhyQuery { version, ..WhyQuery::default() }).await
    }

    /// As [`Self::why`], of some edges.
    pub async fn why_with(&self, channel: &ChannelName, query: &WhyQuery) -> Result<Why> {
        self.call(Call::about(channel, "why").query(query)).await
    }

    /// What became of a message: the counts, and a page of the edges.
    pub async fn results(
        &self,
        channel: &ChannelName,
        number: u64,
        query: &ResultsQuery,
    ) -> Result<MessageResults> {
        self.call(
            Call::get(&["channels", channel.as_str(), "messages", &number.to_string(), "results"])
                .query(query),
        )
        .await
    }

    /// How a version's acks came in over time.
    pub async fn convergence(&self, channel: &ChannelName, version: Option<Version>) -> Result<Convergence> {
        self.call(Call::about(channel, "convergence").query(&VersionQuery { version })).await
    }

    /// A channel's newest rollout.
    pub async fn rollout(&self, channel: &ChannelName) -> Result<Rollout> {
        self.call(Call::about(channel, "rollout")).await
    }

    /// A channel's newest audit.
    pub async fn last_audit(&self, channel: &ChannelName) -> Result<Audit> {
        self.call(Call::about(channel, "audit")).await
    }

    /// A page of a channel's edges.
    pub async fn edges(&self, channel: &ChannelName, query: &EdgesQuery) -> Result<EdgeList> {
        self.call(Call::about(channel, "edges").query(query)).await
    }

    /// A page of the edges of all channels.
    pub async fn search_edges(&self, query: &EdgeSearchQuery) -> Result<EdgeSearch> {
        self.call(Call::get(&["edges"]).query(query)).await
    }

    /// One edge, with all its channels.
    pub async fn edge(&self, edge: &EdgeId) -> Result<EdgeDetail> {
        self.call(Call::get(&["edges", edge.as_str()])).await
    }

    /// Every relay that the center remembers.
    pub async fn relays(&self) -> Result<RelayList> {
        self.call(Call::get(&["relays"])).await
    }

    /// The fleet at a glance.
    pub async fn fleet(&self) -> Result<Fleet> {
        self.call(Call::get(&["fleet"])).await
    }
}

fn value_call(channel: &ChannelName, key: &Key, version: Option<Version>) -> Result<Call> {
    if matches!(key.as_str(), "." | "..") {
        return Err(PublisherError::Invalid(format!("a URL cannot name the key {key:?}")));
    }
    Ok(Call::get(&["channels", channel.as_str(), "keys", key.as_str()]).query(&VersionQuery { version }))
}
