//! The calls that make a version.

use std::sync::Arc;

use axum::extract::{Request, State};
use bytes::Bytes;
use deltafan_api::{
    BlobChange, DryRun, KeyWriteQuery, MessageBatch, MessageBody, MessageQuery, PublishRequest, Published,
    RollbackRequest,
};
use deltafan_core::limits::MIN_BLOB_BYTES;
use deltafan_core::{Change, Key, Value};

use super::{KeyPath, MessagePath, calls};
use crate::api::Api;
use crate::api::caller::{ChannelCaller, Publisher};
use crate::api::input::{NoQuery, Path, Query};
use crate::api::openapi::{ChannelPath, IdempotencyHeader, RawBytes};
use crate::api::refusal::{ApiResult, ErrorResponse};
use crate::api::reply::Reply;
use crate::api::routes::Routes;
use crate::api::upload::{SizeLimit, Upload};
use crate::blocking;
use crate::machine::{self, Read, Write};

pub(super) fn routes() -> Routes {
    calls!(publish, dry_run, put_key, delete_key, roll_back, send_message, send_batch, cancel_message)
}

/// Publishes changes to many keys as one version.
#[utoipa::path(post, path = "/v1/channels/{channel}/versions", tag = "publish",
    params(ChannelPath, IdempotencyHeader),
    request_body = PublishRequest,
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "Nothing changed.", body = Published)))]
async fn publish(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Published>> {
    let upload = api.uploads.publish(&caller, request, api.publish_limit, api.max_channel_keys).await?;
    caller.publish(upload).await
}

/// Shows what a publish would change and who would get it, and publishes nothing.
#[utoipa::path(post, path = "/v1/channels/{channel}/dry-run", tag = "publish",
    params(ChannelPath),
    request_body = PublishRequest,
    responses((status = 200, description = "The forecast.", body = DryRun)))]
async fn dry_run(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<DryRun>> {
    let upload = api.uploads.publish(&caller, request, api.publish_limit, api.max_channel_keys).await?;
    let read = Read::dry_run(upload.body, caller.claims.role);
    let forecast =
        caller.ask_keeping(machine::Request::read(caller.channel.clone(), read), upload.kept).await?;
    caller.reply(forecast).await
}

/// Sets one key to the raw body.
#[utoipa::path(put, path = "/v1/channels/{channel}/keys/{key}", tag = "publish",
    params(ChannelPath, KeyPath, KeyWriteQuery, IdempotencyHeader),
    request_body(content = RawBytes, content_type = "application/octet-stream"),
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "Nothing changed.", body = Published)))]
async fn put_key(
    caller: ChannelCaller<Publisher>,
    Path(KeyPath { key }): Path<KeyPath>,
    Query(query): Query<KeyWriteQuery>,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Published>> {
    let upload = api.uploads.value(&caller, request, api.value_limit, MIN_BLOB_BYTES).await?;
    caller.publish(upload.map(|value| change_one_key(key, Some(value), query))).await
}

/// Removes one key.
#[utoipa::path(delete, path = "/v1/channels/{channel}/keys/{key}", tag = "publish",
    params(ChannelPath, KeyPath, KeyWriteQuery, IdempotencyHeader),
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "Nothing changed.", body = Published)))]
async fn delete_key(
    caller: ChannelCaller<Publisher>,
    Path(KeyPath { key }): Path<KeyPath>,
    Query(query): Query<KeyWriteQuery>,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Published>> {
    let upload = api.uploads.raw(&caller, request, SizeLimit::COMMAND).await?;
    caller.publish(upload.map(|_| change_one_key(key, None, query))).await
}

/// The publish that sets `key` to `value`, or that removes the key if there is no value.
fn change_one_key(key: Key, value: Option<Value>, query: KeyWriteQuery) -> PublishRequest {
    let KeyWriteQuery { if_version, message, allow_growth, now } = query;
    let mut request = PublishRequest { if_version, message, allow_growth, now, ..Default::default() };
    if let Some(blob) = value.as_ref().and_then(Value::blob) {
        request.blobs.push(BlobChange::new(key, blob));
    } else {
        let value = value.and_then(|value| value.in_memory().cloned());
        request.changes.push(Change { key, value });
    }
    request
}

/// Publishes earlier content as the next version, skipping any rollout policy.
#[utoipa::path(post, path = "/v1/channels/{channel}/rollback", tag = "publish",
    params(ChannelPath, IdempotencyHeader),
    request_body = Option<RollbackRequest>,
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "Nothing changed.", body = Published)))]
async fn roll_back(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Published>> {
    let upload = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?;
    caller.write_version(upload.map(Write::roll_back)).await
}

/// Sends the raw body as a message, which every edge runs.
#[utoipa::path(post, path = "/v1/channels/{channel}/messages", tag = "publish",
    params(ChannelPath, MessageQuery, IdempotencyHeader),
    request_body(content = RawBytes, content_type = "application/octet-stream"),
    responses((status = 201, description = "The version is durable.", body = Published)))]
async fn send_message(
    caller: ChannelCaller<Publisher>,
    Query(query): Query<MessageQuery>,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Published>> {
    let upload = api.uploads.raw(&caller, request, api.message_limit).await?;
    caller.write_version(upload.map(|body| Write::message(body, query.ttl))).await
}

/// Sends many messages as one version. The `number` in the response is that of the last.
#[utoipa::path(post, path = "/v1/channels/{channel}/messages/batch", tag = "publish",
    params(ChannelPath, IdempotencyHeader),
    request_body = MessageBatch,
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "There was no message.", body = Published)))]
async fn send_batch(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Published>> {
    let limit = api.publish_limit.min(SizeLimit::BULK);
    let Upload { body, idempotency, kept } = api.uploads.json(&caller, request, limit).await?;
    let MessageBatch { messages, ttl, written_at, bookmarks } = body;
    let decode = move || messages.into_iter().map(MessageBody::into_bytes).collect::<Option<Vec<Bytes>>>();
    let Some(bodies) = blocking::run(decode).await else {
        return Err(ErrorResponse::bad_request("a message is not in padded standard base64"));
    };
    let write = Write::messages(bodies, ttl, written_at, bookmarks);
    caller.write_version(Upload { body: write, idempotency, kept }).await
}

/// Has the edges that have not begun a message, or are stuck on it, pass over it.
#[utoipa::path(post, path = "/v1/channels/{channel}/messages/{number}/cancel", tag = "publish",
    params(ChannelPath, MessagePath, IdempotencyHeader),
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "It was cancelled already.", body = Published)))]
async fn cancel_message(
    caller: ChannelCaller<Publisher>,
    Path(MessagePath { number }): Path<MessagePath>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Published>> {
    let upload = api.uploads.raw(&caller, request, SizeLimit::COMMAND).await?;
    caller.write_version(upload.map(|_| Write::cancel(number))).await
}
