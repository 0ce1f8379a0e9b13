//! Heavy calls about tokens and signing keys.

use anyhow::{Context, Result, ensure};
use deltafan_api::{
    BulkTokenRequest, IssuedToken, IssuedTokens, MAX_BULK_TOKENS, RevokeRequest, TokenList, TokenRequest,
};
use deltafan_core::Role;
use reqwest::{Method, StatusCode};

use super::timer::Timer;
use super::{PAGE, await_current_relays, poll_until};
use crate::deployment::Deployment;
use crate::deployment::center::Center;
use crate::generator::orders::Names;
use crate::run::Run;
use crate::scripted::ScriptedRelays;

/// Issues a token for each edge, though the edges go on using the one that they share.
pub(super) async fn issue_and_list(
    run: &Run,
    timer: &mut Timer<'_>,
    center: &Center,
    names: &Names,
) -> Result<Vec<IssuedToken>> {
    let request = |edge| {
        let (edge, channels) = (Some(names.edge(edge).parse()?), vec![format!("{}*", names.run).parse()?]);
        Ok(TokenRequest { edge, channels, ..TokenRequest::new(Role::Edge) })
    };
    let requests: Vec<_> = (0..run.options.edges).map(request).collect::<Result<_>>()?;
    let issuing = async {
        let mut tokens = Vec::new();
        for requests in requests.chunks(MAX_BULK_TOKENS) {
            let request = BulkTokenRequest { tokens: requests.to_vec() };
            tokens.extend(center.call::<IssuedTokens>(Method::POST, "tokens/bulk", &request).await?.tokens);
        }
        Ok(tokens)
    };
    let tokens = timer.beside("issue_tokens", "issuing a token for each edge", issuing).await?;

    let list = async || {
        let (mut listed, mut after) = (0, Some(String::new()));
        while let Some(query) = after {
            let page: TokenList = center.get(&format!("tokens?limit={PAGE}{query}")).await?;
            listed += page.tokens.len();
            after = page.next.map(|next| format!("&after={next}"));
        }
        ensure!(listed > tokens.len(), "the center lists only {listed} tokens");
        Ok(())
    };
    timer.beside_repeated("list_tokens", "the list of all tokens", list).await?;
    Ok(tokens)
}

/// `scripted` follows every channel, and so shows when the last has been signed again.
pub(super) async fn rotate_key(
    run: &Run,
    timer: &mut Timer<'_>,
    center: &Center,
    scripted: &mut ScriptedRelays,
) -> Result<()> {
    let rotating = async {
        center.call_and_discard(Method::POST, "keys/rotate", Vec::new()).await?;
        scripted.await_second_signatures(run).await?;
        await_current_relays(run, center).await
    };
    timer.beside("rotate_key", "a key rotation, until the relays have it", rotating).await
}

pub(super) async fn revoke(
    run: &Run,
    timer: &mut Timer<'_>,
    deployment: &Deployment,
    tokens: Vec<IssuedToken>,
) -> Result<()> {
    let (last, others) = tokens.split_last().context("no token was issued")?;
    timer
        .beside(
            "revoke_tokens",
            "revoking all those tokens but one",
            revoke_everywhere(run, deployment, others),
        )
        .await?;
    let revoking = revoke_everywhere(run, deployment, std::slice::from_ref(last));
    timer.beside("revoke_one", "revoking that one", revoking).await
}

/// Returns when every relay refuses the last of `tokens`.
async fn revoke_everywhere(run: &Run, deployment: &Deployment, tokens: &[IssuedToken]) -> Result<()> {
    for tokens in tokens.chunks(MAX_BULK_TOKENS) {
        let request = RevokeRequest { ids: tokens.iter().map(|token| token.id.clone()).collect() };
        deployment
            .center
            .call_and_discard(Method::POST, "revocations", serde_json::to_vec(&request)?)
            .await?;
    }
    let last = tokens.last().context("no token to revoke")?;
    for relay in &deployment.relays {
        // The channel is outside the token's scope, so until then the call is forbidden and has no effect.
        let url = format!("{}/v1/channels/out-of-scope/updates?since=0", relay.url());
        poll_until(run, "a relay to refuse a revoked token", async || {
            let response = deployment.http.get(&url).bearer_auth(&last.token).send().await?;
            Ok(response.status() == StatusCode::UNAUTHORIZED)
        })
        .await?;
    }
    Ok(())
}
