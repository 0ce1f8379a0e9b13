//! Publishes the table's rows as versions.
//!
//! A group of rows is published under an idempotency key that the rows hold, and deleted only afterwards. So
//! after a crash between the two steps, or beside a second outbox process, the center knows the key and makes
//! no new version.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use deltafan_api::ErrorCode;
use deltafan_client::publisher::{Publisher, PublisherError};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::metrics::Metrics;
use super::table::{Group, Publish, Table, is_about_encoding, publish_of};

const CHANNELS_AT_ONCE: usize = 8;
const BLOCKED_CHANNEL_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct Pump<'a> {
    pub(super) table: &'a Table,
    pub(super) publisher: &'a Publisher,
    pub(super) metrics: &'a Metrics,
    pub(super) max_publish_bytes: usize,
}

/// A channel that takes no publish for now.
struct Blocked {
    channel: String,
    cause: PublisherError,
}

/// What a failed publish means for its group.
enum Remedy {
    /// The same rows would always be refused.
    SetAside,
    /// The channel takes no publish for now; other channels do.
    Wait,
    /// The fault says nothing about the rows, so the daemon starts another attempt.
    Retry,
}

impl Remedy {
    fn of(error: &PublisherError) -> Self {
        use ErrorCode::*;
        match error.code() {
            Some(
                BadRequest | Forbidden | NotFound | TooLarge | ChannelFull | SizeGuard | WrongKind
                | IdempotencyMismatch | InvalidValue,
            ) => Self::SetAside,
            Some(RolloutInProgress | RolloutImpossible | Diverged | Conflict | LimitReached) => Self::Wait,
            _ => Self::Retry,
        }
    }
}

impl Pump<'_> {
    /// Runs until the database or the center fails, calling `on_progress` after each good round.
    pub(super) async fn run(&self, poll: Duration, mut on_progress: impl FnMut()) -> Result<Infallible> {
        // This holds the time until which each blocked channel is skipped.
        let mut blocked = BTreeMap::<String, Instant>::new();
        loop {
            self.metrics.lag_seconds.set(self.table.oldest_age_seconds().await?);
            let now = Instant::now();
            // A channel stays listed for one more pause, so that a block that goes on is logged only once.
            blocked.retain(|_, until| now < *until + BLOCKED_CHANNEL_PAUSE);
            let skipped: Vec<_> =
                blocked.iter().filter(|(_, until)| now < **until).map(|(name, _)| name.as_str()).collect();
            let groups = self.table.next_groups(&skipped).await?;
            let is_idle = groups.is_empty();
            for Blocked { channel, cause } in self.publish_round(groups).await? {
                if blocked.insert(channel.clone(), Instant::now() + BLOCKED_CHANNEL_PAUSE).is_none() {
                    tracing::info!(channel, "its rows wait: {cause}");
                }
            }
            on_progress();
            if is_idle {
                tokio::time::sleep(poll).await;
            }
        }
    }

    /// Publishes the groups, several channels at once, and returns the channels that must wait.
    async fn publish_round(&self, groups: Vec<Group>) -> Result<Vec<Blocked>> {
        let mut by_channel = BTreeMap::<String, Vec<Group>>::new();
        for group in groups {
            by_channel.entry(group.channel.clone()).or_default().push(group);
        }
        let channels = stream::iter(by_channel.into_values()).map(|groups| self.publish_in_order(groups));
        channels
            .buffer_unordered(CHANNELS_AT_ONCE)
            .try_filter_map(async |blocked| Ok(blocked))
            .try_collect()
            .await
    }

    /// Publishes the groups of one channel, and stops at the first that must wait.
    async fn publish_in_order(&self, groups: Vec<Group>) -> Result<Option<Blocked>> {
        for group in groups {
            if let Some(cause) = self.publish(&group).await? {
                return Ok(Some(Blocked { channel: group.channel, cause }));
            }
        }
        Ok(None)
    }

    /// Publishes the group or sets it aside. If it can do neither yet, it returns why the channel must wait.
    async fn publish(&self, group: &Group) -> Result<Option<PublisherError>> {
        let size_bytes = self.table.size_bytes(group).await?;
        if size_bytes as u64 > self.max_publish_bytes as u64 {
            let limit = self.max_publish_bytes;
            let reason =
                format!("the transaction's rows hold {size_bytes} bytes, and --max-publish-size is {limit}");
            return self.set_aside(group, &reason).await.map(|()| None);
        }
        let rows = match self.table.rows(group).await {
            Err(error) if is_about_encoding(&error) => {
                let reason = format!("a key or a message cannot be read as UTF-8: {error}");
                return self.set_aside(group, &reason).await.map(|()| None);
            }
            rows => rows?,
        };
        if rows.is_empty() {
            return Ok(None);
        }
        let Publish { channel, request } = match publish_of(group, rows) {
            Ok(publish) => publish,
            Err(invalid) => return self.set_aside(group, &invalid.to_string()).await.map(|()| None),
        };
        match self.publisher.publish_once(&channel, &request, &group.idempotency_key).await {
            Ok(published) => {
                self.metrics.published.inc_by(self.table.delete(group).await?);
                tracing::debug!(%channel, version = %published.version, "published");
            }
            Err(error) => match Remedy::of(&error) {
                Remedy::SetAside => self.set_aside(group, &error.to_string()).await?,
                Remedy::Wait => return Ok(Some(error)),
                Remedy::Retry => return Err(error.into()),
            },
        }
        Ok(None)
    }

    /// Sets the whole group aside. Publishing only some of a transaction's rows would make a version that the
    /// application never meant.
    async fn set_aside(&self, group: &Group, reason: &str) -> Result<()> {
        let rows = self.table.set_aside(group, reason).await?;
        self.metrics.set_aside.inc_by(rows);
        tracing::warn!(channel = ?group.channel, rows, reason, "set rows aside");
        Ok(())
    }
}
