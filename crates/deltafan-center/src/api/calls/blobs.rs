//! Large values, which are uploaded one by one and then published together.

use std::sync::Arc;

use axum::extract::{Request, State};
use deltafan_api::{ErrorCode, Uploaded};
use deltafan_core::limits::MIN_BLOB_BYTES;
use deltafan_core::{Blob, ValueHash};
use http::StatusCode;
use serde::Deserialize;

use crate::api::Api;
use crate::api::caller::{ChannelCaller, Publisher};
use crate::api::input::{NoQuery, Path};
use crate::api::openapi::{ChannelPath, RawBytes};
use crate::api::response::{self, ApiResult, ErrorResponse};
use crate::blobs::Hold;

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Path)]
pub(in crate::api) struct BlobPath {
    /// The SHA-256 of the value, as 64 hex digits.
    #[param(value_type = String, pattern = "^[0-9a-fA-F]{64}$")]
    sha256: ValueHash,
}

/// Stores the raw body as a blob, for a publish to name within an hour.
#[utoipa::path(post, path = "/v1/channels/{channel}/blobs", tag = "publish",
    params(ChannelPath),
    request_body(content = RawBytes, content_type = "application/octet-stream"),
    responses((status = 201, description = "The blob is durable.", body = Uploaded)))]
pub(in crate::api) async fn upload_blob(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let upload = api.uploads.value(&caller, request, api.value_limit, 1).await?;
    let (Some(blob), [hold]) = (upload.body.blob(), &upload.kept.holds[..]) else {
        return Err(ErrorResponse::bad_request("a blob cannot be empty; publish an empty value as a change"));
    };
    keep(&caller, &api, hold, blob, StatusCode::CREATED).await
}

/// Tells whether the channel has a blob, which then needs no upload. It is kept for an hour, as after one.
#[utoipa::path(get, path = "/v1/channels/{channel}/blobs/{sha256}", tag = "publish",
    params(ChannelPath, BlobPath),
    responses((status = 200, description = "The channel has it.", body = Uploaded)))]
pub(in crate::api) async fn find_blob(
    caller: ChannelCaller<Publisher>,
    Path(BlobPath { sha256 }): Path<BlobPath>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
) -> ApiResult {
    let (blobs, channel) = (&caller.center.blobs, &caller.channel);
    let mut hold = blobs.hold(channel);
    hold.add([sha256]).await;
    let missing = || ErrorResponse::new(ErrorCode::NotFound, format!("{channel} has no blob {sha256}"));
    let blob = blobs.open(channel, sha256).await?.ok_or_else(missing)?.blob();
    keep(&caller, &api, &hold, blob, StatusCode::OK).await
}

/// Has a held blob wait for its publish, and describes it.
async fn keep(
    caller: &ChannelCaller<Publisher>,
    api: &Api,
    hold: &Hold,
    blob: Blob,
    status: StatusCode,
) -> ApiResult {
    let quota = caller
        .center
        .quotas
        .unpublished_bytes
        .take(&caller.claims.id, MIN_BLOB_BYTES.max(blob.bytes as usize))?;
    hold.await_publish(blob, api.max_channel_bytes, Some(quota));
    response::json(status, Uploaded { sha256: blob.sha256, bytes: blob.bytes }).await
}
