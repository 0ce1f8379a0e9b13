//! The signing keys, and the backup that holds them.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::response::IntoResponse;
use axum::{Extension, Json};
use deltafan_api::{KeyGenerations, PublicKeys, Refusal, RetireRequest};
use http::header::CONTENT_TYPE;

use crate::active::Active;
use crate::api::Api;
use crate::api::caller::{Admin, Caller};
use crate::api::input::NoQuery;
use crate::api::openapi::RawBytes;
use crate::api::response::ApiResult;
use crate::api::upload::SizeLimit;
use crate::new_event::NewEvent;

const BACKUP_EVENT_PATIENCE: Duration = Duration::from_secs(5);

/// Gives the public keys that check updates.
#[utoipa::path(get, path = "/v1/keys", tag = "keys",
    security(()),
    responses((status = 200, description = "The keys, oldest first.", body = PublicKeys)))]
pub(in crate::api) async fn public_keys(
    Extension(center): Extension<Arc<Active>>,
) -> ApiResult<Json<PublicKeys>> {
    Ok(Json(PublicKeys { keys: center.tokens.public_keys() }))
}

/// Lists the signing keys, with the tokens that need each.
#[utoipa::path(get, path = "/v1/keys/generations", tag = "keys",
    responses((status = 200, description = "The active generations.", body = KeyGenerations)))]
pub(in crate::api) async fn list_generations(
    caller: Caller<Admin>,
    _: NoQuery,
) -> ApiResult<Json<KeyGenerations>> {
    Ok(Json(caller.center.tokens.generations().await?))
}

/// Adds a signing key. The older ones go on signing updates until they are retired.
#[utoipa::path(post, path = "/v1/keys/rotate", tag = "keys",
    responses((status = 200, description = "The active generations.", body = KeyGenerations)))]
pub(in crate::api) async fn rotate(caller: Caller<Admin>, _: NoQuery) -> ApiResult<Json<KeyGenerations>> {
    Arc::clone(&caller.center.tokens).rotate(caller.actor()).await?;
    tracing::info!(by = caller.author(), "rotated the signing key");
    Ok(Json(caller.center.tokens.generations().await?))
}

/// Drops every signing key but the newest.
#[utoipa::path(post, path = "/v1/keys/retire", tag = "keys",
    request_body = Option<RetireRequest>,
    responses((status = 200, description = "The active generations.", body = KeyGenerations)))]
pub(in crate::api) async fn retire(
    caller: Caller<Admin>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Json<KeyGenerations>> {
    let RetireRequest { force } = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?.body;
    Arc::clone(&caller.center.tokens).retire(force, caller.claims.update_key, caller.actor()).await?;
    tracing::info!(by = caller.author(), force, "retired the older signing keys");
    Ok(Json(caller.center.tokens.generations().await?))
}

/// Gives a consistent copy of the store, keys included.
#[utoipa::path(get, path = "/v1/backup", tag = "keys",
    responses((status = 200, description = "The backup.", body = RawBytes,
        content_type = "application/octet-stream")))]
pub(in crate::api) async fn backup(caller: Caller<Admin>, _: NoQuery) -> ApiResult {
    let pieces = caller.center.term.backup().await.map_err(Refusal::from)?;
    tracing::info!(by = caller.author(), "sending a backup");
    // A backup holds every secret, so its event goes first. But it must also work on a store that takes no writes.
    let event = NewEvent::new("backup.taken", "took a backup").by(&caller.actor());
    _ = tokio::time::timeout(BACKUP_EVENT_PATIENCE, caller.center.events.record(event)).await;
    Ok(([(CONTENT_TYPE, "application/octet-stream")], Body::from_stream(pieces)).into_response())
}
