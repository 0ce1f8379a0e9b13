//! From the center's events to a topic.
//!
//! They all go to partition 0, which keeps them in order, with their cursors as keys. So the last record there says
//! where to go on, and is stored in the same step as the event, being the event.

use std::cell::Cell;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use deltafan_api::{ErrorCode, EventsQuery};
use krafka::consumer::Consumer;
use krafka::{KrafkaError, Record};

use super::brokers::{consumer, layout_of, offsets};
use super::metrics::Metrics;
use super::{KafkaArgs, Start};
use crate::commands::daemon::{Fatal, Progress};
use crate::commands::events::{HOLD_SECONDS, PAGE_ROWS};
use crate::context::Context;

/// Kafka takes one batch whole or not at all, so with one in flight no event can pass another that failed.
/// This is under the brokers' default limit, and twice what the bridge puts in a batch.
const BATCH_BYTES: usize = 512 << 10;
/// Longer than it takes to fill a batch. A flush ends it.
const LINGER: Duration = Duration::from_secs(5);
const READ_TIMEOUT: Duration = Duration::from_secs(15);

/// `reached` is how far earlier attempts have read, which may be well past the last event that they wrote.
/// Once one `has_begun`, `--skip-missing` is spent.
pub(super) async fn run(
    args: &KafkaArgs,
    (reached, has_begun): (&Cell<Option<u64>>, &Cell<bool>),
    context: &Context,
    metrics: &Metrics,
    progress: &Progress,
) -> Result<Infallible> {
    let (topic, publisher) = (&args.topic, context.publisher()?);
    let kafka = args.brokers.connect().await?;
    let consumer = consumer(&kafka).await?;
    let after = match last_cursor(&consumer, topic).await?.max(reached.get()) {
        Some(cursor) => cursor,
        None if args.start_at == Start::Now => {
            if offsets(&consumer, topic, 0).await?.end > 0 && !args.skip_missing {
                bail!(Fatal(format!(
                    "retention has emptied {topic}, so the bridge cannot tell where it left off; to lose no event, \
                     run it without --start-at now, or else once with --skip-missing"
                )));
            }
            let query = EventsQuery { newest_first: true, limit: Some(1), ..Default::default() };
            let newest = publisher.events(&query).await?;
            newest.events.first().map_or(newest.next, |event| event.cursor)
        }
        None => 0,
    };
    drop(consumer);
    reached.set(Some(after));
    let producer =
        kafka.producer().batch_size(BATCH_BYTES).linger(LINGER).metrics_push(false).build().await?;
    let mut query = EventsQuery {
        after: Some(after),
        channel: args.channel.clone(),
        limit: Some(PAGE_ROWS),
        ..Default::default()
    };
    loop {
        let page = match publisher.events(&query).await {
            Err(error) if error.code() == Some(ErrorCode::CursorGone) => {
                if !args.skip_missing || has_begun.get() {
                    bail!(Fatal(format!("{error}; to do so, run the bridge once with --skip-missing")));
                }
                tracing::warn!("{error}");
                query.after = None;
                continue;
            }
            page => page?,
        };
        let mut events = page.events.iter().peekable();
        while events.peek().is_some() {
            let (mut deliveries, mut size_bytes) = (Vec::new(), 0);
            while let Some(event) = events.next_if(|_| size_bytes < BATCH_BYTES / 2) {
                let record = Record::new(topic, serde_json::to_vec(event)?).key(event.cursor.to_string());
                size_bytes += record.estimated_size();
                deliveries.push(producer.enqueue(record.partition(0)).await?);
            }
            producer.flush().await?;
            for delivery in deliveries {
                _ = delivery.await?;
                metrics.records.inc();
            }
        }
        reached.set(Some(page.next));
        has_begun.set(true);
        metrics.up.set(1);
        if progress.note() {
            tracing::info!(topic, "bridging the events");
        }
        (query.after, query.timeout) = (Some(page.next), Some(HOLD_SECONDS));
    }
}

/// The cursor of the newest event in the topic.
async fn last_cursor(consumer: &Consumer, topic: &str) -> Result<Option<u64>> {
    layout_of(consumer, topic).await?;
    let held = offsets(consumer, topic, 0).await?;
    if held.is_empty() {
        if held.end > 0 {
            tracing::warn!(
                topic,
                "retention has emptied the topic, so the bridge begins at --start-at again"
            );
        }
        return Ok(None);
    }
    consumer.assign(topic, vec![0]).await?;
    consumer.seek(topic, 0, (held.end - 1).try_into()?).await?;
    let began = Instant::now();
    while let Some(left) = READ_TIMEOUT.checked_sub(began.elapsed()) {
        if let Some(last) = consumer.poll(left).await?.pop() {
            let event =
                last.value.and_then(|value| serde_json::from_slice::<deltafan_api::Event>(&value).ok());
            let foreign = || {
                Fatal(format!("the last record of {topic} is no event; give the bridge a topic of its own"))
            };
            return Ok(Some(event.ok_or_else(foreign)?.cursor));
        }
    }
    Err(KrafkaError::timeout(format!("reading the last record of {topic}")).into())
}
