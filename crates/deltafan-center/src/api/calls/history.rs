//! A channel's earlier versions.

use std::sync::Arc;

use axum::extract::{Request, State};
use deltafan_api::{Diff, DiffQuery, EraseRequest, ErrorCode, History, HistoryQuery, Published};

use super::{calls, run_to_end};
use crate::api::Api;
use crate::api::caller::{ChannelCaller, Publisher, Viewer};
use crate::api::input::{NoQuery, Query};
use crate::api::openapi::{ChannelPath, IdempotencyHeader};
use crate::api::refusal::{ApiResult, ErrorResponse};
use crate::api::reply::Reply;
use crate::api::routes::Routes;
use crate::api::upload::SizeLimit;
use crate::api::viewers::{ForViewers, Quote};
use crate::machine::{Read, Write};

pub(super) fn routes() -> Routes {
    calls!(list_versions, diff, erase)
}

/// Lists versions, newest first.
#[utoipa::path(get, path = "/v1/channels/{channel}/versions", tag = "history",
    params(ChannelPath, HistoryQuery),
    responses((status = 200, description = "One page.", body = History)))]
async fn list_versions(
    caller: ChannelCaller<Viewer>,
    Query(query): Query<HistoryQuery>,
) -> ApiResult<Reply<History>> {
    caller.read(Read::history(query)).await
}

impl ForViewers for History {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        let mut quotes = Vec::new();
        for version in &mut self.versions {
            version.digest = None;
            quotes.extend(Quote::of_reasons(&mut version.reasons));
        }
        quotes
    }
}

/// Compares two versions. A viewer sees which keys differ, but no text.
#[utoipa::path(get, path = "/v1/channels/{channel}/diff", tag = "history",
    params(ChannelPath, DiffQuery),
    responses((status = 200, description = "One page.", body = Diff)))]
async fn diff(caller: ChannelCaller<Viewer>, Query(query): Query<DiffQuery>) -> ApiResult<Reply<Diff>> {
    caller.read(Read::diff(query, caller.claims.role)).await
}

impl ForViewers for Diff {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        for key in &mut self.keys {
            key.old_bytes = None;
            key.new_bytes = None;
            key.text = None;
        }
        Vec::new()
    }
}

/// Erases earlier versions from the center, the relays and the edges, by a version with the same content.
#[utoipa::path(post, path = "/v1/channels/{channel}/erase", tag = "history",
    params(ChannelPath, IdempotencyHeader),
    request_body = EraseRequest,
    responses((status = 201, description = "The version is durable.", body = Published)))]
async fn erase(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Published>> {
    let upload = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?;
    let upload = upload.map(|EraseRequest { before }| Write::erase(before));
    run_to_end(async move {
        let reply = caller.write_version(upload).await?;
        let in_use = caller.center.blobs_in_use(caller.channel.clone());
        if let Err(cause) = caller.center.blobs.collect_erased(&caller.channel, in_use).await {
            let message =
                format!("the versions are gone, but large values may remain; repeat the call: {cause}");
            return Err(ErrorResponse::new(ErrorCode::OutcomeUnknown, message));
        }
        Ok(reply)
    })
    .await
}
