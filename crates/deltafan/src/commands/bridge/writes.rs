//! Publishes a topic's records as versions.
//!
//! Each write moves a bookmark for each of its partitions, from where the bridge believes it to be. So the center
//! refuses records that it has had, whether from before a crash or from a second bridge.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use bytes::Bytes;
use deltafan_api::{
    BookmarkMove, DEFAULT_MESSAGE_TTL, ErrorCode, MAX_BATCH_MESSAGES, MAX_BOOKMARKS, MessageBatch,
    PublishRequest, RESTORED_BOOKMARK,
};
use deltafan_client::publisher::{Publisher, PublisherError};
use deltafan_core::{Change, ChannelName, Key};
use krafka::producer::Producer;
use krafka::{ConsumerRecord, Record};

use super::KafkaArgs;
use super::ages::Ages;
use super::brokers::Layout;
use super::metrics::Metrics;
use crate::commands::daemon::Fatal;

const BLOCKED_CHANNEL_PAUSE: Duration = Duration::from_secs(1);

/// What a record does to the channel.
enum Effect {
    /// It sets the key, or without a value deletes it.
    Change(Key, Option<Bytes>),
    Message(Bytes),
    /// It cannot be published, so the write only moves the bookmark past it.
    SetAside,
}

/// A record that is ready to be written.
struct Prepared<'a> {
    record: &'a ConsumerRecord,
    effect: Effect,
}

/// The topic to which records that cannot be published are copied.
pub(super) struct SetAsideTopic<'a> {
    pub(super) name: &'a str,
    pub(super) producer: Producer,
}

pub(super) struct Writes<'a> {
    args: &'a KafkaArgs,
    channel: &'a ChannelName,
    publisher: &'a Publisher,
    set_aside_topic: Option<SetAsideTopic<'a>>,
    metrics: &'a Metrics,
    /// The channel's bookmarks, as the bridge last read or wrote them.
    bookmarks: BTreeMap<String, u64>,
}

impl<'a> Writes<'a> {
    pub(super) async fn open(
        args: &'a KafkaArgs,
        channel: &'a ChannelName,
        publisher: &'a Publisher,
        set_aside_topic: Option<SetAsideTopic<'a>>,
        metrics: &'a Metrics,
    ) -> Result<Self> {
        let bookmarks = publisher.bookmarks(channel).await?.bookmarks;
        Ok(Self { args, channel, publisher, set_aside_topic, metrics, bookmarks })
    }

    /// The offset of the partition's next record.
    pub(super) fn bookmark(&self, partition: i32) -> Option<u64> {
        self.bookmarks.get(&self.name_of(partition)).copied()
    }

    /// Whether the bookmarks are offsets in an earlier topic of this name.
    pub(super) fn has_read_another_topic(&self, layout: Layout) -> bool {
        let Some(own) = self.id_bookmark(layout) else { return false };
        let prefix = self.id_prefix();
        self.bookmarks.keys().any(|name| name.starts_with(&prefix) && *name != own)
    }

    /// Stores which topic the offsets are in, and removes the bookmarks that an earlier one has left.
    pub(super) async fn note_topic(&mut self, layout: Layout) -> Result<()> {
        let Some(own) = self.id_bookmark(layout).filter(|own| !self.bookmarks.contains_key(own)) else {
            return Ok(());
        };
        let prefix = format!("kafka:{}:", self.args.topic);
        let in_use: BTreeSet<_> = (0..layout.partitions).map(|partition| self.name_of(partition)).collect();
        let mut moves = Vec::new();
        for (name, number) in &self.bookmarks {
            if name.starts_with(&prefix) && !in_use.contains(name) {
                moves.push(BookmarkMove { name: name.clone(), from: Some(*number), to: None });
            }
        }
        if self.bookmarks.len() - moves.len() < MAX_BOOKMARKS {
            moves.push(BookmarkMove { name: own, from: None, to: Some(0) });
        } else {
            tracing::warn!("the channel has no bookmark left by which to notice that the topic is made anew");
        }
        self.write_with_moves(&[], moves).await.map_err(explain)
    }

    /// Fails if the center's bookmarks are no longer the bridge's.
    ///
    /// A restore or a deletion moves bookmarks back. While their partitions are quiet, no write would notice.
    pub(super) async fn check_bookmarks(&self, partitions: i32) -> Result<()> {
        let stored = self.publisher.bookmarks(self.channel).await?.bookmarks;
        if (0..partitions)
            .any(|partition| stored.get(&self.name_of(partition)).copied() != self.bookmark(partition))
        {
            bail!("the bookmarks of {} have moved; going on from there", self.channel);
        }
        Ok(())
    }

    /// Whether the center was restored from a backup, so that edges may have run records past the bookmarks.
    pub(super) fn is_restored(&self) -> bool {
        self.args.messages && self.restore_marks().iter().any(|name| self.bookmarks.contains_key(name))
    }

    /// Moves the bookmarks to where the bridge begins, and removes the marks that a restore has left.
    pub(super) async fn start_at(&mut self, offsets: &BTreeMap<i32, u64>) -> Result<()> {
        let mut moves = self.moves_to(offsets);
        for name in self.restore_marks() {
            if let Some(number) = self.bookmarks.get(&name).filter(|_| self.args.messages) {
                moves.push(BookmarkMove { name, from: Some(*number), to: None });
            }
        }
        // The center leaves one mark for the whole channel. The bridges of the channel's other topics have yet to
        // see it, so each of them is given a mark of its own.
        if moves.iter().any(|moved| moved.name == RESTORED_BOOKMARK) {
            let topics =
                self.bookmarks.keys().filter_map(|name| name.strip_prefix("kafka:")?.strip_suffix(":0"));
            for name in topics.filter(|topic| *topic != self.args.topic).map(restore_mark_of) {
                moves.push(BookmarkMove { from: self.bookmarks.get(&name).copied(), name, to: Some(0) });
            }
        }
        self.write_with_moves(&[], moves).await.map_err(explain)
    }

    /// The names of the bookmarks that tell of a restore: the channel's, and this topic's own.
    fn restore_marks(&self) -> [String; 2] {
        [RESTORED_BOOKMARK.to_owned(), restore_mark_of(&self.args.topic)]
    }

    /// Moves bookmarks, and publishes nothing.
    pub(super) async fn move_to(&mut self, offsets: &BTreeMap<i32, u64>) -> Result<()> {
        self.write(&[], offsets).await.map_err(explain)
    }

    /// Publishes the records in order, and sets aside those that never can be.
    pub(super) async fn publish(&mut self, records: &[ConsumerRecord]) -> Result<()> {
        let mut prepared = Vec::with_capacity(records.len());
        for record in records {
            let effect = match self.effect_of(record) {
                Ok(effect) => effect,
                Err(reason) => {
                    self.set_aside(record, &reason).await?;
                    Effect::SetAside
                }
            };
            prepared.push(Prepared { record, effect });
        }
        // This is a stack, with the next batch at its end.
        let mut batches =
            if self.args.messages { self.message_batches(&prepared) } else { vec![&prepared[..]] };
        batches.reverse();
        while let Some(batch) = batches.pop() {
            let offsets = batch
                .iter()
                .map(|Prepared { record, .. }| (record.partition, record.offset as u64 + 1))
                .collect();
            let publishable =
                batch.iter().filter(|prepared| !matches!(prepared.effect, Effect::SetAside)).count();
            let Err(error) = self.write(batch, &offsets).await else {
                self.metrics.records.inc_by(publishable as u64);
                continue;
            };
            if publishable == 0 || !is_about_records(&error) {
                return Err(explain(error));
            }
            if let [culprit] = batch {
                self.set_aside(culprit.record, &error.to_string()).await?;
                self.move_to(&offsets).await?;
            } else {
                // Trying each half by itself finds the records that are at fault.
                let (earlier, later) = batch.split_at(batch.len() / 2);
                batches.extend([later, earlier]);
            }
        }
        Ok(())
    }

    /// Divides messages into batches that the center takes, each of about one age. It warns of expired ones.
    fn message_batches<'b>(&self, messages: &'b [Prepared<'b>]) -> Vec<&'b [Prepared<'b>]> {
        let ages = self.ages();
        let expired = messages.iter().filter(|message| ages.has_expired(message.record)).count();
        if expired > 0 {
            tracing::warn!(records = expired, "no edge will run records that are older than --ttl");
        }
        let of_one_age = messages.chunk_by(|first, second| ages.are_alike(first.record, second.record));
        of_one_age.flat_map(|alike| alike.chunks(MAX_BATCH_MESSAGES)).collect()
    }

    fn ages(&self) -> Ages {
        Ages { now: SystemTime::now(), ttl: self.args.ttl.unwrap_or(DEFAULT_MESSAGE_TTL) }
    }

    /// What the record does, or the reason why it cannot be published.
    fn effect_of(&self, record: &ConsumerRecord) -> Result<Effect, String> {
        if self.args.messages {
            let body = record.value.clone().ok_or("a tombstone is no message")?;
            return Ok(Effect::Message(body));
        }
        let key = record.key.as_ref().ok_or("it has no key")?;
        let key = str::from_utf8(key).map_err(|_| "its key is not UTF-8")?;
        let key = key.parse::<Key>().map_err(|invalid| invalid.to_string())?;
        Ok(Effect::Change(key, record.value.clone()))
    }

    async fn write(
        &mut self,
        batch: &[Prepared<'_>],
        offsets: &BTreeMap<i32, u64>,
    ) -> Result<(), PublisherError> {
        self.write_with_moves(batch, self.moves_to(offsets)).await
    }

    /// Writes the batch and the moves together. It waits for as long as the channel takes no write.
    async fn write_with_moves(
        &mut self,
        batch: &[Prepared<'_>],
        moves: Vec<BookmarkMove>,
    ) -> Result<(), PublisherError> {
        let mut has_waited = false;
        while !moves.is_empty()
            && let Err(error) = self.call(batch, moves.clone()).await
        {
            if !is_about_the_channel(&error) {
                return Err(error);
            }
            if !has_waited {
                has_waited = true;
                tracing::warn!(channel = %self.channel, "records wait: {error}");
                self.metrics.up.set(0);
            }
            tokio::time::sleep(BLOCKED_CHANNEL_PAUSE).await;
        }
        for BookmarkMove { name, to, .. } in moves {
            match to {
                Some(number) => self.bookmarks.insert(name, number),
                None => self.bookmarks.remove(&name),
            };
        }
        Ok(())
    }

    /// Makes the one call to the center that carries the batch and moves the bookmarks.
    async fn call(&self, batch: &[Prepared<'_>], bookmarks: Vec<BookmarkMove>) -> Result<(), PublisherError> {
        let mut values = BTreeMap::new();
        let mut messages = Vec::new();
        for prepared in batch {
            match &prepared.effect {
                Effect::Change(key, value) => {
                    values.insert(key, value);
                }
                Effect::Message(body) => messages.push(body.clone().into()),
                Effect::SetAside => {}
            }
        }
        let published = if self.args.messages {
            let ages = self.ages();
            let oldest = batch.iter().map(|prepared| ages.written_at(prepared.record)).min();
            // The time is sent even with an empty batch. A center that does not know this field then refuses the
            // bridge's first write, and no record is blamed for that and set aside.
            let written_at = Some(oldest.unwrap_or(ages.now).into());
            let batch = MessageBatch { messages, ttl: self.args.ttl, written_at, bookmarks };
            self.publisher.send_batch(self.channel, &batch).await
        } else {
            let changes =
                values.into_iter().map(|(key, value)| Change { key: key.clone(), value: value.clone() });
            let message = Some(format!("from the Kafka topic {}", self.args.topic));
            let request =
                PublishRequest { changes: changes.collect(), message, bookmarks, ..Default::default() };
            self.publisher.publish(self.channel, &request).await
        };
        published.map(drop)
    }

    /// Logs a record that cannot be published, and copies it to `--set-aside-topic`.
    ///
    /// Call this before the bookmark passes the record, so that a crash cannot lose the record unreported.
    async fn set_aside(&self, record: &ConsumerRecord, reason: &str) -> Result<()> {
        let ConsumerRecord { topic, partition, offset, key, value, .. } = record;
        if let Some(SetAsideTopic { name, producer }) = &self.set_aside_topic {
            let source = format!("{topic}:{partition}:{offset}");
            let notice = || {
                let notice = Record::new(*name, "").header("deltafan-reason", reason.to_owned());
                notice.header("deltafan-source", source.clone())
            };
            let mut copy = notice();
            copy.key = key.clone();
            copy.value = value.clone();
            _ = match producer.send(copy).await {
                // Kafka may refuse the copy too, if it is too large or has no key for a compacted topic. A notice
                // without the record's content then takes its place.
                Err(refusal) if !refusal.is_retriable() => {
                    producer.send(notice().key(source.clone())).await?
                }
                sent => sent?,
            };
        }
        self.metrics.set_aside.inc();
        tracing::warn!(%topic, partition, offset, reason, "set a record aside");
        Ok(())
    }

    fn moves_to(&self, offsets: &BTreeMap<i32, u64>) -> Vec<BookmarkMove> {
        let mut moves = Vec::new();
        for (&partition, &offset) in offsets {
            let from = self.bookmark(partition);
            if from != Some(offset) {
                moves.push(BookmarkMove { name: self.name_of(partition), from, to: Some(offset) });
            }
        }
        moves
    }

    fn name_of(&self, partition: i32) -> String {
        format!("kafka:{}:{partition}", self.args.topic)
    }

    /// The name of the bookmark that records the topic's id.
    ///
    /// The id is too large for a bookmark's number, so it stands in the name.
    fn id_bookmark(&self, layout: Layout) -> Option<String> {
        layout.id.map(|id| format!("{}{id:032x}", self.id_prefix()))
    }

    fn id_prefix(&self) -> String {
        format!("kafka:{}:id:", self.args.topic)
    }
}

fn restore_mark_of(topic: &str) -> String {
    format!("kafka:{topic}:{RESTORED_BOOKMARK}")
}

/// Whether the channel takes no such write for now. To set its records aside would lose them for no fault of theirs.
fn is_about_the_channel(error: &PublisherError) -> bool {
    use ErrorCode::*;
    matches!(error.code(), Some(RolloutInProgress | RolloutImpossible | Diverged | SizeGuard | ChannelFull))
}

/// Whether the same records would always be refused.
fn is_about_records(error: &PublisherError) -> bool {
    error.code().is_some_and(|code| code == ErrorCode::TooLarge || matches!(code.status(), 400 | 422))
}

/// Marks as [`Fatal`] the refusals that another attempt would only repeat.
fn explain(error: PublisherError) -> anyhow::Error {
    match error.code() {
        Some(ErrorCode::WrongKind) => {
            Fatal(format!("{error}; --messages decides which kind the bridge writes")).into()
        }
        Some(ErrorCode::BadRequest) => Fatal(error.to_string()).into(),
        _ => error.into(),
    }
}
