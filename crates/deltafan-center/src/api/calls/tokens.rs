//! Making, listing and revoking tokens.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use deltafan_api::{
    BulkTokenRequest, EdgeTokens, ErrorCode, IssuedToken, IssuedTokens, LabelRequest, MAX_BULK_TOKENS,
    ReadmitRequest, RevokeRequest, TokenInfo, TokenList, TokenRequest, TokensQuery,
};
use deltafan_core::EdgeId;
use http::StatusCode;

use crate::api::Api;
use crate::api::caller::{Admin, AnyRole, Caller};
use crate::api::input::{NoQuery, Path, Query};
use crate::api::response::{ApiResult, ErrorResponse, json};
use crate::api::upload::{SizeLimit, Upload};
use crate::tokens::describe;

/// Describes the token that the call carries.
#[utoipa::path(get, path = "/v1/whoami", tag = "tokens",
    responses((status = 200, description = "The token.", body = TokenInfo)))]
pub(in crate::api) async fn whoami(caller: Caller<AnyRole>, _: NoQuery) -> ApiResult<Json<TokenInfo>> {
    Ok(Json(describe((*caller.claims).clone(), None)))
}

/// Makes a token.
#[utoipa::path(post, path = "/v1/tokens", tag = "tokens",
    request_body = TokenRequest,
    responses((status = 201, description = "The token, shown this once.", body = IssuedToken)))]
pub(in crate::api) async fn create_token(
    caller: Caller<Admin>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let request = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?.body;
    let issued = caller.center.tokens.issue(vec![request], &caller.actor()).await?.pop();
    json(StatusCode::CREATED, issued).await
}

/// Makes many tokens, or none.
#[utoipa::path(post, path = "/v1/tokens/bulk", tag = "tokens",
    request_body = BulkTokenRequest,
    responses((status = 201, description = "The tokens, shown this once.", body = IssuedTokens)))]
pub(in crate::api) async fn create_tokens(
    caller: Caller<Admin>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult {
    let upload: Upload<BulkTokenRequest> = api.uploads.json(&caller, request, SizeLimit::BULK).await?;
    check_count(upload.body.tokens.len())?;
    let tokens = caller.center.tokens.issue(upload.body.tokens, &caller.actor()).await?;
    json(StatusCode::CREATED, IssuedTokens { tokens }).await
}

/// Lists the tokens that were issued.
#[utoipa::path(get, path = "/v1/tokens", tag = "tokens",
    params(TokensQuery),
    responses((status = 200, description = "One page.", body = TokenList)))]
pub(in crate::api) async fn list_tokens(
    caller: Caller<Admin>,
    Query(query): Query<TokensQuery>,
) -> ApiResult {
    json(StatusCode::OK, caller.center.tokens.list(query).await?).await
}

/// Revokes a token, also on live connections.
#[utoipa::path(delete, path = "/v1/tokens/{id}", tag = "tokens",
    params(("id" = String, Path, description = "The token's id.")),
    responses((status = 200, description = "The token, revoked.", body = TokenInfo)))]
pub(in crate::api) async fn revoke_token(
    caller: Caller<Admin>,
    _: NoQuery,
    Path(id): Path<String>,
) -> ApiResult<Json<TokenInfo>> {
    check_id(&id)?;
    Ok(Json(Arc::clone(&caller.center.tokens).revoke_known(id, caller.actor()).await?))
}

/// Revokes many tokens, whether or not the center has a record of them.
#[utoipa::path(post, path = "/v1/revocations", tag = "tokens",
    request_body = RevokeRequest,
    responses((status = 204, description = "They are revoked.")))]
pub(in crate::api) async fn revoke_tokens(
    caller: Caller<Admin>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<StatusCode> {
    let upload: Upload<RevokeRequest> = api.uploads.json(&caller, request, SizeLimit::BULK).await?;
    check_count(upload.body.ids.len())?;
    upload.body.ids.iter().try_for_each(|id| check_id(id))?;
    Arc::clone(&caller.center.tokens).revoke(upload.body.ids, caller.actor()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Revokes every token that is bound to an edge.
#[utoipa::path(delete, path = "/v1/edges/{edge}/tokens", tag = "tokens",
    params(("edge" = String, Path, description = "The edge's id.")),
    responses((status = 200, description = "The tokens, revoked.", body = EdgeTokens)))]
pub(in crate::api) async fn revoke_edge(
    caller: Caller<Admin>,
    _: NoQuery,
    Path(edge): Path<EdgeId>,
) -> ApiResult<Json<EdgeTokens>> {
    Ok(Json(EdgeTokens {
        tokens: Arc::clone(&caller.center.tokens).revoke_edge(edge, caller.actor()).await?,
    }))
}

/// Changes the labels in an edge's tokens, and with them their scope.
#[utoipa::path(post, path = "/v1/edges/{edge}/labels", tag = "tokens",
    params(("edge" = String, Path, description = "The edge's id.")),
    request_body = LabelRequest,
    responses((status = 200, description = "The tokens that the edge will trade its own for.", body = EdgeTokens)))]
pub(in crate::api) async fn label_edge(
    caller: Caller<Admin>,
    _: NoQuery,
    Path(edge): Path<EdgeId>,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Json<EdgeTokens>> {
    let request = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?.body;
    Ok(Json(EdgeTokens { tokens: caller.center.label(&caller.claims, edge, request).await? }))
}

/// Lets an edge back in whose token has expired, was revoked or lacks a channel.
#[utoipa::path(post, path = "/v1/edges/{edge}/readmit", tag = "tokens",
    params(("edge" = String, Path, description = "The edge's id.")),
    request_body = Option<ReadmitRequest>,
    responses((status = 200, description = "The token that the edge will trade its own for.", body = EdgeTokens)))]
pub(in crate::api) async fn readmit_edge(
    caller: Caller<Admin>,
    _: NoQuery,
    Path(edge): Path<EdgeId>,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Json<EdgeTokens>> {
    let request: ReadmitRequest = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?.body;
    request.token.iter().try_for_each(|id| check_id(id))?;
    Ok(Json(EdgeTokens { tokens: vec![caller.center.readmit(&caller.claims, edge, request).await?] }))
}

fn check_count(tokens: usize) -> ApiResult<()> {
    if tokens <= MAX_BULK_TOKENS {
        return Ok(());
    }
    Err(ErrorResponse::new(
        ErrorCode::TooLarge,
        format!("one call takes at most {MAX_BULK_TOKENS} tokens, not {tokens}"),
    ))
}

/// The refusal does not quote the text, which is often the token itself.
fn check_id(id: &str) -> ApiResult<()> {
    if (1..=64).contains(&id.len())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    {
        return Ok(());
    }
    Err(ErrorResponse::bad_request(
        "give a token's id, as `deltafan token list` shows it, not the token itself",
    ))
}
