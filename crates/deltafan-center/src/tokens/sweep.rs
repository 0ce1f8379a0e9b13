//! Removing the records and revocations that no copy of a token can need any more.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use deltafan_api::Refusal;
use tokio::time::timeout;

use super::authority::Authority;
use super::record::{Issued, REVOKED, decode};
use super::records::Records;
use super::table::{RowChange, TokenTable};

const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_PERIOD: Duration = Duration::from_secs(60 * 60);

pub(super) struct Sweeper {
    authority: Arc<Authority>,
    records: Arc<Records>,
    table: Arc<TokenTable>,
    keep_expired: Duration,
}

impl Sweeper {
    pub(super) fn new(
        authority: &Arc<Authority>,
        records: &Arc<Records>,
        table: &Arc<TokenTable>,
        keep_expired: Duration,
    ) -> Self {
        Self {
            authority: Arc::clone(authority),
            records: Arc::clone(records),
            table: Arc::clone(table),
            keep_expired,
        }
    }

    /// Waits for one period, or until a call has left records behind that are of no use.
    pub(super) async fn until_due(&self) {
        let period = self.keep_expired.clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        _ = timeout(period, self.records.bulk_abandoned()).await;
    }

    /// Call it in an exclusive turn.
    pub(super) async fn sweep_revocations(&self) -> Result<(), Refusal> {
        let ring = self.authority.ring();
        let now = SystemTime::now();
        let needless = self.authority.with_revoked(move |revoked| {
            let needless = revoked.iter().filter(|(_, revocation)| !revocation.is_needed(&ring, now));
            needless.map(|(id, _)| id.clone()).collect()
        });
        let mut needless: Vec<String> = needless.await;
        let deletions: Vec<_> = needless.iter().map(|id| RowChange::delete(id)).collect();
        let progress = self.table.change(REVOKED, deletions).await;
        let removed = progress.durable;
        if removed > 0 {
            needless.truncate(removed);
            self.authority.replace(self.authority.ring(), needless).await;
            tracing::info!(removed, "removed revocations that no token can need");
        }
        progress.result
    }

    pub(super) async fn sweep_records(&self) -> Result<(), Refusal> {
        let abandoned = Arc::new(self.records.abandoned_bulks().await?);
        let horizon = SystemTime::now().checked_sub(self.keep_expired).unwrap_or(SystemTime::UNIX_EPOCH);
        let mut removed = 0;
        let mut pages = self.records.pages_from("");
        while let Some(rows) = pages.next().await? {
            // The keys are read after the page, so that they include every key that signed its tokens.
            let keys = self.authority.ring().update_keys();
            let abandoned = Arc::clone(&abandoned);
            let needless = self.authority.with_revoked(move |revoked| {
                let mut tokens = Vec::new();
                for row in rows {
                    let record: Issued = decode(&row.value)?;
                    let is_needed = revoked.contains_key(&record.claims.id)
                        || record.is_awaited(horizon)
                        || record.keys_in_use(horizon).any(|key| keys.contains(&key));
                    if !is_needed || record.is_of(&abandoned) {
                        tokens.push(record.claims);
                    }
                }
                Ok::<_, Refusal>(tokens)
            });
            let needless = needless.await?;
            removed += needless.len();
            self.records.remove(needless).await?;
        }
        for bulk in abandoned.iter() {
            self.records.forget_bulk(bulk).await?;
        }
        if removed > 0 {
            tracing::info!(removed, "removed the records of tokens that no longer work");
        }
        Ok(())
    }
}
