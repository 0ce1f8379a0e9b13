//! A channel's past.

use std::sync::Arc;

use axum::extract::{Request, State};
use deltafan_api::{Diff, DiffQuery, EraseRequest, ErrorCode, History, HistoryQuery, Published};

use crate::api::Api;
use crate::api::caller::{ChannelCaller, Publisher, Viewer};
use crate::api::input::{NoQuery, Query};
use crate::api::openapi::{ChannelPath, IdempotencyHeader};
use crate::api::response::{ApiResult, ErrorResponse};
use crate::api::upload::SizeLimit;
use crate::machine::{Read, Write};

/// Lists versions, newest first.
#[utoipa::path(get, path = "/v1/channels/{channel}/versions", tag = "history",
    params(ChannelPath, HistoryQuery),
    responses((status = 200, description = "One page.", body = History)))]
pub(in crate::api) async fn list_versions(
    caller: ChannelCaller<Viewer>,
    Query(query): Query<HistoryQuery>,
) -> ApiResult {
    caller.read(Read::History(query)).await
}

/// Compares two versions. A viewer sees which keys differ, but no text.
#[utoipa::path(get, path = "/v1/channels/{channel}/diff", tag = "history",
    params(ChannelPath, DiffQuery),
    responses((status = 200, description = "One page.", body = Diff)))]
pub(in crate::api) async fn diff(caller: ChannelCaller<Viewer>, Query(query): Query<DiffQuery>) -> ApiResult {
    caller.read(Read::Diff { query, with_text: caller.is::<Publisher>() }).await
}

/// Erases earlier versions from the center, the relays and the edges, by a version with the same content.
#[utoipa::path(post, path = "/v1/channels/{channel}/erase", tag = "history",
    params(ChannelPath, IdempotencyHeader),
    request_body = EraseRequest,
    responses((status = 201, description = "The version is durable.", body = Published)))]
pub(in crate::api) async fn erase(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let upload = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?;
    // A task of its own, so that it ends even if the caller goes.
    let erasing = tokio::spawn(async move {
        let response = caller.write(upload, |EraseRequest { before }| Write::Erase(before)).await?;
        let (center, channel) = (&caller.center, &caller.channel);
        let collected = center.blobs.collect_erased(channel, center.blobs_in_use(channel.clone())).await;
        collected.map(|()| response).map_err(|cause| {
            let message =
                format!("the versions are gone, but large values may remain; repeat the call: {cause}");
            ErrorResponse::new(ErrorCode::OutcomeUnknown, message)
        })
    });
    erasing.await.map_err(|cause| ErrorResponse::new(ErrorCode::OutcomeUnknown, cause.to_string()))?
}
