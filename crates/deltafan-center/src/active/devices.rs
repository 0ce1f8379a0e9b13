//! The calls about one edge that need both its tokens and its entries in the ledger.

use std::sync::Arc;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use deltafan_api::{
    EdgeDetail, ErrorCode, ForgetRequest, Forgotten, LabelRequest, ReadmitRequest, Refusal, TokenInfo,
};
use deltafan_core::protocol::code;
use deltafan_core::{ChannelName, EdgeId};
use deltafan_link::{Renewal, Trade};
use deltafan_server::token::Claims;

use super::{Active, Kept};
use crate::events::Actor;
use crate::machine::{Reply, Request, Scope};
use crate::tokens::describe;

/// How long relays get to end the streams of a revoked token, and to say so.
const DEPARTURE: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(50)).with_max_times(200);

impl Active {
    pub(super) async fn renew(
        self: &Arc<Self>,
        token: &str,
        trade: Option<Trade>,
    ) -> Result<Renewal, Refusal> {
        let edge = trade.as_ref().map(|trade| trade.edge.clone());
        let is_counted = async {
            let Some(edge) = edge.clone() else { return Ok(false) };
            Ok(self.edge("", edge).await?.is_some_and(|edge| !edge.channels.is_empty()))
        };
        let renewal = Arc::clone(&self.tokens).renew(token, trade, is_counted).await?;
        // A relay that heard late of a change of labels has announced the edge on its old channels again.
        if let (Some(edge), Renewal::Token(new)) = (edge, &renewal)
            && let (Ok(old), Ok(new)) = (Claims::unverified(token), Claims::unverified(new))
            && old.labels != new.labels
            && old.edge.is_some()
        {
            let center = Arc::clone(self);
            tokio::spawn(async move { center.forget_left("", &edge, &[new]).await });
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
        self.forget_left(&admin.id, &edge, &tokens).await.map_err(|refusal| {
            let message = format!("the labels have changed, but the edge's old channels still count it, so repeat the call: {refusal}");
            Refusal::new(ErrorCode::OutcomeUnknown, message)
        })?;
        Ok(tokens.into_iter().map(|claims| describe(claims, None)).collect())
    }

    /// Stops counting an edge on the channels that only other labels would bring into the scope of its tokens.
    async fn forget_left(&self, caller: &str, edge: &EdgeId, tokens: &[Claims]) -> Result<(), Refusal> {
        let followed = self.edge(caller, edge.clone()).await?.map(|edge| edge.channels).unwrap_or_default();
        let is_left = |channel: &ChannelName| {
            let mut patterns = tokens.iter().flat_map(|token| &token.channels);
            patterns.any(|pattern| pattern.could_match(channel, edge))
                && !tokens.iter().any(|token| token.covers(channel))
        };
        for channel in followed.into_iter().map(|it| it.channel).filter(is_left) {
            let request = ForgetRequest { edges: vec![edge.clone()], channel: Some(channel), relay: None };
            let forget = || self.ask(caller, Request::Forget(request.clone()), Kept::default());
            match forget.retry(DEPARTURE).when(|refusal| refusal.code == ErrorCode::Conflict).await {
                Err(refusal) if refusal.code != ErrorCode::NotFound => return Err(refusal),
                _ => {}
            }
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
    ) -> Result<Reply, Refusal> {
        let edges = if request.channel.is_none() { request.edges.clone() } else { Vec::new() };
        match self.ask(caller, Request::Forget(request), kept).await {
            Ok(reply) => self.tokens.forget(&edges).await.map(|_| reply),
            Err(refusal) if refusal.code == ErrorCode::NotFound => match self.tokens.forget(&edges).await? {
                0 => Err(refusal),
                edges => Ok(Reply::Forgotten(Forgotten { edges })),
            },
            refused => refused,
        }
    }

    async fn edge(&self, caller: &str, edge: EdgeId) -> Result<Option<EdgeDetail>, Refusal> {
        match self.ask(caller, Request::Edge(Scope::All, edge), Kept::default()).await {
            Ok(Reply::Edge(detail)) => Ok(Some(detail)),
            Err(refusal) if refusal.code != ErrorCode::NotFound => Err(refusal),
            _ => Ok(None),
        }
    }
}
