//! Taking one webhook through the events in order, and remembering how far it has got.

use std::ops::ControlFlow;
use std::time::{Duration, Instant, SystemTime};

use deltafan_api::{ErrorCode, Event, EventList, EventsQuery, Refusal};
use http::StatusCode;
use reqwest::Url;
use sha2::{Digest, Sha256};
use tokio::time::sleep;

use super::request::Poster;
use super::verdict::Verdict;
use crate::events::{Events, TypeFilter, decode};
use crate::machine::Scope;
use crate::metrics::Metrics;
use crate::new_event::NewEvent;
use crate::rows;
use crate::store::{Batch, Table, Term};

/// The pause after a failed post starts at this, and doubles each time.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const PAUSE_AFTER_FAILED_READ: Duration = Duration::from_secs(1);
/// While the cursor passes only events that the webhook does not want, it is stored no more often than this.
const IDLE_SAVE_PERIOD: Duration = Duration::from_secs(10);
const REFUSED: &str = "webhook.refused";

/// One webhook, during one term.
pub(super) struct Follower<'a> {
    pub(super) url: &'a Url,
    /// The patterns of the types that it wants, with commas between them.
    pub(super) types: &'a str,
    pub(super) poster: &'a Poster,
    pub(super) events: &'a Events,
    pub(super) term: &'a Term,
    pub(super) metrics: &'a Metrics,
}

impl Follower<'_> {
    /// Posts every event after `cursor`. Returns only if the receiver wants no further event.
    pub(super) async fn run(self, mut cursor: u64) {
        let families = TypeFilter::new(self.types).families();
        let mut saved_at = Instant::now();
        loop {
            self.events.arrival_after(cursor).await;
            let page = match self.page_after(cursor, &families).await {
                Ok(page) => page,
                Err(error) => {
                    // If events were dropped during the reading, the next round tells the receiver so.
                    if error.code != ErrorCode::CursorGone {
                        tracing::warn!(webhook = self.origin(), %error, "cannot read the webhook's events yet");
                    }
                    sleep(PAUSE_AFTER_FAILED_READ).await;
                    continue;
                }
            };
            for event in &page.events {
                if self.deliver(event).await.is_break() {
                    // The next center tries once more, from this event on.
                    return save_cursor(self.events, self.url, cursor).await;
                }
                cursor = event.cursor;
            }
            cursor = page.next;
            if !page.events.is_empty() || saved_at.elapsed() >= IDLE_SAVE_PERIOD {
                save_cursor(self.events, self.url, cursor).await;
                saved_at = Instant::now();
            }
        }
    }

    /// The next events to post. If some were dropped before their turn, the page holds only a notice of that.
    async fn page_after(&self, cursor: u64, families: &[&str]) -> Result<EventList, Refusal> {
        let dropped = self.events.dropped_of(families);
        if cursor < dropped {
            tracing::warn!(webhook = self.origin(), "events were dropped before the webhook had taken them");
            let missed = NewEvent::new("webhook.missed", "dropped events before this webhook had taken them");
            let missed = Event { cursor: dropped, ..missed.happened(SystemTime::now().into()) };
            return Ok(EventList { events: vec![missed], next: dropped, more: true });
        }
        let query =
            EventsQuery { after: Some(cursor), types: Some(self.types.to_owned()), ..Default::default() };
        self.events.page(&Scope::All, &query).await
    }

    /// Tries until the receiver takes the event or refuses it for good. Breaks if it wants no further event.
    async fn deliver(&self, event: &Event) -> ControlFlow<()> {
        let mut pause = FIRST_PAUSE;
        let mut last_fault = None;
        loop {
            let mut wait = pause;
            // If this process was paused, another center may have taken over and be posting later events.
            if self.term.is_current() {
                let verdict = self.poster.post(self.url, event).await;
                if verdict == Verdict::Taken {
                    self.metrics.count_webhook_event();
                } else {
                    self.metrics.count_webhook_failure();
                }
                match verdict {
                    Verdict::Taken => break,
                    Verdict::Refused(status) => {
                        self.record_refusal(event, status).await;
                        return ControlFlow::Continue(());
                    }
                    Verdict::Gone => {
                        self.record_gone().await;
                        return ControlFlow::Break(());
                    }
                    Verdict::Failed { cause, retry_after } => {
                        if last_fault.as_ref() != Some(&cause) {
                            tracing::warn!(
                                webhook = self.origin(),
                                fault = cause,
                                "a webhook fails; its events wait"
                            );
                        }
                        last_fault = Some(cause);
                        wait = wait.max(retry_after);
                    }
                }
            }
            sleep(wait).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
        if last_fault.is_some() {
            tracing::info!(webhook = self.origin(), "the webhook works again");
        }
        ControlFlow::Continue(())
    }

    /// The record is stored before the webhook's cursor passes the event, or as soon as the store works again.
    async fn record_refusal(&self, refused: &Event, status: StatusCode) {
        let webhook = self.origin();
        let Event { cursor, kind, .. } = refused;
        tracing::warn!(webhook, cursor, kind, %status, "a webhook refused an event, which is passed over");
        // If the receiver refused these records too, recording that would make new ones without end.
        if kind != REFUSED {
            let deed = format!(
                "passed over the event {cursor} ({kind}), which the webhook at {webhook} refused with {status}"
            );
            let event = NewEvent::new(REFUSED, deed).with("webhook", webhook).with("status", status.as_u16());
            _ = self.events.record(event.with("cursor", cursor).with("type", kind)).await;
        }
    }

    async fn record_gone(&self) {
        let webhook = self.origin();
        tracing::warn!(
            webhook,
            "a webhook responded with 410 Gone; it gets no more posts until the center restarts"
        );
        let deed = format!("stopped posting to the webhook at {webhook}, which responded with 410 Gone");
        _ = self.events.record(NewEvent::new("webhook.gone", deed).with("webhook", webhook)).await;
    }

    /// The webhook as logs and events name it. The rest of a chat tool's URL is a secret.
    fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }
}

/// The cursor of the webhook at `url`. A new webhook starts from the newest event.
pub(super) async fn load_cursor(events: &Events, url: &Url) -> Result<u64, Refusal> {
    match events.store().get(Table::Webhooks, "", &row_key(url)).await? {
        Some(stored) => Ok(decode::<u64>(&stored)?.min(events.newest())),
        None => {
            let cursor = events.newest();
            save_cursor(events, url, cursor).await;
            Ok(cursor)
        }
    }
}

/// A failure is ignored, since it only makes the next center deliver some events again.
async fn save_cursor(events: &Events, url: &Url, cursor: u64) {
    let mut batch = Batch::new();
    batch.put(Table::Webhooks, "", row_key(url), rows::encode(&cursor));
    _ = events.store().commit(batch).await;
}

fn row_key(url: &Url) -> Vec<u8> {
    Sha256::digest(url.as_str()).to_vec()
}
