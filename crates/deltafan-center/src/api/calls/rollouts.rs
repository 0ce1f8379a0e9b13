//! Following and steering a rollout.

use std::sync::Arc;

use axum::extract::{Request, State};
use deltafan_api::{Rollout, RolloutCommand};

use super::calls;
use crate::api::Api;
use crate::api::caller::{ChannelCaller, Publisher, Viewer};
use crate::api::input::NoQuery;
use crate::api::openapi::{ChannelPath, IdempotencyHeader};
use crate::api::refusal::ApiResult;
use crate::api::reply::Reply;
use crate::api::routes::Routes;
use crate::api::upload::SizeLimit;
use crate::api::viewers::{ForViewers, Quote};
use crate::machine::{Read, Write};

pub(super) fn routes() -> Routes {
    calls!(get_rollout, promote, abort)
}

/// Gives the channel's newest rollout.
#[utoipa::path(get, path = "/v1/channels/{channel}/rollout", tag = "rollouts",
    params(ChannelPath),
    responses((status = 200, description = "The rollout.", body = Rollout)))]
async fn get_rollout(caller: ChannelCaller<Viewer>, _: NoQuery) -> ApiResult<Reply<Rollout>> {
    caller.read(Read::rollout()).await
}

impl ForViewers for Rollout {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        Quote::of_reasons(&mut self.reasons)
    }
}

/// Passes the current wave without waiting for its gate or bake.
#[utoipa::path(post, path = "/v1/channels/{channel}/rollout/promote", tag = "rollouts",
    params(ChannelPath, IdempotencyHeader),
    request_body = Option<RolloutCommand>,
    responses((status = 200, description = "The rollout as it now is.", body = Rollout)))]
async fn promote(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Rollout>> {
    let upload = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?;
    caller.write(upload.map(Write::promote)).await
}

/// Ends the rollout, and publishes the earlier content as the next version.
#[utoipa::path(post, path = "/v1/channels/{channel}/rollout/abort", tag = "rollouts",
    params(ChannelPath, IdempotencyHeader),
    request_body = Option<RolloutCommand>,
    responses((status = 200, description = "The rollout, rolled back.", body = Rollout)))]
async fn abort(
    caller: ChannelCaller<Publisher>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<Rollout>> {
    let upload = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?;
    caller.write(upload.map(Write::abort)).await
}
