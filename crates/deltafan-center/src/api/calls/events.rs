//! Who did what, and what the center decided.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::extract::State;
use deltafan_api::{EventList, EventsQuery};
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::calls;
use crate::active::draining_refusal;
use crate::api::Api;
use crate::api::caller::{Caller, Viewer};
use crate::api::input::Query;
use crate::api::refusal::{ApiResult, ErrorResponse};
use crate::api::reply::Reply;
use crate::api::routes::Routes;
use crate::api::viewers::{ForViewers, Quote};
use crate::events::end_before_quote;

const LONGEST_TIMEOUT_SECONDS: u32 = 600;
/// The largest whole number that every JSON reader keeps exact.
const LAST_CURSOR: u64 = (1 << 53) - 1;

pub(super) fn routes() -> Routes {
    calls!(list_events)
}

/// Lists the events within the token's scope, in order.
#[utoipa::path(get, path = "/v1/events", tag = "events",
    params(EventsQuery),
    responses((status = 200, description = "One page.", body = EventList)))]
async fn list_events(
    caller: Caller<Viewer>,
    Query(mut query): Query<EventsQuery>,
    State(api): State<Arc<Api>>,
) -> ApiResult<Reply<EventList>> {
    if let Some(channel) = &query.channel {
        caller.claims.require_channel(channel)?;
    }
    if query.after.max(query.before) > Some(LAST_CURSOR) {
        return Err(ErrorResponse::bad_request(format!("a cursor is at most {LAST_CURSOR}")));
    }
    let timeout_seconds = query.timeout.unwrap_or(0);
    if timeout_seconds > LONGEST_TIMEOUT_SECONDS {
        let message = format!("timeout is at most {LONGEST_TIMEOUT_SECONDS} seconds");
        return Err(ErrorResponse::bad_request(message));
    }

    // This call reads the store and makes no request of the state machine, so it takes its quota itself.
    let center = &caller.center;
    let may_wait = timeout_seconds > 0 && !query.newest_first && query.before.is_none();
    let quota = if may_wait { &center.quotas.waits } else { &center.quotas.reads };
    let _permit = quota.take(&caller.claims.id, 1)?;

    let deadline = Instant::now() + Duration::from_secs(timeout_seconds.into());
    loop {
        let page = center.events.page(&caller.scope(), &query).await?;
        if !may_wait || !page.events.is_empty() || deadline <= Instant::now() {
            return caller.reply(page).await;
        }
        query.after = Some(page.next);
        tokio::select! {
            () = center.events.arrival_after(page.next) => {}
            () = sleep_until(deadline) => {}
            () = center.term.ended() => return caller.reply(page).await,
            () = api.draining.cancelled() => return Err(draining_refusal().into()),
        }
        // The token may have been revoked meanwhile.
        center.tokens.verifier().recheck(&caller.claims, SystemTime::now())?;
    }
}

/// Events are censored as they are read, because one may be from before its channel was made secret.
impl ForViewers for EventList {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        let mut quotes = Vec::new();
        for event in &mut self.events {
            end_before_quote(event);
            let Some(channel) = &event.channel else { continue };
            let Some(Value::Array(reasons)) = event.details.get_mut("reasons") else { continue };
            for reason in reasons {
                if let Some(Value::String(text)) = reason.get_mut("reason") {
                    quotes.push(Quote::about(channel, text));
                }
            }
        }
        quotes
    }
}
