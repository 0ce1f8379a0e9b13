//! Calls that make a version.

use std::sync::Arc;

use axum::extract::{Request, State};
use deltafan_api::{
    BlobChange, DryRun, KeyWriteQuery, MessageBatch, MessageBody, MessageQuery, PublishRequest, Published,
    RollbackRequest,
};
use deltafan_core::limits::MIN_BLOB_BYTES;
use deltafan_core::{Change, Key, Value};

use super::{KeyPath, MessagePath};
use crate::api::Api;
use crate::api::caller::{Admin, ChannelCaller, Publisher};
use crate::api::input::{NoQuery, Path, Query};
use crate::api::openapi::{ChannelPath, IdempotencyHeader, RawBytes};
use crate::api::response::{ApiResult, ErrorResponse};
use crate::api::upload::{SizeLimit, Upload};
use crate::machine::{Read, Write};
use crate::{blocking, machine};

/// Publishes changes to many keys as one version.
#[utoipa::path(post, path = "/v1/channels/{channel}/versions", tag = "publish",
    params(ChannelPath, IdempotencyHeader),
    request_body = PublishRequest,
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "Nothing changed.", body = Published)))]
pub(in crate::api) async fn publish(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    caller
        .write(
            api.uploads.publish(&caller, request, api.publish_limit, api.max_channel_keys).await?,
            Write::Publish,
        )
        .await
}

/// Shows what a publish would change and who would get it, and publishes nothing.
#[utoipa::path(post, path = "/v1/channels/{channel}/dry-run", tag = "publish",
    params(ChannelPath),
    request_body = PublishRequest,
    responses((status = 200, description = "The forecast.", body = DryRun)))]
pub(in crate::api) async fn dry_run(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let Upload { body, kept, .. } =
        api.uploads.publish(&caller, request, api.publish_limit, api.max_channel_keys).await?;
    let request = machine::Request::Read(
        caller.channel.clone(),
        Read::DryRun { request: body, is_admin: caller.is::<Admin>() },
    );
    caller.ask_holding(request, kept).await
}

/// Sets one key to the raw body.
#[utoipa::path(put, path = "/v1/channels/{channel}/keys/{key}", tag = "publish",
    params(ChannelPath, KeyPath, KeyWriteQuery, IdempotencyHeader),
    request_body(content = RawBytes, content_type = "application/octet-stream"),
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "Nothing changed.", body = Published)))]
pub(in crate::api) async fn put_key(
    caller: ChannelCaller<Publisher>,
    Path(KeyPath { key }): Path<KeyPath>,
    Query(query): Query<KeyWriteQuery>,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let upload = api.uploads.value(&caller, request, api.value_limit, MIN_BLOB_BYTES).await?;
    caller.write(upload, |value| single(key, Some(value), query)).await
}

/// Removes one key.
#[utoipa::path(delete, path = "/v1/channels/{channel}/keys/{key}", tag = "publish",
    params(ChannelPath, KeyPath, KeyWriteQuery, IdempotencyHeader),
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "Nothing changed.", body = Published)))]
pub(in crate::api) async fn delete_key(
    caller: ChannelCaller<Publisher>,
    Path(KeyPath { key }): Path<KeyPath>,
    Query(query): Query<KeyWriteQuery>,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let upload = api.uploads.raw(&caller, request, SizeLimit::COMMAND).await?;
    caller.write(upload, |_| single(key, None, query)).await
}

/// Publishes earlier content as the next version, skipping any rollout policy.
#[utoipa::path(post, path = "/v1/channels/{channel}/rollback", tag = "publish",
    params(ChannelPath, IdempotencyHeader),
    request_body = Option<RollbackRequest>,
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "Nothing changed.", body = Published)))]
pub(in crate::api) async fn roll_back(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    caller.write(api.uploads.json(&caller, request, SizeLimit::COMMAND).await?, Write::Rollback).await
}

/// Sends the raw body as a message, which every edge runs.
#[utoipa::path(post, path = "/v1/channels/{channel}/messages", tag = "publish",
    params(ChannelPath, MessageQuery, IdempotencyHeader),
    request_body(content = RawBytes, content_type = "application/octet-stream"),
    responses((status = 201, description = "The version is durable.", body = Published)))]
pub(in crate::api) async fn send_message(
    caller: ChannelCaller<Publisher>,
    Query(query): Query<MessageQuery>,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let upload = api.uploads.raw(&caller, request, api.message_limit).await?;
    caller.write(upload, |body| Write::Message { body, ttl: query.ttl }).await
}

/// Sends many messages as one version. The `number` in the response is that of the last.
#[utoipa::path(post, path = "/v1/channels/{channel}/messages/batch", tag = "publish",
    params(ChannelPath, IdempotencyHeader),
    request_body = MessageBatch,
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "There was no message.", body = Published)))]
pub(in crate::api) async fn send_batch(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let Upload { body, idempotency, kept } =
        api.uploads.json(&caller, request, api.publish_limit.min(SizeLimit::BULK)).await?;
    let MessageBatch { messages, ttl, written_at, bookmarks } = body;
    let bodies =
        blocking::run(move || messages.into_iter().map(MessageBody::into_bytes).collect::<Option<Vec<_>>>());
    let body = bodies
        .await
        .ok_or_else(|| ErrorResponse::bad_request("a message is not in padded standard base64"))?;
    caller
        .write(Upload { body, idempotency, kept }, |bodies| Write::Messages {
            bodies,
            ttl,
            written_at,
            bookmarks,
        })
        .await
}

/// Has the edges that have not begun a message, or are stuck on it, pass over it.
#[utoipa::path(post, path = "/v1/channels/{channel}/messages/{number}/cancel", tag = "publish",
    params(ChannelPath, MessagePath, IdempotencyHeader),
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "It was cancelled already.", body = Published)))]
pub(in crate::api) async fn cancel_message(
    caller: ChannelCaller<Publisher>,
    Path(MessagePath { number }): Path<MessagePath>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    caller
        .write(api.uploads.raw(&caller, request, SizeLimit::COMMAND).await?, |_| Write::Cancel(number))
        .await
}

fn single(key: Key, value: Option<Value>, query: KeyWriteQuery) -> Write {
    let KeyWriteQuery { if_version, message, allow_growth, now } = query;
    let mut request = PublishRequest { if_version, message, allow_growth, now, ..Default::default() };
    match value.as_ref().and_then(Value::blob) {
        Some(blob) => request.blobs.push(BlobChange::new(key, blob)),
        None => {
            request.changes.push(Change { key, value: value.and_then(|value| value.in_memory().cloned()) })
        }
    }
    Write::Publish(request)
}
