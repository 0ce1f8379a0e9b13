//! Making, listing and revoking tokens.

use std::sync::Arc;

use axum::extract::{Request, State};
use deltafan_api::{
    BulkTokenRequest, EdgeTokens, ErrorCode, IssuedToken, IssuedTokens, LabelRequest, MAX_BULK_TOKENS,
    ReadmitRequest, RevokeRequest, TokenInfo, TokenList, TokenRequest, TokensQuery,
};
use deltafan_core::EdgeId;
use http::StatusCode;

use super::calls;
use crate::api::Api;
use crate::api::caller::{Admin, AnyRole, Caller};
use crate::api::input::{NoQuery, Path, Query};
use crate::api::refusal::{ApiResult, ErrorResponse};
use crate::api::reply::Reply;
use crate::api::routes::Routes;
use crate::api::upload::{SizeLimit, Upload};
use crate::api::viewers::{ForViewers, Quote};
use crate::tokens::describe;

const MAX_TOKEN_ID_BYTES: usize = 64;

pub(super) fn routes() -> Routes {
    calls!(
        whoami,
        list_tokens,
        create_token,
        create_tokens,
        revoke_token,
        revoke_tokens,
        revoke_edge,
        label_edge,
        readmit_edge
    )
}

/// Describes the token that the call carries.
#[utoipa::path(get, path = "/v1/whoami", tag = "tokens",
    responses((status = 200, description = "The token.", body = TokenInfo)))]
async fn whoami(caller: Caller<AnyRole>, _: NoQuery) -> ApiResult<Reply<TokenInfo>> {
    caller.reply(describe((*caller.claims).clone(), None)).await
}

/// A caller sees all that its own token says.
impl ForViewers for TokenInfo {
    fn conceal(&mut self) -> Vec<Quote<'_>> {
        Vec::new()
    }
}

/// Makes a token.
#[utoipa::path(post, path = "/v1/tokens", tag = "tokens",
    request_body = TokenRequest,
    responses((status = 201, description = "The token, shown this once.", body = IssuedToken)))]
async fn create_token(
    caller: Caller<Admin>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<IssuedToken>> {
    let request = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?.body;
    let issued = caller.center.tokens.issue(vec![request], &caller.actor()).await?.pop();
    let issued = issued.ok_or_else(|| ErrorResponse::new(ErrorCode::Internal, "no token was made"))?;
    Ok(caller.reply(issued).await?.with_status(StatusCode::CREATED))
}

/// Makes many tokens, or none.
#[utoipa::path(post, path = "/v1/tokens/bulk", tag = "tokens",
    request_body = BulkTokenRequest,
    responses((status = 201, description = "The tokens, shown this once.", body = IssuedTokens)))]
async fn create_tokens(
    caller: Caller<Admin>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<IssuedTokens>> {
    let upload: Upload<BulkTokenRequest> = api.uploads.json(&caller, request, SizeLimit::BULK).await?;
    check_count(upload.body.tokens.len())?;
    let tokens = caller.center.tokens.issue(upload.body.tokens, &caller.actor()).await?;
    Ok(caller.reply(IssuedTokens { tokens }).await?.with_status(StatusCode::CREATED))
}

/// Lists the tokens that were issued.
#[utoipa::path(get, path = "/v1/tokens", tag = "tokens",
    params(TokensQuery),
    responses((status = 200, description = "One page.", body = TokenList)))]
async fn list_tokens(caller: Caller<Admin>, Query(query): Query<TokensQuery>) -> ApiResult<Reply<TokenList>> {
    caller.reply(caller.center.tokens.list(query).await?).await
}

/// Revokes a token, also on live connections.
#[utoipa::path(delete, path = "/v1/tokens/{id}", tag = "tokens",
    params(("id" = String, Path, description = "The token's id.")),
    responses((status = 200, description = "The token, revoked.", body = TokenInfo)))]
async fn revoke_token(
    caller: Caller<Admin>,
    _: NoQuery,
    Path(id): Path<String>,
) -> ApiResult<Reply<TokenInfo>> {
    check_id(&id)?;
    let revoked = Arc::clone(&caller.center.tokens).revoke_known(id, caller.actor()).await?;
    caller.reply(revoked).await
}

/// Revokes many tokens, whether or not the center has a record of them.
#[utoipa::path(post, path = "/v1/revocations", tag = "tokens",
    request_body = RevokeRequest,
    responses((status = 204, description = "They are revoked.")))]
async fn revoke_tokens(
    caller: Caller<Admin>,
    _: NoQuery,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<()>> {
    let upload: Upload<RevokeRequest> = api.uploads.json(&caller, request, SizeLimit::BULK).await?;
    check_count(upload.body.ids.len())?;
    for id in &upload.body.ids {
        check_id(id)?;
    }
    Arc::clone(&caller.center.tokens).revoke(upload.body.ids, caller.actor()).await?;
    Ok(Reply::no_content())
}

/// Revokes every token that is bound to an edge.
#[utoipa::path(delete, path = "/v1/edges/{edge}/tokens", tag = "tokens",
    params(("edge" = String, Path, description = "The edge's id.")),
    responses((status = 200, description = "The tokens, revoked.", body = EdgeTokens)))]
async fn revoke_edge(
    caller: Caller<Admin>,
    _: NoQuery,
    Path(edge): Path<EdgeId>,
) -> ApiResult<Reply<EdgeTokens>> {
    let tokens = Arc::clone(&caller.center.tokens).revoke_edge(edge, caller.actor()).await?;
    caller.reply(EdgeTokens { tokens }).await
}

/// Changes the labels in an edge's tokens, and with them their scope.
#[utoipa::path(post, path = "/v1/edges/{edge}/labels", tag = "tokens",
    params(("edge" = String, Path, description = "The edge's id.")),
    request_body = LabelRequest,
    responses((status = 200, description = "The tokens that the edge will trade its own for.", body = EdgeTokens)))]
async fn label_edge(
    caller: Caller<Admin>,
    _: NoQuery,
    Path(edge): Path<EdgeId>,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<EdgeTokens>> {
    let request = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?.body;
    let tokens = caller.center.label(&caller.claims, edge, request).await?;
    caller.reply(EdgeTokens { tokens }).await
}

/// Lets an edge back in whose token has expired, was revoked or lacks a channel.
#[utoipa::path(post, path = "/v1/edges/{edge}/readmit", tag = "tokens",
    params(("edge" = String, Path, description = "The edge's id.")),
    request_body = Option<ReadmitRequest>,
    responses((status = 200, description = "The token that the edge will trade its own for.", body = EdgeTokens)))]
async fn readmit_edge(
    caller: Caller<Admin>,
    _: NoQuery,
    Path(edge): Path<EdgeId>,
    State(api): State<Arc<Api>>,
    request: Request,
) -> ApiResult<Reply<EdgeTokens>> {
    let request: ReadmitRequest = api.uploads.json(&caller, request, SizeLimit::COMMAND).await?.body;
    if let Some(id) = &request.token {
        check_id(id)?;
    }
    let token = caller.center.readmit(&caller.claims, edge, request).await?;
    caller.reply(EdgeTokens { tokens: vec![token] }).await
}

fn check_count(tokens: usize) -> ApiResult<()> {
    if tokens <= MAX_BULK_TOKENS {
        return Ok(());
    }
    let message = format!("one call takes at most {MAX_BULK_TOKENS} tokens, not {tokens}");
    Err(ErrorResponse::new(ErrorCode::TooLarge, message))
}

fn check_id(id: &str) -> ApiResult<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if (1..=MAX_TOKEN_ID_BYTES).contains(&id.len()) && id.bytes().all(is_allowed) {
        return Ok(());
    }
    // The refusal does not quote the text, because that is often the token itself.
    let message = "give a token's id, as `deltafan token list` shows it, not the token itself";
    Err(ErrorResponse::bad_request(message))
}
