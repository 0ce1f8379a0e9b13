//! Reading events, a page at a time.

use std::time::Duration;

use deltafan_api::{ErrorCode, Event, EventList, EventsQuery, Refusal, page_rows};
use deltafan_core::ChannelName;
use tokio::time::sleep;

use super::journal::EVENTS;
use super::types::TypeFilter;
use super::{Events, decode};
use crate::blocking;
use crate::machine::Scope;
use crate::rows;
use crate::store::{Row, Scan, Table};

const SCAN_ROWS: usize = 1024;
const SCAN_BYTES: usize = 1 << 20;
/// One call reads no more than this many scans, however few events match.
const MAX_SCANS: usize = 16;
const MAX_TYPES_BYTES: usize = 1024;
/// A reader that is up to date waits this long before it looks again, so that it costs little on a busy center.
const REST: Duration = Duration::from_millis(20);
/// The types without a channel that every reader may see, as they see the relays.
const FOR_ALL: [&str; 2] = ["relay.", "center."];
/// Until a page has its first event, a scan reads this many rows for each event that the caller wants.
const ROWS_PER_WANTED_EVENT: usize = 4;

/// The cursors between two others, neither of which is included.
#[derive(Clone, Copy)]
pub(super) struct Between {
    pub(super) after: u64,
    pub(super) before: u64,
}

#[derive(Clone, Copy)]
pub(super) enum Order {
    OldestFirst,
    NewestFirst,
}

impl Between {
    fn is_empty(self) -> bool {
        self.after + 1 >= self.before
    }

    /// Moves the end at which reading goes on past `cursor`.
    fn pass(&mut self, cursor: u64, order: Order) {
        match order {
            Order::OldestFirst => self.after = cursor,
            Order::NewestFirst => self.before = cursor,
        }
    }

    /// The cursor from which reading goes on.
    fn next(self, order: Order) -> u64 {
        match order {
            Order::OldestFirst => self.after,
            Order::NewestFirst => self.before,
        }
    }
}

/// Which events one call returns.
struct Selection<'a> {
    scope: &'a Scope,
    channel: Option<&'a ChannelName>,
    types: TypeFilter,
    order: Order,
    limit: usize,
}

impl<'a> Selection<'a> {
    fn new(scope: &'a Scope, query: &'a EventsQuery) -> Result<Self, Refusal> {
        let types = query.types.as_deref().unwrap_or("*");
        if types.len() > MAX_TYPES_BYTES {
            let message = format!("type takes at most {MAX_TYPES_BYTES} bytes");
            return Err(Refusal::new(ErrorCode::BadRequest, message));
        }
        Ok(Self {
            scope,
            channel: query.channel.as_ref(),
            types: TypeFilter::new(types),
            order: if query.newest_first { Order::NewestFirst } else { Order::OldestFirst },
            limit: page_rows(query.limit),
        })
    }

    fn includes(&self, event: &Event) -> bool {
        let may_see = match &event.channel {
            Some(channel) => self.scope.covers(channel),
            None => {
                matches!(self.scope, Scope::All) || FOR_ALL.iter().any(|start| event.kind.starts_with(start))
            }
        };
        let is_of_the_channel = self.channel.is_none() || self.channel == event.channel.as_ref();
        may_see && is_of_the_channel && self.types.matches(&event.kind)
    }
}

impl Events {
    pub(crate) fn newest(&self) -> u64 {
        *self.shared.newest.borrow()
    }

    /// The newest cursor that a reader of these families may find missing.
    pub(crate) fn dropped_of(&self, families: &[&str]) -> u64 {
        self.shared.journal.lock().dropped_of(families)
    }

    /// Waits until there is an event after `cursor`.
    pub(crate) async fn arrival_after(&self, cursor: u64) {
        if self.newest() <= cursor {
            sleep(REST).await;
            _ = self.shared.newest.subscribe().wait_for(|newest| *newest > cursor).await;
        }
    }

    /// One page of the events that `scope` may see. It does not wait for any.
    pub(crate) async fn page(&self, scope: &Scope, query: &EventsQuery) -> Result<EventList, Refusal> {
        let newest = self.newest();
        let after = query.after.unwrap_or(0);
        if after > newest {
            let message = format!("no event has reached the cursor {after}; it may be another center's");
            return Err(Refusal::new(ErrorCode::CursorGone, message));
        }
        let selection = Selection::new(scope, query)?;
        // A page has no gaps, so it reaches back only as far as every family that it asks for does.
        let families = selection.types.families();
        let range = Between {
            after: after.max(self.dropped_of(&families)),
            before: query.before.unwrap_or(u64::MAX).min(newest + 1),
        };
        let mut list = self.read(&selection, range).await?;

        // Events may have been dropped during the reading, so this is checked afterwards.
        let dropped = self.dropped_of(&families);
        let is_resuming = after > 0;
        if is_resuming && after < dropped {
            let message = format!(
                "some events after the cursor {after} are no longer kept; read from the oldest that is, with \
                 the cursor 0"
            );
            return Err(Refusal::new(ErrorCode::CursorGone, message));
        }
        if !is_resuming && range.after < dropped && !query.newest_first {
            // The caller asked for the oldest events that are kept, and those now begin later.
            list.events.retain(|event| event.cursor > dropped);
            list.next = list.next.max(dropped);
        }
        Ok(list)
    }

    /// Reads until the page is full, the range has ended, or the call has used up its scans.
    async fn read(&self, selection: &Selection<'_>, mut range: Between) -> Result<EventList, Refusal> {
        let Selection { order, limit, .. } = *selection;
        let mut events = Vec::new();
        for _ in 0..MAX_SCANS {
            let most_rows =
                if events.is_empty() { (limit * ROWS_PER_WANTED_EVENT).min(SCAN_ROWS) } else { SCAN_ROWS };
            let rows = self.scan(range, most_rows, order).await?;
            let found_nothing = rows.is_empty();
            let decoded: Result<Vec<Event>, Refusal> =
                blocking::run(move || rows.iter().map(|row| decode(&row.value)).collect()).await;
            for event in decoded? {
                let is_wanted = selection.includes(&event);
                if is_wanted && events.len() == limit {
                    return Ok(EventList { events, next: range.next(order), more: true });
                }
                range.pass(event.cursor, order);
                if is_wanted {
                    events.push(event);
                }
            }
            if found_nothing || range.is_empty() {
                return Ok(EventList { events, next: range.next(order), more: false });
            }
        }
        Ok(EventList { events, next: range.next(order), more: true })
    }

    /// One page of rows, from the end of the range at which `order` starts.
    pub(super) async fn scan(
        &self,
        range: Between,
        most_rows: usize,
        order: Order,
    ) -> Result<Vec<Row>, Refusal> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        let from = rows::number_key(range.after + 1);
        let scan = Scan::range(Table::Events, EVENTS, from, rows::number_key(range.before));
        let scan = match order {
            Order::OldestFirst => scan.first_page(most_rows, SCAN_BYTES),
            Order::NewestFirst => scan.last_page(most_rows, SCAN_BYTES),
        };
        let _turn = self.reads.acquire().await;
        Ok(self.store.scan(scan).await?.rows)
    }
}
