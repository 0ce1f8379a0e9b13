//! Reading a topic from where the channel's bookmarks stand, and gathering its records into batches.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use deltafan_api::MAX_BATCH_MESSAGES;
use deltafan_core::ChannelName;
use futures_util::{StreamExt, TryStreamExt, stream};
use krafka::ConsumerRecord;
use krafka::consumer::Consumer;

use super::brokers::{Layout, consumer, layout_of, offsets};
use super::metrics::Metrics;
use super::writes::Writes;
use super::{AfterRestore, KafkaArgs, Start};
use crate::commands::daemon::{Fatal, Progress, writer};
use crate::context::Context;
use crate::terminal::text::count;

/// A batch takes no further poll past either of these.
const BATCH_RECORDS: usize = 20_000;
const BATCH_BYTES: usize = 8 << 20;
const IDLE_POLL: Duration = Duration::from_secs(1);
/// How often the bridge looks for new partitions. That also shows whether Kafka is there, which a poll does not.
const SURVEY_PERIOD: Duration = Duration::from_secs(5);
const SURVEYED_AT_ONCE: usize = 16;

/// Runs until something fails. The next attempt starts from the bookmarks, whatever this one did.
/// Once one `has_begun`, `--start-at`, `--skip-missing` and `--after-restore` are spent.
pub(super) async fn run(
    args: &KafkaArgs,
    (channel, has_begun): (&ChannelName, &Cell<bool>),
    context: &Context,
    metrics: &Metrics,
    progress: &Progress,
) -> Result<Infallible> {
    let (topic, publisher) = (&args.topic, writer(context).await?);
    let kafka = args.brokers.connect().await?;
    let consumer = consumer(&kafka).await?;
    let layout = layout_of(&consumer, topic).await?;
    let partitions = layout.partitions;
    let set_aside = match &args.set_aside_topic {
        Some(other) if other == topic => bail!("--set-aside-topic must be another topic than --topic"),
        Some(other) => {
            layout_of(&consumer, other).await?;
            Some((other.as_str(), kafka.producer().metrics_push(false).build().await?))
        }
        None => None,
    };
    let mut writes = Writes::open(args, channel, (&publisher, set_aside), metrics).await?;
    let mut starts = starts(args, &consumer, layout, &writes, !has_begun.get()).await?;
    if writes.is_restored() {
        let choice = args.after_restore.filter(|_| !has_begun.get());
        starts = starts_after_restore(choice, &consumer, topic, starts).await?;
    }
    writes.start_at(&starts).await?;
    writes.note_topic(layout).await?;
    has_begun.set(true);
    consumer.assign(topic, (0..partitions).collect()).await?;
    for (partition, offset) in starts {
        consumer.seek(topic, partition, offset.try_into()?).await?;
    }

    let mut surveyed_at = Instant::now();
    loop {
        let records = next_batch(args, &consumer).await?;
        writes.publish(&records).await?;
        metrics.lag_records.set(consumer.lag().await.values().filter_map(|it| it.lag).sum::<u64>() as i64);
        metrics.up.set(1);
        if progress.note() {
            tracing::info!(topic, partitions, %channel, "bridging the topic");
        }
        if surveyed_at.elapsed() >= SURVEY_PERIOD {
            // The reader passes the markers of transactions unseen. Retention must not be blamed for those.
            let mut positions = BTreeMap::new();
            for partition in 0..partitions {
                let position = consumer.position(topic, partition).await;
                positions.extend(position.and_then(|it| Some((partition, it.try_into().ok()?))));
            }
            writes.move_to(&positions).await?;
            writes.check_bookmarks(partitions).await?;
            offsets(&consumer, topic, fastrand::i32(0..partitions)).await?;
            if layout_of(&consumer, topic).await? != layout {
                bail!("the topic {topic} has new partitions, or was made anew");
            }
            surveyed_at = Instant::now();
        }
    }
}

/// The offset at which to read on, for each partition.
async fn starts(
    args: &KafkaArgs,
    consumer: &Consumer,
    layout: Layout,
    writes: &Writes<'_>,
    may_skip: bool,
) -> Result<BTreeMap<i32, u64>> {
    let topic = &args.topic;
    // A partition that is added later is read from its start, whatever `--start-at` says.
    let skips_the_past = may_skip && args.start_at == Start::Now && writes.bookmark(0).is_none();
    let is_made_anew = writes.has_read_another_topic(layout);
    let start = async |partition| {
        let held = offsets(consumer, topic, partition).await?;
        let cause = match writes.bookmark(partition) {
            _ if is_made_anew => format!("the topic {topic} was made anew since the bridge last read it"),
            None => return Ok((partition, if skips_the_past { held.end } else { held.start })),
            Some(next) if next < held.start => format!(
                "the offsets {next} to {} of partition {partition} of {topic} were removed, as by retention, \
                 before the bridge had read them",
                held.start - 1
            ),
            Some(next) if next > held.end => format!(
                "partition {partition} of {topic} ends at offset {}, and the bridge had read up to {next}, so the \
                 topic was made anew or lost records",
                held.end
            ),
            Some(next) => return Ok((partition, next)),
        };
        if !(may_skip && args.skip_missing) {
            bail!(Fatal(format!(
                "{cause}; to go on from the oldest that is left, run it once with --skip-missing"
            )));
        }
        tracing::warn!("{cause}; going on from offset {}", held.start);
        Ok((partition, held.start))
    };
    stream::iter(0..layout.partitions).map(start).buffered(SURVEYED_AT_ONCE).try_collect().await
}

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

/// Empty if the topic is quiet.
async fn next_batch(args: &KafkaArgs, consumer: &Consumer) -> Result<Vec<ConsumerRecord>> {
    let most_records = if args.messages { MAX_BATCH_MESSAGES } else { BATCH_RECORDS };
    let size_of = |records: &[ConsumerRecord]| -> usize {
        records.iter().flat_map(|it| [&it.key, &it.value]).flatten().map(|it| it.len()).sum()
    };
    let mut records = consumer.poll(IDLE_POLL).await?;
    let (began, mut size_bytes) = (Instant::now(), size_of(&records));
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
