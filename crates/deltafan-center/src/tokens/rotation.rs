//! Adding a signing key, and retiring those before it once no token needs them.

use std::sync::Arc;
use std::time::SystemTime;

use deltafan_api::{ErrorCode, KeyGeneration, KeyGenerations, Refusal};
use deltafan_core::UpdateKey;

use super::authority::Authority;
use super::record::{Issued, decode};
use super::records::Records;
use super::table::TokenTable;
use crate::key_ring::KeyRing;
use crate::new_event::{Actor, NewEvent};

/// Each generation signs every version, so each slows a publish and lengthens a transfer.
const MAX_GENERATIONS: usize = 8;

/// Every method that changes the keys must be called in an exclusive turn.
pub(super) struct KeyRotation {
    authority: Arc<Authority>,
    records: Arc<Records>,
    table: Arc<TokenTable>,
}

impl KeyRotation {
    pub(super) fn new(authority: &Arc<Authority>, records: &Arc<Records>, table: &Arc<TokenTable>) -> Self {
        Self { authority: Arc::clone(authority), records: Arc::clone(records), table: Arc::clone(table) }
    }

    pub(super) async fn generations(&self) -> Result<KeyGenerations, Refusal> {
        let ring = self.authority.ring();
        let live_tokens = self.count_live_tokens(&ring).await?;
        let generations =
            ring.generations().iter().zip(live_tokens).map(|(generation, live_tokens)| KeyGeneration {
                generation: generation.number,
                key: generation.key.update_key().to_string(),
                live_tokens,
            });
        Ok(KeyGenerations { generations: generations.collect() })
    }

    /// For each generation of `ring`, how many copies of tokens it has signed that still work.
    async fn count_live_tokens(&self, ring: &KeyRing) -> Result<Vec<u64>, Refusal> {
        let now = SystemTime::now();
        let mut counts = vec![0; ring.generations().len()];
        let mut pages = self.records.pages_from("");
        while let Some(rows) = pages.next().await? {
            let keys = ring.update_keys();
            let is_visible = self.records.visibility();
            let count_page = self.authority.with_revoked(move |revoked| {
                for row in rows {
                    let record: Issued = decode(&row.value)?;
                    if !is_visible(&record) || revoked.contains_key(&record.claims.id) {
                        continue;
                    }
                    for used in record.keys_in_use(now) {
                        if let Some(generation) = keys.iter().position(|key| *key == used) {
                            counts[generation] += 1;
                        }
                    }
                }
                Ok::<_, Refusal>(counts)
            });
            counts = count_page.await?;
        }
        Ok(counts)
    }

    pub(super) async fn rotate(&self, actor: &Actor) -> Result<(), Refusal> {
        let ring = self.authority.ring();
        if ring.generations().len() >= MAX_GENERATIONS {
            let message = format!("{MAX_GENERATIONS} keys are active; run `deltafan keys retire` first");
            return Err(Refusal::new(ErrorCode::Conflict, message));
        }
        self.change_to(ring.rotate(), NewEvent::new("keys.rotated", "rotated the signing key").by(actor))
            .await
    }

    pub(super) async fn retire(&self, force: bool, caller: UpdateKey, actor: &Actor) -> Result<(), Refusal> {
        let ring = self.authority.ring();
        if caller != ring.signer().update_key() {
            let message = "this would lock you out: make a new admin token, and retire the keys with that";
            return Err(Refusal::new(ErrorCode::Conflict, message));
        }
        let mut live_tokens = self.count_live_tokens(&ring).await?;
        // The newest generation stays, so its tokens go on working.
        live_tokens.pop();
        let stranded: u64 = live_tokens.iter().sum();
        if stranded > 0 && !force {
            let message = format!(
                "{stranded} live tokens need an older key; wait for them to renew or expire, replace and \
                 revoke them, or retire with force (--force)"
            );
            return Err(Refusal::new(ErrorCode::KeyInUse, message));
        }
        let event = NewEvent::new("keys.retired", "retired the older signing keys").by(actor);
        self.change_to(ring.retire(), event.with("stranded_tokens", stranded)).await
    }

    /// The list of keys in a relay's `text`, if this deployment made it and it shows a change that the store has lost.
    pub(super) fn read_if_new(&self, text: &str) -> Option<Vec<u8>> {
        let list = self.authority.prover().read_keys(text)?;
        self.authority.ring().merge(&list).is_some().then_some(list)
    }

    /// Repeats the changes that `list` shows, unless another relay has brought them meanwhile.
    pub(super) async fn take_back(&self, list: &[u8]) -> Result<(), Refusal> {
        let Some(merged) = self.authority.ring().merge(list) else { return Ok(()) };
        let deed = "took back the signing keys that a relay knows and the store had lost";
        tracing::warn!("{deed}");
        self.change_to(merged, NewEvent::new("keys.rotated", deed)).await
    }

    async fn change_to(&self, ring: KeyRing, event: NewEvent) -> Result<(), Refusal> {
        let mut batch = ring.to_batch();
        batch.record(event);
        self.table.commit(batch).await?;
        self.authority.replace(Arc::new(ring), Vec::new()).await;
        Ok(())
    }
}
