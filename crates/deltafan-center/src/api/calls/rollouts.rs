//! Following and steering a rollout.

use std::sync::Arc;

use axum::extract::{Request, State};
use deltafan_api::{Rollout, RolloutCommand};

use crate::api::Api;
use crate::api::caller::{ChannelCaller, Publisher, Viewer};
use crate::api::input::NoQuery;
use crate::api::openapi::{ChannelPath, IdempotencyHeader};
use crate::api::response::ApiResult;
use crate::api::upload::SizeLimit;
use crate::machine::{Read, Write};

/// Gives the channel's newest rollout.
#[utoipa::path(get, path = "/v1/channels/{channel}/rollout", tag = "rollouts",
    params(ChannelPath),
    responses((status = 200, description = "The rollout.", body = Rollout)))]
pub(in crate::api) async fn get_rollout(caller: ChannelCaller<Viewer>, _: NoQuery) -> ApiResult {
    caller.read(Read::Rollout).await
}

/// Passes the current wave without waiting for its gate or bake.
#[utoipa::path(post, path = "/v1/channels/{channel}/rollout/promote", tag = "rollouts",
    params(ChannelPath, IdempotencyHeader),
    request_body = Option<RolloutCommand>,
    responses((status = 200, description = "The rollout as it now is.", body = Rollout)))]
pub(in crate::api) async fn promote(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    caller.write(api.uploads.json(&caller, request, SizeLimit::COMMAND).await?, Write::Promote).await
}

/// Ends the rollout, and publishes the earlier content as the next version.
#[utoipa::path(post, path = "/v1/channels/{channel}/rollout/abort", tag = "rollouts",
    params(ChannelPath, IdempotencyHeader),
    request_body = Option<RolloutCommand>,
    responses((status = 200, description = "The rollout, rolled back.", body = Rollout)))]
pub(in crate::api) async fn abort(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    caller.write(api.uploads.json(&caller, request, SizeLimit::COMMAND).await?, Write::Abort).await
}
