//! Revoking tokens.

use std::sync::Arc;
use std::time::SystemTime;

use deltafan_api::{ErrorCode, Refusal, TokenInfo};

use super::record::{ISSUED, Issued, REVOKED, Revoked, decode, encode};
use super::{Tokens, describe};
use crate::blocking;

impl Tokens {
    /// Revokes a token that the center has a record of.
    pub(crate) async fn revoke_known(self: Arc<Self>, id: String) -> Result<TokenInfo, Refusal> {
        let record = self.records.find(&id).await?.ok_or_else(|| {
            let advice = "`deltafan token list` shows the ids, and POST /v1/revocations takes unlisted ones";
            Refusal::new(ErrorCode::NotFound, format!("no token has the id {id:?}; {advice}"))
        })?;
        Arc::clone(&self).revoke(vec![id.clone()]).await?;
        let revoked_at = self.authority.with_revoked(move |revoked| revoked.get(&id).map(|entry| entry.at));
        Ok(describe(record.claims, revoked_at.await))
    }

    /// Revokes ids, with or without a record: a restore loses those of the newest tokens.
    pub(crate) async fn revoke(self: Arc<Self>, ids: Vec<String>) -> Result<(), Refusal> {
        self.change_authority(async move |tokens| {
            let mut revocations = tokens.decide_revocations(ids).await?;
            let rows = revocations.iter().cloned().map(|(id, revoked)| (id, Some(encode(&revoked))));
            let (durable, outcome) = tokens.table.change(REVOKED, rows).await;
            if durable == 0 {
                return outcome;
            }
            revocations.truncate(durable);
            tokens.authority.revoke(revocations).await;
            outcome.map_err(|refusal| {
                let message = format!("only {durable} tokens were revoked, so repeat the call: {refusal}");
                Refusal::new(ErrorCode::OutcomeUnknown, message)
            })
        })
        .await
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
