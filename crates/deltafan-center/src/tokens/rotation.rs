//! Adding a signing key, and retiring those before it once no token needs them.

use std::sync::Arc;
use std::time::SystemTime;

use deltafan_api::{ErrorCode, KeyGeneration, KeyGenerations, Refusal};
use deltafan_core::UpdateKey;

use super::record::{ISSUED, Issued, decode};
use super::{Authority, Tokens};
use crate::store::{Scan, Table};

/// Each generation signs every version, so each slows a publish and lengthens a transfer.
const MAX_GENERATIONS: usize = 8;

impl Tokens {
    /// The public halves of the active keys, oldest first.
    pub(crate) fn public_keys(&self) -> Vec<String> {
        self.verifier.keys().iter().map(ToString::to_string).collect()
    }

    /// The active generations, with the tokens that need each.
    pub(crate) async fn generations(&self) -> Result<KeyGenerations, Refusal> {
        let (authority, now) = (self.authority(), SystemTime::now());
        let keys = authority.ring.update_keys();
        let mut live_tokens = vec![0; keys.len()];
        let mut scan = Some(Scan::scope(Table::Tokens, ISSUED));
        while let Some(rest) = scan {
            let page = self.store.scan(rest).await?;
            for row in page.rows {
                let record: Issued = decode(&row.value)?;
                if !authority.revoked.contains_key(&record.claims.id) {
                    let places =
                        record.keys_in_use(now).filter_map(|used| keys.iter().position(|key| *key == used));
                    places.for_each(|place| live_tokens[place] += 1);
                }
            }
            scan = page.next;
        }
        let generations =
            authority.ring.generations().iter().zip(live_tokens).map(|(generation, live_tokens)| {
                KeyGeneration {
                    generation: generation.number,
                    key: generation.key.update_key().to_string(),
                    live_tokens,
                }
            });
        Ok(KeyGenerations { generations: generations.collect() })
    }

    /// Adds a generation, which signs all tokens from now on.
    pub(crate) async fn rotate(self: Arc<Self>) -> Result<(), Refusal> {
        self.change(async |_, current| {
            if current.ring.generations().len() >= MAX_GENERATIONS {
                let message = format!("{MAX_GENERATIONS} keys are active; run `deltafan keys retire` first");
                return Err(Refusal::new(ErrorCode::Conflict, message));
            }
            let (ring, batch) = current.ring.rotate();
            Ok((Authority { ring, revoked: current.revoked.clone() }, batch))
        })
        .await
    }

    /// Drops every generation but the newest. Unless forced, refuses while a live token needs one of them.
    /// `caller` is the key that signed the admin's own token.
    pub(crate) async fn retire(self: Arc<Self>, force: bool, caller: UpdateKey) -> Result<(), Refusal> {
        self.change(async move |tokens, current| {
            if caller != current.ring.signer().update_key() {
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
            let (ring, batch) = current.ring.retire();
            Ok((Authority { ring, revoked: current.revoked.clone() }, batch))
        })
        .await
    }
}
