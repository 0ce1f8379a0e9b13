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
use tokio::sync::Mutex;

use super::authority::Authority;
use super::events;
use super::holder::Shown;
use super::record::{Issued, RevokedById};
use super::records::Records;
use super::renewal::{FreshCopy, refused};
use super::request::{check_size, new_id};
use super::revocation::Revocations;
use crate::new_event::{Actor, NewEvent};

/// The record of a token that keeps being refused is rewritten no more often than this.
const REFUSAL_PRECISION_SECONDS: u64 = 60 * 60;

pub(super) struct Successions {
    authority: Arc<Authority>,
    records: Arc<Records>,
    revocations: Arc<Revocations>,
    /// Trades run one at a time, so that of two machines that come at once only one is the first.
    trading: Mutex<()>,
}

impl Successions {
    pub(super) fn new(
        authority: &Arc<Authority>,
        records: &Arc<Records>,
        revocations: &Arc<Revocations>,
    ) -> Self {
        Self {
            authority: Arc::clone(authority),
            records: Arc::clone(records),
            revocations: Arc::clone(revocations),
            trading: Mutex::default(),
        }
    }

    /// Gives each token of `edge` a successor with other labels. Call it in an exclusive turn.
    pub(super) async fn label(
        &self,
        edge: &EdgeId,
        request: &LabelRequest,
        actor: &Actor,
    ) -> Result<Vec<Claims>, Refusal> {
        let mut current = Vec::new();
        let mut replaced = Vec::new();
        for record in self.records.bound_to(edge).await? {
            let old = &record.claims;
            if self.authority.is_revoked(&old.id) {
                continue;
            }
            let labels = changed_labels(&old.labels, request);
            if record.successor.is_some() {
                // An earlier call stored the successor, and ended before it revoked this token.
                replaced.push(old.id.clone());
            } else if labels == old.labels {
                current.push(record.claims);
            } else {
                replaced.push(old.id.clone());
                let successor = successor_of(&record, Claims { labels, ..old.clone() });
                let deed = format!("changed the labels of {edge} to {}", json!(successor.claims.labels));
                let event = events::replaced("edges.labelled", deed, old, &successor.claims).by(actor);
                current.push(self.store_successor(record, successor, event).await?);
            }
        }
        self.revocations.revoke_replaced(replaced).await?;
        if current.is_empty() {
            let message = format!(
                "only a token that is bound to {edge} can have its labels changed, and there is none that is not \
                 revoked; `deltafan token list --edge {edge}` shows them"
            );
            return Err(Refusal::new(ErrorCode::NotFound, message));
        }
        Ok(current)
    }

    /// Makes a successor that `edge` can get even for a token that has expired or was revoked. Call it in an exclusive
    /// turn.
    pub(super) async fn readmit(
        &self,
        edge: EdgeId,
        request: ReadmitRequest,
        shown: Option<String>,
        actor: &Actor,
    ) -> Result<TokenInfo, Refusal> {
        let record = self.token_to_readmit(&edge, request.token.as_deref(), shown.as_deref()).await?;
        let old = &record.claims;
        let is_revoked = self.authority.is_revoked(&old.id);
        if is_revoked && !record.holder.has_proof() && request.token.is_none() {
            let message = format!(
                "the token of {edge} was revoked, and the first machine that shows it would get the new one; if it \
                 was not stolen, name it (--holding {}), and otherwise bring the device a new token yourself",
                shown.as_ref().unwrap_or(&old.id)
            );
            return Err(Refusal::new(ErrorCode::Conflict, message));
        }
        let deed = format!("readmitted the edge {edge}");
        let mut claims = Claims { edge: Some(edge), ..old.clone() };
        claims
            .channels
            .extend(request.channels.into_iter().filter(|pattern| !old.channels.contains(pattern)));

        let is_shared = old.edge.is_none();
        let mut successor = successor_of(&record, claims);
        successor.holder = successor.holder.readmitted(SystemTime::now());
        if is_shared && !is_revoked {
            successor.holder = successor.holder.ending_with_shared();
        }
        if let Some(id) = &request.token {
            successor.holder = successor.holder.holding(id);
        }
        // A token that a fleet shares is not revoked, since the other edges go on using it.
        let replaced = if is_shared { Vec::new() } else { vec![old.id.clone()] };
        let event = events::replaced("edges.readmitted", deed, old, &successor.claims).by(actor);
        let claims = self.store_successor(record, successor, event).await?;
        self.revocations.revoke_replaced(replaced).await?;
        Ok(Issued::new(claims).describe(&RevokedById::new()))
    }

    /// The record that a readmission starts from: the newest that is bound to `edge`, or else a shared one.
    ///
    /// `named` is the id that the operator gave, and `shown` is the id that the edge was last refused with. An older
    /// token is chosen only if it is named, since it may have been revoked for being stolen.
    async fn token_to_readmit(
        &self,
        edge: &EdgeId,
        named: Option<&str>,
        shown: Option<&str>,
    ) -> Result<Issued, Refusal> {
        let descends_from = |record: &Issued, id: &str| record.claims.id == id || record.holder.replaces(id);
        let mut candidates = self.records.bound_to(edge).await?;
        candidates
            .retain(|record| record.successor.is_none() && named.is_none_or(|id| descends_from(record, id)));
        // Of two tokens from the same second, the one that is not revoked wins.
        let newest = candidates
            .into_iter()
            .max_by_key(|record| (record.claims.issued_at, !self.authority.is_revoked(&record.claims.id)));
        let held = named.or(shown);

        if let Some(newest) = newest {
            if let Some(id) = held
                && !descends_from(&newest, id)
            {
                let message = format!(
                    "{edge} showed the token {id}, and its newest is {}; name the one that the right machine holds (--holding)",
                    newest.claims.id
                );
                return Err(Refusal::new(ErrorCode::Conflict, message));
            }
            return Ok(newest);
        }
        if let Some(id) = held
            && let Some(shared) = self.records.find(id).await?
            && shared.claims.role == Role::Edge
            && shared.claims.edge.is_none()
        {
            return Ok(shared);
        }
        let message = format!(
            "the center knows no edge token that {edge} holds; it learns of one when the edge next tries"
        );
        Err(Refusal::new(ErrorCode::NotFound, message))
    }

    async fn store_successor(
        &self,
        mut record: Issued,
        successor: Issued,
        event: NewEvent,
    ) -> Result<Claims, Refusal> {
        check_size(&successor.claims, self.authority.ring().signer())?;
        // The record of a shared token names no successor, since the rest of the fleet goes on with that token.
        let is_bound = record.claims.edge.is_some();
        record.successor = is_bound.then(|| successor.claims.id.clone());
        self.records.add_and_replace(&successor, &record, event).await?;
        Ok(successor.claims)
    }

    /// Gives an edge the successor of the token that it has shown. Call it in a shared turn.
    pub(super) async fn trade(&self, shown: &Claims, trade: &Trade) -> Result<Renewal, Refusal> {
        let now = SystemTime::now();
        let _only_trade = self.trading.lock().await;
        let offered = Shown { claims: shown, is_revoked: self.authority.is_revoked(&shown.id) };
        for record in self.records.bound_to(&trade.edge).await? {
            if let Some(holder) = record.holder.trade(offered, &trade.secret, now)
                && record.successor.is_none()
                && !self.authority.is_revoked(&record.claims.id)
            {
                let copy = FreshCopy::sign(&self.authority.ring(), &record.claims, shown, now);
                let mut record = record.renewed(copy.claims);
                record.holder = holder;
                self.records.replace(&record).await?;
                return Ok(Renewal::Token(copy.token));
            }
        }
        let Err(cause) = self.authority.verifier().recheck(shown, now) else {
            return Ok(refused(code::NO_SUCCESSOR, "the center holds no other token for this edge"));
        };
        self.keep_for_readmission(shown, now).await?;
        Ok(refusal_of(cause))
    }

    /// Notes that an edge was refused with this token, so that no sweep removes the record which a readmission needs.
    async fn keep_for_readmission(&self, shown: &Claims, now: SystemTime) -> Result<(), Refusal> {
        let now = unix_seconds(now);
        match self.records.find(&shown.id).await? {
            Some(record) if now <= record.refused_at + REFUSAL_PRECISION_SECONDS => Ok(()),
            Some(mut record) => {
                record.refused_at = now;
                self.records.replace(&record).await
            }
            None => {
                let mut record = Issued::new(shown.clone());
                record.refused_at = now;
                self.records.add_past_limit(&record).await
            }
        }
    }
}

fn changed_labels(labels: &Labels, request: &LabelRequest) -> Labels {
    let kept = labels.iter().filter(|(name, _)| !request.remove.iter().any(|removed| removed == name));
    Labels::from_pairs(kept).unwrap_or_default().overridden_by(&request.set)
}

fn successor_of(record: &Issued, claims: Claims) -> Issued {
    let mut successor = Issued::new(Claims { id: new_id(), endorsement: None, ..claims });
    successor.holder = record.holder.after(&record.claims.id);
    successor
}

fn refusal_of(cause: TokenError) -> Renewal {
    refused(cause.code(), format!("{cause}, or let the edge back in with `deltafan edges readmit`"))
}
