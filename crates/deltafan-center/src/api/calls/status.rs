//! How far versions have got, and what the edges really hold.

use std::sync::Arc;

use axum::extract::{Request, State};
use deltafan_api::{
    Audit, AuditRequest, Convergence, EdgeList, EdgesQuery, MessageResults, PrefixQuery, PrefixStatus,
    ResultsQuery, Retried, RetryQuery, Status, StatusQuery, VersionQuery, Why, WhyQuery,
};

use super::{MessagePath, to_its_end};
use crate::active::Kept;
use crate::api::Api;
use crate::api::caller::{Caller, ChannelCaller, Publisher, Viewer};
use crate::api::input::{NoQuery, Path, Query};
use crate::api::openapi::ChannelPath;
use crate::api::response::{ApiResult, ErrorResponse, of_reply};
use crate::api::upload::SizeLimit;
use crate::machine;
use crate::machine::{Read, Reply};
use crate::new_event::{NewEvent, Pace, counted};

/// Counts the edges in each state, perhaps after waiting for acks.
#[utoipa::path(get, path = "/v1/channels/{channel}/status", tag = "status",
    params(ChannelPath, StatusQuery),
    responses((status = 200, description = "The counts.", body = Status)))]
pub(in crate::api) async fn get_status(
    caller: ChannelCaller<Viewer>,
    Query(query): Query<StatusQuery>,
) -> ApiResult {
    caller.read(Read::Status(query)).await
}

/// Lists a channel's edges.
#[utoipa::path(get, path = "/v1/channels/{channel}/edges", tag = "status",
    params(ChannelPath, EdgesQuery),
    responses((status = 200, description = "One page.", body = EdgeList)))]
pub(in crate::api) async fn list_edges(
    caller: ChannelCaller<Viewer>,
    Query(query): Query<EdgesQuery>,
) -> ApiResult {
    caller.read(Read::Edges(query)).await
}

/// Groups the edges that lag by relay, label and reason.
#[utoipa::path(get, path = "/v1/channels/{channel}/why", tag = "status",
    params(ChannelPath, WhyQuery),
    responses((status = 200, description = "The groups.", body = Why)))]
pub(in crate::api) async fn why(caller: ChannelCaller<Viewer>, Query(query): Query<WhyQuery>) -> ApiResult {
    caller.read(Read::Why(query)).await
}

/// Gives a message's outcome and output on each edge.
#[utoipa::path(get, path = "/v1/channels/{channel}/messages/{number}/results", tag = "status",
    params(ChannelPath, MessagePath, ResultsQuery),
    responses((status = 200, description = "The counts, and one page.", body = MessageResults)))]
pub(in crate::api) async fn results(
    caller: ChannelCaller<Viewer>,
    Path(MessagePath { number }): Path<MessagePath>,
    Query(query): Query<ResultsQuery>,
) -> ApiResult {
    caller.read(Read::Results(number, query)).await
}

/// Has the online edges that failed the newest version try it again.
#[utoipa::path(post, path = "/v1/channels/{channel}/retry", tag = "status",
    params(ChannelPath, RetryQuery),
    responses((status = 200, description = "How many were told.", body = Retried)))]
pub(in crate::api) async fn retry(
    caller: ChannelCaller<Publisher>,
    Query(query): Query<RetryQuery>,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    // Ignoring a selection in the body would retry every edge.
    if !api.uploads.raw(&caller, request, SizeLimit::COMMAND).await?.body.is_empty() {
        return Err(ErrorResponse::bad_request(
            "this call takes no body; give edge and label in the query".to_owned(),
        ));
    }
    let retry = async move {
        let (center, channel) = (&caller.center, &caller.channel);
        let request = machine::Request::Read(channel.clone(), Read::Retry(query.clone()));
        let call = center.ask(&caller.claims.id, request, Kept::default());
        let event = |deed| {
            NewEvent::new("edges.retried", deed).by(&caller.actor()).on(channel).with("selection", &query)
        };
        let describe = |reply: &Reply| {
            let Reply::Retried(Retried { version, retried, .. }) = reply else { return None };
            let deed =
                format!("asked {} to try version {version} of {channel} again", counted(*retried, "edge"));
            Some(event(deed).of_version(*version).with("retried", retried))
        };
        center
            .events
            .record_around(event(format!("asked edges to try {channel} again")), call, describe)
            .await
    };
    of_reply(to_its_end(retry).await?).await
}

/// Gives a version's acks over time.
#[utoipa::path(get, path = "/v1/channels/{channel}/convergence", tag = "status",
    params(ChannelPath, VersionQuery),
    responses((status = 200, description = "The curve.", body = Convergence)))]
pub(in crate::api) async fn convergence(
    caller: ChannelCaller<Viewer>,
    Query(query): Query<VersionQuery>,
) -> ApiResult {
    caller.read(Read::Convergence(query.version)).await
}

/// Sums the status of every channel with a prefix.
#[utoipa::path(get, path = "/v1/status", tag = "status",
    params(PrefixQuery),
    responses((status = 200, description = "The sum, and the channels that lag.", body = PrefixStatus)))]
pub(in crate::api) async fn prefix_status(
    caller: Caller<Viewer>,
    Query(query): Query<PrefixQuery>,
) -> ApiResult {
    caller.ask(machine::Request::PrefixStatus(caller.scope(), query)).await
}

/// Asks every online edge what it has really applied, and repairs those that drifted.
#[utoipa::path(post, path = "/v1/channels/{channel}/audit", tag = "status",
    params(ChannelPath),
    request_body = Option<AuditRequest>,
    responses((status = 200, description = "What the edges reported in time.", body = Audit)))]
pub(in crate::api) async fn run_audit(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let request = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?.body;
    caller.read(Read::Info).await?;
    let event = NewEvent::new("audit.started", format!("started an audit of {}", caller.channel));
    _ = caller.center.events.record(event.by(&caller.actor()).on(&caller.channel).paced(Pace::STREAM)).await;
    caller.read(Read::Audit(request)).await
}

/// Gives the newest audit since this center became active.
#[utoipa::path(get, path = "/v1/channels/{channel}/audit", tag = "status",
    params(ChannelPath),
    responses((status = 200, description = "The audit.", body = Audit)))]
pub(in crate::api) async fn last_audit(caller: ChannelCaller<Viewer>, _: NoQuery) -> ApiResult {
    caller.read(Read::LastAudit).await
}
