//! What a run publishes, with its own account of what the channels must then hold.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use deltafan_api::Published;
use deltafan_core::{Change, Content, Position, Version, cursor};
use futures_util::future::try_join_all;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};

use crate::clock::Moment;
use crate::deployment::center::Center;
use crate::fleet::Misdelivery;
use crate::generator::orders::Names;
use crate::requests::CONCURRENT_PUBLISHES;

pub(crate) const KEY: &str = "value";
/// Longer than any run.
const MESSAGE_TTL: &str = "2d";
const WARM_UP_BYTES: usize = 256;

/// Text that JSON need not escape, and that differs from every other value of the run.
pub(crate) fn random_value(size_bytes: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(size_bytes).collect()
}

/// Bytes that nothing can compress.
pub(crate) fn noise(size_bytes: u64) -> Vec<u8> {
    let mut bytes = vec![0; size_bytes as usize];
    fastrand::Rng::new().fill(&mut bytes);
    bytes
}

/// Gives each number below `count` once it is due, with the time at which it was.
pub(crate) fn schedule(count: u64, per_second: u32) -> impl Stream<Item = (u64, Moment)> {
    let start = Moment::now();
    stream::iter(0..count).then(move |number| async move {
        let due_at = start.after(Duration::from_secs_f64(number as f64 / f64::from(per_second)));
        if due_at > Moment::now() {
            tokio::time::sleep(due_at - Moment::now()).await;
        }
        (number, due_at)
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Each publish replaces one key.
    State,
    Messages,
}

/// One publish of an open loop.
pub(crate) struct Sent {
    pub(crate) channel: u32,
    pub(crate) version: Version,
    /// When it was due, which is earlier than it was sent if the center was falling behind.
    pub(crate) due_at: Moment,
    pub(crate) answered_at: Moment,
}

/// A value that a [`Feed`] has accounted for, and has yet to publish.
pub(crate) struct Prepared(Bytes);

/// Keeps all of a run's channels at one position.
pub(crate) struct Feed {
    center: Center,
    names: Names,
    kind: Kind,
    pub(crate) payload_bytes: usize,
    pub(crate) version: Version,
    content: Content,
}

impl Feed {
    pub(crate) fn new(center: Center, names: Names, kind: Kind, payload_bytes: usize) -> Self {
        Self { center, names, kind, payload_bytes, version: Version::ZERO, content: Content::default() }
    }

    pub(crate) fn position(&self) -> Position {
        Position { version: self.version, digest: self.content.digest() }
    }

    /// Publishes one new value to every channel.
    pub(crate) async fn publish(&mut self) -> Result<Version> {
        let value = self.prepare(random_value(self.payload_bytes).into())?;
        if self.kind == Kind::State {
            return self.publish_prepared(value).await;
        }
        let published = self.write(0, value.0).await?;
        self.read_expiries().await?;
        self.check(published).map(|()| self.version)
    }

    /// The center's clock decides when each message expires, so that part of the content must be asked for.
    async fn read_expiries(&mut self) -> Result<()> {
        let channel = self.names.channel(0);
        let unknown =
            (1..=self.version.get()).filter(|number| cursor::expiry_ms(&self.content, *number).is_none());
        let mut keys: Vec<_> = unknown.map(cursor::expiry_key).collect();
        keys.dedup();
        let expiries: Vec<Change> = stream::iter(keys)
            .map(async |key| {
                let times = self.center.value(&channel, key.as_str()).await?;
                anyhow::Ok(Change::put(key, times))
            })
            .buffer_unordered(CONCURRENT_PUBLISHES)
            .try_collect()
            .await?;
        self.content = self.content.apply(expiries);
        Ok(())
    }

    fn check(&self, Published { channel, version, digest, .. }: Published) -> Result<()> {
        if (Position { version, digest }) != self.position() {
            let cause = format!("the center made version {version} of {channel} with other content");
            anyhow::bail!(Misdelivery::wrong(1, cause));
        }
        Ok(())
    }

    /// Works out what the channels must hold after `value`, which takes a while for a large one.
    pub(crate) fn prepare(&mut self, value: Bytes) -> Result<Prepared> {
        self.advance(1)?;
        self.content = self.content.apply(self.changes(self.version, value.clone())?);
        Ok(Prepared(value))
    }

    pub(crate) async fn publish_prepared(&self, Prepared(value): Prepared) -> Result<Version> {
        let publishes = stream::iter(0..self.names.channels)
            .map(Ok)
            .try_for_each_concurrent(CONCURRENT_PUBLISHES, async |channel| {
                self.check(self.write(channel, value.clone()).await?)
            });
        publishes.await?;
        Ok(self.version)
    }

    /// Opens as many connections as an open loop may come to use, by publishing to a channel without edges.
    ///
    /// Each takes some 40 KiB in the center. Opened one slow moment after another, they look like a leak.
    pub(crate) async fn open_connections(&self) -> Result<()> {
        let channel = format!("{}-connections", self.names.run).parse()?;
        let publish = |_| self.center.put(&channel, KEY, random_value(WARM_UP_BYTES));
        try_join_all((0..CONCURRENT_PUBLISHES).map(publish)).await.map(drop)
    }

    /// Publishes to the channels in turn, on a schedule that does not wait for answers.
    ///
    /// The center orders concurrent publishes as it likes, so end with [`Self::publish`] to know the content.
    pub(crate) async fn publish_at_rate(&mut self, per_second: u32, duration: Duration) -> Result<Vec<Sent>> {
        let channels = u64::from(self.names.channels);
        let each = ((duration.as_secs_f64() * f64::from(per_second)) as u64).div_ceil(channels);
        let mut content = self.content.clone();
        let sent = schedule(each * channels, per_second)
            .map(async |(number, due_at)| {
                let channel = (number % channels) as u32;
                let value = Bytes::from(random_value(self.payload_bytes));
                let version = self.write(channel, value.clone()).await?.version;
                anyhow::Ok((Sent { channel, version, due_at, answered_at: Moment::now() }, value))
            })
            .buffer_unordered(CONCURRENT_PUBLISHES)
            .map(|answer| {
                let (sent, value) = answer?;
                content = content.apply(self.changes(sent.version, value)?);
                anyhow::Ok(sent)
            });
        let sent = sent.try_collect().await?;
        self.content = content;
        self.advance(each)?;
        Ok(sent)
    }

    /// Accounts for versions that left the content as it was.
    pub(crate) fn advance(&mut self, versions: u64) -> Result<()> {
        self.version = Version::try_from(self.version.get() + versions)?;
        Ok(())
    }

    async fn write(&self, channel: u32, value: Bytes) -> Result<Published> {
        let channel = self.names.channel(channel);
        match self.kind {
            Kind::State => self.center.put(&channel, KEY, value).await,
            Kind::Messages => self.center.send_message(&channel, value, Some(MESSAGE_TTL)).await,
        }
    }

    /// What the center does for the write that makes `version`. Nothing expires, so message N is version N.
    fn changes(&self, version: Version, value: Bytes) -> Result<Vec<Change>> {
        Ok(match self.kind {
            Kind::State => vec![Change::put(KEY.parse()?, value)],
            Kind::Messages => vec![
                Change::put(cursor::message_key(version.get()), value),
                Change::put(cursor::LAST_KEY.parse()?, version.to_string()),
            ],
        })
    }
}
