//! The background work on events: dropping old ones, erasing quotes, and storing folds whose windows have ended.
//!
//! When events take too much room, the family that takes the most loses its oldest. So a flood of one kind pushes out
//! no record of another.

use std::time::{Duration, Instant, SystemTime};

use deltafan_api::{Event, Refusal};
use tokio::time::sleep;

use super::head::{Cleanup, Effect, Freed, Head};
use super::journal::EVENTS;
use super::quotes::{ERASED, QuoteEraser};
use super::reading::{Between, Order};
use super::types::family_of;
use super::{Events, decode};
use crate::rows;
use crate::store::{Batch, Table};

const PERIOD: Duration = Duration::from_secs(1);
const LONGEST_AGE_CHECK_PERIOD: Duration = Duration::from_secs(10 * 60);
/// A commit drops at most this many events, so that no publish waits long behind it.
const TRIMMED_AT_ONCE: usize = 512;
/// A trim goes below the size limit by the limit divided by this, so that not every new event needs a delete.
const TRIM_FRACTION: u64 = 128;
/// Ages are checked this many times in the course of the age limit.
const AGE_CHECKS_PER_LIMIT: u32 = 16;

/// Events are kept until they pass either bound.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Retention {
    pub(crate) age: Duration,
    pub(crate) size_bytes: u64,
}

/// Plans one cleanup at a time.
struct Cleaner<'a> {
    events: &'a Events,
    retention: Retention,
    check_age_at: Instant,
    eraser: Option<QuoteEraser>,
}

impl Events {
    /// Does the background work, and never returns.
    pub(crate) async fn keep_tidy(&self, retention: Retention) {
        let mut cleaner = Cleaner { events: self, retention, check_age_at: Instant::now(), eraser: None };
        loop {
            let cleanup = cleaner.plan().await.unwrap_or_else(|error| {
                tracing::warn!(%error, "cannot clean up events yet");
                None
            });
            let has_cleaned = cleanup.is_some();
            let wants_a_commit = {
                let mut journal = self.shared.journal.lock();
                match cleanup {
                    Some(cleanup) => journal.clean(cleanup),
                    None => journal.forget_old_windows(Instant::now()),
                }
                journal.wants_a_commit(Instant::now())
            };
            let has_failed = wants_a_commit && self.store.commit(Batch::new()).await.is_err();
            if has_failed || !has_cleaned {
                sleep(PERIOD).await;
            }
        }
    }
}

impl Cleaner<'_> {
    /// The most urgent cleanup, if any is due. Size comes first, then quotes, and then age.
    async fn plan(&mut self) -> Result<Option<Cleanup>, Refusal> {
        let Some(head) = self.events.shared.journal.lock().settled_head() else { return Ok(None) };
        if let Some(cleanup) = self.make_room(&head).await? {
            return Ok(Some(cleanup));
        }
        if head.finished_erasure < head.newest_erasure {
            let eraser = self.eraser.take().unwrap_or_else(|| QuoteEraser::new(head.newest_erasure));
            let (eraser, cleanup) = eraser.step(self.events).await?;
            self.eraser = eraser;
            return Ok(Some(cleanup));
        }
        if self.check_age_at > Instant::now() {
            return Ok(None);
        }
        let cleanup = self.trim_oldest(0).await?;
        if cleanup.is_none() {
            self.check_age_at =
                Instant::now() + (self.retention.age / AGE_CHECKS_PER_LIMIT).min(LONGEST_AGE_CHECK_PERIOD);
        }
        Ok(cleanup)
    }

    async fn make_room(&self, head: &Head) -> Result<Option<Cleanup>, Refusal> {
        let limit_bytes = self.retention.size_bytes;
        if head.size_bytes <= limit_bytes {
            return Ok(None);
        }
        let surplus_bytes = head.size_bytes - limit_bytes + limit_bytes / TRIM_FRACTION;
        let Some(family) = head.largest_family() else { return self.trim_oldest(surplus_bytes).await };
        // An unfinished erasure's event must stay, since it tells which quotes are to go.
        if family == family_of(ERASED) && head.finished_erasure < head.newest_erasure {
            return self.trim_family(family, head.finished_erasure, surplus_bytes).await;
        }
        match self.trim_family(family, head.newest, surplus_bytes).await? {
            // The family has no event to drop, so its size must come from rows that cannot be read.
            None => self.trim_oldest(surplus_bytes).await,
            cleanup => Ok(cleanup),
        }
    }

    /// Drops the oldest events of any family: those past their age, and enough others to free `surplus_bytes`.
    async fn trim_oldest(&self, mut surplus_bytes: u64) -> Result<Option<Cleanup>, Refusal> {
        let is_young = |event: &Event| {
            SystemTime::now().duration_since(event.at.0).unwrap_or_default() < self.retention.age
        };
        let after = self.events.dropped_of(&[]);
        let mut freed = Vec::new();
        let range = Between { after, before: self.events.newest() + 1 };
        for row in self.events.scan(range, TRIMMED_AT_ONCE, Order::OldestFirst).await? {
            // A row that cannot be read is of no use, and must not keep later rows from ever being dropped.
            let event: Option<Event> = decode(&row.value).ok();
            if surplus_bytes == 0 && event.as_ref().is_some_and(is_young) {
                break;
            }
            let Ok(cursor) = rows::key_number(&row.key) else { continue };
            let size_bytes = row.value.len() as u64;
            surplus_bytes = surplus_bytes.saturating_sub(size_bytes);
            freed.push(Freed { cursor, kind: event.map(|event| event.kind).unwrap_or_default(), size_bytes });
        }
        let Some(through) = freed.last().map(|last| last.cursor) else { return Ok(None) };
        let mut batch = Batch::new();
        batch.delete_range(Table::Events, EVENTS, rows::number_key(after), rows::number_key(through + 1));
        Ok(Some(Cleanup { batch, freed, effect: Effect::Dropped { family: None, through } }))
    }

    /// Drops the family's oldest events from the first page that has any. `None` if it has none up to `through`.
    async fn trim_family(
        &self,
        family: &str,
        through: u64,
        mut surplus_bytes: u64,
    ) -> Result<Option<Cleanup>, Refusal> {
        let mut after = self.events.dropped_of(&[family]);
        let mut batch = Batch::new();
        let mut freed = Vec::new();
        loop {
            let range = Between { after, before: through + 1 };
            let page = self.events.scan(range, TRIMMED_AT_ONCE, Order::OldestFirst).await?;
            let Some(last) = page.last().and_then(|row| rows::key_number(&row.key).ok()) else {
                return Ok(None);
            };
            after = last;
            for row in page {
                let Ok(Event { cursor, kind, .. }) = decode(&row.value) else { continue };
                if surplus_bytes > 0 && family_of(&kind) == family {
                    let size_bytes = row.value.len() as u64;
                    surplus_bytes = surplus_bytes.saturating_sub(size_bytes);
                    freed.push(Freed { cursor, kind, size_bytes });
                    batch.delete(Table::Events, EVENTS, row.key);
                }
            }
            if let Some(through) = freed.last().map(|last| last.cursor) {
                let effect = Effect::Dropped { family: Some(family.to_owned()), through };
                return Ok(Some(Cleanup { batch, freed, effect }));
            }
        }
    }
}
