//! Who did what, and what the center decided.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use deltafan_api::{EventList, EventsQuery};
use http::StatusCode;
use tokio::time::{Instant, sleep_until};

use crate::active::draining_refusal;
use crate::api::Api;
use crate::api::caller::{Caller, Publisher, Viewer};
use crate::api::input::Query;
use crate::api::response::{ApiResult, ErrorResponse, json};
use crate::api::viewers;

const LONGEST_TIMEOUT_SECONDS: u32 = 600;
/// The largest whole number that every JSON reader keeps exact.
const LAST_CURSOR: u64 = (1 << 53) - 1;

/// Lists the events within the token's scope, in order.
#[utoipa::path(get, path = "/v1/events", tag = "events",
    params(EventsQuery),
    responses((status = 200, description = "One page.", body = EventList)))]
pub(in crate::api) async fn list_events(
    caller: Caller<Viewer>,
    Query(mut query): Query<EventsQuery>,
    State(api): State<Arc<Api>>,
) -> ApiResult {
    query.channel.iter().try_for_each(|channel| caller.claims.require_channel(channel))?;
    if query.after.max(query.before) > Some(LAST_CURSOR) {
        return Err(ErrorResponse::bad_request(format!("a cursor is at most {LAST_CURSOR}")));
    }
    let timeout = query.timeout.unwrap_or(0);
    if timeout > LONGEST_TIMEOUT_SECONDS {
        return Err(ErrorResponse::bad_request(format!(
            "timeout is at most {LONGEST_TIMEOUT_SECONDS} seconds"
        )));
    }
    let (center, may_wait) = (&caller.center, timeout > 0 && !query.newest_first && query.before.is_none());
    let _call =
        if may_wait { &center.quotas.waits } else { &center.quotas.reads }.take(&caller.claims.id, 1)?;
    let deadline = Instant::now() + Duration::from_secs(timeout.into());
    loop {
        let mut page = center.events.page(&caller.scope(), &query).await?;
        if !caller.is::<Publisher>() {
            viewers::withhold_from_events(&mut page.events, center, &caller.claims.id).await?;
        }
        if !may_wait || !page.events.is_empty() || deadline <= Instant::now() {
            return json(StatusCode::OK, page).await;
        }
        query.after = Some(page.next);
        tokio::select! {
            () = center.events.arrival_after(page.next) => {}
            () = sleep_until(deadline) => {}
            () = center.term.ended() => return json(StatusCode::OK, page).await,
            () = api.draining.cancelled() => return Err(draining_refusal().into()),
        }
        // The token may have been revoked meanwhile.
        center.tokens.verifier().recheck(&caller.claims, std::time::SystemTime::now())?;
    }
}
