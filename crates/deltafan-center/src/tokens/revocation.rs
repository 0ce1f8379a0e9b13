//! Revoking tokens.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use deltafan_api::{ErrorCode, Refusal, TokenInfo};
use deltafan_core::EdgeId;

use super::Tokens;
use super::events::Revoker;
use super::record::{ISSUED, Issued, REVOKED, Revoked, decode, encode};
use crate::blocking;
use crate::new_event::{Actor, CENTER};

/// Transfers share a link's ordered stream with revocations, and go between messages of this many.
const REVOKED_AT_ONCE: usize = 512;

impl Tokens {
    /// Revokes a token that the center has a record of.
    pub(crate) async fn revoke_known(
        self: Arc<Self>,
        id: String,
        actor: Actor,
    ) -> Result<TokenInfo, Refusal> {
        let record = self.records.find(&id).await?.ok_or_else(|| {
            let advice = "`deltafan token list` shows the ids, and POST /v1/revocations takes unlisted ones";
            Refusal::new(ErrorCode::NotFound, format!("no token has the id {id:?}; {advice}"))
        })?;
        Arc::clone(&self).revoke(vec![id.clone()], actor).await?;
        let revoked_at = self.authority.with_revoked(move |revoked| revoked.get(&id).map(|entry| entry.at));
        Ok(record.describe(revoked_at.await))
    }

    /// Revokes every token that is bound to `edge`.
    pub(crate) async fn revoke_edge(
        self: Arc<Self>,
        edge: EdgeId,
        actor: Actor,
    ) -> Result<Vec<TokenInfo>, Refusal> {
        self.records.index().await?;
        self.change_authority(async move |tokens| {
            let records = tokens.records.bound_to(&edge).await?;
            if records.is_empty() {
                let message = format!(
                    "no token is bound to the edge {edge}; one that a fleet shares is revoked by its id"
                );
                return Err(Refusal::new(ErrorCode::NotFound, message));
            }
            tokens
                .revoke_in_turn(
                    records.iter().map(|it| it.claims.id.clone()).collect(),
                    Some(Revoker { actor: &actor, edge: Some(&edge) }),
                )
                .await?;
            let describe = |revoked: &BTreeMap<String, Revoked>| {
                let newest = records.into_iter().filter(|it| it.successor.is_none());
                newest
                    .map(|it| (revoked.get(&it.claims.id).map(|entry| entry.at), it))
                    .map(|(at, it)| it.describe(at))
                    .collect()
            };
            Ok(tokens.authority.with_revoked(describe).await)
        })
        .await
    }

    /// Revokes ids, with or without a record: a restore loses those of the newest tokens.
    pub(crate) async fn revoke(self: Arc<Self>, mut ids: Vec<String>, actor: Actor) -> Result<(), Refusal> {
        self.change_authority(async move |tokens| {
            // A token with a successor is revoked already, and its holder could still trade it.
            let mut replaced: Vec<_> =
                ids.iter().filter(|id| tokens.verifier().is_revoked(id)).cloned().collect();
            let mut seen = HashSet::new();
            while !replaced.is_empty() {
                replaced.sort_unstable();
                let rows = tokens.table.get_many(ISSUED, &replaced).await?;
                let successors = blocking::run(move || {
                    let records = rows.iter().flatten().map(|row| decode::<Issued>(row));
                    records
                        .filter_map(|it| it.map(|it| it.successor).transpose())
                        .collect::<Result<Vec<_>, _>>()
                });
                replaced = successors.await?.into_iter().filter(|id| seen.insert(id.clone())).collect();
            }
            ids.extend(seen);
            tokens.revoke_in_turn(ids, Some(Revoker { actor: &actor, edge: None })).await
        })
        .await
    }

    /// Call it within [`Tokens::change_authority`]. Without a `revoker`, it is a part of a change that has its own event.
    pub(super) async fn revoke_in_turn(
        &self,
        ids: Vec<String>,
        revoker: Option<Revoker<'_>>,
    ) -> Result<(), Refusal> {
        self.enter(self.decide_revocations(ids).await?, revoker).await
    }

    /// Takes back those of a relay's revocations that a center with this root secret made, and that are still needed.
    /// Gives the others.
    pub(crate) async fn take_back(
        self: Arc<Self>,
        mut returned: Vec<String>,
    ) -> Result<Vec<String>, Refusal> {
        let (authority, now) = (Arc::clone(&self.authority), SystemTime::now());
        let (mut lost, others) = blocking::run(move || {
            let (ring, mut lost) = (authority.ring(), BTreeMap::new());
            returned.retain(|text| {
                let needed = authority.prover().read(text, now).filter(|(_, it)| it.is_needed(&ring, now));
                needed.map(|(id, revoked)| lost.insert(id, revoked)).is_none()
            });
            (lost, returned)
        })
        .await;
        if lost.is_empty() {
            return Ok(others);
        }
        self.change_authority(async move |tokens| {
            // Other relays return the same.
            lost.retain(|id, _| !tokens.verifier().is_revoked(id));
            if !lost.is_empty() {
                tracing::warn!(
                    tokens = lost.len(),
                    "revoking again what a relay knows and the store had lost"
                );
            }
            let actor = Actor { name: CENTER.to_owned(), id: None };
            tokens
                .enter(lost.into_iter().collect(), Some(Revoker { actor: &actor, edge: None }))
                .await
                .map(|()| others)
        })
        .await
    }

    /// Makes revocations durable, and puts them in force.
    async fn enter(
        &self,
        revocations: Vec<(String, Revoked)>,
        revoker: Option<Revoker<'_>>,
    ) -> Result<(), Refusal> {
        let mut revoked = 0;
        for slice in revocations.chunks(REVOKED_AT_ONCE) {
            let rows = slice.iter().cloned().map(|(id, revoked)| (id, Some(encode(&revoked))));
            let event_of = |ids: &[String]| revoker.map(|it| it.revoked(ids, ids.len() == revocations.len()));
            let (durable, outcome) = self.table.change_recording(REVOKED, rows, event_of).await;
            revoked += durable;
            if durable > 0 {
                self.authority.revoke(slice[..durable].to_vec()).await;
            }
            match outcome {
                Err(refusal) if revoked > 0 => {
                    let message =
                        format!("only {revoked} tokens were revoked, so repeat the call: {refusal}");
                    return Err(Refusal::new(ErrorCode::OutcomeUnknown, message));
                }
                outcome => outcome?,
            }
        }
        blocking::drop_elsewhere(revocations);
        Ok(())
    }

    /// The revocation of each id that has none yet.
    async fn decide_revocations(&self, ids: Vec<String>) -> Result<Vec<(String, Revoked)>, Refusal> {
        let (ids, before) = self.authority.not_yet_revoked(ids).await;
        let records = self.table.get_many(ISSUED, &ids).await?;
        // A recorded token can always be revoked. Its record stays as long, so --max-tokens bounds those.
        let limit = self.settings.max_revoked;
        if before + ids.len() > limit && records.contains(&None) {
            let message = format!(
                "{before} tokens are revoked, and the center's --max-revoked-tokens is {limit}; raise that, or \
                 give only ids that `deltafan token list` shows"
            );
            return Err(Refusal::new(ErrorCode::LimitReached, message));
        }
        let (ring, now) = (self.authority.ring(), SystemTime::now());
        blocking::run(move || {
            let revocations = ids.into_iter().zip(records).map(|(id, record)| {
                let claims =
                    record.map(|value| decode::<Issued>(&value)).transpose()?.map(|record| record.claims);
                Ok((id, Revoked::new(claims.as_ref(), &ring, now)))
            });
            revocations.collect()
        })
        .await
    }
}
