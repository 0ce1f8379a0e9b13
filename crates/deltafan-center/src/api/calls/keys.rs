//! The signing keys, and the backup that holds them.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use deltafan_api::{KeyGenerations, PublicKeys, Refusal, RetireRequest};
use http::header::CONTENT_TYPE;

use super::calls;
use crate::api::Api;
use crate::api::caller::{Admin, Anyone, Caller};
use crate::api::input::NoQuery;
use crate::api::openapi::RawBytes;
use crate::api::refusal::ApiResult;
use crate::api::reply::Reply;
use crate::api::routes::Routes;
use crate::api::upload::SizeLimit;
use crate::new_event::NewEvent;

/// How long a backup waits for its event to be stored.
const BACKUP_EVENT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn routes() -> Routes {
    calls!(public_keys, list_generations, rotate, retire, backup)
}

/// Gives the public keys that check updates.
#[utoipa::path(get, path = "/v1/keys", tag = "keys",
    security(()),
    responses((status = 200, description = "The keys, oldest first.", body = PublicKeys)))]
async fn public_keys(caller: Anyone) -> ApiResult<Reply<PublicKeys>> {
    caller.reply(PublicKeys { keys: caller.center.tokens.public_keys() }).await
}

/// Lists the signing keys, with the tokens that need each.
#[utoipa::path(get, path = "/v1/keys/generations", tag = "keys",
    responses((status = 200, description = "The active generations.", body = KeyGenerations)))]
async fn list_generations(caller: Caller<Admin>, _: NoQuery) -> ApiResult<Reply<KeyGenerations>> {
    caller.reply(caller.center.tokens.generations().await?).await
}

/// Adds a signing key. The older ones go on signing updates until they are retired.
#[utoipa::path(post, path = "/v1/keys/rotate", tag = "keys",
    responses((status = 200, description = "The active generations.", body = KeyGenerations)))]
async fn rotate(caller: Caller<Admin>, _: NoQuery) -> ApiResult<Reply<KeyGenerations>> {
    Arc::clone(&caller.center.tokens).rotate(caller.actor()).await?;
    tracing::info!(by = caller.author(), "rotated the signing key");
    caller.reply(caller.center.tokens.generations().await?).await
}

/// Drops every signing key but the newest.
#[utoipa::path(post, path = "/v1/keys/retire", tag = "keys",
    request_body = Option<RetireRequest>,
    responses((status = 200, description = "The active generations.", body = KeyGenerations)))]
async fn retire(
    caller: Caller<Admin>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<KeyGenerations>> {
    let RetireRequest { force } = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?.body;
    Arc::clone(&caller.center.tokens).retire(force, caller.claims.update_key, caller.actor()).await?;
    tracing::info!(by = caller.author(), force, "retired the older signing keys");
    caller.reply(caller.center.tokens.generations().await?).await
}

/// Gives a consistent copy of the store, keys included.
#[utoipa::path(get, path = "/v1/backup", tag = "keys",
    responses((status = 200, description = "The backup.", body = RawBytes,
        content_type = "application/octet-stream")))]
async fn backup(caller: Caller<Admin>, _: NoQuery) -> ApiResult<Reply<RawBytes>> {
    let pieces = caller.center.term.backup().await.map_err(Refusal::from)?;
    tracing::info!(by = caller.author(), "sending a backup");
    // A backup holds every secret, so its event is stored before it is sent. But it is sent even if that fails,
    // because a store that takes no writes must still be possible to back up.
    let event = NewEvent::new("backup.taken", "took a backup").by(&caller.actor());
    _ = tokio::time::timeout(BACKUP_EVENT_TIMEOUT, caller.center.events.record(event)).await;
    Ok(caller.reply_with_bytes(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(pieces))))
}
