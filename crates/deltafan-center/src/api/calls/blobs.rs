//! Large values, which are uploaded one by one and then published together.

use std::sync::Arc;

use axum::extract::{Request, State};
use deltafan_api::{ErrorCode, Uploaded};
use deltafan_core::limits::MIN_BLOB_BYTES;
use deltafan_core::{Blob, ValueHash};
use http::StatusCode;
use serde::Deserialize;

use super::calls;
use crate::api::Api;
use crate::api::caller::{ChannelCaller, Publisher};
use crate::api::input::{NoQuery, Path};
use crate::api::openapi::{ChannelPath, RawBytes};
use crate::api::refusal::{ApiResult, ErrorResponse};
use crate::api::reply::Reply;
use crate::api::routes::Routes;
use crate::blobs::Hold;

/// An upload makes a blob of any body that is not empty, however small.
const MIN_UPLOAD_BYTES: usize = 1;

pub(super) fn routes() -> Routes {
    calls!(upload_blob, find_blob)
}

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
struct BlobPath {
    /// The SHA-256 of the value, as 64 hex digits.
    #[param(value_type = String, pattern = "^[0-9a-fA-F]{64}$")]
    sha256: ValueHash,
}

/// Stores the raw body as a blob, for a publish to name within an hour.
#[utoipa::path(post, path = "/v1/channels/{channel}/blobs", tag = "publish",
    params(ChannelPath),
    request_body(content = RawBytes, content_type = "application/octet-stream"),
    responses((status = 201, description = "The blob is durable.", body = Uploaded)))]
async fn upload_blob(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Uploaded>> {
    let upload = api.uploads.value(&caller, request, api.value_limit, MIN_UPLOAD_BYTES).await?;
    let (Some(blob), [hold]) = (upload.body.blob(), &upload.kept.holds[..]) else {
        return Err(ErrorResponse::bad_request("a blob cannot be empty; publish an empty value as a change"));
    };
    Ok(keep_for_publish(&caller, &api, hold, blob).await?.with_status(StatusCode::CREATED))
}

/// Tells whether the channel has a blob, which then needs no upload. It is kept for an hour, as after one.
#[utoipa::path(get, path = "/v1/channels/{channel}/blobs/{sha256}", tag = "publish",
    params(ChannelPath, BlobPath),
    responses((status = 200, description = "The channel has it.", body = Uploaded)))]
async fn find_blob(
    caller: ChannelCaller<Publisher>,
    Path(BlobPath { sha256 }): Path<BlobPath>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
) -> ApiResult<Reply<Uploaded>> {
    let channel = &caller.channel;
    let mut hold = caller.center.blobs.hold(channel);
    hold.add([sha256]).await;
    let Some(stored) = caller.center.blobs.open(channel, sha256).await? else {
        return Err(ErrorResponse::new(ErrorCode::NotFound, format!("{channel} has no blob {sha256}")));
    };
    keep_for_publish(&caller, &api, &hold, stored.blob()).await
}

/// Keeps a held blob until a publish names it, charges it to the caller meanwhile, and describes it.
async fn keep_for_publish(
    caller: &ChannelCaller<Publisher>,
    api: &Api,
    hold: &Hold,
    blob: Blob,
) -> ApiResult<Reply<Uploaded>> {
    let charged_bytes = MIN_BLOB_BYTES.max(blob.bytes as usize);
    let permit = caller.center.quotas.unpublished_bytes.take(&caller.claims.id, charged_bytes)?;
    hold.await_publish(blob, api.max_channel_bytes, Some(permit));
    caller.reply(Uploaded { sha256: blob.sha256, bytes: blob.bytes }).await
}
