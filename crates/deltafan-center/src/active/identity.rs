//! The calls that give an edge its id, change its labels, or free the id.
//!
//! Only this file deals with both an edge's tokens and its entries in the ledger. No step has to be repeated
//! to win against late reports, because the ledger ignores what relays had heard before that step.

use std::sync::Arc;

use deltafan_api::{
    EdgeDetail, ErrorCode, ForgetRequest, Forgotten, LabelRequest, ReadmitRequest, Refusal, TokenInfo,
};
use deltafan_core::protocol::code;
use deltafan_core::{ChannelName, EdgeId};
use deltafan_link::{Renewal, Trade};
use deltafan_server::token::Claims;

use super::{Active, Kept, NO_TOKEN};
use crate::machine::{Request, Scope};
use crate::new_event::Actor;
use crate::tokens::describe;

impl Active {
    /// Renews an edge's token, or trades it for another.
    pub(super) async fn renew(&self, token: &str, trade: Option<Trade>) -> Result<Renewal, Refusal> {
        let edge = trade.as_ref().map(|trade| trade.edge.clone());
        let is_counted = async {
            let Some(edge) = edge.clone() else { return Ok(false) };
            self.ask(NO_TOKEN, Request::is_counted(edge), Kept::default()).await
        };
        let renewal = Arc::clone(&self.tokens).renew(token, trade, is_counted).await?;
        // If the edge's labels were changed while its relay was cut off, that relay has kept it on its old
        // channels until now.
        if let Some(edge) = edge
            && let Renewal::Token(new) = &renewal
            && let Ok(old) = Claims::unverified(token)
            && let Ok(new) = Claims::unverified(new)
            && old.labels != new.labels
            && old.edge.is_some()
        {
            self.dismiss(NO_TOKEN, edge, &[new]).await?;
        }
        Ok(renewal)
    }

    /// Changes the labels in an edge's tokens, and stops counting it on the channels that it loses by that.
    pub(crate) async fn label(
        &self,
        admin: &Claims,
        edge: EdgeId,
        request: LabelRequest,
    ) -> Result<Vec<TokenInfo>, Refusal> {
        let tokens = Arc::clone(&self.tokens).label(edge.clone(), request, Actor::of(admin)).await?;
        self.dismiss(&admin.id, edge, &tokens).await.map_err(|refusal| {
            let message = format!(
                "the labels have changed, but the edge's old channels still count it, so repeat the call: {refusal}"
            );
            Refusal::new(ErrorCode::OutcomeUnknown, message)
        })?;
        Ok(tokens.into_iter().map(|claims| describe(claims, None)).collect())
    }

    /// Stops counting an edge on each channel that its `tokens` do not cover, but would cover with other labels.
    async fn dismiss(&self, token_id: &str, edge: EdgeId, tokens: &[Claims]) -> Result<(), Refusal> {
        let followed = self.edge(token_id, edge.clone()).await?.map(|edge| edge.channels).unwrap_or_default();
        let is_lost = |channel: &ChannelName| {
            let mut patterns = tokens.iter().flat_map(|token| &token.channels);
            patterns.any(|pattern| pattern.could_match(channel, &edge))
                && !tokens.iter().any(|token| token.covers(channel))
        };
        let channels: Vec<_> = followed.into_iter().map(|entry| entry.channel).filter(is_lost).collect();
        if !channels.is_empty() {
            self.ask(token_id, Request::dismiss(edge, channels), Kept::default()).await?;
        }
        Ok(())
    }

    /// Gives an edge that relays turn away a token for which to trade the one that it holds.
    pub(crate) async fn readmit(
        &self,
        admin: &Claims,
        edge: EdgeId,
        request: ReadmitRequest,
    ) -> Result<TokenInfo, Refusal> {
        let refusal = self.edge(&admin.id, edge.clone()).await?.and_then(|edge| edge.refusal);
        // With these codes, the token that was shown is an enrolment token, and not the edge's own.
        let failed_enrolment = [code::ALREADY_ENROLLED, code::TOKEN_USED_UP];
        let shown = refusal
            .filter(|refusal| !failed_enrolment.contains(&refusal.code.as_str()))
            .map(|refusal| refusal.token);
        Arc::clone(&self.tokens).readmit(edge, request, shown, Actor::of(admin)).await
    }

    /// Forgets edges. Those that are forgotten on every channel also give up their ids, even if they never
    /// followed a channel and so are unknown to the ledger.
    pub(crate) async fn forget(
        &self,
        token_id: &str,
        request: ForgetRequest,
        kept: Kept,
    ) -> Result<Forgotten, Refusal> {
        let edges = if request.channel.is_none() { request.edges.clone() } else { Vec::new() };
        match self.ask(token_id, Request::forget(request), kept).await {
            Ok(forgotten) => {
                self.tokens.forget(&edges).await?;
                Ok(forgotten)
            }
            Err(refusal) if refusal.code == ErrorCode::NotFound => match self.tokens.forget(&edges).await? {
                0 => Err(refusal),
                freed_ids => Ok(Forgotten { edges: freed_ids }),
            },
            refused => refused,
        }
    }

    async fn edge(&self, token_id: &str, edge: EdgeId) -> Result<Option<EdgeDetail>, Refusal> {
        match self.ask(token_id, Request::edge(Scope::All, edge), Kept::default()).await {
            Ok(detail) => Ok(Some(detail)),
            Err(refusal) if refusal.code == ErrorCode::NotFound => Ok(None),
            Err(refusal) => Err(refusal),
        }
    }
}
