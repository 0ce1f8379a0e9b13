//! Writes the center's events to a topic.
//!
//! All events go to one partition, which keeps them in order, and each holds its own cursor. So the last record
//! there says where to go on, and the bridge stores no position that could disagree with the topic.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use deltafan_api::{ErrorCode, Event, EventsQuery};
use deltafan_client::publisher::Publisher;
use krafka::consumer::Consumer;
use krafka::producer::Producer;
use krafka::{KrafkaError, Record};

use super::brokers::{consumer, layout_of, offsets};
use super::metrics::Metrics;
use super::{KafkaArgs, Start};
use crate::commands::daemon::{Fatal, Progress};
use crate::commands::events::{HOLD_SECONDS, PAGE_ROWS};
use crate::context::Context;

const PARTITION: i32 = 0;
/// The producer's batch size, which is under the brokers' default limit. The bridge fills only half of it before
/// each flush, so that one batch is in flight at a time. Kafka takes a batch whole or not at all, so no event can
/// then pass another that failed.
const BATCH_BYTES: usize = 512 << 10;
/// This is longer than it takes to fill a batch, so that only a flush sends one.
const LINGER: Duration = Duration::from_secs(5);
const READ_TIMEOUT: Duration = Duration::from_secs(15);

/// The bridge from the center's events to a topic.
pub(super) struct Outbound<'a> {
    args: &'a KafkaArgs,
    context: &'a Context,
    metrics: &'a Metrics,
    /// How far earlier attempts have read. With `--channel`, that may be well past the last event in the topic.
    cursor: Option<u64>,
    /// Whether an attempt has dealt with a page of events. From then on `--skip-missing` no longer applies, so
    /// that a later outage cannot lose events unnoticed.
    has_begun: bool,
}

impl<'a> Outbound<'a> {
    pub(super) fn new(args: &'a KafkaArgs, context: &'a Context, metrics: &'a Metrics) -> Self {
        Self { args, context, metrics, cursor: None, has_begun: false }
    }

    /// Runs until something fails.
    pub(super) async fn attempt(&mut self, progress: &Progress) -> Result<Infallible> {
        let publisher = self.context.publisher()?;
        let kafka = self.args.brokers.connect().await?;
        let start = self.starting_cursor(&consumer(&kafka).await?, &publisher).await?;
        self.cursor = Some(start);
        let producer =
            kafka.producer().batch_size(BATCH_BYTES).linger(LINGER).metrics_push(false).build().await?;
        let mut query = EventsQuery {
            after: Some(start),
            channel: self.args.channel.clone(),
            limit: Some(PAGE_ROWS),
            ..Default::default()
        };
        loop {
            let page = match publisher.events(&query).await {
                Err(error) if error.code() == Some(ErrorCode::CursorGone) => {
                    if !self.args.skip_missing || self.has_begun {
                        bail!(Fatal(format!("{error}; to do so, run the bridge once with --skip-missing")));
                    }
                    tracing::warn!("{error}");
                    query.after = None;
                    continue;
                }
                page => page?,
            };
            self.write(&page.events, &producer).await?;
            self.cursor = Some(page.next);
            self.has_begun = true;
            self.metrics.up.set(1);
            if progress.note() {
                tracing::info!(topic = self.args.topic, "bridging the events");
            }
            query.after = Some(page.next);
            query.timeout = Some(HOLD_SECONDS);
        }
    }

    /// The cursor after which this attempt begins.
    async fn starting_cursor(&self, consumer: &Consumer, publisher: &Publisher) -> Result<u64> {
        let topic = &self.args.topic;
        if let Some(cursor) = last_cursor(consumer, topic).await?.max(self.cursor) {
            return Ok(cursor);
        }
        if self.args.start_at == Start::Oldest {
            return Ok(0);
        }
        if offsets(consumer, topic, PARTITION).await?.end > 0 && !self.args.skip_missing {
            bail!(Fatal(format!(
                "retention has emptied {topic}, so the bridge cannot tell where it left off; to lose no event, \
                 run it without --start-at now, or else once with --skip-missing"
            )));
        }
        let query = EventsQuery { newest_first: true, limit: Some(1), ..Default::default() };
        let newest = publisher.events(&query).await?;
        Ok(newest.events.first().map_or(newest.next, |event| event.cursor))
    }

    /// Writes the events in order, one batch at a time.
    async fn write(&self, events: &[Event], producer: &Producer) -> Result<()> {
        let mut events = events.iter().peekable();
        while events.peek().is_some() {
            let mut deliveries = Vec::new();
            let mut size_bytes = 0;
            while let Some(event) = events.next_if(|_| size_bytes < BATCH_BYTES / 2) {
                let record =
                    Record::new(&self.args.topic, serde_json::to_vec(event)?).key(event.cursor.to_string());
                size_bytes += record.estimated_size();
                deliveries.push(producer.enqueue(record.partition(PARTITION)).await?);
            }
            producer.flush().await?;
            for delivery in deliveries {
                _ = delivery.await?;
                self.metrics.records.inc();
            }
        }
        Ok(())
    }
}

/// The cursor of the newest event in the topic.
async fn last_cursor(consumer: &Consumer, topic: &str) -> Result<Option<u64>> {
    layout_of(consumer, topic).await?;
    let held = offsets(consumer, topic, PARTITION).await?;
    if held.is_empty() {
        if held.end > 0 {
            tracing::warn!(
                topic,
                "retention has emptied the topic, so the bridge begins at --start-at again"
            );
        }
        return Ok(None);
    }
    consumer.assign(topic, vec![PARTITION]).await?;
    consumer.seek(topic, PARTITION, (held.end - 1).try_into()?).await?;
    let began = Instant::now();
    while let Some(left) = READ_TIMEOUT.checked_sub(began.elapsed()) {
        if let Some(last) = consumer.poll(left).await?.pop() {
            let event = last.value.and_then(|value| serde_json::from_slice::<Event>(&value).ok());
            let foreign = || {
                Fatal(format!("the last record of {topic} is no event; give the bridge a topic of its own"))
            };
            return Ok(Some(event.ok_or_else(foreign)?.cursor));
        }
    }
    Err(KrafkaError::timeout(format!("reading the last record of {topic}")).into())
}
