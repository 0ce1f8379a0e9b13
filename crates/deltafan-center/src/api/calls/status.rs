//! How far versions have got, and what the edges really hold.

use std::sync::Arc;

use axum::extract::{Request, State};
use deltafan_api::{
    Audit, AuditRequest, Convergence, EdgeList, EdgeState, EdgesQuery, MessageResults, PrefixQuery,
    PrefixStatus, ResultsQuery, Retried, RetryQuery, Status, StatusQuery, VersionQuery, Why, WhyQuery,
};

use super::{MessagePath, calls, run_to_end};
use crate::api::Api;
use crate::api::caller::{Caller, ChannelCaller, Publisher, Viewer};
use crate::api::input::{NoQuery, Path, Query};
use crate::api::openapi::ChannelPath;
use crate::api::refusal::{ApiResult, ErrorResponse};
use crate::api::reply::Reply;
use crate::api::routes::Routes;
use crate::api::upload::SizeLimit;
use crate::api::viewers::{ForViewers, Quote};
use crate::machine::{self, Read};
use crate::new_event::{NewEvent, Pace, counted};

pub(super) fn routes() -> Routes {
    calls!(get_status, list_edges, why, results, retry, convergence, prefix_status, last_audit, run_audit)
}

/// Counts the edges in each state, perhaps after waiting for acks.
#[utoipa::path(get, path = "/v1/channels/{channel}/status", tag = "status",
    params(ChannelPath, StatusQuery),
    responses((status = 200, description = "The counts.", body = Status)))]
async fn get_status(
    caller: ChannelCaller<Viewer>,
    Query(query): Query<StatusQuery>,
) -> ApiResult<Reply<Status>> {
    let status = caller.ask(machine::Request::status(caller.channel.clone(), query)).await?;
    caller.reply(status).await
}

impl ForViewers for Status {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        Quote::of_reasons(&mut self.reasons)
    }
}

/// Lists a channel's edges.
#[utoipa::path(get, path = "/v1/channels/{channel}/edges", tag = "status",
    params(ChannelPath, EdgesQuery),
    responses((status = 200, description = "One page.", body = EdgeList)))]
async fn list_edges(
    caller: ChannelCaller<Viewer>,
    Query(query): Query<EdgesQuery>,
) -> ApiResult<Reply<EdgeList>> {
    caller.read(Read::edges(query)).await
}

impl ForViewers for EdgeList {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        let texts = self.edges.iter_mut().flat_map(|edge| edge.reason.iter_mut().chain(&mut edge.result));
        texts.map(Quote::new).collect()
    }
}

/// Groups the edges that lag by relay, label and reason.
#[utoipa::path(get, path = "/v1/channels/{channel}/why", tag = "status",
    params(ChannelPath, WhyQuery),
    responses((status = 200, description = "The groups.", body = Why)))]
async fn why(caller: ChannelCaller<Viewer>, Query(query): Query<WhyQuery>) -> ApiResult<Reply<Why>> {
    caller.read(Read::why(query)).await
}

impl ForViewers for Why {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        // A group of failed edges is named by what they said. The center names the other groups itself.
        let failed = self.by_reason.iter_mut().filter(|group| group.state == EdgeState::Failed);
        failed.map(|group| Quote::new(&mut group.name)).collect()
    }
}

/// Gives a message's outcome and output on each edge.
#[utoipa::path(get, path = "/v1/channels/{channel}/messages/{number}/results", tag = "status",
    params(ChannelPath, MessagePath, ResultsQuery),
    responses((status = 200, description = "The counts, and one page.", body = MessageResults)))]
async fn results(
    caller: ChannelCaller<Viewer>,
    Path(MessagePath { number }): Path<MessagePath>,
    Query(query): Query<ResultsQuery>,
) -> ApiResult<Reply<MessageResults>> {
    caller.read(Read::results(number, query)).await
}

impl ForViewers for MessageResults {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        self.edges.iter_mut().filter_map(|edge| edge.output.as_mut()).map(Quote::new).collect()
    }
}

/// Has the online edges that failed the newest version try it again.
#[utoipa::path(post, path = "/v1/channels/{channel}/retry", tag = "status",
    params(ChannelPath, RetryQuery),
    responses((status = 200, description = "How many were told.", body = Retried)))]
async fn retry(
    caller: ChannelCaller<Publisher>,
    Query(query): Query<RetryQuery>,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Retried>> {
    // A body is refused, because ignoring a selection in it would retry every edge.
    if !api.uploads.raw(&caller, request, SizeLimit::COMMAND).await?.body.is_empty() {
        return Err(ErrorResponse::bad_request("this call takes no body; give edge and label in the query"));
    }
    run_to_end(async move {
        let channel = &caller.channel;
        let event = |text: String| {
            NewEvent::new("edges.retried", text).by(&caller.actor()).on(channel).with("selection", &query)
        };
        let attempt = event(format!("asked edges to try {channel} again"));
        let describe = |Retried { version, retried, .. }: &Retried| {
            let text =
                format!("asked {} to try version {version} of {channel} again", counted(*retried, "edge"));
            Some(event(text).of_version(*version).with("retried", retried))
        };
        let retrying = caller.ask(machine::Request::retry(channel.clone(), query.clone()));
        let retried = caller.center.events.record_around(attempt, retrying, describe).await?;
        caller.reply(retried).await
    })
    .await
}

/// Gives a version's acks over time.
#[utoipa::path(get, path = "/v1/channels/{channel}/convergence", tag = "status",
    params(ChannelPath, VersionQuery),
    responses((status = 200, description = "The curve.", body = Convergence)))]
async fn convergence(
    caller: ChannelCaller<Viewer>,
    Query(query): Query<VersionQuery>,
) -> ApiResult<Reply<Convergence>> {
    caller.read(Read::convergence(query.version)).await
}

/// A viewer sees all of it.
impl ForViewers for Convergence {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        Vec::new()
    }
}

/// Sums the status of every channel with a prefix.
#[utoipa::path(get, path = "/v1/status", tag = "status",
    params(PrefixQuery),
    responses((status = 200, description = "The sum, and the channels that lag.", body = PrefixStatus)))]
async fn prefix_status(
    caller: Caller<Viewer>,
    Query(query): Query<PrefixQuery>,
) -> ApiResult<Reply<PrefixStatus>> {
    let status = caller.ask(machine::Request::prefix_status(caller.scope(), query)).await?;
    caller.reply(status).await
}

/// A viewer sees all of it.
impl ForViewers for PrefixStatus {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        Vec::new()
    }
}

/// Asks every online edge what it has really applied, and repairs those that drifted.
#[utoipa::path(post, path = "/v1/channels/{channel}/audit", tag = "status",
    params(ChannelPath),
    request_body = Option<AuditRequest>,
    responses((status = 200, description = "What the edges reported in time.", body = Audit)))]
async fn run_audit(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Audit>> {
    let request = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?.body;
    let channel = &caller.channel;
    // This refuses a channel that does not exist, before an event says that its audit has started.
    caller.ask(machine::Request::read(channel.clone(), Read::info())).await?;
    let event = NewEvent::new("audit.started", format!("started an audit of {channel}"));
    _ = caller.center.events.record(event.by(&caller.actor()).on(channel).paced(Pace::STREAM)).await;
    let audit = caller.ask(machine::Request::audit(channel.clone(), request)).await?;
    caller.reply(audit).await
}

/// Gives the newest audit since this center became active.
#[utoipa::path(get, path = "/v1/channels/{channel}/audit", tag = "status",
    params(ChannelPath),
    responses((status = 200, description = "The audit.", body = Audit)))]
async fn last_audit(caller: ChannelCaller<Viewer>, _: NoQuery) -> ApiResult<Reply<Audit>> {
    caller.read(Read::last_audit()).await
}

impl ForViewers for Audit {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        for edge in &mut self.edges {
            edge.digest = None;
        }
        Vec::new()
    }
}
