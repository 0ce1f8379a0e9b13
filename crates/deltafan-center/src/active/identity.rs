//! The calls that give an edge its id, change its labels, or free the id.
//!
//! Only this file deals with both an edge's tokens and its entries in the ledger. Each step holds at its first
//! try, since the ledger ignores what relays had heard before it.

use std::sync::Arc;

use deltafan_api::{
    EdgeDetail, ErrorCode, ForgetRequest, Forgotten, LabelRequest, ReadmitRequest, Refusal, TokenInfo,
};
use deltafan_core::protocol::code;
use deltafan_core::{ChannelName, EdgeId};
use deltafan_link::{Renewal, Trade};
use deltafan_server::token::Claims;

use super::{Active, Kept};
use crate::machine::{Request, Scope};
use crate::new_event::Actor;
use crate::tokens::describe;

impl Active {
    pub(super) async fn renew(&self, token: &str, trade: Option<Trade>) -> Result<Renewal, Refusal> {
        let edge = trade.as_ref().map(|trade| trade.edge.clone());
        let is_counted = async {
            let Some(edge) = edge.clone() else { return Ok(false) };
            self.ask("", Request::is_counted(edge), Kept::default()).await
        };
        let renewal = Arc::clone(&self.tokens).renew(token, trade, is_counted).await?;
        // A relay that was cut off has kept the edge on its old channels until now.
        if let (Some(edge), Renewal::Token(new)) = (edge, &renewal)
            && let (Ok(old), Ok(new)) = (Claims::unverified(token), Claims::unverified(new))
            && old.labels != new.labels
            && old.edge.is_some()
        {
            self.dismiss("", edge, &[new]).await?;
        }
        Ok(renewal)
    }

    pub(crate) async fn label(
        &self,
        admin: &Claims,
        edge: EdgeId,
        request: LabelRequest,
    ) -> Result<Vec<TokenInfo>, Refusal> {
        let tokens = Arc::clone(&self.tokens).label(edge.clone(), request, Actor::of(admin)).await?;
        self.dismiss(&admin.id, edge, &tokens).await.map_err(|refusal| {
            let message = format!("the labels have changed, but the edge's old channels still count it, so repeat the call: {refusal}");
            Refusal::new(ErrorCode::OutcomeUnknown, message)
        })?;
        Ok(tokens.into_iter().map(|claims| describe(claims, None)).collect())
    }

    /// Stops counting an edge on the channels that only other labels would bring into the scope of its tokens.
    async fn dismiss(&self, caller: &str, edge: EdgeId, tokens: &[Claims]) -> Result<(), Refusal> {
        let followed = self.edge(caller, edge.clone()).await?.map(|edge| edge.channels).unwrap_or_default();
        let is_left = |channel: &ChannelName| {
            let mut patterns = tokens.iter().flat_map(|token| &token.channels);
            patterns.any(|pattern| pattern.could_match(channel, &edge))
                && !tokens.iter().any(|token| token.covers(channel))
        };
        let channels: Vec<_> = followed.into_iter().map(|it| it.channel).filter(is_left).collect();
        if !channels.is_empty() {
            self.ask(caller, Request::dismiss(edge, channels), Kept::default()).await?;
        }
        Ok(())
    }

    pub(crate) async fn readmit(
        &self,
        admin: &Claims,
        edge: EdgeId,
        request: ReadmitRequest,
    ) -> Result<TokenInfo, Refusal> {
        let refusal = self.edge(&admin.id, edge.clone()).await?.and_then(|edge| edge.refusal);
        let shown = refusal
            .filter(|it| ![code::ALREADY_ENROLLED, code::TOKEN_USED_UP].contains(&&*it.code))
            .map(|it| it.token);
        Arc::clone(&self.tokens).readmit(edge, request, shown, Actor::of(admin)).await
    }

    /// Edges that are forgotten on every channel also give up their ids, even those that never followed one.
    pub(crate) async fn forget(
        &self,
        caller: &str,
        request: ForgetRequest,
        kept: Kept,
    ) -> Result<Forgotten, Refusal> {
        let edges = if request.channel.is_none() { request.edges.clone() } else { Vec::new() };
        match self.ask(caller, Request::forget(request), kept).await {
            Ok(reply) => self.tokens.forget(&edges).await.map(|_| reply),
            Err(refusal) if refusal.code == ErrorCode::NotFound => match self.tokens.forget(&edges).await? {
                0 => Err(refusal),
                edges => Ok(Forgotten { edges }),
            },
            refused => refused,
        }
    }

    async fn edge(&self, caller: &str, edge: EdgeId) -> Result<Option<EdgeDetail>, Refusal> {
        match self.ask(caller, Request::edge(Scope::All, edge), Kept::default()).await {
            Ok(detail) => Ok(Some(detail)),
            Err(refusal) if refusal.code != ErrorCode::NotFound => Err(refusal),
            Err(_) => Ok(None),
        }
    }
}
