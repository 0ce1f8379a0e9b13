//! Reads a topic from where the channel's bookmarks stand, and gathers its records into batches.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use deltafan_api::MAX_BATCH_MESSAGES;
use deltafan_core::ChannelName;
use futures_util::{StreamExt, TryStreamExt, stream};
use krafka::consumer::Consumer;
use krafka::{ConsumerRecord, Kafka};

use super::brokers::{Layout, consumer, layout_of, offsets};
use super::metrics::Metrics;
use super::writes::{SetAsideTopic, Writes};
use super::{AfterRestore, KafkaArgs, Start};
use crate::commands::daemon::{Fatal, Progress, writer};
use crate::context::Context;
use crate::terminal::text::count;

/// A batch stops growing once it has this many records, or `BATCH_BYTES`.
const BATCH_RECORDS: usize = 20_000;
const BATCH_BYTES: usize = 8 << 20;
const IDLE_POLL: Duration = Duration::from_secs(1);
/// How often the bridge looks for new partitions. That also shows whether Kafka is there, which a poll does not.
const SURVEY_PERIOD: Duration = Duration::from_secs(5);
const SURVEYED_AT_ONCE: usize = 16;

/// The bridge from a topic to a channel.
pub(super) struct Inbound<'a> {
    args: &'a KafkaArgs,
    channel: &'a ChannelName,
    context: &'a Context,
    metrics: &'a Metrics,
    /// Whether an attempt has stored where it begins. From then on `--start-at`, `--skip-missing` and
    /// `--after-restore` no longer apply, so that a later fault cannot skip records unnoticed.
    has_begun: bool,
}

impl<'a> Inbound<'a> {
    pub(super) fn new(
        args: &'a KafkaArgs,
        channel: &'a ChannelName,
        context: &'a Context,
        metrics: &'a Metrics,
    ) -> Self {
        Self { args, channel, context, metrics, has_begun: false }
    }

    /// Runs until something fails. The next attempt starts from the bookmarks, whatever this one did.
    pub(super) async fn attempt(&mut self, progress: &Progress) -> Result<Infallible> {
        let Self { args, channel, context, metrics, .. } = *self;
        let topic = &args.topic;
        let publisher = writer(context).await?;
        let kafka = args.brokers.connect().await?;
        let consumer = consumer(&kafka).await?;
        let layout = layout_of(&consumer, topic).await?;
        let set_aside_topic = open_set_aside_topic(args, &kafka, &consumer).await?;
        let mut writes = Writes::open(args, channel, &publisher, set_aside_topic, metrics).await?;

        let mut starts = self.starts(&consumer, layout, &writes).await?;
        if writes.is_restored() {
            let choice = args.after_restore.filter(|_| !self.has_begun);
            starts = starts_after_restore(choice, &consumer, topic, starts).await?;
        }
        writes.start_at(&starts).await?;
        writes.note_topic(layout).await?;
        self.has_begun = true;
        consumer.assign(topic, (0..layout.partitions).collect()).await?;
        for (partition, offset) in starts {
            consumer.seek(topic, partition, offset.try_into()?).await?;
        }

        let mut surveyed_at = Instant::now();
        loop {
            let records = next_batch(args, &consumer).await?;
            writes.publish(&records).await?;
            let lag: u64 = consumer.lag().await.values().filter_map(|partition| partition.lag).sum();
            metrics.lag_records.set(lag as i64);
            metrics.up.set(1);
            if progress.note() {
                tracing::info!(topic, partitions = layout.partitions, %channel, "bridging the topic");
            }
            if surveyed_at.elapsed() >= SURVEY_PERIOD {
                survey(&consumer, topic, layout, &mut writes).await?;
                surveyed_at = Instant::now();
            }
        }
    }

    /// The offset at which to read on, for each partition.
    async fn starts(
        &self,
        consumer: &Consumer,
        layout: Layout,
        writes: &Writes<'_>,
    ) -> Result<BTreeMap<i32, u64>> {
        let topic = &self.args.topic;
        // A partition that is added later is read from its start, whatever `--start-at` says.
        let is_first_start = !self.has_begun && writes.bookmark(0).is_none();
        let starts_at_end = is_first_start && self.args.start_at == Start::Now;
        let may_skip_missing = !self.has_begun && self.args.skip_missing;
        let is_made_anew = writes.has_read_another_topic(layout);
        let start = async |partition| {
            let held = offsets(consumer, topic, partition).await?;
            let cause = match writes.bookmark(partition) {
                _ if is_made_anew => format!("the topic {topic} was made anew since the bridge last read it"),
                None => return Ok((partition, if starts_at_end { held.end } else { held.start })),
                Some(next) if next < held.start => format!(
                    "the offsets {next} to {} of partition {partition} of {topic} were removed, as by retention, \
                     before the bridge had read them",
                    held.start - 1
                ),
                Some(next) if next > held.end => format!(
                    "partition {partition} of {topic} ends at offset {}, and the bridge had read up to {next}, so \
                     the topic was made anew or lost records",
                    held.end
                ),
                Some(next) => return Ok((partition, next)),
            };
            if !may_skip_missing {
                bail!(Fatal(format!(
                    "{cause}; to go on from the oldest that is left, run it once with --skip-missing"
                )));
            }
            tracing::warn!("{cause}; going on from offset {}", held.start);
            Ok((partition, held.start))
        };
        stream::iter(0..layout.partitions).map(start).buffered(SURVEYED_AT_ONCE).try_collect().await
    }
}

/// Checks that the topic named by `--set-aside-topic` exists, and makes a producer for it.
async fn open_set_aside_topic<'a>(
    args: &'a KafkaArgs,
    kafka: &Kafka,
    consumer: &Consumer,
) -> Result<Option<SetAsideTopic<'a>>> {
    let Some(name) = &args.set_aside_topic else { return Ok(None) };
    if *name == args.topic {
        bail!("--set-aside-topic must be another topic than --topic");
    }
    layout_of(consumer, name).await?;
    Ok(Some(SetAsideTopic { name, producer: kafka.producer().metrics_push(false).build().await? }))
}

/// Brings the bookmarks up to date, and fails if the bookmarks or the topic have changed under the bridge.
async fn survey(consumer: &Consumer, topic: &str, layout: Layout, writes: &mut Writes<'_>) -> Result<()> {
    // The consumer passes over the markers of transactions without showing them. The bookmarks must pass them
    // too. Otherwise they would look like lost records once retention has removed them.
    let mut positions = BTreeMap::new();
    for partition in 0..layout.partitions {
        if let Some(position) = consumer.position(topic, partition).await
            && let Ok(position) = u64::try_from(position)
        {
            positions.insert(partition, position);
        }
    }
    writes.move_to(&positions).await?;
    writes.check_bookmarks(layout.partitions).await?;
    // This call is made only to see that a partition's broker replies.
    offsets(consumer, topic, fastrand::i32(0..layout.partitions)).await?;
    if layout_of(consumer, topic).await? != layout {
        bail!("the topic {topic} has new partitions, or was made anew");
    }
    Ok(())
}

/// Where to read on after the center was restored from a backup.
///
/// Nothing tells which of the records from `starts` on were sent before the restore, so a person must choose.
async fn starts_after_restore(
    choice: Option<AfterRestore>,
    consumer: &Consumer,
    topic: &str,
    starts: BTreeMap<i32, u64>,
) -> Result<BTreeMap<i32, u64>> {
    let mut ends = BTreeMap::new();
    let mut in_doubt = 0;
    for (partition, start) in &starts {
        let end = offsets(consumer, topic, *partition).await?.end;
        in_doubt += end.saturating_sub(*start);
        ends.insert(*partition, end);
    }
    match choice {
        Some(AfterRestore::Skip) => Ok(ends),
        Some(AfterRestore::Repeat) => Ok(starts),
        None if in_doubt == 0 => Ok(starts),
        None => bail!(Fatal(format!(
            "the center was restored from a backup, and edges may already have run the last {} of {topic}; run the \
             bridge once with --after-restore skip, or with --after-restore repeat",
            count(in_doubt, "record")
        ))),
    }
}

/// The records that come within `--linger` of the first. The batch is empty if the topic is quiet.
async fn next_batch(args: &KafkaArgs, consumer: &Consumer) -> Result<Vec<ConsumerRecord>> {
    let most_records = if args.messages { MAX_BATCH_MESSAGES } else { BATCH_RECORDS };
    let size_of = |records: &[ConsumerRecord]| -> usize {
        records
            .iter()
            .flat_map(|record| [&record.key, &record.value])
            .flatten()
            .map(|bytes| bytes.len())
            .sum()
    };
    let mut records = consumer.poll(IDLE_POLL).await?;
    let began = Instant::now();
    let mut size_bytes = size_of(&records);
    while (1..most_records).contains(&records.len())
        && size_bytes < BATCH_BYTES
        && let Some(left) = args.linger.checked_sub(began.elapsed())
    {
        let more = consumer.poll(left).await?;
        size_bytes += size_of(&more);
        records.extend(more);
    }
    Ok(records)
}
