//! Channels, their settings and their keys.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use deltafan_api::{
    Bookmarks, ChannelInfo, ChannelList, ChannelsQuery, ErrorCode, KeyList, KeysQuery, Published, Settings,
    SettingsChange, VersionQuery,
};
use deltafan_core::{Value, ValueHash};
use futures_util::StreamExt;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};

use super::{KeyPath, calls, run_to_end};
use crate::api::Api;
use crate::api::caller::{Admin, Caller, ChannelCaller, Publisher, Viewer};
use crate::api::input::{NoQuery, Path, Query};
use crate::api::openapi::{ChannelPath, IdempotencyHeader, RawBytes};
use crate::api::refusal::{ApiResult, ErrorResponse};
use crate::api::reply::Reply;
use crate::api::routes::Routes;
use crate::api::upload::{SizeLimit, Upload};
use crate::api::viewers::{ForViewers, Quote};
use crate::machine::{self, Read, Write};
use crate::new_event::{NewEvent, Pace};

pub(super) fn routes() -> Routes {
    calls!(
        list_channels,
        get_channel,
        delete_channel,
        get_bookmarks,
        get_settings,
        change_settings,
        list_keys,
        get_key
    )
}

/// Lists the channels within the token's scope.
#[utoipa::path(get, path = "/v1/channels", tag = "channels",
    params(ChannelsQuery),
    responses((status = 200, description = "One page.", body = ChannelList)))]
async fn list_channels(
    caller: Caller<Viewer>,
    Query(query): Query<ChannelsQuery>,
) -> ApiResult<Reply<ChannelList>> {
    let list = caller.ask(machine::Request::channels(caller.scope(), query)).await?;
    caller.reply(list).await
}

impl ForViewers for ChannelList {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        self.channels.iter_mut().flat_map(ChannelInfo::conceal).collect()
    }
}

/// Gives a channel's newest position and size.
#[utoipa::path(get, path = "/v1/channels/{channel}", tag = "channels",
    params(ChannelPath),
    responses((status = 200, description = "The channel.", body = ChannelInfo)))]
async fn get_channel(caller: ChannelCaller<Viewer>, _: NoQuery) -> ApiResult<Reply<ChannelInfo>> {
    caller.read(Read::info()).await
}

impl ForViewers for ChannelInfo {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        self.digest = None;
        self.bytes = None;
        Vec::new()
    }
}

/// Deletes a channel, and erases its values from history. Its name never reuses a version.
#[utoipa::path(delete, path = "/v1/channels/{channel}", tag = "channels",
    params(ChannelPath, IdempotencyHeader),
    responses((status = 201, description = "The version is durable.", body = Published),
        (status = 200, description = "Nothing changed.", body = Published)))]
async fn delete_channel(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Published>> {
    let upload = api.uploads.raw(&caller, request, SizeLimit::COMMAND).await?;
    run_to_end(async move {
        let deleted = caller.write_version(upload.map(|_| Write::delete())).await;
        // A channel that was never published is not found, but may still have uploads to remove.
        let is_gone = deleted.as_ref().err().is_none_or(|refusal| refusal.code() == ErrorCode::NotFound);
        if is_gone {
            let in_use = caller.center.blobs_in_use(caller.channel.clone());
            // If this fails, the collector tries again by itself.
            _ = caller.center.blobs.collect_deleted(&caller.channel, in_use).await;
        }
        deleted
    })
    .await
}

/// Gives the bookmarks that writers have stored with a channel, which need not exist yet.
#[utoipa::path(get, path = "/v1/channels/{channel}/bookmarks", tag = "channels",
    params(ChannelPath),
    responses((status = 200, description = "The bookmarks.", body = Bookmarks)))]
async fn get_bookmarks(caller: ChannelCaller<Viewer>, _: NoQuery) -> ApiResult<Reply<Bookmarks>> {
    caller.read(Read::bookmarks()).await
}

/// A viewer sees all of it.
impl ForViewers for Bookmarks {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        Vec::new()
    }
}

/// Gives a channel's settings.
#[utoipa::path(get, path = "/v1/channels/{channel}/settings", tag = "channels",
    params(ChannelPath),
    responses((status = 200, description = "The settings.", body = Settings)))]
async fn get_settings(caller: ChannelCaller<Viewer>, _: NoQuery) -> ApiResult<Reply<Settings>> {
    caller.read(Read::settings()).await
}

/// A viewer sees all of it.
impl ForViewers for Settings {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        Vec::new()
    }
}

/// Changes the settings that the body names.
#[utoipa::path(patch, path = "/v1/channels/{channel}/settings", tag = "channels",
    params(ChannelPath),
    request_body = Option<SettingsChange>,
    responses((status = 200, description = "The settings as they now are.", body = Settings)))]
async fn change_settings(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Settings>> {
    let upload: Upload<SettingsChange> = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?;
    if upload.body.public.is_some() && !caller.is::<Admin>() {
        let message = "only an admin decides whether a channel is public";
        return Err(ErrorResponse::new(ErrorCode::Forbidden, message));
    }
    caller.write(upload.map(Write::settings)).await
}

/// Lists keys, with the size and hash of each value.
#[utoipa::path(get, path = "/v1/channels/{channel}/keys", tag = "channels",
    params(ChannelPath, KeysQuery),
    responses((status = 200, description = "One page.", body = KeyList)))]
async fn list_keys(
    caller: ChannelCaller<Publisher>,
    Query(query): Query<KeysQuery>,
) -> ApiResult<Reply<KeyList>> {
    caller.read(Read::keys(query)).await
}

/// Gives one raw value.
#[utoipa::path(get, path = "/v1/channels/{channel}/keys/{key}", tag = "channels",
    params(ChannelPath, KeyPath, VersionQuery),
    responses((status = 200, description = "The value.", body = RawBytes,
        content_type = "application/octet-stream")))]
async fn get_key(
    caller: ChannelCaller<Publisher>,
    Path(KeyPath { key }): Path<KeyPath>,
    Query(query): Query<VersionQuery>,
) -> ApiResult<Reply<RawBytes>> {
    let channel = &caller.channel;
    let read = Read::value(key.clone(), query.version);
    let value = caller.ask(machine::Request::read(channel.clone(), read)).await?;
    if caller.center.is_secret(&caller.claims.id, channel).await? {
        let mut event = NewEvent::new("secret.read", format!("read {key:?} of {channel}")).with("key", &key);
        if let Some(version) = query.version {
            event = event.of_version(version);
        }
        let event = event.about(&(&key, query.version, value.hash())).paced(Pace::REPEATS);
        // A secret value does not leave before the record of its reading is durable.
        caller.center.events.record(event.by(&caller.actor()).on(channel)).await?;
    }
    match value {
        Value::InMemory(bytes) => Ok(caller.reply_with_bytes(bytes)),
        blob => stream_blob(&caller, blob.hash()).await,
    }
}

async fn stream_blob(caller: &ChannelCaller<Publisher>, hash: ValueHash) -> ApiResult<Reply<RawBytes>> {
    let channel = &caller.channel;
    let hold = caller.center.blobs.hold(channel).for_reading(hash).await;
    let Some(stored) = caller.center.blobs.open(channel, hash).await? else {
        let message = format!("the history of {channel} has just dropped that value");
        return Err(ErrorResponse::new(ErrorCode::VersionGone, message));
    };
    let size_bytes = stored.blob().bytes;
    // The stream owns the hold, so the blob is not collected while it is being sent.
    let pieces = stored.stream(0..size_bytes).inspect(move |_| {
        let _hold = &hold;
    });
    let headers =
        [(CONTENT_TYPE, "application/octet-stream".to_owned()), (CONTENT_LENGTH, size_bytes.to_string())];
    Ok(caller.reply_with_bytes((headers, Body::from_stream(pieces))))
}
