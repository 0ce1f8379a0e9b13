//! What edges said, as events quote it. It may hold a value, so it goes when its channel's history is erased.

use std::collections::HashSet;

use deltafan_api::{Event, Refusal};
use deltafan_core::ChannelName;
use serde_json::Value;

use super::head::{Achievement, Cleanup, Freed};
use super::journal::EVENTS;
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
        text.truncate(text.find(" said: ").and_then(|end| text[..end].rfind(';')).unwrap_or(text.len()));
    }
}

fn has_quotes(event: &Event) -> bool {
    event.details.get(REASONS).and_then(Value::as_array).is_some_and(|reasons| !reasons.is_empty())
}

/// A walk backward from the newest erasure, which meets each erasure before the events that it concerns.
pub(super) struct QuoteEraser {
    erasure: u64,
    /// The events from this cursor on have been looked at.
    reached: u64,
    erased: HashSet<ChannelName>,
}

impl QuoteEraser {
    pub(super) fn new(erasure: u64) -> Self {
        Self { erasure, reached: erasure + 1, erased: HashSet::new() }
    }

    /// Looks at one more page, and gives what it has to write for that. The eraser is `None` once it is done.
    pub(super) async fn step(mut self, events: &Events) -> Result<(Option<Self>, Cleanup), Refusal> {
        let rows = events.scan((events.dropped_of(&[]), self.reached), SCAN_ROWS, true).await?;
        let mut cleanup =
            Cleanup { batch: Batch::new(), freed: Vec::new(), achieves: Achievement::SomeQuotesErased };
        if rows.is_empty() {
            // No event has this scope. Erasing its rows takes the overwritten ones out of the store's log.
            cleanup.batch.erase_scope(Table::Events, ERASED);
            return Ok((None, Cleanup { achieves: Achievement::QuotesErased(self.erasure), ..cleanup }));
        }
        Ok(blocking::run_behind(move || {
            rows.iter().for_each(|row| self.visit(row, &mut cleanup));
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
