//! Changing an edge's token from the center.
//!
//! The old token is revoked, so its scope ends at once on every relay. The center keeps a *successor*, which the edge
//! gets by trading the old one whenever it next comes.

use std::sync::Arc;
use std::time::SystemTime;

use deltafan_api::{ErrorCode, LabelRequest, ReadmitRequest, Refusal, TokenInfo};
use deltafan_core::protocol::code;
use deltafan_core::{EdgeId, Labels, Role};
use deltafan_link::{Renewal, Trade};
use deltafan_server::token::{Claims, TokenError, unix_seconds};
use serde_json::json;

use super::record::Issued;
use super::request::new_id;
use super::{Tokens, check_size, events, refused};
use crate::new_event::{Actor, NewEvent};

/// A refused token's record is rewritten no more often.
const REFUSAL_PRECISION_SECONDS: u64 = 60 * 60;

impl Tokens {
    /// Changes the labels in each token that is bound to `edge`. Gives the tokens as they are now.
    pub(crate) async fn label(
        self: Arc<Self>,
        edge: EdgeId,
        request: LabelRequest,
        actor: Actor,
    ) -> Result<Vec<Claims>, Refusal> {
        self.records.index().await?;
        self.change_authority(async move |tokens| {
            let (mut current, mut replaced) = (Vec::new(), Vec::new());
            for record in tokens.records.bound_to(&edge).await? {
                let old = &record.claims;
                if tokens.verifier().is_revoked(&old.id) {
                    continue;
                }
                let kept = old.labels.iter().filter(|(name, _)| !request.remove.iter().any(|it| it == name));
                let labels = Labels::from_pairs(kept).unwrap_or_default().overridden_by(&request.set);
                if record.successor.is_some() {
                    // An earlier call ended between its two commits.
                    replaced.push(old.id.clone());
                } else if labels == old.labels {
                    current.push(record.claims);
                } else {
                    replaced.push(old.id.clone());
                    let successor = successor_of(&record, Claims { labels, ..old.clone() });
                    let deed = format!("changed the labels of {edge} to {}", json!(successor.claims.labels));
                    let event = events::replaced("edges.labelled", deed, old, &successor.claims).by(&actor);
                    current.push(tokens.store_successor(record, successor, event).await?);
                }
            }
            tokens.revoke_in_turn(replaced, None).await?;
            if current.is_empty() {
                let message = format!(
                    "only a token that is bound to {edge} can have its labels changed, and there is none that is not \
                     revoked; `deltafan token list --edge {edge}` shows them"
                );
                return Err(Refusal::new(ErrorCode::NotFound, message));
            }
            Ok(current)
        })
        .await
    }

    /// Lets `edge` trade a token that no longer serves it. `shown` is the id of the one that it was last refused with.
    pub(crate) async fn readmit(
        self: Arc<Self>,
        edge: EdgeId,
        request: ReadmitRequest,
        shown: Option<String>,
        actor: Actor,
    ) -> Result<TokenInfo, Refusal> {
        self.records.index().await?;
        self.change_authority(async move |tokens| {
            let record = tokens.to_readmit(&edge, request.token.clone(), shown.clone()).await?;
            let is_revoked = tokens.verifier().is_revoked(&record.claims.id);
            if is_revoked && !record.holder.has_proof() && request.token.is_none() {
                let message = format!(
                    "the token of {edge} was revoked, and the first machine that shows it would get the new one; if it \
                     was not stolen, name it (--holding {}), and otherwise bring the device a new token yourself",
                    shown.as_ref().unwrap_or(&record.claims.id)
                );
                return Err(Refusal::new(ErrorCode::Conflict, message));
            }
            let deed = format!("readmitted the edge {edge}");
            let mut claims = Claims { edge: Some(edge), ..record.claims.clone() };
            claims
                .channels
                .extend(request.channels.into_iter().filter(|it| !record.claims.channels.contains(it)));
            let mut successor = successor_of(&record, claims);
            let is_shared_and_good = record.claims.edge.is_none() && !is_revoked;
            successor.holder = successor.holder.readmitted(is_shared_and_good, SystemTime::now());
            if let Some(id) = &request.token {
                successor.holder = successor.holder.holding(id);
            }
            let replaced = record.claims.edge.iter().map(|_| record.claims.id.clone()).collect();
            let event =
                events::replaced("edges.readmitted", deed, &record.claims, &successor.claims).by(&actor);
            let claims = tokens.store_successor(record, successor, event).await?;
            tokens.revoke_in_turn(replaced, None).await.map(|()| Issued::new(claims).describe(None))
        })
        .await
    }

    /// Never an older token unless it is `named`, since that may have been revoked for being stolen.
    async fn to_readmit(
        &self,
        edge: &EdgeId,
        named: Option<String>,
        shown: Option<String>,
    ) -> Result<Issued, Refusal> {
        let is_after = |record: &Issued, id: &str| record.claims.id == id || record.holder.replaces(id);
        let bound = self.records.bound_to(edge).await?.into_iter().filter(|it| it.successor.is_none());
        let newest = bound
            .filter(|it| named.as_ref().is_none_or(|id| is_after(it, id)))
            .max_by_key(|it| (it.claims.issued_at, !self.verifier().is_revoked(&it.claims.id)));
        let shared = match (newest, named.or(shown)) {
            (Some(newest), Some(id)) if !is_after(&newest, &id) => {
                let message = format!(
                    "{edge} showed the token {id}, and its newest is {}; name the one that the right machine holds (--holding)",
                    newest.claims.id
                );
                return Err(Refusal::new(ErrorCode::Conflict, message));
            }
            (Some(newest), _) => return Ok(newest),
            (None, Some(id)) => self.records.find(&id).await?,
            (None, None) => None,
        };
        shared.filter(|it| it.claims.role == Role::Edge && it.claims.edge.is_none()).ok_or_else(|| {
            let message = format!(
                "the center knows no edge token that {edge} holds; it learns of one when the edge next tries"
            );
            Refusal::new(ErrorCode::NotFound, message)
        })
    }

    async fn store_successor(
        &self,
        mut record: Issued,
        successor: Issued,
        event: NewEvent,
    ) -> Result<Claims, Refusal> {
        check_size(&successor.claims, self.authority.ring().signer())?;
        // A fleet goes on with a token that it shares.
        record.successor = record.claims.edge.as_ref().map(|_| successor.claims.id.clone());
        self.records.add_and_replace(&successor, &record, event).await.map(|()| successor.claims)
    }

    /// Gives an edge the successor of the token that it has shown.
    pub(super) async fn trade(&self, shown: &Claims, trade: &Trade) -> Result<Renewal, Refusal> {
        self.records.index().await?;
        let (_turn, now) = (self.changing.read().await, SystemTime::now());
        // Of two machines that come at once, only one may be the first.
        let _edge = self.trading.lock().await;
        for record in self.records.bound_to(&trade.edge).await? {
            if let Some(holder) =
                record.holder.trade((shown, self.verifier().is_revoked(&shown.id)), &trade.secret, now)
                && record.successor.is_none()
                && !self.verifier().is_revoked(&record.claims.id)
            {
                let (claims, token) = self.sign_afresh(&record.claims, shown, now);
                let mut record = record.renewed(claims);
                record.holder = holder;
                return self.records.replace(&record).await.map(|()| Renewal::Token(token));
            }
        }
        match self.verifier().recheck(shown, now) {
            Ok(()) => Ok(refused(code::NO_SUCCESSOR, "the center holds no other token for this edge")),
            Err(cause) => self.keep_for_readmission(shown, now).await.map(|()| refusal_of(cause)),
        }
    }

    async fn keep_for_readmission(&self, shown: &Claims, now: SystemTime) -> Result<(), Refusal> {
        let (found, now) = (self.records.find(&shown.id).await?, unix_seconds(now));
        let is_new = found.is_none();
        let mut record = found.unwrap_or_else(|| Issued::new(shown.clone()));
        match std::mem::replace(&mut record.refused_at, now) {
            _ if is_new => self.records.add_past_limit(&record).await,
            before if before + REFUSAL_PRECISION_SECONDS < now => self.records.replace(&record).await,
            _ => Ok(()),
        }
    }
}

fn successor_of(record: &Issued, claims: Claims) -> Issued {
    let mut successor = Issued::new(Claims { id: new_id(), endorsement: None, ..claims });
    successor.holder = record.holder.after(&record.claims.id);
    successor
}

fn refusal_of(cause: TokenError) -> Renewal {
    refused(cause.code(), format!("{cause}, or let the edge back in with `deltafan edges readmit`"))
}
