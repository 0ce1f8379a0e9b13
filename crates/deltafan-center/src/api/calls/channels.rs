//! Channels, their settings and their keys.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::IntoResponse;
use deltafan_api::{
    Bookmarks, ChannelInfo, ChannelList, ChannelsQuery, ErrorCode, KeyList, KeysQuery, Published, Settings,
    SettingsChange, VersionQuery,
};
use deltafan_core::Value;
use futures_util::StreamExt;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};

use super::KeyPath;
use crate::active::Kept;
use crate::api::Api;
use crate::api::caller::{Admin, Caller, ChannelCaller, Publisher, Viewer};
use crate::api::input::{NoQuery, Path, Query};
use crate::api::openapi::{ChannelPath, IdempotencyHeader, RawBytes};
use crate::api::response::{ApiResult, ErrorResponse, of_reply};
use crate::api::upload::{SizeLimit, Upload};
use crate::machine;
use crate::machine::{Read, Reply, Write};
use crate::new_event::{NewEvent, Pace};

/// Lists the channels within the token's scope.
#[utoipa::path(get, path = "/v1/channels", tag = "channels",
    params(ChannelsQuery),
    responses((status = 200, description = "One page.", body = ChannelList)))]
pub(in crate::api) async fn list_channels(
    caller: Caller<Viewer>,
    Query(query): Query<ChannelsQuery>,
) -> ApiResult {
    caller.ask(machine::Request::Channels(caller.scope(), query)).await
}

/// Gives a channel's newest position and size.
#[utoipa::path(get, path = "/v1/channels/{channel}", tag = "channels",
    params(ChannelPath),
    responses((status = 200, description = "The channel.", body = ChannelInfo)))]
pub(in crate::api) async fn get_channel(caller: ChannelCaller<Viewer>, _: NoQuery) -> ApiResult {
    caller.read(Read::Info).await
}

/// Deletes a channel, and erases its values from history. Its name never reuses a version.
#[utoipa::path(delete, path = "/v1/channels/{channel}", tag = "channels",
    params(ChannelPath, IdempotencyHeader),
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "Nothing changed.", body = Published)))]
pub(in crate::api) async fn delete_channel(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let upload = api.uploads.raw(&caller, request, SizeLimit::COMMAND).await?;
    // A task of its own, so that it ends even if the caller goes.
    let deleting = tokio::spawn(async move {
        let (response, center, channel) =
            (caller.write(upload, |_| Write::Delete).await, &caller.center, &caller.channel);
        // A channel that was never published may have uploads. After a failure the collector tries again.
        if response.as_ref().err().is_none_or(|refusal| refusal.code() == ErrorCode::NotFound) {
            _ = center.blobs.collect(channel, true, center.blobs_in_use(channel.clone())).await;
        }
        response
    });
    deleting.await.map_err(|cause| ErrorResponse::new(ErrorCode::OutcomeUnknown, cause.to_string()))?
}

/// Gives the bookmarks that writers have stored with a channel, which need not exist yet.
#[utoipa::path(get, path = "/v1/channels/{channel}/bookmarks", tag = "channels",
    params(ChannelPath),
    responses((status = 200, description = "The bookmarks.", body = Bookmarks)))]
pub(in crate::api) async fn get_bookmarks(caller: ChannelCaller<Viewer>, _: NoQuery) -> ApiResult {
    caller.read(Read::Bookmarks).await
}

/// Gives a channel's settings.
#[utoipa::path(get, path = "/v1/channels/{channel}/settings", tag = "channels",
    params(ChannelPath),
    responses((status = 200, description = "The settings.", body = Settings)))]
pub(in crate::api) async fn get_settings(caller: ChannelCaller<Viewer>, _: NoQuery) -> ApiResult {
    caller.read(Read::Settings).await
}

/// Changes the settings that the body names.
#[utoipa::path(patch, path = "/v1/channels/{channel}/settings", tag = "channels",
    params(ChannelPath),
    request_body = Option<SettingsChange>,
    responses((status = 200, description = "The settings as they now are.", body = Settings)))]
pub(in crate::api) async fn change_settings(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let upload: Upload<SettingsChange> = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?;
    if upload.body.public.is_some() && !caller.is::<Admin>() {
        return Err(ErrorResponse::new(
            ErrorCode::Forbidden,
            "only an admin decides whether a channel is public",
        ));
    }
    caller.write(upload, Write::Settings).await
}

/// Lists keys, with the size and hash of each value.
#[utoipa::path(get, path = "/v1/channels/{channel}/keys", tag = "channels",
    params(ChannelPath, KeysQuery),
    responses((status = 200, description = "One page.", body = KeyList)))]
pub(in crate::api) async fn list_keys(
    caller: ChannelCaller<Publisher>,
    Query(query): Query<KeysQuery>,
) -> ApiResult {
    caller.read(Read::Keys(query)).await
}

/// Gives one raw value.
#[utoipa::path(get, path = "/v1/channels/{channel}/keys/{key}", tag = "channels",
    params(ChannelPath, KeyPath, VersionQuery),
    responses((status = 200, description = "The value.", body = RawBytes,
        content_type = "application/octet-stream")))]
pub(in crate::api) async fn get_key(
    caller: ChannelCaller<Publisher>,
    Path(KeyPath { key }): Path<KeyPath>,
    Query(query): Query<VersionQuery>,
) -> ApiResult {
    let (center, channel) = (&caller.center, &caller.channel);
    let read =
        machine::Request::Read(channel.clone(), Read::Value { key: key.clone(), version: query.version });
    let reply = center.ask(&caller.claims.id, read, Kept::default()).await?;
    let Reply::Value(value) = reply else { return of_reply(reply).await };
    if center.is_secret(&caller.claims.id, channel).await? {
        // No value leaves before the record of that is durable.
        let event = NewEvent::new("secret.read", format!("read {key:?} of {channel}")).with("key", &key);
        let event = query.version.into_iter().fold(event, NewEvent::of_version);
        let event = event.about(&(&key, query.version, value.hash())).paced(Pace::REPEATS);
        center.events.record(event.by(&caller.actor()).on(channel)).await?;
    }
    let hash = match value {
        Value::InMemory(bytes) => return Ok(bytes.into_response()),
        blob => blob.hash(),
    };
    let hold = center.blobs.hold(channel).for_reading(hash).await;
    let gone = || {
        ErrorResponse::new(
            ErrorCode::VersionGone,
            format!("the history of {channel} has just dropped that value"),
        )
    };
    let stored = center.blobs.open(channel, hash).await?.ok_or_else(gone)?;
    let size_bytes = stored.blob().bytes;
    let pieces = stored.stream(0..size_bytes).inspect(move |_| {
        let _until_the_end = &hold;
    });
    let headers =
        [(CONTENT_TYPE, "application/octet-stream".to_owned()), (CONTENT_LENGTH, size_bytes.to_string())];
    Ok((headers, Body::from_stream(pieces)).into_response())
}
