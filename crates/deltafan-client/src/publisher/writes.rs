//! The calls that make a version or steer one.

use std::time::Duration;

use bytes::Bytes;
use deltafan_api::{
    Bookmarks, DryRun, EraseRequest, MessageBatch, MessageQuery, PublishRequest, Published, Retried,
    RetryQuery, RollbackRequest, Rollout, RolloutCommand, Settings, SettingsChange,
};
use deltafan_core::{Change, ChannelName, Key, Version};
use reqwest::Method;

use super::call::{Call, Effect};
use super::{Publisher, PublisherError};

type Result<T> = std::result::Result<T, PublisherError>;

impl Publisher {
    /// Publishes many changes as one version.
    pub async fn publish(&self, channel: &ChannelName, request: &PublishRequest) -> Result<Published> {
        self.call(Call::post(Effect::Keyed, &["channels", channel.as_str(), "versions"], request)).await
    }

    /// [`Self::publish`] under the caller's own idempotency key, so that it can be repeated after a restart.
    pub async fn publish_once(
        &self,
        channel: &ChannelName,
        request: &PublishRequest,
        idempotency_key: &str,
    ) -> Result<Published> {
        let call = Call::post(Effect::Keyed, &["channels", channel.as_str(), "versions"], request);
        self.call(call.under_key(idempotency_key)).await
    }

    /// What [`Self::publish`] would change, and who would get it.
    pub async fn dry_run(&self, channel: &ChannelName, request: &PublishRequest) -> Result<DryRun> {
        self.call(Call::post(Effect::Read, &["channels", channel.as_str(), "dry-run"], request)).await
    }

    /// Sets one key.
    pub async fn put(&self, channel: &ChannelName, key: Key, value: impl Into<Bytes>) -> Result<Published> {
        self.publish_values(channel, &[Change::put(key, value).into_general()], &PublishRequest::default())
            .await
    }

    /// Deletes one key.
    pub async fn delete(&self, channel: &ChannelName, key: Key) -> Result<Published> {
        let changes = vec![Change::delete(key)];
        self.publish(channel, &PublishRequest { changes, ..PublishRequest::default() }).await
    }

    /// Publishes earlier content as a new version.
    pub async fn rollback(&self, channel: &ChannelName, request: &RollbackRequest) -> Result<Published> {
        self.call(Call::post(Effect::Keyed, &["channels", channel.as_str(), "rollback"], request)).await
    }

    /// Adds a message to a message channel. The message waits `ttl`, by default a day, for edges that are away.
    pub async fn send(
        &self,
        channel: &ChannelName,
        body: impl Into<Bytes>,
        ttl: Option<Duration>,
    ) -> Result<Published> {
        let call = Call::new(Method::POST, Effect::Keyed, &["channels", channel.as_str(), "messages"]);
        self.call(call.query(&MessageQuery { ttl }).raw(body.into())).await
    }

    /// Adds many messages as one version.
    pub async fn send_batch(&self, channel: &ChannelName, batch: &MessageBatch) -> Result<Published> {
        self.call(Call::post(Effect::Keyed, &["channels", channel.as_str(), "messages", "batch"], batch))
            .await
    }

    /// Where earlier writes have left the channel's bookmarks.
    pub async fn bookmarks(&self, channel: &ChannelName) -> Result<Bookmarks> {
        self.call(Call::about(channel, "bookmarks")).await
    }

    /// Has the edges that have not begun a message, or are stuck on it, pass over it.
    pub async fn cancel(&self, channel: &ChannelName, number: u64) -> Result<Published> {
        let path = ["channels", channel.as_str(), "messages", &number.to_string(), "cancel"];
        self.call(Call::new(Method::POST, Effect::Keyed, &path)).await
    }

    /// Has the online edges that failed the newest version try it again.
    pub async fn retry(&self, channel: &ChannelName, query: &RetryQuery) -> Result<Retried> {
        self.call(
            Call::new(Method::POST, Effect::Idempotent, &["channels", channel.as_str(), "retry"])
                .query(query),
        )
        .await
    }

    /// Deletes a channel and its values, and returns its last, empty version.
    pub async fn delete_channel(&self, channel: &ChannelName) -> Result<Published> {
        self.call(Call::new(Method::DELETE, Effect::Keyed, &["channels", channel.as_str()])).await
    }

    /// Erases the versions below `before` everywhere. This makes a new version, and an edge that acks that one has
    /// erased them.
    pub async fn erase(&self, channel: &ChannelName, before: Version) -> Result<Published> {
        self.call(Call::post(
            Effect::Keyed,
            &["channels", channel.as_str(), "erase"],
            &EraseRequest { before },
        ))
        .await
    }

    /// Changes a channel's settings.
    pub async fn change_settings(&self, channel: &ChannelName, change: &SettingsChange) -> Result<Settings> {
        let call = Call::new(Method::PATCH, Effect::Idempotent, &["channels", channel.as_str(), "settings"]);
        self.call(call.json(change)).await
    }

    /// Passes the wave that a rollout has reached. Returns the channel's newest rollout, as it then stands.
    pub async fn promote(&self, channel: &ChannelName, command: &RolloutCommand) -> Result<Rollout> {
        self.call(Call::post(Effect::Keyed, &["channels", channel.as_str(), "rollout", "promote"], command))
            .await
    }

    /// Ends a rollout, and restores the earlier content. Returns the channel's newest rollout, as it then stands.
    pub async fn abort(&self, channel: &ChannelName, command: &RolloutCommand) -> Result<Rollout> {
        self.call(Call::post(Effect::Keyed, &["channels", channel.as_str(), "rollout", "abort"], command))
            .await
    }
}
