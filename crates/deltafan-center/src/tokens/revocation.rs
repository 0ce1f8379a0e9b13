//! Revoking tokens.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::SystemTime;

use deltafan_api::{ErrorCode, Refusal, TokenInfo};
use deltafan_core::EdgeId;

use super::authority::{Authority, NotYetRevoked};
use super::events::Revoker;
use super::record::{ISSUED, Issued, REVOKED, Revoked, RevokedById, decode, encode};
use super::records::Records;
use super::table::{RowChange, TokenTable};
use crate::blocking;
use crate::new_event::{Actor, CENTER};

/// One message to a relay holds at most this many revocations, because transfers share its stream and must not wait long.
const REVOKED_AT_ONCE: usize = 512;

/// Every method that revokes must be called in an exclusive turn.
pub(super) struct Revocations {
    authority: Arc<Authority>,
    records: Arc<Records>,
    table: Arc<TokenTable>,
    max_revoked: usize,
}

/// What a relay has given back to a center that was restored.
pub(super) struct Returned {
    /// The revocations that this deployment made, and that some token still needs.
    pub(super) needed: RevokedById,
    pub(super) others: Vec<String>,
}

impl Revocations {
    pub(super) fn new(
        authority: &Arc<Authority>,
        records: &Arc<Records>,
        table: &Arc<TokenTable>,
        max_revoked: usize,
    ) -> Self {
        Self {
            authority: Arc::clone(authority),
            records: Arc::clone(records),
            table: Arc::clone(table),
            max_revoked,
        }
    }

    /// Revokes the ids, and also the tokens that they could be traded for.
    pub(super) async fn revoke_with_successors(
        &self,
        mut ids: Vec<String>,
        actor: &Actor,
    ) -> Result<(), Refusal> {
        ids.extend(self.successors_of(&ids).await?);
        self.enter(self.decide(ids).await?, Some(Revoker { actor, edge: None })).await
    }

    /// The successors of the ids, and theirs in turn.
    async fn successors_of(&self, ids: &[String]) -> Result<HashSet<String>, Refusal> {
        // A token is revoked when it gets a successor, so the others need not be looked up.
        let mut replaced: Vec<_> = ids.iter().filter(|id| self.authority.is_revoked(id)).cloned().collect();
        let mut found = HashSet::new();
        while !replaced.is_empty() {
            replaced.sort_unstable();
            let rows = self.table.get_many(ISSUED, &replaced).await?;
            let successors = blocking::run(move || {
                let mut successors = Vec::new();
                for row in rows.iter().flatten() {
                    successors.extend(decode::<Issued>(row)?.successor);
                }
                Ok::<_, Refusal>(successors)
            });
            replaced = successors.await?;
            replaced.retain(|id| found.insert(id.clone()));
        }
        Ok(found)
    }

    /// Revokes every token that is bound to `edge`, and returns those that have no successor.
    pub(super) async fn revoke_edge(&self, edge: &EdgeId, actor: &Actor) -> Result<Vec<TokenInfo>, Refusal> {
        let records = self.records.bound_to(edge).await?;
        if records.is_empty() {
            let message =
                format!("no token is bound to the edge {edge}; one that a fleet shares is revoked by its id");
            return Err(Refusal::new(ErrorCode::NotFound, message));
        }
        let ids = records.iter().map(|record| record.claims.id.clone()).collect();
        self.enter(self.decide(ids).await?, Some(Revoker { actor, edge: Some(edge) })).await?;
        let newest = records.into_iter().filter(|record| record.successor.is_none());
        Ok(self
            .authority
            .with_revoked(|revoked| newest.map(|record| record.describe(revoked)).collect())
            .await)
    }

    /// Revokes tokens that others have replaced. It records no event, because the replacement has one of its own.
    pub(super) async fn revoke_replaced(&self, ids: Vec<String>) -> Result<(), Refusal> {
        self.enter(self.decide(ids).await?, None).await
    }

    /// Checks the proofs of what a relay has given back.
    pub(super) async fn read_returned(&self, texts: Vec<String>) -> Returned {
        let authority = Arc::clone(&self.authority);
        let now = SystemTime::now();
        blocking::run(move || {
            let ring = authority.ring();
            let mut returned = Returned { needed: RevokedById::new(), others: Vec::new() };
            for text in texts {
                match authority.prover().read(&text, now) {
                    Some((id, revoked)) if revoked.is_needed(&ring, now) => {
                        returned.needed.insert(id, revoked);
                    }
                    _ => returned.others.push(text),
                }
            }
            returned
        })
        .await
    }

    /// Revokes again what the store has lost.
    pub(super) async fn take_back(&self, mut lost: RevokedById) -> Result<(), Refusal> {
        // Another relay may have given back the same revocations already.
        lost.retain(|id, _| !self.authority.is_revoked(id));
        if !lost.is_empty() {
            tracing::warn!(tokens = lost.len(), "revoking again what a relay knows and the store had lost");
        }
        let actor = Actor { name: CENTER.to_owned(), id: None };
        self.enter(lost.into_iter().collect(), Some(Revoker { actor: &actor, edge: None })).await
    }

    /// Works out the revocation of each id that has none yet.
    async fn decide(&self, ids: Vec<String>) -> Result<Vec<(String, Revoked)>, Refusal> {
        let NotYetRevoked { ids, revoked_count } = self.authority.not_yet_revoked(ids).await;
        let records = self.table.get_many(ISSUED, &ids).await?;
        // A token with a record can always be revoked. The record stays as long as the revocation, so --max-tokens
        // bounds those revocations.
        let limit = self.max_revoked;
        if revoked_count + ids.len() > limit && records.contains(&None) {
            let message = format!(
                "{revoked_count} tokens are revoked, and the center's --max-revoked-tokens is {limit}; raise that, or \
                 give only ids that `deltafan token list` shows"
            );
            return Err(Refusal::new(ErrorCode::LimitReached, message));
        }
        let ring = self.authority.ring();
        let now = SystemTime::now();
        blocking::run(move || {
            let mut revocations = Vec::with_capacity(ids.len());
            for (id, row) in ids.into_iter().zip(records) {
                let record: Option<Issued> = row.as_deref().map(decode).transpose()?;
                let claims = record.as_ref().map(|record| &record.claims);
                revocations.push((id, Revoked::new(claims, &ring, now)));
            }
            Ok(revocations)
        })
        .await
    }

    /// Makes revocations durable, and puts them in force. With a `revoker`, each commit has an event.
    async fn enter(
        &self,
        revocations: Vec<(String, Revoked)>,
        revoker: Option<Revoker<'_>>,
    ) -> Result<(), Refusal> {
        let mut entered = 0;
        for slice in revocations.chunks(REVOKED_AT_ONCE) {
            let rows: Vec<_> =
                slice.iter().map(|(id, revoked)| RowChange::put(id, encode(revoked))).collect();
            let event_of = |ids: &[String]| revoker.map(|revoker| revoker.revoked(ids, revocations.len()));
            let progress = self.table.change_recording(REVOKED, rows, event_of).await;
            entered += progress.durable;
            if progress.durable > 0 {
                self.authority.revoke(slice[..progress.durable].to_vec()).await;
            }
            match progress.result {
                Err(refusal) if entered > 0 => {
                    let message =
                        format!("only {entered} tokens were revoked, so repeat the call: {refusal}");
                    return Err(Refusal::new(ErrorCode::OutcomeUnknown, message));
                }
                result => result?,
            }
        }
        blocking::drop_elsewhere(revocations);
        Ok(())
    }
}
