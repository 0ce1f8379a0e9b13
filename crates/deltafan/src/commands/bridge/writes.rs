//! From records to versions.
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

/// What a record comes to.
enum Entry {
    Change(Key, Option<Bytes>),
    Message(Bytes),
    /// Its bookmark only passes it.
    SetAside,
}

pub(super) struct Writes<'a> {
    args: &'a KafkaArgs,
    channel: &'a ChannelName,
    publisher: &'a Publisher,
    set_aside: Option<(&'a str, Producer)>,
    metrics: &'a Metrics,
    /// The channel's, as last heard.
    bookmarks: BTreeMap<String, u64>,
}

impl<'a> Writes<'a> {
    pub(super) async fn open(
        args: &'a KafkaArgs,
        channel: &'a ChannelName,
        (publisher, set_aside): (&'a Publisher, Option<(&'a str, Producer)>),
        metrics: &'a Metrics,
    ) -> Result<Self> {
        let bookmarks = publisher.bookmarks(channel).await?.bookmarks;
        Ok(Self { args, channel, publisher, set_aside, metrics, bookmarks })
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

    /// A restore or a deletion moves bookmarks back, which no write shows while their partitions are quiet.
    pub(super) async fn check_bookmarks(&self, partitions: i32) -> Result<()> {
        let stored = self.publisher.bookmarks(self.channel).await?.bookmarks;
        if (0..partitions).any(|it| stored.get(&self.name_of(it)).copied() != self.bookmark(it)) {
            bail!("the bookmarks of {} have moved; going on from there", self.channel);
        }
        Ok(())
    }

    /// Whether edges may have run records that lie past the bookmarks.
    pub(super) fn is_restored(&self) -> bool {
        self.args.messages && self.restore_marks().iter().any(|name| self.bookmarks.contains_key(name))
    }

    /// Moves the bookmarks to where the bridge begins, which also ends the doubt that a restore has left.
    pub(super) async fn start_at(&mut self, offsets: &BTreeMap<i32, u64>) -> Result<()> {
        let mut moves = self.moves_to(offsets);
        for name in self.restore_marks() {
            if let Some(number) = self.bookmarks.get(&name).filter(|_| self.args.messages) {
                moves.push(BookmarkMove { name, from: Some(*number), to: None });
            }
        }
        // The center leaves one mark for the channel, and the bridges of its other topics have yet to see it.
        if moves.iter().any(|it| it.name == RESTORED_BOOKMARK) {
            let topics =
                self.bookmarks.keys().filter_map(|name| name.strip_prefix("kafka:")?.strip_suffix(":0"));
            for name in topics.filter(|topic| *topic != self.args.topic).map(restore_mark_of) {
                moves.push(BookmarkMove { from: self.bookmarks.get(&name).copied(), name, to: Some(0) });
            }
        }
        self.write_with_moves(&[], moves).await.map_err(explain)
    }

    fn restore_marks(&self) -> [String; 2] {
        [RESTORED_BOOKMARK.to_owned(), restore_mark_of(&self.args.topic)]
    }

    /// Moves bookmarks, and publishes nothing.
    pub(super) async fn move_to(&mut self, offsets: &BTreeMap<i32, u64>) -> Result<()> {
        self.write(&[], offsets).await.map_err(explain)
    }

    /// Publishes the records in order, and sets aside those that never can be.
    pub(super) async fn publish(&mut self, records: &[ConsumerRecord]) -> Result<()> {
        let mut entries = Vec::with_capacity(records.len());
        for record in records {
            entries.push(match self.entry_of(record) {
                Ok(entry) => (record, entry),
                Err(reason) => (record, self.set_aside(record, &reason).await?),
            });
        }
        let mut batches = vec![&entries[..]];
        if self.args.messages {
            let ages = self.ages();
            let expired = records.iter().filter(|record| ages.has_expired(record)).count();
            if expired > 0 {
                tracing::warn!(records = expired, "no edge will run records that are older than --ttl");
            }
            let of_one_age = entries.chunk_by(|(first, _), (second, _)| ages.are_alike(first, second));
            batches = of_one_age.flat_map(|alike| alike.chunks(MAX_BATCH_MESSAGES)).rev().collect();
        }
        while let Some(batch) = batches.pop() {
            let offsets = batch.iter().map(|(it, _)| (it.partition, it.offset as u64 + 1)).collect();
            let fit = batch.iter().filter(|(_, entry)| !matches!(entry, Entry::SetAside)).count();
            match (self.write(batch, &offsets).await, batch) {
                (Ok(()), _) => self.metrics.records.inc_by(fit as u64),
                (Err(error), _) if fit == 0 || !is_about_records(&error) => return Err(explain(error)),
                (Err(error), [(record, _)]) => {
                    self.set_aside(record, &error.to_string()).await?;
                    self.move_to(&offsets).await?;
                }
                // Halving finds the records that are at fault.
                (Err(_), _) => batches.extend([&batch[batch.len() / 2..], &batch[..batch.len() / 2]]),
            }
        }
        Ok(())
    }

    fn ages(&self) -> Ages {
        Ages { now: SystemTime::now(), ttl: self.args.ttl.unwrap_or(DEFAULT_MESSAGE_TTL) }
    }

    fn entry_of(&self, record: &ConsumerRecord) -> Result<Entry, String> {
        if self.args.messages {
            return record
                .value
                .clone()
                .map(Entry::Message)
                .ok_or_else(|| "a tombstone is no message".into());
        }
        let key = str::from_utf8(record.key.as_ref().ok_or("it has no key")?)
            .map_err(|_| "its key is not UTF-8")?;
        Ok(Entry::Change(key.parse::<Key>().map_err(|invalid| invalid.to_string())?, record.value.clone()))
    }

    async fn write(
        &mut self,
        entries: &[(&ConsumerRecord, Entry)],
        offsets: &BTreeMap<i32, u64>,
    ) -> Result<(), PublisherError> {
        self.write_with_moves(entries, self.moves_to(offsets)).await
    }

    async fn write_with_moves(
        &mut self,
        entries: &[(&ConsumerRecord, Entry)],
        moves: Vec<BookmarkMove>,
    ) -> Result<(), PublisherError> {
        let mut has_waited = false;
        while !moves.is_empty()
            && let Err(error) = self.call(entries, moves.clone()).await
        {
            if !is_about_the_channel(&error) {
                return Err(error);
            }
            if !std::mem::replace(&mut has_waited, true) {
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

    async fn call(
        &self,
        entries: &[(&ConsumerRecord, Entry)],
        bookmarks: Vec<BookmarkMove>,
    ) -> Result<(), PublisherError> {
        let (mut values, mut messages) = (BTreeMap::new(), Vec::new());
        for (_, entry) in entries {
            match entry {
                Entry::Change(key, value) => _ = values.insert(key, value),
                Entry::Message(body) => messages.push(body.clone().into()),
                Entry::SetAside => {}
            }
        }
        let published = if self.args.messages {
            let ages = self.ages();
            let oldest = entries.iter().map(|(record, _)| ages.written_at(record)).min();
            // It is never left out, so a center too old to know it refuses the bridge, and no record takes the blame.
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

    /// Call it before the bookmark passes the record, so that a crash cannot lose the report.
    async fn set_aside(&self, record: &ConsumerRecord, reason: &str) -> Result<Entry> {
        let ConsumerRecord { topic, partition, offset, key, value, .. } = record;
        if let Some((set_aside_topic, producer)) = &self.set_aside {
            let source = format!("{topic}:{partition}:{offset}");
            let notice = || {
                let notice = Record::new(*set_aside_topic, "").header("deltafan-reason", reason.to_owned());
                notice.header("deltafan-source", source.clone())
            };
            let mut copy = notice();
            (copy.key, copy.value) = (key.clone(), value.clone());
            _ = match producer.send(copy).await {
                // Such as one that is too large, or has no key for a compacted topic.
                Err(refusal) if !refusal.is_retriable() => {
                    producer.send(notice().key(source.clone())).await?
                }
                sent => sent?,
            };
        }
        self.metrics.set_aside.inc();
        tracing::warn!(%topic, partition, offset, reason, "set a record aside");
        Ok(Entry::SetAside)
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

    /// A topic's id is too large for a bookmark's number, so it stands in the name.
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

fn explain(error: PublisherError) -> anyhow::Error {
    match error.code() {
        Some(ErrorCode::WrongKind) => {
            Fatal(format!("{error}; --messages decides which kind the bridge writes")).into()
        }
        Some(ErrorCode::BadRequest) => Fatal(error.to_string()).into(),
        _ => error.into(),
    }
}
