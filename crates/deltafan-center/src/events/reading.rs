//! Reading events, a page at a time.

use std::time::Duration;

use deltafan_api::{ErrorCode, Event, EventList, EventsQuery, Refusal, page_rows};
use tokio::time::sleep;
use wildmatch::WildMatch;

use super::journal::EVENTS;
use super::types::families_matching;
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
/// A reader that is up to date looks again no sooner, so that it costs little on a busy center.
const REST: Duration = Duration::from_millis(20);
/// The types without a channel that every reader may see, as they see the relays.
const FOR_ALL: [&str; 2] = ["relay.", "center."];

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
        let (newest, after, limit) = (self.newest(), query.after.unwrap_or(0), page_rows(query.limit));
        if after > newest {
            let message = format!("no event has reached the cursor {after}; it may be another center's");
            return Err(Refusal::new(ErrorCode::CursorGone, message));
        }
        let is_wanted = matcher(scope, query)?;
        // A page has no gaps, so it reaches back only as far as every family that it asks for does.
        let families = families_matching(query.types.as_deref().unwrap_or("*"));
        // Both ends are exclusive.
        let mut range =
            (after.max(self.dropped_of(&families)), query.before.unwrap_or(u64::MAX).min(newest + 1));
        let (start, mut events, mut more) = (range.0, Vec::new(), true);
        for _ in 0..MAX_SCANS {
            let most_rows = if events.is_empty() && limit < SCAN_ROWS / 4 { limit * 4 } else { SCAN_ROWS };
            let rows = self.scan(range, most_rows, query.newest_first).await?;
            more = !rows.is_empty();
            let decoded = blocking::run(move || rows.iter().map(|row| decode(&row.value)).collect());
            let decoded: Result<Vec<Event>, _> = decoded.await;
            for event in decoded? {
                if is_wanted(&event) && events.len() == limit {
                    return self.unless_dropped(query, &families, start, list(events, range, true, query));
                }
                *(if query.newest_first { &mut range.1 } else { &mut range.0 }) = event.cursor;
                events.extend(Some(event).filter(&is_wanted));
            }
            more &= range.0 + 1 < range.1;
            if !more {
                break;
            }
        }
        self.unless_dropped(query, &families, start, list(events, range, more, query))
    }

    /// Call it after reading, since events may be dropped meanwhile. `start` is where the reading began.
    fn unless_dropped(
        &self,
        query: &EventsQuery,
        families: &[&str],
        start: u64,
        list: EventList,
    ) -> Result<EventList, Refusal> {
        match (query.after.filter(|after| *after > 0), self.dropped_of(families)) {
            (Some(after), dropped) if after < dropped => {
                let message = format!(
                    "some events after the cursor {after} are no longer kept; read from the oldest that is, with \
                     the cursor 0"
                );
                Err(Refusal::new(ErrorCode::CursorGone, message))
            }
            (None, dropped) if start < dropped && !query.newest_first => {
                let events = list.events.into_iter().filter(|event| event.cursor > dropped).collect();
                Ok(EventList { events, next: list.next.max(dropped), ..list })
            }
            _ => Ok(list),
        }
    }

    /// The first or last rows between two cursors, neither included.
    pub(super) async fn scan(
        &self,
        (after, before): (u64, u64),
        most_rows: usize,
        newest_first: bool,
    ) -> Result<Vec<Row>, Refusal> {
        if after + 1 >= before {
            return Ok(Vec::new());
        }
        let scan = Scan::range(Table::Events, EVENTS, rows::number_key(after + 1), rows::number_key(before));
        let page = if newest_first { Scan::last_page } else { Scan::first_page };
        let _turn = self.reads.acquire().await;
        Ok(self.store.scan(page(scan, most_rows, SCAN_BYTES)).await?.rows)
    }
}

fn list(events: Vec<Event>, (after, before): (u64, u64), more: bool, query: &EventsQuery) -> EventList {
    EventList { events, next: if query.newest_first { before } else { after }, more }
}

fn matcher(scope: &Scope, query: &EventsQuery) -> Result<impl Fn(&Event) -> bool, Refusal> {
    let types = query.types.as_deref().unwrap_or("*");
    if types.len() > MAX_TYPES_BYTES {
        return Err(Refusal::new(
            ErrorCode::BadRequest,
            format!("type takes at most {MAX_TYPES_BYTES} bytes"),
        ));
    }
    let types: Vec<_> = types.split(',').map(|it| WildMatch::new(it.trim())).collect();
    Ok(move |event: &Event| {
        let may_see = match &event.channel {
            Some(channel) => scope.covers(channel),
            None => matches!(scope, Scope::All) || FOR_ALL.iter().any(|it| event.kind.starts_with(it)),
        };
        may_see
            && (query.channel.is_none() || query.channel == event.channel)
            && types.iter().any(|it| it.matches(&event.kind))
    })
}
