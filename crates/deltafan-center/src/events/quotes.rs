//! Erasing *quotes*, which are the reasons of edges as events repeat them. A reason may hold a value, so the quotes go
//! when their channel's history is erased.

use std::collections::HashSet;

use deltafan_api::{Event, Refusal};
use deltafan_core::ChannelName;
use serde_json::Value;

use super::head::{Cleanup, Effect, Freed};
use super::journal::EVENTS;
use super::reading::{Between, Order};
use super::{Events, decode};
use crate::blocking;
use crate::rows;
use crate::store::{Batch, Row, Table};

pub(super) const ERASED: &str = "history.erased";
const REASONS: &str = "reasons";
const SCAN_ROWS: usize = 1024;

/// Cuts the edges' words off the event's sentence, which ends with the first of its `reasons`.
pub(crate) fn end_before_quote(event: &mut Event) {
    if has_quotes(event) {
        let text = &mut event.text;
        if let Some(said) = text.find(" said: ")
            && let Some(clause_start) = text[..said].rfind(';')
        {
            text.truncate(clause_start);
        }
    }
}

fn has_quotes(event: &Event) -> bool {
    event.details.get(REASONS).and_then(Value::as_array).is_some_and(|reasons| !reasons.is_empty())
}

/// Walks backward through the events from the newest erasure, and so meets each erasure before the events that it
/// concerns.
pub(super) struct QuoteEraser {
    /// The cursor of the erasure at which the walk began.
    erasure: u64,
    /// The events from this cursor on have been looked at.
    reached: u64,
    /// The channels whose erasures the walk has met.
    erased: HashSet<ChannelName>,
}

impl QuoteEraser {
    pub(super) fn new(erasure: u64) -> Self {
        Self { erasure, reached: erasure + 1, erased: HashSet::new() }
    }

    /// Looks at one more page. Returns the eraser again unless it is done, and the writes for that page.
    pub(super) async fn step(mut self, events: &Events) -> Result<(Option<Self>, Cleanup), Refusal> {
        let range = Between { after: events.dropped_of(&[]), before: self.reached };
        let rows = events.scan(range, SCAN_ROWS, Order::NewestFirst).await?;
        let mut cleanup =
            Cleanup { batch: Batch::new(), freed: Vec::new(), effect: Effect::SomeQuotesErased };
        if rows.is_empty() {
            // No row has this scope. But any erasure makes SQLite empty its log, which still holds the old quotes.
            cleanup.batch.erase_scope(Table::Events, ERASED);
            return Ok((None, Cleanup { effect: Effect::QuotesErased(self.erasure), ..cleanup }));
        }
        Ok(blocking::run_behind(move || {
            for row in &rows {
                self.visit(row, &mut cleanup);
            }
            (Some(self), cleanup)
        })
        .await)
    }

    fn visit(&mut self, row: &Row, cleanup: &mut Cleanup) {
        self.reached = rows::key_number(&row.key).unwrap_or(0);
        let Ok(mut event) = decode::<Event>(&row.value) else { return };
        let Some(channel) = &event.channel else { return };
        if event.kind == ERASED {
            self.erased.insert(channel.clone());
        } else if self.erased.contains(channel) && has_quotes(&event) {
            end_before_quote(&mut event);
            event.details.insert(REASONS.to_owned(), Value::Array(Vec::new()));
            let value = rows::encode(&event);
            let size_bytes = row.value.len().saturating_sub(value.len()) as u64;
            cleanup.freed.push(Freed { cursor: event.cursor, kind: event.kind, size_bytes });
            cleanup.batch.put(Table::Events, EVENTS, row.key.clone(), value);
        }
    }
}
