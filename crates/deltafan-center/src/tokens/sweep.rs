//! Removing the records and revocations that no copy of a token can need any more.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use deltafan_api::Refusal;
use tokio::time::timeout;

use super::Tokens;
use super::record::{ISSUED, Issued, REVOKED, decode};
use super::table::TokenTable;

const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_PERIOD: Duration = Duration::from_secs(60 * 60);

impl Tokens {
    /// Sweeps now, and then from time to time, until it is dropped.
    pub(crate) async fn keep_sweeping(self: Arc<Self>) {
        let period = self.settings.keep_expired.clamp(SHORTEST_PERIOD, LONGEST_PERIOD);
        loop {
            if let Err(error) = Arc::clone(&self).sweep().await {
                tracing::warn!(%error, "cannot remove the records of expired tokens; trying again later");
            }
            let _ = timeout(period, self.records.bulk_abandoned()).await;
        }
    }

    pub(super) async fn sweep(self: Arc<Self>) -> Result<(), Refusal> {
        Arc::clone(&self).change_authority(async |tokens| tokens.sweep_revocations().await).await?;
        self.sweep_records().await
    }

    async fn sweep_revocations(&self) -> Result<(), Refusal> {
        let (ring, now) = (self.authority.ring(), SystemTime::now());
        let mut needless: Vec<String> = self
            .authority
            .with_revoked(move |revoked| {
                revoked
                    .iter()
                    .filter(|(_, entry)| !entry.is_needed(&ring, now))
                    .map(|(id, _)| id.clone())
                    .collect()
            })
            .await;
        let (removed, outcome) =
            self.table.change(REVOKED, needless.iter().cloned().zip(std::iter::repeat(None))).await;
        if removed > 0 {
            needless.truncate(removed);
            self.authority.replace(self.authority.ring(), needless).await;
            tracing::info!(removed, "removed revocations that no token can need");
        }
        outcome
    }

    async fn sweep_records(&self) -> Result<(), Refusal> {
        let abandoned = Arc::new(self.records.abandoned_bulks().await?);
        let horizon =
            SystemTime::now().checked_sub(self.settings.keep_expired).unwrap_or(SystemTime::UNIX_EPOCH);
        let (mut removed, mut next) = (0, Some(TokenTable::scan_from(ISSUED, "")));
        while let Some(scan) = next {
            let page = self.table.read(scan).await?;
            // The keys are read after the page, so that they include every key that signed its tokens.
            let (keys, abandoned) = (self.authority.ring().update_keys(), Arc::clone(&abandoned));
            let needless = self.authority.with_revoked(move |revoked| {
                let mut tokens = Vec::new();
                for row in page.rows {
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
            next = page.next;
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
