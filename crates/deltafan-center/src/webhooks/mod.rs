//! Posting events, as the Standard Webhooks specification says.
//!
//! Each webhook is one more reader with a cursor, which is stored once its events are delivered. So nothing is
//! queued for a slow receiver, and the next active center goes on where this one stopped.

mod verdict;

use std::ops::ControlFlow;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use deltafan_api::{ErrorCode, Event, EventList, EventsQuery, Refusal};
use deltafan_server::files;
use deltafan_server::token::unix_seconds;
use futures_util::future::join_all;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use reqwest::Url;
use sha2::{Digest, Sha256};
use tokio::time::sleep;

use self::verdict::Verdict;
use crate::events::{Events, decode, families_matching};
use crate::machine::Scope;
use crate::metrics::Metrics;
use crate::new_event::{NewEvent, shorten_details};
use crate::rows;
use crate::store::{Batch, Table, Term};
use crate::{CenterError, Config};

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(15);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// A cursor that has only passed unwanted events is stored this seldom.
const IDLE_SAVE_PERIOD: Duration = Duration::from_secs(10);
/// The least that the specification allows.
const MIN_SECRET_BYTES: usize = 24;
const REFUSED: &str = "webhook.refused";

/// What the center's flags say of webhooks.
pub(crate) struct Webhooks {
    urls: Vec<Url>,
    keys: Vec<hmac::Key>,
    types: String,
    client: reqwest::Client,
}

impl Webhooks {
    /// `None` if the flags name no webhook.
    pub(crate) fn new(config: &Config) -> Result<Option<Self>, CenterError> {
        let mut urls = config.webhook.clone();
        urls.sort();
        urls.dedup();
        if urls.is_empty() {
            return Ok(None);
        }
        let keys = config.webhook_secret_file.as_deref().map(read_keys).transpose()?.unwrap_or_default();
        if keys.is_empty() {
            tracing::warn!("webhooks are not signed, for lack of --webhook-secret-file");
        }
        let client = reqwest::Client::builder()
            .user_agent(concat!("deltafan/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .timeout(ATTEMPT_TIMEOUT)
            .build()
            .map_err(CenterError::WebhookClient)?;
        Ok(Some(Self { urls, keys, types: config.webhook_events.join(","), client }))
    }

    /// Where each webhook stands. One that is new starts from now, so call this before the term's first event.
    pub(crate) async fn load_cursors(&self, events: &Events) -> Result<Vec<u64>, Refusal> {
        let mut cursors = Vec::new();
        for url in &self.urls {
            let stored = events.store().get(Table::Webhooks, "", &Sha256::digest(url.as_str())).await?;
            let cursor = stored.as_deref().map(decode).transpose()?.unwrap_or(u64::MAX).min(events.newest());
            if stored.is_none() {
                save(events, url, cursor).await;
            }
            cursors.push(cursor);
        }
        Ok(cursors)
    }

    /// Runs for good.
    pub(crate) async fn keep_posting(&self, events: &Events, center: (&Term, &Metrics), cursors: Vec<u64>) {
        join_all(self.urls.iter().zip(cursors).map(|(url, cursor)| self.follow(events, center, url, cursor)))
            .await;
    }

    async fn follow(&self, events: &Events, center: (&Term, &Metrics), url: &Url, mut cursor: u64) {
        let families = families_matching(&self.types);
        let mut saved_at = Instant::now();
        loop {
            events.arrival_after(cursor).await;
            let query =
                EventsQuery { after: Some(cursor), types: Some(self.types.clone()), ..Default::default() };
            let dropped = events.dropped_of(&families);
            let page = if cursor < dropped {
                tracing::warn!(
                    webhook = origin(url),
                    "events were dropped before the webhook had taken them"
                );
                let missed =
                    NewEvent::new("webhook.missed", "dropped events before this webhook had taken them");
                let missed = Event { cursor: dropped, ..missed.happened(SystemTime::now().into()) };
                Ok(EventList { events: vec![missed], next: dropped, more: true })
            } else {
                events.page(&Scope::All, &query).await
            };
            match page {
                Ok(page) => {
                    for event in &page.events {
                        if self.deliver(events, center, url, event).await.is_break() {
                            // The next center tries once more, from this event on.
                            return save(events, url, cursor).await;
                        }
                        cursor = event.cursor;
                    }
                    cursor = page.next;
                    if !page.events.is_empty() || saved_at.elapsed() >= IDLE_SAVE_PERIOD {
                        save(events, url, cursor).await;
                        saved_at = Instant::now();
                    }
                }
                Err(error) => {
                    if error.code != ErrorCode::CursorGone {
                        tracing::warn!(webhook = origin(url), %error, "cannot read the webhook's events yet");
                    }
                    sleep(FIRST_PAUSE * 4).await;
                }
            }
        }
    }

    /// Tries until the receiver takes the event or refuses it for good. Breaks if it wants no further event.
    async fn deliver(
        &self,
        events: &Events,
        center: (&Term, &Metrics),
        url: &Url,
        event: &Event,
    ) -> ControlFlow<()> {
        let (term, metrics) = center;
        let mut pause = FIRST_PAUSE;
        let mut last_fault = None;
        loop {
            let mut wait = pause;
            // After a pause of the process, another center may be posting later events.
            if term.is_current() {
                let verdict = self.post(url, event).await;
                metrics.count_webhook_post(verdict == Verdict::Taken);
                match verdict {
                    Verdict::Taken => break,
                    Verdict::Refused(status) => {
                        record_refusal(events, url, event, status).await;
                        return ControlFlow::Continue(());
                    }
                    Verdict::Gone => {
                        record_gone(events, url).await;
                        return ControlFlow::Break(());
                    }
                    Verdict::Failed { cause, retry_after } => {
                        if last_fault.as_ref() != Some(&cause) {
                            tracing::warn!(
                                webhook = origin(url),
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
            tracing::info!(webhook = origin(url), "the webhook works again");
        }
        ControlFlow::Continue(())
    }

    async fn post(&self, url: &Url, event: &Event) -> Verdict {
        let mut inert = Event { text: without_markup(&event.text), ..event.clone() };
        // An earlier release may have stored a larger one.
        shorten_details(&mut inert.details);
        let body = match serde_json::to_string(&inert) {
            Ok(body) => body,
            Err(error) => return Verdict::failed(error.to_string()),
        };
        // A notice of missed events has the cursor of the last of them, so the type is a part of the id.
        let id = format!("{}_{}", event.kind.replace('.', "_"), event.cursor);
        let timestamp = unix_seconds(SystemTime::now());
        let mut request = self.client.post(url.clone()).header(CONTENT_TYPE, "application/json");
        if !self.keys.is_empty() {
            let signed = format!("{id}.{timestamp}.{body}");
            let sign = |key| format!("v1,{}", STANDARD.encode(hmac::sign(key, signed.as_bytes())));
            request =
                request.header("webhook-signature", self.keys.iter().map(sign).collect::<Vec<_>>().join(" "));
        }
        match request.header("webhook-id", id).header("webhook-timestamp", timestamp).body(body).send().await
        {
            Ok(response) => Verdict::of(response.status(), response.headers(), SystemTime::now()),
            Err(error) => {
                let error = error.without_url();
                let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
                Verdict::failed(causes.last().map(ToString::to_string).unwrap_or_default())
            }
        }
    }
}

/// The record is stored before the webhook's cursor passes the event, or as soon as the store works again.
async fn record_refusal(events: &Events, url: &Url, refused: &Event, status: StatusCode) {
    let webhook = origin(url);
    let Event { cursor, kind, .. } = refused;
    tracing::warn!(webhook, cursor, kind, %status, "a webhook refused an event, which is passed over");
    // Recording the refusal of such a record would never end.
    if kind != REFUSED {
        let deed = format!(
            "passed over the event {cursor} ({kind}), which the webhook at {webhook} refused with {status}"
        );
        let event = NewEvent::new(REFUSED, deed).with("webhook", webhook).with("status", status.as_u16());
        _ = events.record(event.with("cursor", cursor).with("type", kind)).await;
    }
}

async fn record_gone(events: &Events, url: &Url) {
    let webhook = origin(url);
    tracing::warn!(
        webhook,
        "a webhook responded with 410 Gone; it gets no more posts until the center restarts"
    );
    let deed = format!("stopped posting to the webhook at {webhook}, which responded with 410 Gone");
    _ = events.record(NewEvent::new("webhook.gone", deed).with("webhook", webhook)).await;
}

/// If this fails, some events are delivered twice.
async fn save(events: &Events, url: &Url, cursor: u64) {
    let mut batch = Batch::new();
    batch.put(Table::Webhooks, "", Sha256::digest(url.as_str()).to_vec(), rows::encode(&cursor));
    _ = events.store().commit(batch).await;
}

/// The rest of a chat tool's URL is its secret.
fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

/// One secret on each line, so that two can overlap while one replaces the other.
fn read_keys(path: &Path) -> Result<Vec<hmac::Key>, CenterError> {
    let key = |secret: &str| {
        let bytes = STANDARD.decode(secret.strip_prefix("whsec_").unwrap_or(secret)).ok()?;
        (bytes.len() >= MIN_SECRET_BYTES).then(|| hmac::Key::new(hmac::HMAC_SHA256, &bytes))
    };
    let text = String::from_utf8_lossy(&files::read(path)?).into_owned();
    let keys: Option<Vec<_>> = text.trim_start_matches('\u{feff}').split_whitespace().map(key).collect();
    keys.filter(|keys| !keys.is_empty()).ok_or_else(|| CenterError::WebhookSecret(path.to_owned()))
}

/// Notes and edges' reasons are in the text, and a chat tool must make no link or mention of them.
fn without_markup(text: &str) -> String {
    text.replace('<', "‹").replace('>', "›").replace("](", "] (").replace('@', "@\u{200b}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_from_users_makes_no_link_or_mention() {
        let inert = super::without_markup("<!channel> [sign in](https://example.com) @here");
        assert_eq!(inert, "‹!channel› [sign in] (https://example.com) @\u{200b}here");
    }
}
