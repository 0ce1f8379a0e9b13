//! Adding a signing key, and retiring those before it once no token needs them.

use std::sync::Arc;
use std::time::SystemTime;

use deltafan_api::{ErrorCode, KeyGeneration, KeyGenerations, Refusal};
use deltafan_core::UpdateKey;

use super::Tokens;
use super::record::{ISSUED, Issued, decode};
use super::table::TokenTable;
use crate::key_ring::KeyRing;
use crate::new_event::{Actor, NewEvent};
use crate::store::Batch;

/// Each generation signs every version, so each slows a publish and lengthens a transfer.
const MAX_GENERATIONS: usize = 8;

impl Tokens {
    /// The public halves of the active keys, oldest first.
    pub(crate) fn public_keys(&self) -> Vec<String> {
        self.verifier().keys().iter().map(ToString::to_string).collect()
    }

    /// The active generations, with the tokens that need each.
    pub(crate) async fn generations(&self) -> Result<KeyGenerations, Refusal> {
        let (ring, now) = (self.authority.ring(), SystemTime::now());
        let mut live_tokens = vec![0; ring.generations().len()];
        let mut next = Some(TokenTable::scan_from(ISSUED, ""));
        while let Some(scan) = next {
            let page = self.table.read(scan).await?;
            let (keys, is_visible) = (ring.update_keys(), self.records.visibility());
            let count = self.authority.with_revoked(move |revoked| {
                for row in page.rows {
                    let record: Issued = decode(&row.value)?;
                    if is_visible(&record) && !revoked.contains_key(&record.claims.id) {
                        let places = record
                            .keys_in_use(now)
                            .filter_map(|used| keys.iter().position(|key| *key == used));
                        places.for_each(|place| live_tokens[place] += 1);
                    }
                }
                Ok::<_, Refusal>(live_tokens)
            });
            (live_tokens, next) = (count.await?, page.next);
        }
        let generations =
            ring.generations().iter().zip(live_tokens).map(|(generation, live_tokens)| KeyGeneration {
                generation: generation.number,
                key: generation.key.update_key().to_string(),
                live_tokens,
            });
        Ok(KeyGenerations { generations: generations.collect() })
    }

    /// Adds a generation, which signs all tokens from now on.
    pub(crate) async fn rotate(self: Arc<Self>, actor: Actor) -> Result<(), Refusal> {
        self.change_authority(async move |tokens| {
            let ring = tokens.authority.ring();
            if ring.generations().len() >= MAX_GENERATIONS {
                let message = format!("{MAX_GENERATIONS} keys are active; run `deltafan keys retire` first");
                return Err(Refusal::new(ErrorCode::Conflict, message));
            }
            tokens
                .change_keys(
                    ring.rotate(),
                    NewEvent::new("keys.rotated", "rotated the signing key").by(&actor),
                )
                .await
        })
        .await
    }

    /// Drops every generation but the newest. Unless forced, refuses while a live token needs one of them.
    /// `caller` is the key that signed the admin's own token.
    pub(crate) async fn retire(
        self: Arc<Self>,
        force: bool,
        caller: UpdateKey,
        actor: Actor,
    ) -> Result<(), Refusal> {
        self.change_authority(async move |tokens| {
            let ring = tokens.authority.ring();
            if caller != ring.signer().update_key() {
                let message =
                    "this would lock you out: make a new admin token, and retire the keys with that";
                return Err(Refusal::new(ErrorCode::Conflict, message));
            }
            let generations = tokens.generations().await?.generations;
            let stranded: u64 = generations.iter().rev().skip(1).map(|older| older.live_tokens).sum();
            if stranded > 0 && !force {
                let message = format!(
                    "{stranded} live tokens need an older key; wait for them to renew or expire, replace and \
                     revoke them, or retire with force (--force)"
                );
                return Err(Refusal::new(ErrorCode::KeyInUse, message));
            }
            let event = NewEvent::new("keys.retired", "retired the older signing keys").by(&actor);
            tokens.change_keys(ring.retire(), event.with("stranded_tokens", stranded)).await
        })
        .await
    }

    /// Repeats the rotations and retirements that a relay knows of and the store has lost. Whatever in `returned` is
    /// not this center's own list of keys is passed over.
    pub(crate) async fn take_back_keys(self: &Arc<Self>, returned: &[String]) -> Result<(), Refusal> {
        for text in returned {
            let Some(list) = self.authority.prover().read_keys(text) else { continue };
            // Every relay brings a list, and nearly always the present one.
            if self.authority.ring().merge(&list).is_none() {
                continue;
            }
            let merge = async move |tokens: Arc<Self>| {
                let Some(merged) = tokens.authority.ring().merge(&list) else { return Ok(()) };
                let deed = "took back the signing keys that a relay knows and the store had lost";
                tracing::warn!("{deed}");
                tokens.change_keys(merged, NewEvent::new("keys.rotated", deed)).await
            };
            Arc::clone(self).change_authority(merge).await?;
        }
        Ok(())
    }

    async fn change_keys(&self, (ring, mut batch): (KeyRing, Batch), event: NewEvent) -> Result<(), Refusal> {
        batch.record(event);
        self.table.commit(batch).await?;
        self.authority.replace(Arc::new(ring), Vec::new()).await;
        Ok(())
    }
}
